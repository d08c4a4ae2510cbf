"""Records traffic as a Mooncake-format trace: times, lengths and remapped ids, and no text."""

import hashlib
import json
import logging
import os
import secrets
import time
from collections.abc import Mapping
from pathlib import Path

from router.config.base import ConfigError
from router.prompt.chain import STRIDE, WIDTH
from router.prompt.fingerprint import Model
from router.telemetry.record import Record
from router.telemetry.writer import BackgroundWriter

log = logging.getLogger(__name__)

TRACE_BLOCK_TOKENS = 512
MAX_TRACE_BYTES = 1 << 30

_STEP = TRACE_BLOCK_TOKENS // STRIDE * WIDTH
# Short prompts share less than a block, so a prompt's start also gets an id for each stride.
_FINE_TOKENS = 4096


class TraceRecorder:
    def __init__(self, path: Path, models: Mapping[str, Model]) -> None:
        self._models = models
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"record_trace: cannot write {path}: {error.strerror}") from None
        # The key dies with the process, so nobody can test a guessed prompt against the ids.
        self._key = secrets.token_bytes(16)
        self._epoch = time.time() - time.monotonic()
        self._room = MAX_TRACE_BYTES - os.fstat(descriptor).st_size
        self._file = BackgroundWriter(descriptor, "trace")

    def write(self, record: Record, chain: bytes) -> None:
        if self._file.closed or record.status != 200 or not record.tokens:
            return
        tokens = record.reported_tokens or record.tokens
        ends = range(_STEP, len(chain) + 1, _STEP)
        ids = [self._remap(chain[end - WIDTH : end]) for end in ends]
        blocks = -(-tokens // TRACE_BLOCK_TOKENS)
        ids += [secrets.randbits(48) for _ in range(blocks - len(ids))]
        fine = range(0, min(len(chain), min(tokens, _FINE_TOKENS) // STRIDE * WIDTH), WIDTH)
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
        }
        if self._room > 0 and not self._file.error:
            self._room -= self._file.write(json.dumps(row) + "\n")
        else:
            cause = self._file.error.strerror if self._file.error else "it has reached 1 GiB"
            log.warning("the trace is no longer recorded: %s", cause)
            self._file.close(wait_s=0)

    def close(self) -> None:
        self._file.close()

    def _remap(self, fingerprint: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(fingerprint, key=self._key, digest_size=6).digest())
