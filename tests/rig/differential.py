"""Plays one seeded fleet and its traffic twice: through warmroute, and in turn to each replica.

It runs in virtual time, on simulated replicas.
"""

import asyncio
import contextlib
import itertools
import random
import time
from dataclasses import dataclass
from unittest import mock

import aiohttp

from router.lab.workloads.words import text_of
from router.routing import ring
from router.routing.replica import Replica
from tests.rig.stack import CHAT, MODEL, Stack

ADAPTERS = ("lora-a", "lora-b", "lora-c")


@dataclass
class Scenario:
    replicas: list[dict]
    routers: int
    bodies: list[dict]
    at_once: int  # the clients of a closed loop; as many as there are bodies for one burst
    gap_s: float  # before each client begins
    others: int  # clients that go straight to each replica, without end

    def __str__(self):
        shown = [{k: v for k, v in r.items() if v and k in _SHOWN} for r in self.replicas]
        streams = sum(body["stream"] for body in self.bodies)
        words = sum(len(str(body).split()) for body in self.bodies) // len(self.bodies)
        return (
            f"{len(self.bodies)} requests ({streams} streamed, {words} words), {self.at_once} at once, "
            f"{self.gap_s:.2f} s apart, {self.routers} router(s), {self.others} other(s), on {shown}"
        )


_SHOWN = (
    "max_num_seqs",
    "adapters",
    "loadable",
    "context",
    "probe_s",
    "keep_alive_s",
    "cache_tokens",
)


def scenario(seed):
    rng = random.Random(seed)

    def sometimes(chance, *choices):
        return rng.choice(choices) if rng.random() < chance else None

    has_adapters, slots = rng.random() < 0.35, rng.choice((4, 8, 16, 64))
    alike = {
        "step_s": rng.choice((0.02, 0.04)),
        "prefill_tokens_per_s": rng.choice((5000, 25_000)),
        "cache_tokens": rng.choice((24_000, 200_000)),
        "overhead_s": 0.005,
        "max_loras": rng.choice((1, 2)),
        "gives_reasons": rng.random() < 0.7,
        "keep_alive_s": sometimes(0.3, 0.5, 2),
        "loadable": sometimes(0.25 * has_adapters, ADAPTERS) or (),
    }
    slow = sometimes(0.3, ["/health"], ["/metrics"], ["/health", "/metrics", "/v1/models"]) or ()
    replicas = [
        {
            **alike,
            "max_num_seqs": sometimes(0.2, 4, 16, 64) or slots,
            "adapters": [a for a in ADAPTERS if rng.random() < 0.85]
            if has_adapters and not alike["loadable"]
            else [],
            "context": sometimes(0.2, 1024),
            "probe_s": {path: rng.choice((1, 3.5, 8)) for path in slow},
        }
        for _ in range(rng.randint(1, 3))
    ]
    # With fewer, the luck of which answer comes last would move a batch by more than is allowed.
    count, streamed = 150 * len(replicas), rng.choice((0, 0.5, 1))
    words, answer = rng.choice((20, 400, 2500)), rng.choice((2, 12, 30))
    opening = text_of(seed, rng.choice((0, 0, 600)))
    bodies = [
        {
            "model": sometimes(0.6 * has_adapters, *ADAPTERS) or MODEL,
            "messages": [
                {
                    "role": "user",
                    "content": f"{opening} {text_of((seed, n), rng.randint(words // 4, words))}",
                }
            ],
            "max_tokens": rng.randint(answer // 2, answer),
            "stream": rng.random() < streamed,
        }
        for n in range(count)
    ]
    at_once = rng.choice((count, count, count // 2, count // 5))
    return Scenario(
        replicas,
        rng.randint(1, 2),
        bodies,
        at_once,
        sometimes(0.3, 0.02, 0.1) or 0,
        sometimes(0.3, 2, 20) or 0,
    )


async def _send(http, url, body):
    """Whether the request was answered in full."""
    with contextlib.suppress(aiohttp.ClientError):
        async with http.post(url + CHAT, json=body) as reply:
            return reply.status == 200 and b'"length"' in await reply.read()
    return False


def _fixed_ring(replicas):
    """Names hold ports, which would put the replicas elsewhere on the ring in every run."""
    points = {r.name: ring._points(Replica(f"replica{n}")) for n, r in enumerate(replicas)}
    return mock.patch.object(ring, "_points", lambda replica: points[replica.name])


async def _play(stack, case, through_routers, only=None):
    """The numbers of the requests that were completed, and the seconds that the batch took."""
    replicas = [await stack.replica(**options) for options in case.replicas]
    urls = [replica.url for replica in replicas]
    if through_routers:
        stack.enter_context(_fixed_ring(replicas))
        routers = [
            await stack.router(replicas, health={"interval_s": 1}) for _ in range(case.routers)
        ]
        urls = [router.url for router in routers]
        await asyncio.sleep(30)  # for every slow probe to have been answered

    async def other_sender(url, number):
        for turn in itertools.count():
            message = {"role": "user", "content": text_of((number, turn), 50)}
            await _send(stack.http, url, {"model": MODEL, "messages": [message], "max_tokens": 20})

    others = [
        asyncio.create_task(other_sender(replica.url, n))
        for replica in replicas
        for n in range(case.others)
    ]
    await asyncio.sleep(3)
    began, completed, remaining = time.monotonic(), set(), iter(enumerate(case.bodies))

    async def client(start_s):
        await asyncio.sleep(start_s)
        for number, body in remaining:
            is_played = only is None or number in only
            if is_played and await _send(stack.http, urls[number % len(urls)], body):
                completed.add(number)

    async with asyncio.timeout(900):
        await asyncio.gather(*(client(n * case.gap_s) for n in range(case.at_once)))
    seconds = time.monotonic() - began
    for other in others:
        other.cancel()
    return completed, seconds


async def compare(seed, folder, tokenizer, encoder):
    """The requests that only round robin completed, and our time over its time for the same work."""
    case = scenario(seed)

    async def play(through_routers, only=None):
        random.seed(seed)  # the routers' probes have jitter
        async with Stack(folder, tokenizer, encoder) as stack:
            return await _play(stack, case, through_routers, only)

    theirs, their_s = await play(False)
    ours, our_s = await play(True)
    if theirs < ours:
        _, our_s = await play(True, only=theirs)
    return theirs - ours, our_s / their_s if theirs else 1
