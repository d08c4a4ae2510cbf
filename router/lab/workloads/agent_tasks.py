"""What agents in a closed loop do: each sends a turn, thinks about the answer, and sends the next."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from router.config.base import ConfigError
from router.lab.workloads.generators import Part, Planned, Size

WARM_UP = 1 / 3  # the share of a run in which histories grow, and which is not judged

_RAMP = 1 / 15  # the share over which the agents start

Task = Callable[[random.Random], list[Planned]]  # makes the turns of one conversation


class Step(NamedTuple):
    agent: int
    wait_s: float  # before sending it
    request: Planned
    is_first: bool  # of its task
    is_last: bool


@dataclass(frozen=True)
class ClosedLoop:
    agents: int
    task: Task
    seconds: float = 1800
    think_s: float = 2.0  # the mean of a log-normal time, as most tools are quick and a few are not
    seed: int = 1

    def steps(self, agent: int) -> Iterator[Step]:
        """An agent starts a new task as soon as one ends, and tells nobody."""
        rng = random.Random(f"agent {agent} {self.seed}")
        wait_s = rng.uniform(0, _RAMP * self.seconds)
        while True:
            turns = self.task(rng)
            for number, request in enumerate(turns, 1):
                yield Step(agent, wait_s, request, number == 1, number == len(turns))
                wait_s = self.think_s * rng.lognormvariate(0, 1) / math.exp(0.5)


def coding_task(size: Size, turns: tuple[int, int] = (20, 60)) -> Task:
    """All tasks share an opening. At the default size it has 10,000 tokens, and a turn adds 1,500."""
    opening = Part("system", 1, size.prompt(1.25))

    def task(rng: random.Random) -> list[Planned]:
        history: tuple[Part, ...] = (opening,)
        user, planned = f"task{rng.getrandbits(48):x}", []
        for _ in range(rng.randint(*turns)):
            parts = (
                *history,
                Part("user", rng.getrandbits(48), size.prompt(rng.uniform(0.02, 0.305))),
            )
            planned.append(Planned(parts, size.output(rng, 4 / 3), user=user))
            history = (*parts, Part("assistant", rng.getrandbits(48), planned[-1].output_tokens))
        return planned

    return task


def recorded_task(trace: list[Planned]) -> Task:
    """Replays one user's requests. Text that only this user sent is made new for each replay."""
    by_user: defaultdict[tuple[str, str], list[Planned]] = defaultdict(list)
    for request in trace:
        by_user[request.tenant, request.user].append(request)
    conversations = list(by_user.values())
    if all(len(turns) == 1 for turns in conversations):
        raise ConfigError("--agents needs a trace with conversations: give their turns one `user`.")
    users = Counter(
        key for turns in conversations for key in {p.key for turn in turns for p in turn.parts}
    )

    def task(rng: random.Random) -> list[Planned]:
        replay, turns = rng.getrandbits(48), rng.choice(conversations)
        fresh = {
            part: part if users[part.key] > 1 else part._replace(key=hash((part.key, replay)))
            for part in {part for turn in turns for part in turn.parts}
        }
        return [
            replace(turn, parts=tuple(map(fresh.__getitem__, turn.parts)), user=f"task{replay:x}")
            for turn in turns
        ]

    return task
