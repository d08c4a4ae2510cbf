"""Runs agents in a closed loop in virtual time, and says how much they get done."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from router.lab.simulation.arrivals import Scope, arrivals_of
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import Outcome, World
from router.lab.statistics import percentiles_ms, percentiles_s, reuse
from router.lab.workloads.agent_tasks import ClosedLoop, Step


@dataclass(slots=True)
class _Agent:
    steps: Iterator[Step]
    group: str
    parent: "_Agent | None" = None
    blocked: Step | None = None  # until its sub-agents have ended
    sub_agents: int = 0
    task_began_at: float = 0.0
    is_last_turn: bool = False


class AgentRun:
    def __init__(self, setup: Setup, judged_from: float, scope: Scope = "organisation") -> None:
        self.world = World(setup, self._ended)
        self.waiting: dict[Outcome, _Agent] = {}
        self.served: list[Outcome] = []
        self.tokens: list[tuple[int, int]] = []  # of each one's prompt, and cached
        self.reasons: Counter[str] = Counter()
        self.tasks_s: list[float] = []
        self.refused = 0
        self.longest_hold_s = 0.0
        self._sent, self._working, self._is_batch = count(), 0, False
        self._scope, self._judged_from = scope, judged_from

    def start(self, loop: ClosedLoop, group: str = "") -> None:
        self._is_batch = self.world.sends_rollouts = loop.group > 0
        for number in range(loop.agents):
            self.add(loop.steps(number), group)

    def add(self, steps: Iterator[Step], group: str = "") -> None:
        self._working += 1
        self._think(_Agent(steps, group))

    def _think(self, agent: _Agent) -> None:
        step = next(agent.steps, None)
        if step and step.sub_agents:
            agent.blocked, agent.sub_agents = step, len(step.sub_agents)
            for steps in step.sub_agents:
                self._think(_Agent(iter(steps), agent.group, agent))
        elif step:
            self.world.after(step.wait_s, self._send, agent, step)
        elif (parent := agent.parent) and parent.blocked:
            parent.sub_agents -= 1
            if not parent.sub_agents:
                self.world.after(parent.blocked.wait_s, self._send, parent, parent.blocked)
        else:
            self._working -= 1

    def _send(self, agent: _Agent, step: Step) -> None:
        world, request = self.world, step.request
        if step.is_first:
            agent.task_began_at = world.now
        agent.is_last_turn = step.is_last
        grain, batch = world.setup.engine.block_tokens, f"{next(self._sent)}/"
        outcome = Outcome(
            arrivals_of([request], grain, self._scope, batch)[0], world.now, agent.group
        )
        self.waiting[outcome] = agent
        world.send(outcome)

    def _ended(self, outcome: Outcome) -> bool:
        agent, now = self.waiting.pop(outcome), self.world.now
        self.longest_hold_s = max(self.longest_hold_s, outcome.held_s)
        if outcome.lease is None:
            self.refused += 1
        elif now >= self._judged_from:
            self.served.append(outcome)
            self.tokens.append((outcome.arrival.prompt.tokens, outcome.cached))
            self.reasons[outcome.lease.reason] += 1
            outcome.arrival.blocks.clear()  # a long run would not fit in memory
            if agent.is_last_turn:
                self.tasks_s.append(now - agent.task_began_at)
        self._think(agent)
        return self._working > 0 or not self._is_batch


def run_agents(setup: Setup, loop: ClosedLoop, scope: Scope = "organisation") -> dict[str, Any]:
    """Refusals and the longest hold are of the whole run; the rest is from after the warm-up."""
    run = AgentRun(setup, loop.judged_from_s, scope)
    run.start(loop)
    run.world.run_until(math.inf if loop.group else loop.seconds)
    seconds = run.world.now if loop.group else loop.seconds
    first_token_s = [outcome.first_token_s for outcome in run.served]
    still_held = [
        loop.seconds - o.at for o in run.waiting if o.job and o.job.waits_for == "no_room"
    ]
    return {
        "agents": loop.agents,
        "seconds": round(seconds, 1),
        **({"batch_s": round(seconds, 1)} if loop.group else {}),
        "requests": len(run.served),
        "turns_per_s": round(len(run.served) / (seconds - loop.judged_from_s), 3),
        "refused": run.refused,
        "token_reuse": reuse(run.tokens)[0],
        "first_token_ms": percentiles_ms(first_token_s),
        "longest_first_token_s": round(max(first_token_s, default=0), 1),
        "held_turns": sum(outcome.held_s > 0 for outcome in run.served),
        "longest_hold_s": round(max([run.longest_hold_s, *still_held]), 1),
        "tasks": len(run.tasks_s),
        "task_s": percentiles_s(run.tasks_s),
        "preemptions": sum(gpu.engine.preemptions for gpu in run.world.gpus.values()),
        "reasons": dict(run.reasons),
    }
