import asyncio
import json
import re
import signal
import urllib.request

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from router.lab import processes
from router.lab.engine.scheduler import EngineSpec
from router.lab.traces.reading import read_trace
from router.lab.workloads.words import text_of
from router.telemetry import metrics, reporter
from router.telemetry.record import Record
from router.telemetry.reporter import DRIFT_WINDOW
from tests.rig import ROOT
from tests.rig.stack import CHAT, MODEL, TENANTS, chat, key


async def test_predicted_and_actual_reuse_are_exported_side_by_side(stack):
    router = await stack.router(await stack.replicas(2))
    for stream in (False, True):
        await router.post(
            chat(text_of(1, 210), stream=stream, stream_options={"include_usage": True})
        )
    tokens = [
        await router.metric("checked_tokens_total", kind=kind) for kind in ("predicted", "actual")
    ]
    kinds = ("all", "predicted_hit", "actual_hit", "within_stride", "miscounted")
    assert tokens == [192, 208]
    assert [await router.metric("checked_requests_total", kind=kind) for kind in kinds] == [
        2,
        1,
        1,
        2,
        0,
    ]
    assert await router.metric("requests_total", route=CHAT, status="200", reason="warm") == 1
    assert [
        await router.metric(f"{name}_seconds_count") for name in ("first_token", "routing")
    ] == [1, 2]


@pytest.mark.parametrize("is_wrong", [True, False])
async def test_a_wrong_template_is_reported_once(stack, tmp_path, caplog, monkeypatch, is_wrong):
    monkeypatch.setattr(reporter, "DRIFT_WINDOW", 5)
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    router = await stack.router(
        [await stack.replica()], chat_template=str(tmp_path / "t.jinja") if is_wrong else None
    )
    for n in range(15):
        await router.post(chat(0, n))
    assert (
        caplog.text.count("Check that --tokenizer")
        == await router.metric("prediction_drift")
        == is_wrong
    )


def test_tenant_labels_are_bounded():
    exported = metrics.Metrics()
    for n in range(1000):
        exported.observe(Record("id", 0, tenant=f"t{n}"))
    assert len(exported.tenant_requests) == metrics.MAX_TENANT_LABELS + 1


async def test_every_metric_is_in_the_docs(stack, redis):
    router = await stack.router([await stack.replica()], redis=redis.url, tenants=TENANTS)
    names = re.findall(
        r"# TYPE warmroute_(?!process)(\w+)", (await router.admin("/metrics")).body.decode()
    )
    docs = (ROOT / "docs" / "monitoring.md").read_text()
    assert len(names) > 30 and [name for name in names if f"`{name}`" not in docs] == []


async def test_a_span_joins_the_callers_trace_and_parents_the_replicas(stack):
    spans = []

    async def collect(request):
        spans.extend(
            ExportTraceServiceRequest.FromString(await request.read())
            .resource_spans[0]
            .scope_spans[0]
            .spans
        )
        return web.Response()

    collector = web.Application()
    collector.router.add_post("/v1/traces", collect)
    replica = await stack.replica()
    router = await stack.router(
        [replica], otlp_endpoint=await stack.serve(collector), tenants=TENANTS
    )
    await router.post(
        chat(1), headers={"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", **key("acme")}
    )
    await router.stop()
    (span,) = spans
    assert (span.name, span.parent_span_id.hex()) == (CHAT, "b" * 16)
    assert replica.seen[-1][1].getall("traceparent") == [f"00-{'a' * 32}-{span.span_id.hex()}-01"]


async def test_a_recorded_trace_keeps_shared_prefixes_and_can_be_simulated(
    stack, tmp_path, warmroute
):
    router = await stack.router([await stack.replica()], record_trace=str(tmp_path / "trace"))
    for question in range(3):
        await router.post(chat(text_of(0, 1100), question, max_tokens=5))
    await router.stop()
    planned = read_trace(tmp_path / "trace")
    assert [len({r.parts[n].key for r in planned}) for n in (0, 16, 17)] == [1, 1, 3]
    assert {request.output_tokens for request in planned} == {5}
    result = await asyncio.to_thread(
        warmroute, "simulate", "--trace", tmp_path / "trace", "--replicas", 1, "--json"
    )
    assert json.loads(result.stdout)["token_reuse"] == pytest.approx(
        2 * 1104 / (3 * 1311), abs=0.01
    )


async def test_a_recorded_trace_has_each_conversations_pauses(stack, tmp_path):
    router = await stack.router([await stack.replica()], record_trace=str(tmp_path / "trace"))
    system = {"role": "system", "content": text_of(0, 600)}
    histories = {name: [system] for name in "ab"}
    for turn, pause_s in enumerate((0, 0.3)):
        await asyncio.sleep(pause_s)
        for name, history in histories.items():
            history.append({"role": "user", "content": text_of((name, turn), 10)})
            await router.post({"model": MODEL, "messages": history, "max_tokens": 2})
            history.append({"role": "assistant", "content": "one two"})
    await router.stop()
    a, b, next_a, next_b = read_trace(tmp_path / "trace")
    assert a.user == next_a.user != b.user == next_b.user
    assert a.think_s is b.think_s is None
    assert 0.3 <= next_a.think_s <= next_a.at - a.at


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_server_logs_a_line_a_request_and_finishes_its_stream_on_sigterm(
    tokenizer, tmp_path, log_format
):
    flags = ("--log-level", "info", "--log-format", log_format)
    with (
        (tmp_path / "log").open("wb") as log,
        processes.sim_replicas(tokenizer, processes.free_ports(1), EngineSpec()) as replica,
        processes.router(replica.urls, *flags, log=log) as router,
    ):
        body = json.dumps(chat("marmalade", stream=True, max_tokens=100)).encode()
        with urllib.request.urlopen(
            urllib.request.Request(router.url + CHAT, body, {"X-Request-Id": "mine"})
        ) as reply:
            router.process.send_signal(signal.SIGTERM)
            assert reply.read().endswith(b"[DONE]\n\n")
        assert router.process.wait(30) == 0
    lines = (tmp_path / "log").read_text().splitlines()
    (line,) = [line for line in lines if "mine" in line]
    fields = json.loads(line) if log_format == "json" else dict(re.findall(r"(\w+)=(\S+)", line))
    assert (str(fields["status"]), fields["reason"]) == ("200", "ring") and "marmalade" not in str(
        lines
    )


async def test_a_malformed_request_line_is_not_logged(tokenizer, tmp_path):
    with (
        (tmp_path / "log").open("wb") as log,
        processes.sim_replicas(tokenizer, processes.free_ports(1), EngineSpec()) as replica,
        processes.router(replica.urls, "--log-level", "debug", log=log) as router,
    ):
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", int(router.url.rpartition(":")[2])
        )
        writer.write(b"GET / HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer hunter2\x00\r\n\r\n")
        assert b" 400 " in await reader.readline()
        writer.close()
    assert "hunter2" not in (tmp_path / "log").read_text()


async def test_a_prediction_is_a_share_of_our_own_count_of_tokens(stack, caplog):
    reporter = (await stack.router(await stack.replicas(1))).app.decider.reporter
    for _ in range(DRIFT_WINDOW):
        counts = {"tokens": 1000, "predicted": 900, "reported_tokens": 10, "cached": 0}
        reporter.finished(Record("id", 0, exact=True, **counts))
    assert "predicted token reuse is 90% and actual 0%" in caplog.text
