"""`warmroute audit`."""

import asyncio
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from router.cli.options import one_of, url_of
from router.config.base import ConfigError
from router.fleet.probes import PROBES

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
    replica_key: Annotated[
        str | None, Option(envvar="WARMROUTE_UPSTREAM_API_KEY", help="The replicas' key.")
    ] = None,
    route: Annotated[list[str] | None, Option(help="Only this route. Repeat it.")] = None,
    model: Annotated[str | None, Option(help="Default: the first that is listed.")] = None,
    trials: Annotated[int, Option(min=12, max=500, help="Guesses on each route.")] = 30,
    words: Annotated[int, Option(min=64, help="In each probe; several cache blocks.")] = 400,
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

    async def examine() -> "list[Finding]":
        async with client.session(120) as http:
            name = model or await client.first_model(http, front, client.bearer(key_a))
            parties = lab.Party(key_a), lab.Party(key_a2 or key_a), lab.Party(key_b)
            target = (
                lab.by_salt(front, name, key_a) if by_salt else lab.Target(front, name, *parties)
            )
            targets = [(target, max(fleet_size, len(replicas)))]
            targets += [(lab.by_salt(direct, name, replica_key), 1) for direct in replicas]
            findings = []
            with progress("probes", None) as advance:
                for target, size in targets:
                    for path in routes:
                        options = (trials, words, size, not timing_only, advance)
                        findings.append(await lab.RouteAudit(http, target, path, *options).run())
            return findings

    findings = asyncio.run(examine())
    verdict = lab.overall(findings)
    if as_json:
        print(json.dumps({"verdict": verdict, "routes": [asdict(f) for f in findings]}, indent=2))
    else:
        _print(findings)
        print(f"Verdict: {verdict}")
        if verdict == "ISOLATED":
            print("A clean run bounds the leak rate, with 95% confidence. It does not prove zero.")
        elif verdict == "LEAK" and not key_a and not by_salt:
            print("No keys were given, so both callers were anonymous; see --key-a and --by-salt.")
    raise typer.Exit(lab.EXIT_CODES[verdict])


def _print(findings: "list[Finding]") -> None:
    from router.lab.display import print_table

    headings = ["Route", "Verdict", "By", "Control", "Leaks", "Own hits", "Timing p", "Rate under"]
    for url in dict.fromkeys(finding.url for finding in findings):
        here = [finding for finding in findings if finding.url == url]
        rows = [
            [f.route, f.verdict, f.evidence, f.control_hits]
            + ([f"{f.leaks}/{f.trials}", f.own_hits] if f.trials else [])
            + ([f"{f.timing_p:.2g}", f"{f.leak_rate_bound:.1%}"] if f.trials else [])
            for f in here
        ]
        print_table(headings, rows, url)
        for finding in here:
            if finding.verdict in ("LEAK", "INCONCLUSIVE"):
                print(f"{finding.route}: {finding.reason}")
