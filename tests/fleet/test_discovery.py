import asyncio
import json
import socket

import pytest

from router.config.settings import ModelSettings
from router.fleet.discovery import dns
from router.fleet.tokenizers.files import TokenizerMissing, find_tokenizer
from router.routing.constraint import Constraint
from tests.rig.stack import chat, until
from tests.rig.vllm import MODEL


async def test_a_name_is_resolved_by_the_system(stack):
    replica = await stack.replica()
    router = await stack.router([], dns=[f"localhost:{replica.port}"])
    assert (await router.post(chat(1))).replica == replica.name


async def test_dns_follows_changes_and_keeps_the_fleet_through_an_outage(stack, monkeypatch):
    first = await stack.replica(step_s=0.02)
    await stack.replica(first.port, host="127.0.0.2")
    addresses, loop = ["127.0.0.1"], asyncio.get_running_loop()
    resolve = loop.getaddrinfo

    async def answer(host, port, **options):
        if host == "pool.invalid" and not addresses:
            raise socket.gaierror
        hosts = addresses if host == "pool.invalid" else [host]
        return [found for name in hosts for found in await resolve(name, port, **options)]

    monkeypatch.setattr(loop, "getaddrinfo", answer)
    monkeypatch.setattr(dns, "INTERVAL_S", 0.02)
    router = await stack.router([], dns=[f"pool.invalid:{first.port}"])
    addresses.append("127.0.0.2")
    await until(lambda: len(router.app.fleet.candidates(Constraint("simulated"))) == 2)
    addresses.clear()
    await asyncio.sleep(0.1)
    assert len(router.app.fleet.servers) == 2
    addresses.append("127.0.0.2")
    await until(lambda: list(router.app.fleet.servers) == [f"127.0.0.2:{first.port}"])


def test_a_separate_template_file_beats_the_configs(tmp_path):
    (tmp_path / "tokenizer.json").write_text("{}")
    named = [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": named, "bos_token": {"content": "<s>"}})
    )
    first = find_tokenizer(str(tmp_path), ModelSettings())
    assert (first.templates, first.variables) == (
        {"default": "a", "tool_use": "b"},
        {"bos_token": "<s>"},
    )
    (tmp_path / "chat_template.jinja").write_text("c")
    second = find_tokenizer(str(tmp_path), ModelSettings())
    assert second.templates == {"default": "c"} and second.scheme != first.scheme


def test_a_replicas_path_in_the_hub_cache_names_its_model(real_spec):
    snapshot = real_spec.path.split("/")[-2]
    root = f"/elsewhere/hub/models--{MODEL.replace('/', '--')}/snapshots/{snapshot}"
    assert find_tokenizer(root, ModelSettings()).scheme == real_spec.scheme
    with pytest.raises(TokenizerMissing, match="no folder here"):
        find_tokenizer("/models/llama", ModelSettings())
