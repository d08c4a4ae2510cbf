"""`warmroute audit`."""

import asyncio
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option
from yarl import URL

from router.cli.options import one_of, url_of
from router.config.base import ConfigError
from router.config.transfers import TransferSettings, host_and_port
from router.fleet.checks.probes import PROBES, STORE_PROBE_WORDS

if TYPE_CHECKING:
    from router.lab.tools.audit import Finding

_KEY = "WARMROUTE_AUDIT_"


def audit(
    url: Annotated[str, typer.Argument(help="An endpoint that you run.")],
    key_a: Annotated[str | None, Option(envvar=f"{_KEY}KEY_A", help="One tenant's key.")] = None,
    key_b: Annotated[str | None, Option(envvar=f"{_KEY}KEY_B", help="Another tenant's.")] = None,
    key_a2: Annotated[
        str | None, Option(envvar=f"{_KEY}KEY_A2", help="A second key of the first tenant.")
    ] = None,
    by_salt: Annotated[bool, Option(help="Callers differ by their own salts, not keys.")] = False,
    replica: Annotated[list[str] | None, Option(help="Also check this replica. Repeat it.")] = None,
    prefiller: Annotated[
        list[str] | None, Option(help="Also check splits from this one to --replica. Repeat it.")
    ] = None,
    holder: Annotated[
        list[str] | None,
        Option(metavar="URL[=HOST:PORT]", help="Also check pulls from it to --replica. Repeat it."),
    ] = None,
    evict_tokens: Annotated[
        int,
        Option(min=0, help="A replica's GPU cache, to push out so that lower tiers are tested."),
    ] = 0,
    replica_key: Annotated[
        str | None, Option(envvar="WARMROUTE_UPSTREAM_API_KEY", help="The replicas' key.")
    ] = None,
    route: Annotated[list[str] | None, Option(help="Only this route. Repeat it.")] = None,
    model: Annotated[str | None, Option(help="Default: every model that is listed.")] = None,
    trials: Annotated[int, Option(min=12, max=500, help="Guesses on each route.")] = 30,
    words: Annotated[
        int, Option(min=64, help="In each probe; two of a KV store's chunks.")
    ] = STORE_PROBE_WORDS,
    fleet_size: Annotated[int, Option(min=1, help="Replicas behind the URL.")] = 1,
    timing_only: Annotated[bool, Option(help="Ignore the cached-token counter.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test whether one caller can see another's prompts in the cache.

    Exits with 0 for ISOLATED, 1 for LEAK and 3 for INCONCLUSIVE.
    """
    from router.lab.bench import client
    from router.lab.display import progress
    from router.lab.tools import audit as lab

    if key_a and key_b in (None, key_a) and not by_salt:
        raise ConfigError("Give another tenant's key with --key-b, or use --by-salt.")
    routes = [one_of("--route", path, list(PROBES)) for path in route or PROBES]
    front, replicas = url_of(url), [url_of(text) for text in replica or ()]
    sources = [lab.Source(url_of(text)) for text in prefiller or ()]
    sources += [lab.Source(*_holder(text)) for text in holder or ()]
    pairs = [(next((r for r in replicas if r != s.url), ""), s) for s in sources]
    if not all(receiver for receiver, _ in pairs):
        raise ConfigError(
            "--prefiller and --holder need another replica to send to; add --replica."
        )

    parties = lab.Party(key_a), lab.Party(key_a2 or key_a), lab.Party(key_b)

    def targets(name: str) -> "list[tuple[lab.Target, int]]":
        target = lab.by_salt(front, name, key_a) if by_salt else lab.Target(front, name, *parties)
        direct = [(lab.by_salt(replica_url, name, replica_key), 1) for replica_url in replicas]
        direct += [(lab.by_salt(to, name, replica_key, source), 1) for to, source in pairs]
        return [(target, max(fleet_size, len(replicas))), *direct]

    async def examine() -> "tuple[list[Finding], list[str]]":
        async with client.session(120) as http:
            names, skipped = ([model], []) if model else await lab.models_at(http, front, key_a)
            findings = []
            with progress("probes", None) as advance:
                for target, size in (pair for name in names for pair in targets(name)):
                    version = await lab.version_of(http, target.url)
                    for path in routes:
                        if target.source and path not in lab.TRANSFER_ROUTES:
                            continue
                        options = (
                            trials,
                            words,
                            size,
                            not timing_only,
                            advance,
                            version,
                            evict_tokens,
                        )
                        findings.append(await lab.RouteAudit(http, target, path, *options).run())
            return findings, skipped

    findings, skipped = asyncio.run(examine())
    verdict = lab.overall(findings)
    if as_json:
        report = {"verdict": verdict, "routes": list(map(asdict, findings)), "skipped": skipped}
        print(json.dumps(report, indent=2))
    else:
        _print(findings)
        if skipped:
            print(f"Not tested, as adapters or other names of a model above: {', '.join(skipped)}")
        print(f"Verdict: {verdict}")
        if verdict == "ISOLATED":
            print("A clean run bounds the leak rate, with 95% confidence. It does not prove zero.")
            if any(0 < finding.words < STORE_PROBE_WORDS for finding in findings):
                print(f"Probes under {STORE_PROBE_WORDS} words can miss a KV store's leak.")
        elif verdict == "LEAK" and not key_a and not by_salt:
            print("No keys were given, so both callers were anonymous; see --key-a and --by-salt.")
    raise typer.Exit(lab.EXIT_CODES[verdict])


def _holder(text: str) -> tuple[str, str]:
    """Its URL, and the address of its peer tier."""
    url, _, address = text.partition("=")
    url = url_of(url)
    try:
        return url, host_and_port(address or f"{URL(url).host}:{TransferSettings().pull_port}")
    except ValueError as error:
        raise ConfigError(f"--holder: after the `=`, {error}.") from None


def _print(findings: "list[Finding]") -> None:
    from router.lab.display import print_table

    headings = ["Route", "Verdict", "By", "Control", "Leaks", "Own hits", "Timing p", "Rate under"]
    for url, via, model in dict.fromkeys((f.url, f.via, f.model) for f in findings):
        here = [f for f in findings if (f.url, f.via, f.model) == (url, via, model)]
        rows = [
            [f.route, f.verdict, f.evidence, f.control_hits]
            + ([f"{f.leaks}/{f.trials}", f.own_hits] if f.trials else [])
            + ([f"{f.timing_p:.2g}", f"{f.leak_rate_bound:.1%}"] if f.trials else [])
            for f in here
        ]
        print_table(headings, rows, f"{model} at {url}" + f", from {via}" * bool(via))
        for finding in here:
            if finding.verdict in ("LEAK", "INCONCLUSIVE"):
                print(f"{finding.route}: {finding.reason}")
