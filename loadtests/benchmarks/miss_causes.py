"""Teams that each make one mistake, and one that makes none: is each missed token given its cause?

They use real vLLM's four APIs through two routers. A team's avoidable tokens are those that it missed
beyond what the careful team did on the same conversations.
"""

import asyncio
import contextlib
import random
import secrets
from collections import Counter
from typing import Annotated, Any

import aiohttp
import typer

from loadtests.benchmarks.common import (
    SECRET,
    config_flags,
    metric,
    scratch,
    tenants,
)
from router.fleet.metrics_page import parse_metrics
from router.fleet.reuse import count_tokens
from router.lab import processes
from router.lab.display import percent, print_table
from router.lab.workloads.words import text_of
from router.telemetry.miss_causes import CAUSES
from tests.rig import ROOT, vllm
from tests.rig.redis import RedisServer

TINY = ["--conversations 2 --replicas 1"]

APIS = ("chat/completions", "messages", "responses", "completions")
# The cause that each team should be told. The last pauses for so long that its histories are evicted.
TEAMS = {
    "careful": "",
    "timestamp": "system_changed",
    "shuffled-tools": "tools_changed",
    "trimmed-history": "messages_changed",
    "two-models": "model_changed",
    "slow": "evicted",
}
TURNS = 5
CACHE_TOKENS = 24_576


def request(team: str, api: str, conversation: int, turn: int) -> dict[str, Any]:
    system = text_of(f"rules {api}", 1000)
    if team == "timestamp":
        system = f"The time is {random.randrange(10**5, 10**6)}.\n{system}"
    tools = [(f"tool{n}", text_of(f"tool {n} {api}", 80)) for n in range(8)]
    if team == "shuffled-tools":
        random.shuffle(tools)
    texts = [
        text_of(f"{api} {conversation} {n}", 40 if n % 2 else 300) for n in range(2 * turn + 1)
    ]
    if team == "trimmed-history" and turn > 1:
        texts[0] = f"({turn} turns so far) {texts[0]}"
    said = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    model, schema = (
        "tuned" if team == "two-models" and turn >= 3 else vllm.MODEL,
        {"type": "object"},
    )
    functions = [{"name": name, "description": text, "parameters": schema} for name, text in tools]
    if api == "completions":
        return {"model": model, "prompt": "\n".join([system, *texts]), "max_tokens": 1}
    if api == "responses":
        declared = [{"type": "function", **function} for function in functions]
        return {
            "model": model,
            "instructions": system,
            "input": said,
            "tools": declared,
            "max_output_tokens": 1,
        }
    if api == "messages":
        declared = [{"name": n, "description": text, "input_schema": schema} for n, text in tools]
        return {
            "model": model,
            "system": system,
            "messages": said,
            "tools": declared,
            "max_tokens": 1,
        }
    declared = [{"type": "function", "function": function} for function in functions]
    said.insert(0, {"role": "system", "content": system})
    return {"model": model, "messages": said, "tools": declared, "max_tokens": 1}


async def play(urls: list[str], team: str, conversations: int, salt: str) -> None:
    every = [(APIS[n % len(APIS)], n) for n in range(conversations)]
    turns = [(api, n, turn) for api, n in every for turn in range(TURNS)]
    if team == "slow":
        turns.sort(key=lambda step: step[2])
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {team}"}) as http:
        for api, conversation, turn in turns:
            body = request(team, api, conversation, turn) | {"cache_salt": salt}
            await http.post(f"{random.choice(urls)}/v1/{api}", json=body, raise_for_status=True)
            await asyncio.sleep(0.03)  # for the other router to hear


async def computed_tokens(replicas: list[str]) -> int:
    async with aiohttp.ClientSession() as http:
        pages = [parse_metrics(await (await http.get(f"{url}/metrics")).text()) for url in replicas]
    return sum(count_tokens(page.engines[0], is_prefiller=False)["computed"] for page in pages)


def main(conversations: int = 32, count: Annotated[int, typer.Option("--replicas")] = 2) -> None:
    with scratch() as folder, contextlib.ExitStack() as stack:
        template = ROOT / "tests/data/tools_template.jinja"
        (folder / "adapter_config.json").write_text(
            '{"peft_type": "LORA", "r": 8, "lora_alpha": 8}'
        )
        flags = ["--num-gpu-blocks-override", CACHE_TOKENS // 16, "--chat-template", template,
                 "--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--enable-lora",
                 "--lora-modules", f"tuned={folder}"]  # fmt: skip
        replicas = stack.enter_context(vllm.replicas(*[flags] * count, LAB_TOKEN_MS="0"))
        redis = stack.enter_context(RedisServer(folder))
        config = config_flags(
            folder, tenants=tenants(*TEAMS), redis=redis.url, chat_template=str(template)
        )
        routers = [
            stack.enter_context(processes.router(replicas, *config, env=SECRET)) for _ in "ab"
        ]
        before, salt = asyncio.run(computed_tokens(replicas)), secrets.token_hex(8)
        told: dict[str, Counter[str]] = {}
        for team in TEAMS:
            asyncio.run(play([router.url for router in routers], team, conversations, salt))
            labels = {cause: f'cause="{cause}",tenant="{team}"' for cause in CAUSES}
            told[team] = Counter(
                {
                    c: int(sum(metric(r, "missed_tokens_total", labels[c]) for r in routers))
                    for c in CAUSES
                }
            )
        computed = asyncio.run(computed_tokens(replicas)) - before
    rows = []
    for team, cause in TEAMS.items():
        missed, avoidable = told[team].total(), told[team].total() - told["careful"].total()
        right = percent(min(1, told[team][cause] / avoidable)) if avoidable > 0 else ""
        blamed = sum(
            n for name, n in told[team].items() if name.endswith("_changed") and name != cause
        )
        rows.append([team, f"{missed:,}", f"{avoidable:,}", right, percent(blamed / missed)])
    print_table(
        ["Team", "Uncached tokens", "Avoidable", "Given the right cause", "Wrongly blamed"], rows
    )
    total = sum(counts.total() for counts in told.values())
    print(f"The causes add up to {percent(total / computed)} of what the engines computed.")


if __name__ == "__main__":
    typer.run(main)
