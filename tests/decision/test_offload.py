"""Bodies that are too large or too slow for the event loop, and the helpers that read them."""

import asyncio
import io
import json
import resource
from dataclasses import replace

import pytest

from router.api.routes import ROUTES
from router.config.settings import LimitSettings
from router.decision import offload
from router.decision.buffers import BodyBuffer, BodyBuffers
from router.decision.helper import PARSING_BYTES, data_bytes
from router.decision.helper_queue import HelperQueue, conversation_keys
from router.decision.parsing import parse_body
from router.lab.engine.replica import MODEL
from router.lab.workloads.words import text_of
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import unlimited
from router.routing.job import Flow
from router.tenancy.directory import Caller
from router.tenancy.sealing import CacheSpace
from tests.rig.stack import CHAT, TENANTS, chat, key, until


@pytest.fixture
async def pool(monkeypatch):
    monkeypatch.setattr(offload, "_cores", lambda: 2)
    monkeypatch.setattr(offload, "_memory_limit", lambda: None)
    pool = offload.Offload(Encoders(), 131_072)
    yield pool
    await pool.close()


def read(pool, body, spec=None, tenant="", priority=0):
    buffer = BodyBuffer(BodyBuffers(LimitSettings()), tenant)
    buffer.add(json.dumps({**body, "model": "m"}).encode())
    caller = Caller(tenant, flow=Flow(hash(tenant), priority=priority))
    context = ROUTES[CHAT], caller, {"m": Model("m", "m", spec)}
    return asyncio.create_task(pool.in_helper(buffer, context))


def drain(queue, helper=0):
    taken = []
    while queue.has_work_for(helper):
        taken.append(queue.take(helper))
    return taken


async def test_a_very_long_prompt_is_read_off_the_loop_with_the_same_result(stack, monkeypatch):
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    (helper,) = router.app.decider.offload.helpers
    body = chat(text_of(1, 4096))
    await router.post(body, headers=key("acme"))
    assert helper.process is None
    reply = await router.post({**body, "padding": "x" * offload.INLINE_BYTES}, headers=key("acme"))
    assert helper.process and reply.predicted == reply.cached == 4096

    helper.process.kill()
    monkeypatch.setattr(offload, "INLINE_BYTES", 0)
    assert (await router.post(body, headers=key("acme"))).predicted == 4096
    assert (await router.post({**body, "model": 1}, headers=key("acme"))).status == 400


@pytest.mark.parametrize("text", [text_of(1, 90_000), "ab" * 200_000], ids=["words", "repeats"])
async def test_a_body_comes_back_from_a_helper_as_the_loop_would_have_sealed_it(pool, text):
    space = CacheSpace(b"secret", "tenant", "acme", 0, "", frozenset())
    context = ROUTES[CHAT], Caller("acme", space), {MODEL: Model(MODEL, MODEL)}
    for fields in (chat(text), {"priority": 1, **chat(text, text), "cache_salt": "a", "n": text}):
        buffer, raw = BodyBuffer(BodyBuffers(LimitSettings()), "acme"), json.dumps(fields).encode()
        for start in range(0, len(raw), 70_001):
            buffer.add(raw[start : start + 70_001])
        await pool.in_helper(buffer, context)
        expected = parse_body(raw, *context, Fingerprinter(Encoders(), 64), unlimited).body
        assert b"".join(buffer.chunks) == expected != raw


async def test_probes_and_other_requests_finish_while_a_costly_template_runs(
    stack, tmp_path, monkeypatch
):
    monkeypatch.setattr("router.decision.helper.RENDER_S", 2.0)
    loops = "{% for a in range(n or 0) %}{% for b in range(n) %}{% endfor %}{% endfor %}"
    (tmp_path / "t.jinja").write_text(loops + "{{ messages[0].content }}")
    router = await stack.router([await stack.replica()], chat_template=str(tmp_path / "t.jinja"))
    costly = asyncio.create_task(router.post(chat(1, chat_template_kwargs={"n": 99_999})))
    await until(lambda: router.app.decider.offload.helpers[0].process)
    assert (await router.admin("/healthz")).status == (await router.post(chat(2))).status == 200
    assert not costly.done()
    assert (await costly).status == 200
    assert await router.metric("fingerprint_fallbacks_total", cause="too_slow") == 1


async def test_a_body_of_countless_tiny_values_is_refused_before_it_exhausts_memory(
    stack, monkeypatch
):
    monkeypatch.setattr("router.decision.helper.PARSING_BYTES", 32 << 20)
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    body = b'{"messages":[' + b"[[]]," * 1_000_000 + b"[]]}"
    reply = await router.post(io.BytesIO(body), headers=key("acme"))
    assert reply.status == 413 and "too many parts" in reply.json["error"]["message"]
    assert (await router.post(chat(1), headers=key("acme"))).status == 200


async def test_a_high_priority_body_goes_before_a_hundred_that_wait(pool):
    low = [read(pool, chat(f"{n} " * 200_000), tenant="batch", priority=1) for n in range(100)]
    gone = low.pop(50)
    await asyncio.sleep(0)
    gone.cancel()
    await read(pool, chat("a " * 150_000), tenant="chat", priority=-1)
    # The other helper may have started first, and read a few.
    assert sum(task.done() for task in low) < 30
    parsed = await asyncio.gather(*low)
    assert len({each.prompt.chain[:8] for each in parsed}) == 99
    assert len(pool.helpers) == 2


async def test_the_pool_grows_only_where_memory_allows(pool):
    pool._memory_limit = 2 * PARSING_BYTES
    await asyncio.gather(*(read(pool, chat(n)) for n in range(4)))
    assert len(pool.helpers) == 1


async def test_a_helpers_memory_limit_follows_its_tokenizers(pool, real_spec, tmp_path):
    def used_and_free():
        pid = pool.helpers[0].process.pid
        return data_bytes(pid), resource.prlimit(pid, resource.RLIMIT_DATA)[0] - data_bytes(pid)

    await read(pool, chat(1))
    used_before, free_before = used_and_free()
    for n in range(4):
        (tmp_path / f"{n}.json").symlink_to(real_spec.path)
        parsed = await read(pool, chat(1), replace(real_spec, path=str(tmp_path / f"{n}.json")))
        assert parsed.prompt.exact
    used, free = used_and_free()
    assert used - used_before > 60 << 20
    assert free == pytest.approx(free_before, abs=20 << 20)


def test_all_bodies_of_a_higher_priority_go_first():
    queue = HelperQueue()
    for n, priority in enumerate([1] * 5 + [0] * 5 + [-1] * 5):
        queue.add(priority, Flow(str(priority), priority=priority), 1, [n])
    assert drain(queue) == [-1] * 5 + [0] * 5 + [1] * 5


def test_tenants_of_one_priority_get_bytes_read_by_their_weights():
    queue = HelperQueue()
    for n in range(60):
        queue.add("large", Flow("large"), 600, [n])
    for n in range(60):
        queue.add("small", Flow("small"), 300, [100 + n])
        queue.add("heavy", Flow("heavy", weight=3), 600, [200 + n])
    first = drain(queue)[:60]
    assert [first.count(name) for name in ("large", "small", "heavy")] == [10, 20, 30]


def test_a_conversation_stays_with_its_helper_until_that_has_a_backlog():
    history = [{"role": "user", "content": text_of(n, 400)} for n in range(400)]

    def turn(messages, **before):
        raw = json.dumps({**before, "messages": history[:messages]}).encode()
        chunks = [raw[start : start + 70_001] for start in range(0, len(raw), 70_001)]
        return conversation_keys("acme", chunks)

    queue = HelperQueue()
    queue.add("first", Flow(), 1, turn(100))
    assert drain(queue, helper=1) == ["first"]
    for messages in range(110, 400, 10):
        queue.add("later", Flow(), 1, turn(messages, seed=7 ** (messages // 10)))
        assert (drain(queue, helper=0), drain(queue, helper=1)) == ([], ["later"])

    for name in "abc":
        queue.add(name, Flow(), 1, turn(400))
    assert (drain(queue, helper=0), drain(queue, helper=1)) == (["a", "b"], ["c"])
    history.reverse()
    queue.add("another", Flow(), 1, turn(400))
    assert queue.has_work_for(0) and queue.has_work_for(1)
