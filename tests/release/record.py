"""Writes a release's fixtures. Run it in a checkout of that release, as

    python -m tests.release.record tests/release/VERSION

The folder must already hold a `config.yaml` that uses every setting.
"""

import asyncio
import base64
import json
import sys
import tempfile
from pathlib import Path

import uvloop
import yaml

from router.config.settings import ModelSettings
from router.fleet.probes import PROBES
from router.fleet.tokenizer_files import find_tokenizer
from router.lab.workloads.words import write_tokenizer
from router.prompt.encoder import Encoder
from tests.release import surface
from tests.rig import ROOT
from tests.rig.redis import RedisServer
from tests.rig.stack import Stack, key, until
from tests.rig.vllm import MODEL

ROUTES = [
    *(f"POST {path}" for path in PROBES),
    *("POST /v1/messages/count_tokens", "POST /tokenize", "POST /detokenize", "GET /v1/models"),
    *("GET /v1/responses/resp_1", "POST /v1/responses/resp_1/cancel"),
]
ADMIN_ROUTES = ["/", "/healthz", "/readyz", "/metrics", "/fleet"]


def text(data):
    return base64.b64encode(data).decode()


async def record(stack, redis, folder):
    fleet = await surface.replicas(stack, find_tokenizer(MODEL, ModelSettings()))
    (trace := folder / "trace.jsonl").unlink(missing_ok=True)
    router = await surface.router(
        stack, fleet, redis=redis.url, policy="round-robin", record_trace=str(trace)
    )
    homes = [(await router.post(body, headers=key("acme"))).replica for body in surface.CHATS]
    salt = json.loads(fleet[0].seen[-1][2])["cache_salt"]
    await until(lambda: len(redis.client.keys("*:cache:*")) == 2)
    await until(lambda: not router.app.sharing.outbox.changed_caches)
    (log,) = redis.client.keys("*:log")
    in_redis = {
        "log": {log.decode(): {n.decode(): text(e[b"b"]) for n, e in redis.client.xrange(log)}},
        "snapshots": {
            k.decode(): text(redis.client.get(k)) for k in redis.client.keys("*:cache:*")
        },
    }
    created = await router.post({"input": "air"}, surface.RESPONSES, key("acme"))
    metrics = await surface.metrics(router)
    await router.stop()
    for policy in ("round-robin", "warm"):
        benched = await stack.router(fleet, policy=policy)
        options = f"--requests 4 --rate 20 --prompt-tokens 200 --output-tokens 2 --label {policy}"
        out = ("--fleet-cache-tokens", 1000, "--out", folder / f"bench-{policy}.json")
        await asyncio.to_thread(
            surface.command, "bench", "run", benched.url, *options.split(), *out
        )
    values = yaml.safe_load((ROOT / "helm/warmroute/values.yaml").read_text())
    return {
        "flags": surface.flags(),
        "settings": surface.settings(folder),
        "metrics": metrics,
        "routes": {"api": ROUTES, "admin": ADMIN_ROUTES},
        "helm": values,
        "traffic": {"salt": salt, "homes": homes, **in_redis},
        "response": {"id": created.json["id"], "holder": created.replica},
    }


async def main(folder, scratch):
    tokenizer = write_tokenizer(scratch)
    encoder = Encoder(find_tokenizer(str(tokenizer), ModelSettings()))
    with RedisServer(scratch) as redis:
        async with Stack(scratch, tokenizer, encoder) as stack:
            recorded = await record(stack, redis, folder)
    written = yaml.safe_dump(recorded, sort_keys=False, default_flow_style=None, width=110)
    (folder / "recorded.yaml").write_text(written)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        uvloop.run(main(Path(sys.argv[1]).resolve(), Path(scratch)))
