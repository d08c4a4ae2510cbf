"""Passwords and ACL users, as the docs and the chart set them up."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml
from redis import AuthenticationError, Redis, RedisError

from router.lab.processes import child, free_ports
from tests.rig import ROOT
from tests.rig.programs import program
from tests.rig.redis import RedisServer
from tests.rig.stack import chat, until

ACL = re.search(r"`(~warmroute:\*[^`]+)`", (ROOT / "docs" / "redis.md").read_text())[1]
USER = f"user router on >pw {' '.join(ACL.split())}\n"


async def passes_hints_on(stack, **config):
    replicas = [await stack.replica()]
    first = await stack.router(replicas, **config)
    assert await first.metric("redis_up") == 1
    await first.post(chat(1))
    await until(lambda: first.metric("hints_total", kind="sent"))
    second = await stack.router(replicas, **config)
    return (await second.post(chat(1))).predicted > 0


async def test_the_documented_acl_allows_a_database_number(stack, tmp_path):
    with RedisServer(tmp_path, config=USER) as server:
        assert await passes_hints_on(stack, redis=f"redis://router:pw@127.0.0.1:{server.port}/3")


async def test_the_documented_acl_is_enough_under_cluster(stack, tmp_path):
    options = ("--cluster-enabled", "yes", "--cluster-port", *free_ports(1))
    options += ("--cluster-announce-ip", "127.0.0.1")
    with RedisServer(tmp_path, *options, config=USER) as server:
        server.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
        await until(lambda: server.client.cluster("info")["cluster_state"] == "ok")
        url = f"redis+cluster://router:pw@127.0.0.1:{server.port}"
        assert await passes_hints_on(stack, redis=url)


async def test_a_secret_that_ends_in_a_newline_opens_the_charts_redis(stack, tmp_path):
    values = ("--set", "image.repository=router,vllm.service=vllm", "-s", "templates/redis.yaml")
    command = [program("helm"), "template", ROOT / "helm" / "warmroute", *values]
    objects = yaml.safe_load_all(subprocess.check_output(command))
    deployment = next(found for found in objects if found["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (port,) = free_ports(1)
    command = [*container["command"], *container["args"], "--bind", "127.0.0.1", "--port", port]
    path = f"{Path(program('redis-server')).parent}:{os.environ['PATH']}"
    with child(command, {"REDIS_PASSWORD": "pw\n", "PATH": path}):
        client = Redis("127.0.0.1", port, protocol=2)
        with pytest.raises(AuthenticationError):
            await until(lambda: answers(client))
        url = f"redis://127.0.0.1:{port}/\n"
        assert await passes_hints_on(stack, redis=url, redis_password="pw\n")


def answers(client):
    try:
        return client.ping()
    except AuthenticationError:
        raise
    except RedisError:
        return False
