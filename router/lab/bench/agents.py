"""A closed-loop client: each agent sends its next turn only once it has the last one's answer."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import aiohttp
import msgspec

from router.lab.bench import client
from router.lab.bench.schedule import schedule_of
from router.lab.statistics import percentiles_s
from router.lab.workloads.agent_tasks import ClosedLoop, Step


class AgentFigures(msgspec.Struct):
    turns_per_s: float
    longest_wait_s: float  # for a whole turn, counting those that the end of the run cut short
    tasks: int  # that ended with every turn answered
    task_s: dict[str, float | None]
    batch_s: float | None = None  # the time to finish, if the run was a batch of rollouts


def sdk_turns(
    model: str, salt: str, timeout_s: float | None, keys: Sequence[str] = ()
) -> Callable[[Step], client.ScheduledRequest]:
    """Makes requests that say how long they will wait, as the official SDKs' do."""

    def request_for(step: Step) -> client.ScheduledRequest:
        (request,) = schedule_of([replace(step.request, at=0)], model, salt)
        request.headers = client.bearer(keys[step.agent % len(keys)] if keys else None)
        if timeout_s:
            request.headers["x-stainless-read-timeout"] = f"{timeout_s:g}"
        return request

    return request_for


async def play_agents(
    http: aiohttp.ClientSession,
    urls: Sequence[str],
    loop: ClosedLoop,
    request_for: Callable[[Step], client.ScheduledRequest],
    on_result: Callable[[client.Result], object] = lambda result: None,
) -> tuple[list[client.Result], AgentFigures]:
    """The turns that ended after the warm-up, and any that failed in it. Each picks a URL at random."""
    start, judged_from = time.monotonic(), loop.judged_from_s
    results: list[client.Result] = []
    tasks_s: list[float] = []
    waits_s = [0.0]

    async def agent(steps: Iterable[Step], deal: random.Random) -> None:
        task_began_at, has_failed = 0.0, False
        for step in steps:
            await asyncio.gather(*(agent(own, deal) for own in step.sub_agents))
            await asyncio.sleep(step.wait_s)
            at = time.monotonic() - start
            task_began_at = at if step.is_first else task_began_at
            try:
                (result,) = await client.play(
                    http, [deal.choice(urls)], [request_for(step)], on_result
                )
            finally:
                now = time.monotonic() - start
                waits_s.append(now - at)
            result.at = at
            if now >= judged_from or result.error:
                results.append(result)
            has_failed = bool(result.error) or (has_failed and not step.is_first)
            if now >= judged_from and step.is_last and not has_failed:
                tasks_s.append(now - task_began_at)

    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(None if loop.group else loop.seconds),
            asyncio.TaskGroup() as group,
        ):
            for number in range(loop.agents):
                group.create_task(agent(loop.steps(number), random.Random(number)))
    batch_s = time.monotonic() - start if loop.group else None
    rate = sum(not result.error for result in results) / (batch_s or loop.seconds - judged_from)
    return results, AgentFigures(rate, max(waits_s), len(tasks_s), percentiles_s(tasks_s), batch_s)
