"""Placement, seen from outside the router."""

import asyncio
from collections import Counter

from router.lab.workloads.words import text_of
from tests.rig.stack import chat, until

LONG = text_of("system", 2048)


async def test_chats_behind_one_long_system_prompt_spread_and_stay_put(stack):
    router = await stack.router(await stack.replicas(4, cache_tokens=200_000))
    homes = {n: set() for n in range(64)}
    for turn in range(5):
        for n in homes:
            homes[n].add(
                (await router.post(chat(LONG, *(100 * n + t for t in range(2 * turn + 1))))).replica
            )
    assert all(len(home) == 1 for home in homes.values())
    counts = Counter(home.pop() for home in homes.values())
    assert len(counts) == 4 and max(counts.values()) <= 32


async def test_one_prompt_under_50_salts_predicts_no_hit_and_spreads(stack):
    router = await stack.router(await stack.replicas(3))
    replies = [await router.post(chat(1, cache_salt=f"salt{n}")) for n in range(50)]
    assert {(reply.predicted, reply.cached) for reply in replies} == {(0, 0)}
    assert len({reply.replica for reply in replies}) == 3


async def test_a_block_said_twice_is_half_predicted(stack):
    router = await stack.router(await stack.replicas(2))
    block = list(range(256))
    await router.post({"prompt": block}, "/v1/completions")
    reply = await router.post({"prompt": block * 2}, "/v1/completions")
    assert reply.predicted == reply.cached == 256


async def test_200_requests_on_one_warm_prefix_put_all_replicas_to_work(stack):
    router = await stack.router(await stack.replicas(4, step_s=0.05))
    await router.post(chat(LONG, "air"))
    replies = await asyncio.gather(*(router.post(chat(LONG, n, max_tokens=10)) for n in range(200)))
    counts = Counter(reply.replica for reply in replies)
    assert len(counts) == 4 and min(counts.values()) >= 25


async def test_a_follow_up_stays_on_the_replica_that_is_still_answering(stack):
    router = await stack.router(await stack.replicas(8))
    async with stack.http.post(
        f"{router.url}/v1/chat/completions", json=chat(1, 2, stream=True, max_tokens=30_000)
    ) as first:
        follow_up = await router.post(chat(1, 2, 3, 4))
        assert (follow_up.replica, follow_up.reason) == (
            first.headers["X-Warmroute-Replica"],
            "warm",
        )


async def test_affinity_holds_when_only_the_billing_line_changes(stack):
    router = await stack.router(await stack.replicas(4))
    replies = [
        await router.post(chat(f"x-anthropic-billing-header: cch={n};\n{LONG}", 1))
        for n in range(3)
    ]
    assert len({reply.replica for reply in replies}) == 1
    assert replies[-1].predicted > 2048


async def test_no_hit_is_predicted_past_an_image_that_differs(stack):
    router = await stack.router(await stack.replicas(2))

    async def predicted(image):
        body = chat(text_of(1, 256), "")
        body["messages"][1]["content"] = [
            {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:1/{image}"}},
            {"type": "text", "text": text_of(2, 512)},
        ]
        return (await router.post(body)).predicted

    assert await predicted("a.png") == 0
    assert await predicted("b.png") == 256
    assert await predicted("a.png") >= 768


async def test_predicted_hits_fall_when_a_replica_restarts(stack):
    replica = await stack.replica()
    router = await stack.router([replica])
    await router.post(chat(1))
    assert (await router.post(chat(1))).predicted == 192
    await replica.stop()
    await until(lambda: router.state(replica) == "down")
    await stack.replica(replica.port)
    await until(lambda: router.state(replica) == "up")
    assert (await router.post(chat(1))).predicted == 0


async def test_predicted_hits_fall_when_the_cache_overflows(stack):
    router = await stack.router([await stack.replica(cache_tokens=2048)])
    for n in range(20):
        await router.post(chat(n))
    recent, old = await router.post(chat(19)), await router.post(chat(0))
    assert (recent.predicted, recent.cached) == (192, 192)
    assert (old.predicted, old.cached) == (0, 0)


async def test_each_data_parallel_rank_is_a_replica(stack):
    server = await stack.replica(engines=2)
    router = await stack.router([server])
    first = [await router.post(chat(n)) for n in range(30)]
    again = [await router.post(chat(n)) for n in range(30)]
    assert {reply.replica for reply in first} == {f"{server.name}#0", f"{server.name}#1"}
    assert [seen[1]["X-data-parallel-rank"] for seen in server.seen[:30]] == [
        r.replica[-1] for r in first
    ]
    assert all(reply.cached >= 192 for reply in again)
    assert await router.metric("replica_cache_tokens", replica=f"{server.name}#1") == 65_536
    assert (await router.post(chat(1), headers={"X-data-parallel-rank": "1"})).replica[-1] == "1"


async def test_a_missing_tokenizer_warns_once_keeps_affinity_and_is_retried(
    stack, tmp_path, tokenizer, caplog
):
    router = await stack.router(await stack.replicas(4, root=str(tmp_path / "late"), model="alias"))
    replies = [await router.post(chat(1, 2, model="alias")) for _ in range(3)]
    assert len({reply.replica for reply in replies}) == 1 and replies[-1].predicted > 0
    assert await router.metric("fingerprint_fallbacks_total", cause="no_tokenizer") == 3
    assert caplog.text.count("not fingerprinted by tokens") == 1
    (tmp_path / "late").symlink_to(tokenizer)
    await until(lambda: router.metric("tokenizer_loaded", model="alias"))


async def test_a_failing_template_falls_back_to_bytes(stack, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ raise_exception(messages[0].content) }}")
    router = await stack.router(await stack.replicas(4), chat_template=str(tmp_path / "t.jinja"))
    first, second = await router.post(chat(1)), await router.post(chat(1))
    assert (second.status, second.replica, second.reason) == (200, first.replica, "warm")
    assert await router.metric("fingerprint_fallbacks_total", cause="template_failed") == 2
