"""Serves simulated replicas on loopback: `python -m router.lab.engine.fleet FOLDER PORT...`"""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import msgspec
import typer
import uvloop
from aiohttp import web

from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import find_tokenizer
from router.lab.engine.replica import SimReplica
from router.lab.engine.scheduler import EngineSpec
from router.prompt.encoder import Encoder


async def listen(app: web.Application, port: int = 0, host: str = "127.0.0.1") -> web.AppRunner:
    runner = web.AppRunner(
        app, handler_cancellation=True, access_log=None, keepalive_timeout=5, shutdown_timeout=0.05
    )
    await runner.setup()
    await web.TCPSite(runner, host, port, backlog=4096).start()
    return runner


async def _serve(tokenizer: Path, ports: list[int], spec: EngineSpec, host: str) -> None:
    encoder = Encoder(find_tokenizer(str(tokenizer), ModelSettings()))
    replicas = [SimReplica(spec, encoder, str(tokenizer)) for _ in ports]
    for replica, port in zip(replicas, ports, strict=True):
        await listen(replica.app(), port, host)
    stopping = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    await stopping.wait()
    # As vLLM does with --shutdown-timeout: new requests get 500 while running ones finish.
    for replica in replicas:
        replica.draining = True
    while any(rank.engine.has_work for replica in replicas for rank in replica.ranks):
        await asyncio.sleep(0.05)
    await asyncio.sleep(0.05)


def main(
    tokenizer: Path,
    ports: list[int],
    spec: Annotated[str, typer.Option(help="Engine constants, as JSON.")] = "{}",
    host: str = "127.0.0.1",
) -> None:
    uvloop.run(_serve(tokenizer, ports, msgspec.json.decode(spec, type=EngineSpec), host))


if __name__ == "__main__":
    typer.run(main)
