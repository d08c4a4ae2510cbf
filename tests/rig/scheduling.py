"""A scheduler over replicas that have no engines, driven by hand."""

import random

from router.prompt.chain import STRIDE, Prompt, digest
from router.routing.engine_stats import EngineReport
from router.routing.job import Flow, Job
from router.routing.placement import Placer
from router.routing.policies import Tuning
from router.routing.replica import DEFAULT_CACHE_TOKENS, Replica
from router.routing.scheduler import QueueLimits, Scheduler


def prompt(*parts):
    """Each part is a seed and a number of tokens."""
    chain = b"".join(
        random.Random(str(parts[: n + 1])).randbytes(tokens // 8)
        for n, (_, tokens) in enumerate(parts)
    )
    return Prompt(chain, len(chain) // 8 * STRIDE + 1)


class Rig:
    def __init__(self, count=4, policy="warm", cache_tokens=DEFAULT_CACHE_TOKENS, **limits):
        self.replicas = [Replica(f"r{n}", cache_tokens) for n in range(count)]
        self.placer = Placer(policy, Tuning())
        self.placer.set_members(self.replicas)
        self.scheduler = Scheduler(self.placer, self, QueueLimits(**limits))
        self.outcomes, self.has_rivals, self.asked = [], "max_wait_s" in limits, set()

    def candidates(self, constraint):
        return self.replicas

    def may_return(self, constraint):
        return False

    def ask_for_report(self, replica):
        self.asked.add(replica)

    def place(self, *parts, **options):
        return self.scheduler.place(Job(prompt(*parts), **options), self.replicas, 0)

    def submit(self, label, job, now=0):
        if answer := self.scheduler.submit(job, now):
            self.outcomes.append((label, answer))
        job.deliver = lambda answer: self.outcomes.append((label, answer))
        return job

    def queue(self, label, tokens=4096, now=0, tenant="", **share):
        flow = Flow(digest(tenant), has_rivals=self.has_rivals, **share)
        return self.submit(label, Job(prompt((random.random(), tokens)), flow=flow), now)

    def serve(self, count, now=0):
        """The labels of the next jobs released, as each earlier one finishes."""
        before = len(self.outcomes)
        while len(self.outcomes) < before + count:
            self.outcomes[-1][1].close()
            self.scheduler.tick(now)
        return [label for label, _ in self.outcomes[before:]]

    def scrape(self, *reports, now=0, times=2):
        """Each replica's report, as its fields, or None if the scrape fails."""
        for _ in range(times):
            for replica, fields in zip(self.replicas, reports, strict=True):
                report = None if fields is None else EngineReport(**fields)
                self.scheduler.observe(replica, report, replica.booked, now)
