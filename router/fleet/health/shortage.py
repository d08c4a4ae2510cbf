"""Tells the router's own lack of something from a replica's failure."""

import errno

OUT_OF_FILES = "open files; raise its limit (ulimit -n)"

_SHORTAGES = {
    errno.EMFILE: OUT_OF_FILES,
    errno.ENFILE: "open files; raise the node's limit (fs.file-max)",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory for sockets",
    errno.EADDRNOTAVAIL: "local ports",
}


def shortage_in(error: OSError) -> str:
    """What the router has run out of, if that is why a connection could not be made."""
    return _SHORTAGES.get(error.errno or 0, "")
