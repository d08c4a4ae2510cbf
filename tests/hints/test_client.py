import asyncio

import pytest

from router.config.settings import Settings
from router.hints.client import Address
from router.lab.processes import free_ports
from tests.rig.redis import RedisServer
from tests.rig.stack import until


@pytest.fixture(params=["redis", "redis+cluster"])
async def client(request, tmp_path):
    is_cluster = "cluster" in request.param
    options = ("--cluster-enabled", "yes", "--cluster-port", *free_ports(1))
    options += ("--cluster-announce-ip", "127.0.0.1")
    with RedisServer(tmp_path, *(options if is_cluster else ())) as server:
        if is_cluster:
            server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
            await until(lambda: server.client.cluster("info")["cluster_state"] == "ok")
        url = f"{request.param}://127.0.0.1:{server.port}"
        client = await Address(Settings.model_validate({"redis": url})).connect()
        yield client
        await client.aclose()


async def test_a_task_stops_at_whichever_turn_of_a_command_it_is_cancelled(client):
    async def read_for_a_while():
        for _ in range(50):
            await client.get("key")

    for turns in range(30):
        await client.get("key")
        reading = asyncio.create_task(read_for_a_while())
        for _ in range(turns):
            await asyncio.sleep(0)
        assert reading.cancel()
        await asyncio.wait([reading])
        assert reading.cancelled(), turns
