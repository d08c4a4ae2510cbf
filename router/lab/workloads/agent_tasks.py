"""What agents in a closed loop do: each sends a turn, thinks about the answer, and sends the next."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import NamedTuple

from router.config.base import ConfigError
from router.lab.workloads.generators import Part, Planned, Size

WARM_UP = 1 / 3  # the share of a run in which histories grow, and which is not judged

_RAMP = 1 / 15  # the share over which the agents start

# Of the pauses in recorded coding sessions, 1 in 10 is over 100 s. These give that, and a median of 8.
_LEAST_PAUSE_S, _PAUSE_MEDIAN_S, _PAUSE_SIGMA, _LONGEST_PAUSE_S = 3.5, 4.5, 2.4, 300

# Makes the turns of one conversation, in order, with those of any sub-agents among them.
Task = Callable[[random.Random], list[Planned]]


class Step(NamedTuple):
    agent: int
    wait_s: float  # before sending it
    request: Planned
    is_first: bool  # of its task
    is_last: bool
    sub_agents: Sequence[Sequence["Step"]] = ()  # they run together, and end before the wait begins


@dataclass(frozen=True)
class ClosedLoop:
    agents: int
    task: Task
    seconds: float = 1800
    think_s: float = 2.0  # the mean pause, where a task does not give its own
    seed: int = 1
    # Above 0, it is one batch of rollouts: all agents start at once, each does one task, and so many
    # of them begin with the same prompt.
    group: int = 0

    @property
    def judged_from_s(self) -> float:
        return 0 if self.group else WARM_UP * self.seconds

    def steps(self, agent: int) -> Iterator[Step]:
        """An agent starts a new task as soon as one ends, and tells nobody."""
        rng = random.Random(f"agent {agent} {self.seed}")
        wait_s = 0 if self.group else rng.uniform(0, _RAMP * self.seconds)
        for turns in [self._rollout(agent, rng)] if self.group else map(self.task, repeat(rng)):
            sub_agents: defaultdict[str, list[Step]] = defaultdict(list)
            is_first = True
            for number, request in enumerate(turns, 1):
                if request.think_s is not None and not is_first:
                    wait_s = request.think_s
                if request.parent and number < len(turns):
                    sub_agents[request.user].append(Step(agent, wait_s, request, False, False))
                else:
                    helpers = [sub_agents.pop(user) for user in list(sub_agents)]
                    yield Step(agent, wait_s, request, is_first, number == len(turns), helpers)
                    is_first = False
                # Log-normal, as most tools are quick and a few are not.
                wait_s = self.think_s * rng.lognormvariate(0, 1) / math.exp(0.5)

    def _rollout(self, agent: int, rng: random.Random) -> list[Planned]:
        shared = self.task(random.Random(f"group {agent // self.group} {self.seed}"))[0].parts
        turns = self.task(rng)
        own = turns[0].parts
        return [
            replace(turn, parts=shared + turn.parts[len(own) :])
            if turn.parts[: len(own)] == own
            else turn
            for turn in turns
        ]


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


def paced_task(size: Size, turns: tuple[int, int] = (20, 60), pace: float = 1) -> Task:
    """`coding_task`, with pauses like those of recorded coding sessions, times `pace`."""
    quick = coding_task(size, turns)

    def pause_s(rng: random.Random) -> float:
        spread_s = _PAUSE_MEDIAN_S * rng.lognormvariate(0, _PAUSE_SIGMA)
        return pace * min(_LEAST_PAUSE_S + spread_s, _LONGEST_PAUSE_S)

    return lambda rng: [replace(turn, think_s=pause_s(rng)) for turn in quick(rng)]


AGENT_KINDS: dict[str, Callable[[Size], Task]] = {"quick": coding_task, "paced": paced_task}


def recorded_task(trace: list[Planned]) -> Task:
    """Replays one user's requests, and its sub-agents'. Text that only this user sent is made new for each replay."""
    by_user: defaultdict[tuple[str, str], list[Planned]] = defaultdict(list)
    for request in trace:
        by_user[request.tenant, request.parent or request.user].append(request)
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
            replace(
                turn,
                parts=tuple(map(fresh.__getitem__, turn.parts)),
                user=f"{turn.user}/{replay:x}",
                parent=turn.parent and f"{turn.parent}/{replay:x}",
            )
            for turn in turns
        ]

    return task
