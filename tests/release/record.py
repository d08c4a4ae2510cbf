"""Writes a release's fixtures. Run it in a checkout of that release, as

    python -m tests.release.record tests/release/VERSION

The folder must already hold a `config.yaml` that uses every setting.
"""

import asyncio
import json
import sys
import tempfile
from pathlib import Path

import uvloop
import yaml

from router.config.settings import ModelSettings
from router.fleet.checks.probes import PROBES
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.workloads.words import write_tokenizer
from router.prompt.encoder import Encoder
from tests.release import surface
from tests.rig import ROOT
from tests.rig.redis import RedisServer
from tests.rig.stack import TENANTS, Stack, chat, key

ROUTES = [
    *(f"POST {path}" for path in PROBES),
    *("POST /v1/messages/count_tokens", "POST /tokenize", "POST /detokenize", "GET /v1/models"),
    *("GET /v1/responses/resp_1", "POST /v1/responses/resp_1/cancel"),
]
ADMIN_ROUTES = ["/", "/healthz", "/readyz", "/metrics", "/fleet"]


async def record(stack, redis, folder):
    fleet, trace, log = (
        await surface.replicas(stack),
        folder / "trace.jsonl",
        folder / "usage.jsonl",
    )
    router = await stack.router(
        fleet, tenants=TENANTS, redis=redis.url, record_trace=str(trace), usage_log=str(log)
    )
    for seed in range(4):
        await router.post(chat(seed), headers=key("acme"))
    salt = await surface.salt(router, fleet)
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
        "salt": salt,
        "usage": json.loads(surface.command("usage", log, "--by", "tenant", "--json").stdout),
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
