"""The fleet and the routers of one simulation."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from router.decision.patience import LONGEST_S
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.engine.scheduler import EngineSpec
from router.lab.simulation import baselines
from router.routing.policies import PolicyName, Tuning
from router.routing.scheduler import QueueLimits
from router.routing.splitting import SPLIT_ABOVE_TOKENS

OUR_POLICIES = get_args(PolicyName)
POLICIES = (*OUR_POLICIES, *baselines.PEER_RULES, baselines.POOLED)


@dataclass(frozen=True)
class Setup:
    replicas: int = 8
    policy: str = "warm"
    prefillers: int = 0  # of the replicas; the rest then decode
    split_above_tokens: int = SPLIT_ABOVE_TOKENS
    engine: EngineSpec = field(default_factory=lambda: replace(DEFAULT_ENGINE, block_tokens=512))
    tuning: Tuning = field(default_factory=Tuning)
    limits: QueueLimits = field(default_factory=QueueLimits)
    longest_hold_s: float = LONGEST_S  # 0 turns the hold off
    routers: int = 1
    hint_delay_s: float | None = 0.02  # None if the routers share nothing
    speeds: tuple[float, ...] = (1.0,)  # dealt to the replicas in turn, for a mixed fleet
    tier_size: Literal["reported", "assumed", "ignored"] = "reported"  # what routers know of it
    # The weight and priority of each tenant that does not have the defaults.
    tenants: Mapping[str, tuple[float, int]] = field(default_factory=dict, hash=False)
    deals_by_tenant: bool = False  # or else each request goes to a router at random
    seed: int = 1
