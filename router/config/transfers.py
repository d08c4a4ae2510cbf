"""Settings for moving KV between replicas. docs/transfers.md explains them."""

from typing import Annotated

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveFloat

from router.config.base import Section
from router.routing.splitting import SPLIT_ABOVE_TOKENS


def host_and_port(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError("write it as host:port")
    return text


HostAndPort = Annotated[str, AfterValidator(host_and_port)]


class TransferSettings(Section):
    split_above_tokens: NonNegativeInt = SPLIT_ABOVE_TOKENS
    lease_s: PositiveFloat = 5.0  # at most the prefillers' `kv_lease_duration`
    pulls: bool = False
    pull_port: Annotated[int, Field(ge=1, le=65535)] = 5710
    allow_client_params: bool = False
