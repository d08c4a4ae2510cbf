"""The settings for TLS, to callers and to replicas. docs/security.md explains them."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from router.config.base import Section


class TlsSettings(Section):
    cert_file: Path
    key_file: Path


class UpstreamTlsSettings(Section):
    ca_file: Path | None = None  # in place of the system's authorities
    server_name: str | None = None  # the name in the replicas' certificates, if not their host
    cert_file: Path | None = None
    key_file: Path | None = None

    @model_validator(mode="after")
    def _whole_identity(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("give both cert_file and key_file, or neither")
        return self
