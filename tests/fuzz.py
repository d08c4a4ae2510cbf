"""Checks on our own parsers, each with a valid seed. Each returns whether its input was accepted.

To fuzz one: uv run --with atheris python -m tests.fuzz NAME -max_total_time=60
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

with (
    atheris.instrument_imports(include=["router"])
    if __name__ == "__main__"
    else contextlib.nullcontext()
):
    from router.api.errors import ApiError
    from router.api.routes import ROUTES
    from router.api.usage import read_usage
    from router.decision.parsing import UnknownModel, parse_body
    from router.fleet.metrics_page import parse_metrics
    from router.hints.format import VERSION, Batch, Hint, Saved, encode, read_batch, read_saved
    from router.hints.peers import Peers
    from router.prompt.encoder import Encoders
    from router.prompt.fingerprint import Fingerprinter, Model
    from router.prompt.inputs import unlimited
    from router.routing.placement import Placer
    from router.routing.policies import Tuning
    from router.routing.replica import Replica
    from router.routing.scheduler import QueueLimits, Scheduler
    from router.tenancy.directory import Caller
    from router.tenancy.sealing import CacheSpace
    from tests.rig import DATA


def body(data):
    caller = Caller("a", CacheSpace(b"secret", "organisation", "a", 0, "", frozenset()))
    for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses", "/v1/completions"):
        try:
            context = (ROUTES[path], caller, {"m": Model("m", "m")})
            parsed = parse_body(data, *context, Fingerprinter(Encoders(), 1024), unlimited)
        except (ApiError, UnknownModel):
            return False
        try:
            sent = json.loads(parsed.body + b'"request_id":1}' * parsed.needs_id)
        except (UnicodeDecodeError, RecursionError):
            return False  # in a field that we do not read; the replica refuses it the same way
        assert sent["cache_salt"].encode() == parsed.salt
    return True


def metrics(data):
    page = parse_metrics(data.decode(errors="replace"))
    read_usage(data)
    assert all(value >= 0 for engine in page.engines.values() for value in engine.values.values())
    return bool(page.engines)


def _index():
    placer, replica = Placer("warm", Tuning()), Replica("r", 512)
    placer.set_members([replica])
    return placer, replica


def _is_sound(placer, replica):
    assert 0 <= placer.occupancy.tokens_held(replica) <= replica.cache_tokens
    placer.occupancy.snapshot(replica)
    placer.set_members([])
    assert not placer.occupancy._nodes
    return True


def hints(data):
    if (batch := read_batch(data)) is None:
        return False
    placer, replica = _index()
    peers = Peers(Scheduler(placer, None, QueueLimits()))
    peers.apply_hints(batch.hints, 0)
    peers.apply_load(batch, {}, 0)
    for hint in batch.hints:
        placer.occupancy.match(hint.chain)
    return _is_sound(placer, replica)


def snapshot(data):
    if (saved := read_saved(data)) is None:
        return False
    placer, replica = _index()
    for chain, unnamed_tokens in (*saved.gpu.replay(), *saved.tier.replay()):
        placer.occupancy.record(replica, chain, unnamed_tokens)
    return _is_sound(placer, replica)


_A, _B, _C = (letter * 8 for letter in (b"a", b"b", b"c"))
_HINTS = [
    Hint(0, "r", "", _A + _B, 16),
    Hint(0, "r", "", _A + _C),
    Hint(1, "r", "", _A + _C),
    Hint(0, "r", "", _B + _A + _B),
]
_BODY = {"model": "m", "cache_salt": "s", "input": "a", "prompt": [1], "vllm_xargs": {"a": 1},
         "messages": [{"role": "user", "content": [{"type": "image", "source": {}, "uuid": "u"}]}]}  # fmt: skip

TARGETS = {
    "body": (body, json.dumps(_BODY).encode()),
    "metrics": (metrics, (DATA / "metrics_busy.txt").read_bytes()),
    "hints": (hints, encode(Batch(VERSION, "peer", 1, 1.0, _HINTS, {"r": (1, 2, 3)}))),
    "snapshot": (
        snapshot,
        encode(Saved(VERSION, "", (1, 0), *[([(-1, _A), (0, _B), (0, _C + _A)], [1, -16, 2])] * 2)),
    ),
}

if __name__ == "__main__":
    check, seed = TARGETS[sys.argv[1]]
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(seed)
        atheris.Setup([sys.argv[0], corpus, *sys.argv[2:]], check)
        atheris.Fuzz()
