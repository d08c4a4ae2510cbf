"""TLS to callers and to replicas."""

import asyncio
import ssl
from pathlib import Path

import anthropic
import openai
import pytest
from aiohttp import web

from router import tls
from tests.rig.certificates import Authority
from tests.rig.sdks import APIS, Sdks
from tests.rig.stack import TENANTS, chat, until


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(tls, "POLL_S", 0.02)


async def over_tls(stack, replica, authority, callers=None):
    """The replica's address, with a certificate for vllm.internal."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=callers and callers.file)
    context.verify_mode = ssl.CERT_REQUIRED if callers else ssl.CERT_NONE
    context.load_cert_chain(*authority.issue("vllm", "DNS:vllm.internal").values())
    await web.TCPSite(replica._runner, "127.0.0.1", 0, ssl_context=context).start()
    return f"https://127.0.0.1:{replica._runner.addresses[-1][1]}"


async def test_the_sdks_work_through_our_tls_to_a_replica_with_a_private_authority(stack, tmp_path):
    ours, theirs = Authority(tmp_path), Authority(tmp_path, "theirs")
    url = await over_tls(stack, await stack.replica(), theirs, callers=ours)
    identity = ours.issue("router", "IP:127.0.0.1")
    upstream = {"ca_file": theirs.file, "server_name": "vllm.internal", **identity}
    router = await stack.router([url], tenants=TENANTS, tls=identity, upstream_tls=upstream)
    sdks = Sdks(stack, router.url.replace("http", "https"), trust=ours.trust())
    for api in APIS:
        assert await sdks.call(api)
        assert len([event async for event in await sdks.call(api, tokens=50, stream=True)]) > 50
    strangers = Sdks(stack, router.url.replace("http", "https"), "wrong", trust=ours.trust())
    with pytest.raises(anthropic.AuthenticationError):
        await strangers.call("messages", "air " * 2_000_000)
    with pytest.raises(openai.APIConnectionError):
        await Sdks(stack, router.url).call("chat")


@pytest.mark.parametrize(("trusts", "name"), [(False, "vllm.internal"), (True, "other")])
async def test_a_replica_that_is_not_who_it_should_be_gets_nothing(stack, tmp_path, trusts, name):
    replica, theirs = await stack.replica(), Authority(tmp_path, "theirs")
    upstream = {"ca_file": (theirs if trusts else Authority(tmp_path)).file, "server_name": name}
    router = await stack.router(
        [await over_tls(stack, replica, theirs)], False, upstream_tls=upstream
    )
    (server,) = router.app.fleet.servers.values()
    await until(lambda: "its certificate is refused" in server.problem)
    assert (await router.post(chat(1))).status == 503 and not replica.seen


async def test_renewed_files_are_used_without_a_restart_and_half_written_ones_are_not(
    stack, tmp_path, caplog
):
    async def shown():
        _, writer = await asyncio.open_connection(
            "127.0.0.1", router.app.port, ssl=authority.trust()
        )
        serial = writer.get_extra_info("peercert")["serialNumber"]
        writer.close()
        return serial

    async def is_renewed():
        return await shown() != first

    authority, theirs = Authority(tmp_path), Authority(tmp_path, "theirs")
    (trusted := tmp_path / "trusted.crt").write_text(Path(authority.file).read_text())
    identity = authority.issue("router", "IP:127.0.0.1")
    upstream = {"ca_file": str(trusted), "server_name": "vllm.internal"}
    url = await over_tls(stack, await stack.replica(), theirs)
    router = await stack.router([url], False, tls=identity, upstream_tls=upstream)
    first = await shown()
    Path(identity["key_file"]).write_text("half written")
    await until(lambda: "keeping the last certificate" in caplog.text)
    assert await shown() == first and router.app.why_unready()
    authority.issue("router", "IP:127.0.0.1")
    trusted.write_text(Path(theirs.file).read_text())
    await until(is_renewed)
    await until(lambda: not router.app.why_unready())
    assert await Sdks(stack, f"https://127.0.0.1:{router.app.port}", trust=authority.trust()).call(
        "chat"
    )
