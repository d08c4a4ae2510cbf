"""`warmroute key`."""

import json
import secrets
from typing import Annotated

import typer

from router.config.base import ConfigError
from router.config.tenants import LONGEST_TENANT
from router.tenancy.roster import key_digest
from router.tenancy.tokens import is_tenant_name


def key(
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")] = "my-tenant",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Make an API key, and the config line that admits it."""
    if not is_tenant_name(tenant):
        raise ConfigError(f"A tenant's name has 1 to {LONGEST_TENANT} printable characters.")
    made = f"wr-{secrets.token_hex(24)}"
    digest = key_digest(made).hex()
    line = f"- {{name: {json.dumps(tenant, ensure_ascii=False)}, api_keys: [{{sha256: {digest}}}]}}"
    if as_json:
        print(json.dumps({"key": made, "sha256": digest, "config": line}))
    else:
        print(f"Give this key to the caller. It is stored nowhere.\n\n  {made}\n")
        print(f"Add this under `tenants:`. It holds only the key's hash.\n\n  {line}")
