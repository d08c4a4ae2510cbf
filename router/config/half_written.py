"""Tells a file that someone is still writing, or that was cut short, from a finished edit."""

import fcntl
import re
import signal
import sys

_SETTING_LINE = re.compile(rb"^[ \t]*[^#\s]", re.MULTILINE)


def is_open_for_writing(path: str) -> bool:
    """As it is under `render > file`. Linux refuses its owner a read lease on such a file."""
    if sys.platform != "linux":
        return False
    try:
        with open(path, "rb") as file:
            # A writer that arrives during the lease sets off a signal. SIGIO would end the router.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def why_cut_short(before: bytes, now: bytes) -> str:
    """Empty if `now` may be all that its writer meant. Dropping whole lines is an edit like any."""
    if _SETTING_LINE.search(before) and not _SETTING_LINE.search(now):
        return "it is empty"
    *whole_lines, last_line = now.split(b"\n")
    if last_line and before.startswith(now) and before[len(now) :].partition(b"\n")[0].strip():
        return f"it stops within line {len(whole_lines) + 1}; if that is meant, add a line break"
    return ""
