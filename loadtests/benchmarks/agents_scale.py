"""What the hold costs a router in CPU and memory, with no network and no engine."""

import gc
import heapq
import random
import time
import tracemalloc
from itertools import count

import typer

from router.lab.statistics import percentile
from router.prompt.chain import STRIDE, WIDTH, Prompt
from router.routing.bookings import MAX_CONVERSATIONS, Bookings
from router.routing.dispatch import Dispatcher, QueueLimits
from router.routing.hold import TICK_S, Hold, Turn
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.queue import Job
from router.routing.replica import Replica

TINY = ["--replicas 2 --conversations 200 --seconds 3"]

CACHE_TOKENS = 460_800
OPENING = random.Random(0).randbytes(10_000 // STRIDE * WIDTH)
AGENTS_EACH = 16  # of 45,000 tokens of their own, so ten fit
TURN_S, THINK_S = 3.0, 2.0


def job_of(number: int, tokens: int) -> Job:
    chain = OPENING + random.Random(number).randbytes(tokens // STRIDE * WIDTH)
    return Job(Prompt(chain, len(chain) // WIDTH * STRIDE, True, number + 1, 10_100))


class Router:
    def __init__(self, replicas: int) -> None:
        self.replicas = [Replica(f"replica{n}", CACHE_TOKENS) for n in range(replicas)]
        placer = Placer("warm", Tuning())
        placer.set_members(self.replicas)
        self.dispatcher = Dispatcher(placer, QueueLimits(), lambda constraint: self.replicas)
        self.hold = Hold(Bookings("router", STRIDE), self.dispatcher.candidates, 4096)


def times(replicas: int, seconds: float) -> None:
    router, order = Router(replicas), count()
    hold, rng = router.hold, random.Random(1)
    jobs = [job_of(number, 45_000) for number in range(AGENTS_EACH * replicas)]
    events: list[tuple[float, int, Job | Turn | None]] = [(0, next(order), None)]
    events += [(rng.uniform(0, TURN_S + THINK_S), next(order), job) for job in jobs]
    heapq.heapify(events)
    decisions, holds, ticks, now = [], [], [], 0.0

    def place(turn: Turn) -> None:
        hold.placed(turn, router.dispatcher.place(turn.job, router.replicas, now))
        heapq.heappush(events, (now + TURN_S, next(order), turn))

    resumed: list[Turn] = []
    while now < seconds:
        now, _, event = heapq.heappop(events)
        began = time.thread_time()
        if event is None:
            hold.release(now)
            ticks.append(time.thread_time() - began)
            heapq.heappush(events, (now + TICK_S, next(order), None))
            while resumed:
                place(resumed.pop())
        elif isinstance(event, Job):
            turn = hold.arrive(Job(event.prompt), now, longest_s=10)
            holds.append(time.thread_time() - began)
            assert turn
            turn.resume = lambda turn=turn: resumed.append(turn)
            if not turn.is_held:
                place(turn)
            decisions.append(time.thread_time() - began)
        elif event.lease:
            event.lease.close(now=now)
            hold.ended(event, now)
            heapq.heappush(events, (now + rng.expovariate(1 / THINK_S), next(order), event.job))
    late, holds = decisions[len(decisions) * 3 // 4 :], holds[len(holds) * 3 // 4 :]
    p50, p99 = (1e6 * (percentile(late, percent) or 0) for percent in (50, 99))
    print(f"{replicas} replicas, {len(jobs):,} agents, and {len(hold.held):,} held at the end")
    print(
        f"A decision: {p50:.0f} us at p50, {p99:.0f} at p99. Longest tick: {1e3 * max(ticks):.1f} ms"
    )
    print(f"The hold's own choice, at p50: {1e6 * (percentile(holds, 50) or 0):.0f} us")


def memory(replicas: int, conversations: int) -> None:
    """As many as fit have a place, and the rest are only remembered."""
    tracemalloc.start()
    router = Router(replicas)
    bookings, before = router.hold.bookings, tracemalloc.get_traced_memory()[0]
    for number in range(conversations):
        has_place = number >= conversations - 10 * replicas
        job = job_of(number, 45_000 if has_place else 1000)
        conversation, _ = bookings.begin_turn(job, 0, number / conversations)
        if has_place:
            conversation.placed_at = 0
            bookings.book(conversation, bookings.room(router.replicas[number % replicas]))
        bookings.end_turn(conversation, 0, number / conversations)
    megabytes = (tracemalloc.get_traced_memory()[0] - before) / 1e6
    tracemalloc.stop()
    print(f"{len(bookings.conversations):,} conversations: {megabytes:.0f} MB")


def main(replicas: int = 512, conversations: int = MAX_CONVERSATIONS, seconds: float = 24) -> None:
    gc.disable()  # a collection would be charged to whichever step it fell in
    times(replicas, seconds)
    memory(replicas, conversations)


if __name__ == "__main__":
    typer.run(main)
