"""The figures and words behind the status page. test_status_page.py has the page itself."""

import asyncio
import re
import time

import pytest
import yaml
from aiohttp import web

from router.admin.status import words
from router.admin.status.archive import Archive
from router.admin.status.query import Query
from router.fleet.metrics_page import parse_metrics
from router.fleet.reuse import count_tokens, prompt_and_cached
from router.lab.workloads.words import text_of
from router.routing.policies import Reason
from router.telemetry.record import Record
from tests.rig import ROOT
from tests.rig.connectors import Cluster
from tests.rig.stack import CHAT, TENANTS, TOKEN, chat, key, open_stream, until
from tests.rig.status import advice, fifteen_tenants, found, named, one_over_its_limit, status

DEFAULTS = {"health": {"interval_s": 1}}
virtual_time = pytest.mark.virtual_time


async def started(stack, replicas, **config):
    """A router that has seen the counters that it will count from."""
    router = await stack.router(replicas, **DEFAULTS | config)
    await asyncio.sleep(3)
    return router


def rows(shown):
    return {row["name"]: row for group in shown["groups"] for row in group["replicas"]}


async def refuse(request):
    return web.Response(status=500)


@virtual_time
async def test_reuse_falls_to_nothing_once_prompts_stop_repeating(stack):
    replica = await stack.replica()
    router = await started(stack, [replica])
    cached = sum([(await router.post(chat(1))).cached for _ in range(60)])
    for n in range(20):
        await router.post(chat(100 + n))
        await asyncio.sleep(1)
    shown = await status(router)
    assert shown["now"]["token_reuse"] == rows(shown)[replica.name]["token_reuse"] == 0
    assert shown["now"]["seconds"] == pytest.approx(15, abs=1)
    assert shown["now"]["requests_per_s"] == pytest.approx(1, abs=0.1)
    assert (shown["lately"]["cached_tokens"], shown["lately"]["prompt_tokens"]) == (
        cached,
        80 * 208,
    )
    charted = [point for point in shown["history"]["token_reuse"] if point is not None]
    assert charted[0] > 0.85 and charted[-1] == 0
    assert (await router.admin("/fleet")).json["replicas"][0]["token_reuse"] > 0.6


@virtual_time
async def test_figures_leave_after_ten_minutes_and_requests_can_be_found_until_then(stack):
    router = await started(stack, [await stack.replica()], health={"interval_s": 20})
    for name in ("first", "second"):
        await router.post(chat(1), headers=named(name))
    await asyncio.sleep(590)
    assert len(await found(router, "q=first")) == 1
    assert (await status(router))["lately"]["cached_tokens"] == 192
    await asyncio.sleep(50)
    lately = (await status(router))["lately"]
    assert (lately["requests"], lately["cached_tokens"], lately["token_reuse"]) == (0, 0, None)
    assert await found(router, "q=first") == []


@virtual_time
async def test_the_fleets_figures_count_other_senders_and_the_routers_do_not(stack):
    replicas = await stack.replicas(2)
    router = await started(stack, replicas, policy="round-robin")
    for n in range(2):
        await router.post(chat(n))
        await stack.http.post(replicas[0].url + CHAT, json=chat(7))
    await asyncio.sleep(2)
    shown = await status(router)
    assert (shown["now"]["requests"], shown["now"]["cached_tokens"]) == (2, 192)
    assert [rows(shown)[replica.name]["share"] for replica in replicas] == [0.75, 0.25]

    replicas[0].metrics_fault = refuse
    await asyncio.sleep(2)
    shown = await status(router)
    assert shown["groups"][0]["requests_of"] == "router" and shown["unscraped"] == 1
    assert [rows(shown)[replica.name]["share"] for replica in replicas] == [0.5, 0.5]


@virtual_time
async def test_counts_from_before_the_router_and_its_own_probes_are_no_savings(stack):
    replica = await stack.replica(step_s=0.2)
    for _ in range(2):
        await stack.http.post(replica.url + CHAT, json=chat(1))
    router = await started(stack, [replica], tenants=TENANTS)
    await asyncio.sleep(10)
    assert (await router.admin("/fleet")).json["replicas"][0]["cached_tokens_by_source"][
        "gpu"
    ] > 999
    assert (await status(router))["lately"]["prompt_tokens"] == 0


@virtual_time
async def test_savings_outlast_a_restart_and_say_when_the_speed_is_assumed(stack):
    replica = await stack.replica(prefill_tokens_per_s=2000, kv_read_s_per_token=0)
    router = await started(stack, [replica])
    for _ in range(3):
        await router.post(chat(1))
    await asyncio.sleep(2)
    assert (await status(router))["savings"][0]["is_assumed"]
    await replica.stop()
    await stack.replica(replica.port, prefill_tokens_per_s=2000, kv_read_s_per_token=0)
    for _ in range(2):  # before the router has seen the new counters
        await stack.http.post(replica.url + CHAT, json=chat(99))
    await asyncio.sleep(2)
    for n in (*range(25), 1):
        await router.post(chat(n))
    await asyncio.sleep(2)
    (saved,) = (await status(router))["savings"]
    assert (saved["tokens"], saved["is_assumed"]) == (4 * 192, False)
    assert saved["seconds"] == pytest.approx(4 * 192 / 2000, rel=0.1)
    prompt, computed = [
        await router.metric(f"fleet_{n}_tokens_total") for n in ("prompt", "computed")
    ]
    assert prompt - computed == saved["tokens"]


@virtual_time
async def test_short_prefills_do_not_inflate_the_gpu_time_saved(stack):
    """Each takes 20 ms for its step and 21 ms for its tokens."""
    replica = await stack.replica(step_s=0.02, prefill_tokens_per_s=10_000, kv_read_s_per_token=0)
    router = await started(stack, [replica])
    for n in (*range(22), 1):
        await router.post(chat(n, max_tokens=3))
    await asyncio.sleep(2)
    assert (await status(router))["savings"][0]["tokens_per_s"] == pytest.approx(10_000, rel=0.05)


@virtual_time
async def test_a_metrics_page_without_the_counters_is_not_taken_for_no_hits(stack):
    async def bare(request):
        return web.Response(text="vllm:generation_tokens_total 1")

    replica = await stack.replica()
    replica.metrics_fault = bare
    router = await started(stack, [replica])
    for _ in range(2):
        await router.post(chat(1))
    shown = await status(router)
    assert (shown["unscraped"], rows(shown)[replica.name]["share"]) == (1, 1)
    assert shown["now"]["reported_reuse"] == pytest.approx(192 / 416, abs=1e-3)


@virtual_time
async def test_hits_in_the_cpu_tier_are_reuse(stack):
    replica = await stack.replica(cache_tokens=512, offload_tokens=8192)
    router = await started(stack, [replica])
    cached = [(await router.post(chat(n))).cached for n in (1, 2, 3, 4, 1)]
    await asyncio.sleep(2)
    shown = await status(router)
    assert shown["now"]["cached_by_source"] == {"cpu": cached[-1]} and cached[-1] > 0
    assert [tier["tokens"] for tier in rows(shown)[replica.name]["tiers"]] == [512, 8192]
    assert await router.metric("replica_cached_tokens_total", source="cpu") == cached[-1]


def test_a_prompt_that_a_decoder_is_handed_is_no_reuse():
    def counts(is_prefiller, **hits):
        lines = [
            f'vllm:prompt_tokens_cached_by_source_total{{source="{s}"}} {n}'
            for s, n in hits.items()
        ]
        page = parse_metrics("\n".join([*lines, "vllm:prefix_cache_queries_total 1000"]))
        return count_tokens(page.engines[0], is_prefiller=is_prefiller)

    both = counts(True, device=100) + counts(False, device=600, p2p=400)
    assert prompt_and_cached(both) == (1000, 100)


@virtual_time
async def test_a_split_shows_in_both_roles_and_in_the_requests_timeline(stack, tokenizer, encoder):
    cluster = Cluster(stack, tokenizer, encoder)
    prefiller, decoder = pair = [await cluster.replica(role) for role in ("prefill", "decode")]
    router = await cluster.router(pair)
    await router.post(chat(text_of(1, 600), stream=True))
    (story,) = await found(router, "")
    assert f"computed on {prefiller.name}" in story["why"]
    assert [step["text"] for step in story["timeline"][1:3]] == [
        f"Prefill on {prefiller.name}",
        f"Until the first token from {decoder.name}",
    ]
    groups = (await status(router))["groups"]
    assert [(group["role"], group["replicas"][0]["name"]) for group in groups] == [
        ("decode", decoder.name),
        ("prefill", prefiller.name),
    ]


@virtual_time
async def test_first_token_percentiles_are_those_of_the_requests(stack):
    async def answer(request):
        await asyncio.sleep((await request.json())["seed"] / 10)
        response = await open_stream(request)
        await response.write(TOKEN + b"data: [DONE]\n\n")
        return response

    replica = await stack.replica()
    router = await stack.router([replica], **DEFAULTS)
    replica.fault = answer
    await asyncio.gather(*(router.post(chat("a", stream=True, seed=n)) for n in range(1, 21)))
    now = (await status(router))["now"]
    shown = [now[f"first_token_p{p}_ms"] for p in (50, 90, 99)]
    assert shown == pytest.approx([1000, 1800, 2000], rel=0.011)


@virtual_time
@pytest.mark.parametrize(
    ("code", "fix"),
    [
        ((403, "route_not_isolated"), "`canary.trust_routes`"),
        ((404, "model_not_found"), "`aliases`"),
        ((503, "no_replica"), "`replicas`"),
    ],
)
async def test_refusals_show_at_once_after_many_successes(stack, code, fix):
    replica = await stack.replica()
    replica.ignores_salt_on = ["/v1/completions"]
    router = await stack.router([replica], tenants=TENANTS, **DEFAULTS)
    for _ in range(30):
        await router.post(chat("a"), headers=key("acme"))
    if code[0] == 503:
        await replica.stop()
    await asyncio.sleep(17)
    body = {"model": "other" if code[0] == 404 else "simulated", "prompt": "a"}
    route = "/v1/completions" if code[0] == 403 else CHAT
    await router.post(chat("a") | body, route, key("acme"))
    shown, newest = await status(router), (await found(router, ""))[0]
    assert shown["now"]["failed_share"] == 1 and shown["failures"] == [[*code, 1]]
    assert any("got {} {}".format(*code) in text and fix in text for text in advice(shown))
    assert (newest["status"], newest["error"]) == code and fix in newest["fix"]


@virtual_time
async def test_each_reason_for_getting_no_traffic_is_named(stack):
    good, closed, asleep, *down = replicas = await stack.replicas(5)
    closed.ignores_salt_on = [CHAT]
    router = await stack.router(replicas, tenants=TENANTS, **DEFAULTS)
    asleep.ranks[0].asleep = True
    for replica in down:
        await replica.stop()
    await asyncio.sleep(3)
    shown = await status(router)
    states = [(rows(shown)[r.name]["state"], rows(shown)[r.name]["level"]) for r in replicas[:4]]
    assert states == [("up", "good"), ("closed", "bad"), ("asleep", "warn"), ("down", "bad")]
    assert rows(shown)[closed.name]["notes"] == [
        f"Closed to tenants on {CHAT}: it gives cache hits across salts."
    ]
    said = advice(shown)
    assert len(said) == 3 and not any(good.name in text for text in said)
    assert f"{down[0].name}, {down[1].name} Down: cannot connect: connection refused." in said[1]


async def test_a_lost_redis_is_named_with_its_cause_and_never_its_password(stack, redis):
    redis.client.config_set("requirepass", "right-secret")
    url = redis.url.replace("//", "//:wrong-secret@")
    router = await stack.router([await stack.replica()], redis=url)
    (said,) = advice(await status(router))
    assert "Redis It is away (Authentication" in said and "`redis_password`" in said
    assert b"secret" not in (await router.admin("/status")).body


@virtual_time
async def test_a_request_is_found_by_its_id_with_its_attempts_in_order(stack):
    async def fail_slowly(request):
        await asyncio.sleep(0.5)
        return web.Response(status=500)

    first, second = await stack.replicas(2, step_s=0.1)
    router = await stack.router([first, second], policy="round-robin", **DEFAULTS)
    first.fault = fail_slowly
    replies = [await router.post(chat(n, stream=True, max_tokens=4)) for n in range(2)]
    first.fault = None
    await asyncio.gather(*(router.post(chat("a")) for _ in range(60)))
    stories = [(await found(router, f"q={r.headers['X-Request-Id']}"))[0] for r in replies]
    story = next(story for story in stories if story.get("attempts"))
    assert story["why"].startswith("This was attempt 2") and story["replica"] == second.name
    assert [(step["text"], round(step["ms"], -2)) for step in story["timeline"]] == [
        ("Read and routed", 0),
        (f"{first.name} failed with status 500", 500),
        (f"Until the first token from {second.name}", 100),
        ("Streaming", 300),
    ]
    assert rows(await status(router))[first.name]["failed_attempts"] >= 1


@virtual_time
async def test_a_request_is_found_while_it_runs_and_a_hang_up_is_no_error(stack):
    router = await stack.router([await stack.replica(step_s=1)], **DEFAULTS)
    body = chat(1, stream=True, max_tokens=99)
    async with stack.http.post(router.url + CHAT, json=body, headers=named("long")):
        await asyncio.sleep(3)
        (story,) = await found(router, "q=long")
        assert story["status"] is None and story["total_ms"] >= 3000
    await until(lambda: not router.app.decider.limits.in_flight)
    assert "hung up" in (await found(router, "q=long"))[0]["outcome"]
    now = (await status(router))["now"]
    assert (now["failed"], now["hung_up"]) == (0, 1)


async def test_a_failure_outlasts_a_flood_of_successes(stack, monkeypatch):
    monkeypatch.setattr("router.admin.status.page._ARCHIVE_BYTES", 100_000)
    router = await stack.router([await stack.replica()])
    await router.post(chat(1), headers=named("served"))
    await router.post(chat(1, model="other"), headers=named("refused"))
    flood = (Record(f"id{n}", time.monotonic(), status=200) for n in range(3000))
    router.app.reporter.unread.extend(flood)
    assert [len(await found(router, f"q={q}")) for q in ("served", "refused", "id2999")] == [
        0,
        1,
        1,
    ]
    assert [story["id"] for story in await found(router, "failed=1")] == ["refused"]


def test_the_archive_keeps_to_its_size_and_says_how_far_back_it_reaches():
    archive = Archive(50_000, 600, now=0)
    for second in range(1, 101):
        archive.add([Record(f"{second}-{n}", second, tenant="\udcff") for n in range(50)], second)
    kept = [record.started_at for batch in archive.search(Query(("\udcff",))) for record in batch]
    assert 40_000 < archive.bytes <= 50_000 and min(kept) == archive.whole_since + 1 > 50


async def test_no_prompt_key_salt_or_user_reaches_the_page(stack):
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    for model in ("simulated", "private-name"):
        body = chat("private words", cache_salt="private-salt", user="private-user", model=model)
        await router.post(body, headers=key("acme") | {"X-Warmroute-User": "private-user"})
    pages = b"".join([(await router.admin(path)).body for path in ("/status", "/requests")])
    assert b"acme" in pages and b"private" not in pages and b"acme-key" not in pages


@virtual_time
async def test_tenants_show_their_use_and_limits_with_the_busiest_first(stack):
    idle = [{"name": f"idle{n}", "api_keys": [f"idle{n}-key"]} for n in range(60)]
    limits = {"requests_per_minute": 3, "tokens_per_minute": 9000, "max_in_flight": 5}
    tenants = [*idle, TENANTS[0] | limits | {"priority": "low"}]
    router = await stack.router([await stack.replica()], tenants=tenants, **DEFAULTS)
    for _ in range(4):
        await router.post(chat(1, max_tokens=2), headers=key("acme"))
    shown = await status(router)
    acme = shown["tenants"][0]
    assert (len(shown["tenants"]), shown["tenant_count"], acme["priority"]) == (50, 61, "low")
    use = [acme[name] for name in ("requests", "failed", "prompt_tokens", "output_tokens")]
    assert use == [4, 1, 3 * 208, 6] and acme["token_reuse"] == pytest.approx(384 / 624, abs=1e-3)
    assert [(limit["used"], limit["most"]) for limit in acme["limits"]] == [
        (3, 3),
        (630, 9000),
        (0, 5),
    ]
    assert [t["name"] for t in (await status(router, "tenant=IDLE59"))["tenants"]] == ["idle59"]


@virtual_time
@pytest.mark.parametrize(
    ("limits", "limit"),
    [
        ({"requests_per_minute": 1, "tokens_per_minute": 9000}, "1 request a minute"),
        ({"requests_per_minute": 9, "tokens_per_minute": 300}, "300 tokens a minute"),
    ],
)
async def test_a_tenant_over_its_limit_is_named_with_that_limit_and_comes_first(
    stack, limits, limit
):
    tenants = fifteen_tenants(**limits)
    router = await stack.router([await stack.replica()], tenants=tenants, **DEFAULTS)
    assert await one_over_its_limit(router, each=3) == [200, 429]
    shown = await status(router)
    (said,) = advice(shown)
    assert "Tenant small 1 of its 2 requests" in said and f"its limit of {limit}." in said
    assert shown["tenants"][0]["name"] == "small"


@virtual_time
async def test_a_small_tenant_whose_every_request_fails_is_named(stack):
    router = await stack.router([await stack.replica()], tenants=TENANTS, **DEFAULTS)
    for _ in range(3):
        await router.post(chat("a", model="other"), headers=key("bolt"))
    await asyncio.gather(*(router.post(chat("a"), headers=key("acme")) for _ in range(40)))
    (said,) = advice(await status(router))
    assert "affects tenant bolt; route" in said and "Served here: simulated." in said


@virtual_time
async def test_a_scrape_of_the_api_port_is_no_alarm_and_a_wrong_base_url_is(stack):
    router = await stack.router([await stack.replica()], **DEFAULTS)
    assert (await router.get("/metrics?key=private")).status == 404
    shown = await status(router)
    assert (shown["now"]["failed"], shown["failures"], advice(shown)) == (0, [], [])
    assert [problem["subject"] for problem in shown["problems"]] == ["GET /metrics"]
    await router.post(chat(1), "/chat/completions")
    (said,) = advice(await status(router))
    assert "route POST /chat/completions" in said
    routes = [story["route"] for story in await found(router, "q=404")]
    assert routes == ["POST /chat/completions", "GET /metrics"]


@virtual_time
async def test_an_unknown_model_is_not_told_as_a_placement_with_retries(stack):
    router = await stack.router(await stack.replicas(4), **DEFAULTS)
    await router.post(chat(1, model="other"))
    (story,) = await found(router, "")
    assert not story.keys() & {"model", "replica", "reason", "attempts"}
    assert story["why"].startswith("The router asked 4 replicas")
    assert (await status(router))["reasons"] == []


def test_a_refused_connection_to_redis_is_said_plainly():
    cause = "ConnectionError: Error 111 connecting to db:1. Connect call failed ('10.0.0.1', 1)."
    assert words.explain_connection(cause) == "connection refused"


def test_every_reason_has_words():
    assert words.REASONS.keys() == set(Reason.__args__)


async def test_an_edit_that_is_not_in_force_is_named_without_its_keys(stack):
    replicas = await stack.replicas(2)
    router = await stack.router(replicas, tenants=TENANTS)
    config = yaml.safe_load(router.config_file.read_text())
    router.config_file.write_text(
        yaml.safe_dump(config | {"pool": "b", "drain": [replicas[0].name]})
    )
    await router.reload()
    shown = await status(router)
    assert "pool: only a restart can change this" in advice(shown)[0]
    assert (rows(shown)[replicas[0].name]["state"], shown["replicas_up"]) == ("drained", 1)

    router.config_file.write_text("tenants: [{name: a, api_keys: [private-key}]")
    await router.reload()
    said = advice(await status(router))[0]
    assert said.startswith("bad Config The last edit is not in force") and "private" not in said


@virtual_time
async def test_requests_for_a_model_at_zero_count_as_queued(stack):
    replica = await stack.replica()
    router = await stack.router([replica], queue={"wait_for_replica_s": 60}, **DEFAULTS)
    await replica.stop()
    await asyncio.sleep(3)
    waiting = asyncio.create_task(router.post(chat(1)))
    await asyncio.sleep(1)
    shown = await status(router)
    assert shown["queued"] == await router.metric("queue_requests") == 1
    assert await router.metric("queued_work_seconds") == 1
    assert any("`queue.wait_for_replica_s`" in text for text in advice(shown))
    assert (await waiting).status == 503


def test_every_error_in_the_manual_has_words():
    errors = (ROOT / "docs" / "api.md").read_text().partition("## Errors")[2]
    cells = re.findall(r"^\| [^|]+ \| (`[^|]+) \|", errors, re.MULTILINE)
    codes = set(re.findall(r"`([a-z_]+)`", " ".join(cells)))
    assert len(codes) > 20 and not codes - words.ERRORS.keys()


@virtual_time
async def test_a_fault_in_sampling_does_not_stop_the_router(stack, caplog):
    router = await stack.router([await stack.replica()], **DEFAULTS)
    router.app.reporter.unread.append(None)
    await asyncio.sleep(2)
    assert "missed a sample" in caplog.text and (await router.post(chat(1))).status == 200
    assert (await status(router))["now"]["requests"] == 1
