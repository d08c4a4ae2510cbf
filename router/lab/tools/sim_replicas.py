"""`warmroute sim-replicas`: something to route to, and to measure, on a machine with no GPU."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import uvloop

from router.config.base import ConfigError
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.engine.fleet import listen
from router.lab.engine.replica import MODEL, SimReplica
from router.lab.engine.scheduler import EngineSpec
from router.lab.processes import local_url
from router.lab.workloads.words import write_tokenizer
from router.prompt.encoder import Encoder


def serve_replicas(ports: Sequence[int], spec: EngineSpec) -> None:
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(_serve(str(write_tokenizer(Path(folder))), ports, spec))


async def _serve(tokenizer: str, ports: Sequence[int], spec: EngineSpec) -> None:
    encoder, stopping = Encoder(find_tokenizer(tokenizer, ModelSettings())), asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with contextlib.AsyncExitStack() as running:
        for port in ports:
            try:
                runner = await listen(SimReplica(spec, encoder, tokenizer).app(), port)
            except OSError as error:
                cause = os.strerror(error.errno) if error.errno else error
                raise ConfigError(f"--port: cannot listen on {port}: {cause}") from None
            running.push_async_callback(runner.cleanup)
        flags = " ".join(f"--replica {local_url(port)}" for port in ports)
        print(
            f"Serving the model `{MODEL}` until Ctrl-C, with {len(ports) * spec.cache_tokens:,} "
            f"tokens of cache in all. To route to it:\n\nwarmroute serve {flags}",
            flush=True,
        )
        await stopping.wait()
