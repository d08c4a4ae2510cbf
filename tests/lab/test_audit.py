import asyncio

from router.lab.tools.audit import Finding, Party, RouteAudit, Target, overall
from tests.rig.stack import CHAT, TENANTS


async def audit(stack, url, **options):
    target = Target(url, "simulated", Party("acme-key"), Party("acme-key"), Party("bolt-key"))
    return await RouteAudit(stack.http, target, CHAT, trials=18, **options).run()


async def test_audit_repeats_itself_until_a_balancer_cannot_hide_the_leak(stack):
    router = await stack.router(await stack.replicas(5), policy="round-robin")
    finding = await audit(stack, router.url)
    assert (finding.verdict, finding.evidence) == ("LEAK", "counter") and finding.leaks > 12


async def test_audit_times_replies_where_there_is_no_counter(stack):
    replica = await stack.replica(prefill_tokens_per_s=5000)
    replica.reports_cached_tokens = False
    finding = await audit(stack, replica.url)
    assert (finding.verdict, finding.evidence) == ("LEAK", "timing")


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


def test_an_audit_that_tested_nothing_is_no_pass():
    assert overall([Finding("url", CHAT, "CLOSED", "")]) == "INCONCLUSIVE"
