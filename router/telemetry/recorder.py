"""Records traffic as a Mooncake-format trace: times, lengths and remapped ids, and no text."""

import hashlib
import json
import logging
import os
import secrets
import time
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

from router.config.base import ConfigError
from router.prompt.chain import STRIDE, WIDTH, Prompt
from router.prompt.fingerprint import Model
from router.telemetry.record import Record
from router.telemetry.writer import BackgroundWriter

log = logging.getLogger(__name__)

TRACE_BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 1 << 30

_STEP = TRACE_BLOCK_TOKENS // STRIDE * WIDTH
# Short prompts share less than a block, so a prompt's start also gets an id for each stride.
FINE_TOKENS = 4096
_OVERLAP_S = 0.05  # a client can send its next turn just before we see the last one end
_CONVERSATIONS = 50_000  # that are remembered, to give their turns one user


class TraceRecorder:
    def __init__(self, path: Path, models: Mapping[str, Model]) -> None:
        self._models = models
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"record_trace: cannot write {path}: {error.strerror}") from None
        # The key dies with the process, so nobody can test a guessed prompt against the ids.
        self._key = secrets.token_bytes(16)
        # By a fingerprint from near the end of its last turn: its user, and when that turn ended.
        self._conversations: OrderedDict[int, tuple[int, float]] = OrderedDict()
        self._epoch = time.time() - time.monotonic()
        self._room = MAX_TRACE_BYTES - os.fstat(descriptor).st_size
        self._file = BackgroundWriter(descriptor, "trace")

    def write(self, record: Record, prompt: Prompt) -> None:
        if self._file.closed or record.status != 200 or not record.tokens:
            return
        chain = prompt.chain
        tokens = record.reported_tokens or record.tokens
        ends = range(_STEP, len(chain) + 1, _STEP)
        ids = [self._remap(chain[end - WIDTH : end]) for end in ends]
        blocks = -(-tokens // TRACE_BLOCK_TOKENS)
        ids += [secrets.randbits(48) for _ in range(blocks - len(ids))]
        fine = range(0, min(len(chain), min(tokens, FINE_TOKENS) // STRIDE * WIDTH), WIDTH)
        model = self._models.get(record.model)
        row = {
            "timestamp": round((self._epoch + record.started_at) * 1000),
            "input_length": tokens,
            "output_length": record.output,
            "hash_ids": ids[:blocks],
            "fine_ids": [self._remap(chain[start : start + WIDTH]) for start in fine],
            # An adapter runs on its base model's replicas.
            "model": model.base if model else record.model,
            "cached_tokens": record.cached,
            **self._place_in_conversation(record, prompt),
        }
        if self._room > 0 and not self._file.error:
            self._room -= self._file.write(json.dumps(row) + "\n")
        else:
            cause = self._file.error.strerror if self._file.error else "it has reached 1 GiB"
            log.warning("the trace is no longer recorded: %s", cause)
            self._file.close(wait_s=0)

    def close(self) -> None:
        self._file.close()

    def _place_in_conversation(self, record: Record, prompt: Prompt) -> dict[str, int]:
        """A request continues the conversation whose last turn it repeats and adds to."""
        # The opening is mixed in, since a short turn may end within a shared system prompt.
        marks = [mark ^ prompt.opening for mark in memoryview(prompt.chain).cast("Q")]
        place = {"user": secrets.randbits(48)}
        if prompt.tokens > prompt.opening_tokens:
            for mark in filter(self._conversations.__contains__, reversed(marks)):
                user, answered_at = self._conversations[mark]
                if answered_at <= record.started_at + _OVERLAP_S:
                    del self._conversations[mark]
                    think_ms = round(1000 * max(0, record.started_at - answered_at))
                    place = {"user": user, "think_ms": think_ms}
                break
        if marks:
            # Not the last fingerprint, since the next turn may render the answer's start otherwise.
            self._conversations[marks[-2:][0]] = place["user"], time.monotonic()
            if len(self._conversations) > _CONVERSATIONS:
                self._conversations.popitem(last=False)
        return place

    def _remap(self, fingerprint: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(fingerprint, key=self._key, digest_size=6).digest())
