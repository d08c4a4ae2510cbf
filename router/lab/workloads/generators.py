"""Seeded workloads, shared by the demo, `bench`, `simulate` and the Locust users.

A prompt is a list of named parts, which become text for a server or block ids for the simulator.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import count, groupby, islice
from typing import Any, Literal, NamedTuple

from router.lab.workloads.words import text_of

Role = Literal["tools", "system", "user", "assistant"]


class Part(NamedTuple):
    role: Role
    key: int  # equal keys are equal text
    tokens: int


@dataclass(frozen=True, slots=True)
class Planned:
    parts: tuple[Part, ...]
    output_tokens: int
    tenant: str = ""
    user: str = ""
    at: float = 0.0
    model: str = ""  # these two are known only of recorded requests
    cached_tokens: int | None = None
    think_s: float | None = None  # the pause after this user's last answer
    parent: str = ""  # the user that started this one as a sub-agent, and waits for it

    @property
    def prompt_tokens(self) -> int:
        return sum(part.tokens for part in self.parts)

    def body(self) -> dict[str, Any]:
        """A streaming chat request whose output has a fixed length."""
        body: dict[str, Any] = {"messages": [], "max_tokens": self.output_tokens}
        for role, parts in groupby(self.parts, lambda part: part.role):
            text = " ".join(text_of(part.key, part.tokens) for part in parts)
            if role == "tools":
                function = {"name": "search", "description": text, "parameters": {"type": "object"}}
                body |= {
                    "tools": [{"type": "function", "function": function}],
                    "tool_choice": "none",
                }
            else:
                body["messages"].append({"role": role, "content": text})
        return body | {"temperature": 0, "ignore_eos": True}


@dataclass(frozen=True)
class Size:
    fleet_cache_tokens: int
    prompt_tokens: int = 8000  # a typical prompt; agents' grow to several times this
    output_tokens: int = 150
    working_set: float = 0.7  # live prefixes, as a share of the cache; one-off text comes on top

    def prompt(self, share: float) -> int:
        return max(1, round(share * self.prompt_tokens))

    def output(self, rng: random.Random, times: float = 1) -> int:
        return max(1, round(times * self.output_tokens * rng.uniform(0.5, 1.5)))

    @property
    def steady_requests(self) -> int:
        """A run so long that its first fifth fills the caches."""
        return max(4000, min(100_000, 13 * self.fleet_cache_tokens // self.prompt_tokens))

    def how_many(self, each: float) -> int:
        return max(2, round(self.working_set * self.fleet_cache_tokens / self.prompt(each)))


def _part(rng: random.Random, role: Role, tokens: int) -> Part:
    return Part(role, rng.getrandbits(48), tokens)


def documents(rng: random.Random, size: Size) -> Iterator[Planned]:
    """New questions about a fixed set of documents."""
    library = [_part(rng, "system", size.prompt(0.85)) for _ in range(size.how_many(0.85))]
    while True:
        parts = (rng.choice(library), _part(rng, "user", size.prompt(0.15)))
        yield Planned(parts, size.output(rng), user=f"user{rng.randrange(1000)}")


def _sessions(
    rng: random.Random,
    size: Size,
    openings: dict[str, tuple[Part, ...]],
    turns: tuple[int, int],
    turn_size: tuple[float, float],
) -> Iterator[Planned]:
    """Users take turns at random, and each starts again when done. Tenants' sizes follow Zipf."""
    mean_history = (sum(turn_size) / 2 + 0.03) * (sum(turns) / 4 + 0.5)
    weights = [1 / rank for rank in range(1, len(openings) + 1)]
    tenants = rng.choices(list(openings), weights, k=size.how_many(mean_history))

    def session(user: int, under_way: bool = False) -> Iterator[Planned]:
        length, history = rng.randint(*turns), openings[tenants[user]]
        # Were all to start together, histories would grow in step and load would come in waves.
        first = rng.randrange(length) if under_way else 0
        for turn in range(length):
            parts = (*history, _part(rng, "user", size.prompt(rng.uniform(*turn_size))))
            if turn >= first:
                yield Planned(parts, size.output(rng), tenants[user], f"user{user}")
            history = (*parts, _part(rng, "assistant", size.prompt(0.03)))

    sessions = [session(user, under_way=True) for user in range(len(tenants))]
    while True:
        for user in rng.sample(range(len(tenants)), len(tenants)):
            if (request := next(sessions[user], None)) is None:
                sessions[user] = session(user)
                request = next(sessions[user])
            yield request


def chat(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Multi-turn chats behind one short system prompt."""
    opening = (_part(rng, "system", size.prompt(0.1)),)
    return _sessions(rng, size, {"": opening}, (4, 12), (0.05, 0.3))


def agents(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Long sessions, behind each tenant's tools and long system prompt."""
    openings = {
        f"tenant{n}": (_part(rng, "tools", size.prompt(0.3)), _part(rng, "system", size.prompt(1)))
        for n in range(8)
    }
    return _sessions(rng, size, dict(openings), (4, 20), (0.03, 0.3))


def long_agents(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Coding agents behind one large opening: 25,000 to 115,000 tokens at the default size."""
    opening = (_part(rng, "tools", size.prompt(1)), _part(rng, "system", size.prompt(2.1)))
    answers = replace(size, output_tokens=2 * size.output_tokens)
    return _sessions(rng, answers, {"": opening}, (30, 60), (0.02, 0.29))


def tenants(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Chats of six tenants who all send the same system prompt, each under its own salt."""
    opening = (_part(rng, "system", size.prompt(0.5)),)
    return _sessions(rng, size, {f"tenant{n}": opening for n in range(6)}, (3, 9), (0.05, 0.2))


def hot(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Six requests in ten share one document; the rest share nothing."""
    shared = _part(rng, "system", size.prompt(0.95))
    for user in count():
        opening = shared if rng.random() < 0.6 else _part(rng, "system", shared.tokens)
        parts = (opening, _part(rng, "user", size.prompt(0.05)))
        yield Planned(parts, size.output(rng), user=f"user{user % 1000}")


def one_document(rng: random.Random, size: Size) -> Iterator[Planned]:
    """One document, short questions and long answers."""
    shared = _part(rng, "system", size.prompt(0.99))
    for user in count():
        parts = (shared, _part(rng, "user", size.prompt(0.01)))
        yield Planned(parts, size.output(rng, times=3), user=f"user{user % 1000}")


def unique(rng: random.Random, size: Size) -> Iterator[Planned]:
    """Nothing is ever reused."""
    while True:
        yield Planned((_part(rng, "user", size.prompt(rng.uniform(0.25, 1.75))),), size.output(rng))


WORKLOADS: dict[str, Callable[[random.Random, Size], Iterator[Planned]]] = {
    "documents": documents,
    "chat": chat,
    "agents": agents,
    "hot": hot,
    "one-document": one_document,
    "unique": unique,
    "tenants": tenants,
    "long-agents": long_agents,
}


def plan(workload: str, size: Size, requests: int, rate: float, seed: int) -> list[Planned]:
    """The workload's first requests, with Poisson arrivals."""
    arrivals, at, planned = random.Random(f"arrivals {seed}"), 0.0, []
    for request in islice(WORKLOADS[workload](random.Random(f"{workload} {seed}"), size), requests):
        at += arrivals.expovariate(1)
        planned.append(replace(request, at=at))
    return at_rate(planned, rate)


def rate_of(planned: list[Planned]) -> float:
    return len(planned) / planned[-1].at if planned[-1].at else float(len(planned))


def at_rate(planned: list[Planned], rate: float) -> list[Planned]:
    stretch = rate_of(planned) / rate
    return [replace(request, at=request.at * stretch) for request in planned]
