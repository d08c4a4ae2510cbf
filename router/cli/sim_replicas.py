"""`warmroute sim-replicas`."""

from dataclasses import replace
from typing import Annotated

from typer import Option

from router.cli.options import one_of
from router.config.base import ConfigError

_LAST_PORT = 65_535


def sim_replicas(
    replicas: Annotated[int, Option(min=1, max=256)] = 2,
    port: Annotated[int, Option(min=1, help="The first replica's; the others follow it.")] = 8001,
    gpu: Annotated[str | None, Option(help="As in simulate. Default: a small engine.")] = None,
    cache_tokens: Annotated[int | None, Option(min=1024, help="Of each replica.")] = None,
    max_num_seqs: Annotated[int | None, Option(min=1, help="Running at once on each.")] = None,
) -> None:
    """Serve simulated vLLM replicas on fixed ports of 127.0.0.1, until Ctrl-C. Needs no GPU."""
    from router.lab.engine.profiles import PROFILES
    from router.lab.tools.demo import SPEC
    from router.lab.tools.sim_replicas import serve_replicas

    if port + replicas - 1 > _LAST_PORT:
        raise ConfigError(f"--port: the last replica's would be over {_LAST_PORT}")
    spec = PROFILES[one_of("--gpu", gpu, list(PROFILES))] if gpu else SPEC
    spec = replace(
        spec,
        cache_tokens=cache_tokens or spec.cache_tokens,
        max_num_seqs=max_num_seqs or spec.max_num_seqs,
    )
    serve_replicas(range(port, port + replicas), spec)
