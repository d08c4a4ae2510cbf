"""What routers tell each other of their lines, so that priorities and weights hold across them."""

from typing import Annotated

import msgspec

from router.routing.job import Flow, Wait
from router.routing.queue import BURST_TOKENS, FairQueue

_MOST_MODELS = 16

_Amount = Annotated[float, msgspec.Meta(ge=0, lt=1e18)]


class Waiting(msgspec.Struct, array_like=True):
    """The jobs of one model that wait for one reason."""

    reason: Wait
    model: str
    requests: _Amount
    tokens: _Amount  # of their prompts
    priority: int  # of the one that is next
    tenant: int  # its key
    lowest_class: int


class LineNews(msgspec.Struct, omit_defaults=True):
    waiting: list[Waiting] = []
    served: dict[int, _Amount] = {}  # each tenant's weighted tokens, if they have changed
    clock: _Amount = 0


class PeerLines:
    def __init__(self, queue: FairQueue) -> None:
        self._queue = queue
        self._by_router: dict[str, list[Waiting]] = {}
        self._waiting: dict[tuple[Wait, str], list[Waiting]] = {}

    def requests(self, key: tuple[Wait, str]) -> int:
        return sum(int(waiting.requests) for waiting in self._waiting.get(key, ()))

    def tokens(self, key: tuple[Wait, str]) -> int:
        return sum(int(waiting.tokens) for waiting in self._waiting.get(key, ()))

    def news(self) -> LineNews:
        queue, news = self._queue, LineNews()
        for key, flows in list(queue.flows.items())[:_MOST_MODELS]:
            first, lowest = min(flows, key=queue.rank), max(flow.priority for flow in flows)
            sizes = flows.total(), queue.prompt_tokens[key]
            news.waiting.append(Waiting(*key, *sizes, first.priority, first.key, lowest))
            queue.just_served.add(first.key)
        if queue.just_served:
            news.served = {tenant: queue.served[tenant] for tenant in queue.just_served}
            news.clock = queue.clock
            queue.just_served.clear()
        return news

    def hear(self, router: str, news: LineNews) -> None:
        """Empty news also stands for a router that has gone."""
        self._queue.catch_up(news.served, news.clock)
        if not (self._by_router.pop(router, None) or news.waiting):
            return
        if news.waiting:
            self._by_router[router] = news.waiting[:_MOST_MODELS]
        self._waiting = {}
        for waiting in (each for line in self._by_router.values() for each in line):
            self._waiting.setdefault((waiting.reason, waiting.model), []).append(waiting)

    def outrank(self, flow: Flow, reason: Wait, model: str) -> bool:
        """Whether a peer's next job is of a higher class, or of a tenant that is clearly behind."""
        served = self._queue.served
        return any(
            (peer.priority, served.get(peer.tenant, 0) + BURST_TOKENS) < self._queue.rank(flow)
            for peer in self._waiting.get((reason, model), ())
        )

    def have_lower_class(self, flow: Flow, reason: Wait, model: str) -> bool:
        return any(p.lowest_class > flow.priority for p in self._waiting.get((reason, model), ()))
