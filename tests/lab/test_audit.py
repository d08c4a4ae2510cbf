import asyncio
import itertools
import json

import pytest

from router.lab.tools.audit import Finding, Party, RouteAudit, Source, Target, by_salt, overall
from tests.release.surface import command
from tests.rig.connectors import Cluster
from tests.rig.leaky import Engine
from tests.rig.stack import CHAT, TENANTS

EMBED = "/v1/embeddings"


async def audit(stack, url, **options):
    target = Target(url, "simulated", Party("acme-key"), Party("acme-key"), Party("bolt-key"))
    return await RouteAudit(stack.http, target, CHAT, trials=18, **options).run()


@pytest.mark.slow
async def test_audit_repeats_itself_until_a_balancer_cannot_hide_the_leak(stack):
    router = await stack.router(await stack.replicas(5), policy="round-robin")
    finding = await audit(stack, router.url)
    assert (finding.verdict, finding.evidence) == ("LEAK", "counter") and finding.leaks > 12


async def test_audit_times_replies_where_there_is_no_counter(stack):
    replica = await stack.replica(prefill_tokens_per_s=5000)
    replica.reports_cached_tokens = False
    finding = await audit(stack, replica.url, words=400)
    assert (finding.verdict, finding.evidence) == ("LEAK", "timing")


@pytest.mark.parametrize(
    ("fast_guesses", "later_hit", "verdict"),
    [(12, False, "ISOLATED"), (32, False, "LEAK"), (12, True, "LEAK")],
    ids=["luck", "a leak that only the clock shows", "a hit in the second look"],
)
async def test_audit_believes_the_clock_only_if_fresh_guesses_are_faster_too(
    stack, monkeypatch, fast_guesses, later_hit, verdict
):
    target = by_salt((await stack.replica()).url, "simulated", None)
    guess, numbers = RouteAudit._guess, itertools.count()

    async def with_set_times(self, sender, guesser, *rest):
        right, wrong, again = await guess(self, sender, guesser, *rest)
        if guesser is target.colleague:
            return right, wrong, again
        number = next(numbers)
        seconds = 0.9 if number < fast_guesses or number % 2 else 1.2
        right = right._replace(seconds=seconds, hit=later_hit and number == 20)
        return right, wrong._replace(seconds=1), again

    monkeypatch.setattr(RouteAudit, "_guess", with_set_times)
    finding = await RouteAudit(stack.http, target, CHAT, trials=12, words=64).run()
    assert (finding.verdict, finding.timing_p < 0.001) == (verdict, fast_guesses > 12)


@pytest.mark.slow
async def test_audit_bounds_the_leak_rate_and_checks_replicas_directly(stack, warmroute):
    good, old = await stack.replicas(2)
    old.ignores_salt_on = [CHAT]
    router = await stack.router([good], tenants=TENANTS)
    options = ("audit", router.url, "--key-a", "acme-key", "--key-b", "bolt-key", "--route", CHAT)
    printed = (await asyncio.to_thread(warmroute, *options)).stdout
    assert "Verdict: ISOLATED" in printed and "9.5%" in printed and "acme-key" not in printed
    assert (
        "Verdict: LEAK"
        in (await asyncio.to_thread(warmroute, *options, "--replica", old.url, expect=1)).stdout
    )


async def test_the_table_shows_a_route_that_could_not_be_tested_beside_one_that_was(stack):
    engine = await Engine(routes=(CHAT,)).start(stack)
    options = ("--by-salt", "--route", CHAT, "--route", EMBED, "--trials", 12)
    result = await asyncio.to_thread(command, "audit", engine.url, *options)
    printed = " ".join(result.stdout.split())
    assert f"{CHAT} ISOLATED" in printed and f"{EMBED} NOT OFFERED" in printed
    assert result.exit_code == 0


def test_an_audit_that_tested_nothing_is_no_pass():
    assert overall([Finding("url", CHAT, "CLOSED", "")]) == "INCONCLUSIVE"


@pytest.mark.parametrize(
    ("engine", "verdict"),
    [
        ({"store": "salted"}, "ISOLATED"),
        ({"store": "unsalted"}, "LEAK"),
        ({"store": "unsalted", "context": 400}, "LEAK"),
    ],
)
async def test_audit_sees_through_a_kv_store(stack, engine, verdict):
    target = by_salt((await Engine(**engine).start(stack)).url, "simulated", None)
    assert (await RouteAudit(stack.http, target, CHAT, trials=12).run()).verdict == verdict


async def test_audit_sees_a_store_that_saves_too_slowly_for_a_trial(stack):
    engine = await Engine(store="unsalted", store_delay_s=10).start(stack)
    # Each request takes a second by this clock, and a trial's guess is at most two behind.
    engine.clock = lambda: len(engine.bodies)
    finding = await RouteAudit(stack.http, by_salt(engine.url, "simulated", None), CHAT).run()
    assert (finding.verdict, finding.leaks) == ("LEAK", 0)


async def test_audit_passes_an_old_version_only_behind_a_router_that_closes_its_gaps(
    stack, tokenizer
):
    engine = await Engine("0.14.0").start(stack)
    router = await stack.router([engine], tenants=TENANTS, tokenizer=str(tokenizer))
    assert (await audit(stack, router.url, version=(0, 14))).verdict == "ISOLATED"
    options = ("audit", engine.url, "--by-salt", "--route", CHAT, "--trials", 12, "--json")
    result = await asyncio.to_thread(command, *options)
    assert result.exit_code == 3 and "does not isolate beam search" in result.stdout


async def test_audit_tests_every_model_or_names_it_as_skipped(stack, tokenizer):
    embedder = Engine(model="embedder", routes=(EMBED,), counts_on=(EMBED,), store="unsalted")
    fleet = [await stack.replica(adapters=["tuned"]), await embedder.start(stack)]
    router = await stack.router(fleet, tokenizer=str(tokenizer))
    options = ("--by-salt", "--route", CHAT, "--route", EMBED, "--trials", 12, "--json")
    report = json.loads((await asyncio.to_thread(command, "audit", router.url, *options)).stdout)
    verdicts = {(found["model"], found["route"]): found["verdict"] for found in report["routes"]}
    assert (verdicts["simulated", CHAT], verdicts["embedder", EMBED]) == ("ISOLATED", "LEAK")
    assert report["skipped"] == ["tuned"]


@pytest.mark.virtual_time
@pytest.mark.parametrize("leaks", [False, True])
async def test_audit_finds_a_leak_that_only_a_pull_shows(stack, tokenizer, encoder, leaks):
    cluster = Cluster(stack, tokenizer, encoder)
    holder, receiver = await cluster.replica(), await cluster.replica()
    holder.transfers_ignore_salt = leaks
    target = by_salt(receiver.url, "simulated", None, Source(holder.url, holder.name))
    finding = await RouteAudit(stack.http, target, CHAT, trials=12, words=64).run()
    assert finding.verdict == ("LEAK" if leaks else "ISOLATED")


@pytest.mark.virtual_time
async def test_audit_finds_a_leak_in_a_prefiller_or_says_that_it_is_none(stack, tokenizer, encoder):
    cluster = Cluster(stack, tokenizer, encoder)
    prefiller, decoder = await cluster.replica(), await cluster.replica()
    target = by_salt(decoder.url, "simulated", None, Source(prefiller.url))
    audit = RouteAudit(stack.http, target, CHAT, trials=12, words=64)
    assert (await audit.run()).verdict == "ISOLATED"
    prefiller.transfers_ignore_salt = True
    assert (await audit.run()).verdict == "LEAK"
    prefiller.has_connector = False
    assert "needs NixlConnector" in (await audit.run()).reason


@pytest.mark.virtual_time
async def test_audit_can_push_its_secrets_out_of_the_gpu_cache(stack):
    """With no tier under the GPU, nothing is then left to hit."""
    for offload_tokens, verdict in ((0, "INCONCLUSIVE"), (50_000, "ISOLATED")):
        replica = await stack.replica(cache_tokens=2048, offload_tokens=offload_tokens)
        target = by_salt(replica.url, "simulated", None)
        audit = RouteAudit(stack.http, target, CHAT, 12, 64, fleet_size=1, evict_tokens=2048)
        finding = await audit.run()
        assert finding.verdict == verdict
        assert ("--evict-tokens" in finding.reason) is (not offload_tokens)


async def test_the_command_checks_each_source_against_a_replica(
    stack, tokenizer, encoder, warmroute
):
    cluster = Cluster(stack, tokenizer, encoder)
    source, replica = await cluster.replica(), await cluster.replica()
    source.transfers_ignore_salt = True
    options = ("audit", replica.url, "--by-salt", "--route", CHAT, "--trials", 12, "--words", 64)
    options += ("--holder", f"{source.url}={source.name}")
    assert "--replica" in (await asyncio.to_thread(warmroute, *options, expect=2)).stderr
    result = await asyncio.to_thread(
        warmroute, *options, "--replica", replica.url, "--json", expect=1
    )
    found = {route["via"]: route["verdict"] for route in json.loads(result.stdout)["routes"]}
    assert found == {"": "ISOLATED", f"holder {source.url}": "LEAK"}
