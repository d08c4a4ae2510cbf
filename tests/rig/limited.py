"""A decider with one tenant who has limits."""

from router.api.errors import ApiError
from tests.rig.decisions import Decisions
from tests.rig.stack import CHAT, SECRET, TENANTS, chat, key


class Limited(Decisions):
    """With one tenant, who has these limits."""

    def __init__(self, redis=None, **limits):
        super().__init__(
            tenants=[TENANTS[0] | limits],
            salt_secret=SECRET,
            canary={"trust_routes": [CHAT]},
            queue={"max_requests": 0},
            redis=redis,
        )
        self.set_servers(a=1)
        self.ledger = self.decider.limits.ledger

    async def ask(self, **fields):
        return await self.decide(chat("air", **fields), key("acme"))

    async def served(self, count, usage=None, **fields):
        """How many of that many requests are served, one after another."""
        served = 0
        for _ in range(count):
            try:
                decision = await self.ask(**fields)
            except ApiError as error:
                assert error.code == "rate_limit_exceeded"
            else:
                decision.body_parts()
                decision.saw_usage(usage)
                decision.settle()
                served += 1
        return served

    def used(self):
        window = self.ledger.window("acme", int(self.ledger.now()))
        return window.requests, window.tokens
