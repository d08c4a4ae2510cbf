"""Writes lines from a thread, so that a slow disk or an unread pipe never holds up the event loop."""

import io
import os
import select
import threading
import time

from router.telemetry.series import Counter

MAX_WAITING_BYTES = 1 << 20
CLOSE_WAIT_S = 1.0

# Standard error belongs to the process and not to one router, so this count does too.
DROPPED_LINES = Counter("dropped_lines", "Lines that an output was too slow or full for.", "output")

_BATCH_GAP_S = 0.02  # each wake-up takes the interpreter lock from the event loop


class BackgroundWriter(io.TextIOBase):
    """A text file whose `write` never waits: text that finds no room is dropped and counted.

    It owns the descriptor, and closes it when the last text has been written.
    """

    encoding = "utf-8"

    def __init__(self, descriptor: int, output: str) -> None:
        self.error: OSError | None = None  # of the last write that failed
        self._descriptor, self._labels = descriptor, (output,)
        self._waiting = bytearray()
        self._lock, self._has_work = threading.Lock(), threading.Event()
        DROPPED_LINES[self._labels] += 0
        self._thread = threading.Thread(target=self._run, name=f"{output} writer", daemon=True)
        self._thread.start()

    def write(self, text: str) -> int:
        data = text.encode(errors="backslashreplace")
        with self._lock:
            if self.closed or len(self._waiting) + len(data) > MAX_WAITING_BYTES:
                DROPPED_LINES[self._labels] += data.count(b"\n")
            else:
                self._waiting += data
        if not self._has_work.is_set():
            self._has_work.set()
        return len(text)

    def flush(self) -> None:
        """The thread does that. Unlike a file's, this may be called after `close`, as at exit."""

    def fileno(self) -> int:
        return self._descriptor

    def close(self, wait_s: float = CLOSE_WAIT_S) -> None:
        """Waits a moment for the last lines, and gives them up if nobody takes them."""
        if not self.closed:
            super().close()
            self._has_work.set()
            self._thread.join(wait_s)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._has_work.wait()
            time.sleep(_BATCH_GAP_S)
            self._has_work.clear()
            with self._lock:
                is_last, data, self._waiting = self.closed, self._waiting, bytearray()
            self._write_all(data)
        os.close(self._descriptor)

    def _write_all(self, data: bytearray) -> None:
        while data:
            try:
                del data[: os.write(self._descriptor, data)]
            except BlockingIOError:  # whoever made the pipe made it non-blocking
                poll = select.poll()
                poll.register(self._descriptor, select.POLLOUT)
                poll.poll()
            except OSError as error:
                with self._lock:
                    self.error = error
                    DROPPED_LINES[self._labels] += data.count(b"\n")
                return
