"""The picker's ports: health, TLS, shutdown and gateways that go away."""

import asyncio
import re
import signal
import socket
import subprocess
import sys

import aiohttp
import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from router.config.base import ConfigError
from router.picker import server
from tests.release.surface import command
from tests.rig import ROOT, envoy
from tests.rig.stack import CHAT, TOKEN, chat, open_stream, until

PLAIN = {"port": 0, "tls": False}
STATUS = health_pb2.HealthCheckResponse


def certificate(folder, name):
    """Self-signed, so that it is its own authority."""
    files = folder / f"{name}.crt", folder / f"{name}.key"
    options = f"-x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -addext"
    request = ["openssl", "req", *options.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request, "-out", files[0], "-keyout", files[1]], check=True)
    return files


async def health(channel, service="readiness"):
    request = health_pb2.HealthCheckRequest(service=service)
    return (await health_pb2_grpc.HealthStub(channel).Check(request)).status


async def open_streams(router, replica, count, finish=None):
    async def one_token(request):
        await (stream := await open_stream(request)).write(TOKEN)
        await (finish or asyncio.Event()).wait()
        await stream.write(TOKEN)
        return stream

    replica.fault = one_token
    url = router.url + CHAT
    replies = [await router.http.post(url, json=chat(n, stream=True)) for n in range(count)]
    assert router.load()[0] == count
    return replies


async def test_health_follows_readiness_on_a_port_with_no_tls(stack):
    router = await stack.router([await stack.replica()], picker={"port": 0, "health_port": 0})
    async with grpc.aio.insecure_channel(f"127.0.0.1:{router.app.picker.health_port}") as channel:
        names = ("liveness", "readiness", "", "envoy.service.ext_proc.v3.ExternalProcessor")
        assert [await health(channel, name) for name in names] == [STATUS.SERVING] * 4
        with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
            await health(channel, "other")
        with pytest.raises(grpc.aio.AioRpcError, match="UNIMPLEMENTED"):
            await channel.stream_stream(f"/{names[3]}/Process")(iter([b""])).read()
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert (await watch.read()).status == STATUS.SERVING
        await router.app.drain()
        assert (await watch.read()).status == STATUS.NOT_SERVING
        assert await health(channel, "liveness") == STATUS.SERVING


async def test_the_operators_certificate_is_used_renewed_and_can_demand_the_gateways(
    stack, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(server, "_RELOAD_S", 0.02)
    (ours, our_key), (theirs, their_key) = (certificate(tmp_path, n) for n in ("picker", "gateway"))
    files = {"cert_file": str(ours), "key_file": str(our_key), "client_ca_file": str(theirs)}
    router = await stack.router([await stack.replica()], picker={"port": 0, **files})

    async def is_accepted(trusted, *identity):
        credentials = grpc.ssl_channel_credentials(trusted, *(f.read_bytes() for f in identity))
        address = f"127.0.0.1:{router.app.picker.port}"
        async with grpc.aio.secure_channel(address, credentials) as channel:
            try:
                return await health(channel) == STATUS.SERVING
            except grpc.aio.AioRpcError:
                return False

    first = ours.read_bytes()
    assert await is_accepted(first, their_key, theirs)
    assert not await is_accepted(first) and not await is_accepted(first, our_key, ours)
    ours.write_text("half written")
    await until(lambda: "keeping the last certificate" in caplog.text)
    assert await is_accepted(first, their_key, theirs)
    certificate(tmp_path, "picker")
    await until(lambda: is_accepted(ours.read_bytes(), their_key, theirs))


async def test_a_killed_gateways_requests_are_released(stack, own_envoy):
    replica = await stack.replica()
    router, process = own_envoy(await stack.router([replica], picker=PLAIN))
    replies = await open_streams(router, replica, 5)
    process.kill()
    await router.settled()
    assert await router.metric("requests_total", status="499") == len(replies)


async def test_a_gateway_that_vanishes_without_closing_has_its_requests_released(
    stack, own_envoy, monkeypatch
):
    for option in ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms"):
        monkeypatch.setitem(
            server._OPTIONS, f"grpc.{option}", server._OPTIONS[f"grpc.{option}"] // 10
        )
    replica = await stack.replica()
    router, process = own_envoy(await stack.router([replica], picker=PLAIN))
    replies = await open_streams(router, replica, 2)
    process.send_signal(signal.SIGSTOP)
    await router.settled()
    assert await router.metric("requests_total", status="499") == len(replies)


async def test_a_drain_lets_streams_finish_and_then_the_gateway_fails_closed(gateway):
    (replica,) = await gateway.replicas(1)
    router, finish = await gateway.router([replica]), asyncio.Event()
    (reply,) = await open_streams(router, replica, 1, finish)
    draining = asyncio.create_task(router.app.drain())

    async def is_refused():
        return (await router.get("/v1/models")).status == 500

    await until(is_refused)
    assert not draining.done()
    finish.set()
    assert await reply.read() == TOKEN * 2
    await draining


async def test_a_stream_that_outlasts_the_deadline_is_cut_and_recorded(gateway):
    (replica,) = await gateway.replicas(1)
    router = await gateway.router([replica], shutdown={"deadline_s": 0})
    (reply,) = await open_streams(router, replica, 1)
    await router.app.drain()
    await router.stop()
    assert len(router.app.reporter.recent) == 1 and router.load() == (0, 0, 0)
    with pytest.raises(aiohttp.ClientPayloadError):
        await reply.read()


async def test_a_gateway_that_would_not_take_a_new_body_is_refused(stack, own_envoy):
    replica = await stack.replica()
    router, _ = own_envoy(await stack.router([replica], picker=PLAIN), body_mode="NONE")
    reply = await router.post(chat(1))
    assert reply.status == 500 and b"FULL_DUPLEX_STREAMED" in reply.body and not replica.seen


async def test_the_example_configuration_of_envoy_works(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas, picker={"port": 0})
    text, (port,) = (ROOT / "docs" / "examples" / "envoy.yaml").read_text(), envoy.lasting_ports(1)
    ports = {
        8080: port,
        9002: router.app.picker.port,
        8001: replicas[0].port,
        8002: replicas[1].port,
    }
    text = re.sub(r"(?<=port_value: )\d+", lambda found: str(ports[int(found[0])]), text)
    with envoy.started(text, port) as running:
        router.url = running.url
        assert [(await router.post(chat(1))).cached for _ in range(3)] == [0, 192, 192]


async def test_a_port_in_use_is_named(stack):
    taken = stack.enter_context(socket.create_server(("127.0.0.1", 0), reuse_port=True))
    with pytest.raises(ConfigError, match=r"change picker\.port"):
        await stack.router([], picker={"port": taken.getsockname()[1]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("picker: {port: 8000}", "must differ"),
        ("picker: {port: 9002, cert_file: a}", "both cert_file and key_file"),
        ("picker: {port: 9002, cert_file: gone, key_file: gone}", "gone cannot be read"),
        ("picker: {port: 9002, cert_file: c.yaml, key_file: c.yaml}", "PEM certificate"),
        ("picker: {port: 9002, client_ca_file: c.yaml}", "client_ca_file: it must hold"),
        ("picker: {port: 9002}\nreplicas: [gpu1:8000]", "only IP addresses"),
    ],
)
def test_a_mistake_in_the_settings_is_named(text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        command("check-config", "c.yaml")


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "router.picker.server", None)
    with pytest.raises(ConfigError, match="its `picker` extra"):
        command("check-config", env={"WARMROUTE_PICKER__PORT": "9002"})
