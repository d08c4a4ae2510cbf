import contextlib
import copy

import pytest

from tests.rig import envoy


class Gateway:
    """One Envoy serves all the tests, so each test's picker and replicas take the ports it knows."""

    def __init__(self, stack, url, ports):
        self.stack, self.url = stack, url
        self.picker_port, *self._replica_ports = ports

    async def replicas(self, count, **options):
        return [await self.stack.replica(port, **options) for port in self._replica_ports[:count]]

    async def router(self, replicas, **config):
        """Its `post` and `get` go through Envoy."""
        picker = {"port": self.picker_port, **config.pop("picker", {})}
        return through(await self.stack.router(replicas, picker=picker, **config), self.url)


def through(router, url):
    router = copy.copy(router)
    router.url = url
    return router


@pytest.fixture(scope="package")
def shared_envoy():
    ports = envoy.lasting_ports(4)
    picker, *replicas = (f"127.0.0.1:{port}" for port in ports)
    with envoy.gateway(picker, replicas, tls={}) as running:
        yield running.url, ports


@pytest.fixture
def gateway(stack, shared_envoy):
    return Gateway(stack, *shared_envoy)


@pytest.fixture
def own_envoy():
    """Starts another Envoy in front of a router. Gives the router as seen through it, and it."""
    with contextlib.ExitStack() as stack:

        def start(router, port=None, **options):
            replicas = [server.endpoint.url for server in router.app.fleet.servers.values()]
            picker = f"127.0.0.1:{port or router.app.picker.port}"
            running = stack.enter_context(envoy.gateway(picker, replicas, **options))
            return through(router, running.url), running.process

        yield start
