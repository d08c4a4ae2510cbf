"""The settings of the endpoint picker. docs/gateway.md explains each."""

import re
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from router.config.base import Port, Section, as_list


def _path_prefix(text: str) -> str:
    if not re.fullmatch(r"(/[^/?#\s]+)+/?", text):
        raise ValueError("write it as the start of a path, as in /team-a/my-model")
    return text.removesuffix("/")


class PickerSettings(Section):
    port: Port | None = None  # the picker is off without one
    health_port: Port | None = None  # never has TLS, which the kubelet's gRPC probes lack
    tls: bool = True
    cert_file: Path | None = None  # a self-signed certificate is made if there is none
    key_file: Path | None = None
    client_ca_file: Path | None = None
    path_prefixes: Annotated[
        list[Annotated[str, AfterValidator(_path_prefix)]], BeforeValidator(as_list)
    ] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("give both cert_file and key_file, or neither")
        if not self.tls and (self.cert_file or self.client_ca_file):
            raise ValueError("certificates need `tls: true`")
        if self.port is None and self.health_port is not None:
            raise ValueError("set `port` too, which turns the picker on")
        return self
