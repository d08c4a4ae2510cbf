"""Tells the router's own lack of something from a replica's failure."""

import errno

_SHORTAGES = {
    errno.EMFILE: "open files; raise its limit (ulimit -n)",
    errno.ENFILE: "open files; raise the node's limit (fs.file-max)",
    errno.ENOMEM: "memory",
    errno.ENOBUFS: "memory for sockets",
    errno.EADDRNOTAVAIL: "local ports",
}


def shortage_in(error: OSError) -> str:
    """What the router has run out of, if that is why a connection could not be made."""
    return _SHORTAGES.get(error.errno or 0, "")
