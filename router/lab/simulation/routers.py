"""One simulated router: the real scheduler and hint code, with no sockets."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from router.fleet.cache_sizes import sizes_of
from router.fleet.metrics_page import EnginePage
from router.hints.format import Batch
from router.hints.outbox import Outbox
from router.hints.peers import Peers
from router.lab.engine.scheduler import BlockStore, Engine
from router.lab.simulation import baselines
from router.lab.simulation.setup import OUR_POLICIES, Setup
from router.routing.checkpoints import Checkpoints, Spacing
from router.routing.constraint import Constraint
from router.routing.placement import Lease, Placer
from router.routing.policies import PolicyName
from router.routing.replica import Replica
from router.routing.scheduler import QueueLimits, Scheduler
from router.routing.splitting import book_prefill, unarrived_tokens
from router.telemetry.metrics import Metrics


class SimRouter:
    def __init__(self, setup: Setup, engines: Mapping[str, Engine], pool: BlockStore) -> None:
        self._setup, self.has_changed = setup, False
        self.wanted_reports: dict[Replica, None] = {}
        # Each decoder's leases whose KV is with a prefiller, and the tokens that it had of each.
        self.awaited: dict[Replica, dict[Lease, int]] = {}
        shares = setup.routers > 1 and setup.hint_delay_s is not None
        self.outbox = Outbox(Metrics().hints) if shares else None
        self.placer = _placer(setup, engines, pool, self.outbox, self._note_change)
        self._set_replicas([_replica(setup, *named) for named in enumerate(engines)])
        self._prefillers = self.replicas[: setup.prefillers]
        limits = setup.limits if setup.policy in OUR_POLICIES else QueueLimits(max_requests=0)
        self.scheduler = Scheduler(self.placer, self, limits)
        self._peers = Peers(self.scheduler)

    def add_replica(self, name: str) -> None:
        self._set_replicas([*self.replicas, _replica(self._setup, len(self.replicas), name)])

    def remove_replica(self) -> None:
        self._set_replicas(self.replicas[:-1])

    def _set_replicas(self, replicas: list[Replica]) -> None:
        self.replicas, self._decoders = replicas, replicas[self._setup.prefillers :]
        self.awaited = {replica: self.awaited.get(replica, {}) for replica in self._decoders}
        self.placer.set_members(replicas)

    def candidates(self, constraint: Constraint) -> Sequence[Replica]:
        return self._decoders

    def may_return(self, constraint: Constraint) -> bool:
        return False

    def ask_for_report(self, replica: Replica) -> None:
        self.wanted_reports[replica] = None

    def hear(self, batch: Batch, now: float) -> None:
        self._peers.apply_hints(batch.hints, now)
        self._peers.apply_load(batch, {}, now)

    def split(self, lease: Lease, now: float) -> Lease | None:
        """The prefill leg, if the router's rule wants one."""
        if not self._prefillers:
            return None
        awaited, above = self.awaited[lease.replica], self._setup.split_above_tokens
        unarrived = unarrived_tokens(lease, awaited.items())
        own_tokens = lease.cached - unarrived
        prefill = book_prefill(self.placer, lease, self._prefillers, now, above, unarrived)
        if prefill:
            awaited[lease] = own_tokens
        return prefill

    def _note_change(self) -> None:
        self.has_changed = True


def _replica(setup: Setup, index: int, name: str) -> Replica:
    size = 1 << 60 if setup.policy in baselines.NEVER_EVICTS else setup.engine.cache_tokens
    offload_tokens = setup.engine.offload_tokens * (setup.tier_size != "ignored")
    shown = EnginePage(caching=setup.engine.caching, offloads=bool(offload_tokens))
    shown.cpu_tokens = offload_tokens if setup.tier_size == "reported" else None
    replica = Replica(name, is_prefiller=index < setup.prefillers)
    replica.resize(*sizes_of(shown, size))
    replica.block_tokens = block = setup.engine.block_tokens
    if setup.engine.layout and setup.policy in OUR_POLICIES:
        replica.checkpoints = Checkpoints(Spacing(block, block), block)
    return replica


def _placer(
    setup: Setup,
    engines: Mapping[str, Engine],
    pool: BlockStore,
    outbox: Outbox | None,
    on_change: Callable[[], None],
) -> Placer:
    grain = setup.engine.block_tokens
    if setup.policy == baselines.POOLED:
        return baselines.PooledPlacer(pool, grain, outbox)
    policy = cast(PolicyName, setup.policy if setup.policy in OUR_POLICIES else "least-load")
    placer = Placer(policy, setup.tuning, grain, outbox, on_change)
    if setup.policy in baselines.PEER_RULES:
        placer.policy = baselines.PeerPolicy(setup.policy, placer, engines, setup.seed)
    return placer
