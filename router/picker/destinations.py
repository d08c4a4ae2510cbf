"""Replicas as a gateway names them: the subset that it allows, those it is to try, and who served."""

import random
import time
from functools import lru_cache

from google.protobuf.struct_pb2 import Struct

from router.decision.decision import Decision
from router.fleet.fleet import Fleet
from router.fleet.server import Server
from router.picker.messages import Message, metadata_in
from router.routing.constraint import Subset
from router.routing.scheduler import Scheduler

DESTINATION = "x-gateway-destination-endpoint"
BALANCER = "envoy.lb"  # the namespace of that key in metadata

_LOOKS_FOR_FALLBACKS = 64


def address_of(server: Server) -> str:
    return f"{server.url.host_subcomponent}:{server.url.port}"


def subset_in(message: Message) -> Subset | None:
    hint = metadata_in(message, f"{BALANCER}.subset_hint")
    return _subset(hint) if hint else None


@lru_cache(maxsize=64)
def _subset(hint: bytes) -> Subset | None:
    value = Struct.FromString(hint).fields.get(f"{DESTINATION}-subset")
    if value is None:
        return None
    listed = [item.string_value for item in value.list_value.values]
    return frozenset(map(_host_and_port, listed or value.string_value.split(",")))


def _host_and_port(address: str) -> tuple[str, int | None]:
    host, _, port = address.strip().rpartition(":")
    return host.strip("[]"), int(port) if port.isdecimal() else None


def served_in(message: Message) -> str:
    """Empty if the gateway does not say."""
    fields = Struct.FromString(metadata_in(message, BALANCER)).fields
    return fields[f"{DESTINATION}-served"].string_value


class Destinations:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, attempts: int) -> None:
        self._fleet, self._scheduler, self._attempts = fleet, scheduler, attempts

    def to_try(self, decision: Decision) -> str:
        """The chosen server, then fallbacks that meet the same constraint. Those begin at a random
        place, so that a replica that has died does not leave all its requests to one other."""
        servers, rank = [decision.server], decision.lease.replica.rank
        candidates = self._fleet.candidates(decision.job.constraint)
        start = random.randrange(len(candidates) or 1)
        for step in range(min(len(candidates), _LOOKS_FOR_FALLBACKS)):
            if len(servers) == self._attempts:
                break
            replica = candidates[start - step]
            # Every attempt carries the same headers, and so the same rank.
            if replica.rank == rank and (server := self._fleet.server_of[replica]) not in servers:
                servers.append(server)
        return ",".join(map(address_of, servers))

    def follow(self, decision: Decision, served: str) -> bool:
        """Moves the load and the cached prompt to where the gateway has sent the request instead.
        False if that is no replica of ours."""
        decision.attempt_failed("the gateway fell back")
        rank = decision.lease.replica.rank
        for server in self._fleet.servers.values():
            if address_of(server) == served and server.replicas[0] in self._fleet.server_of:
                replicas = [r for r in server.replicas if r.rank == rank] or server.replicas
                decision.failures.append((decision.server, "the gateway falling back"))
                lease = self._scheduler.place(decision.job, replicas, time.monotonic())
                decision.take(lease, server)
                return True
        return False
