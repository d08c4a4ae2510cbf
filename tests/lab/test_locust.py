import asyncio
import contextlib
import csv
import json
import re
import subprocess

import pytest
from aiohttp import web
from playwright.async_api import expect

from router.lab import processes
from router.lab.engine.scheduler import EngineSpec
from router.lab.workloads.generators import WORKLOADS
from tests.rig import ROOT
from tests.rig.browser import browser_page
from tests.rig.stack import TENANTS, TOKEN, open_stream, until

pytestmark = pytest.mark.slow  # Locust needs an install of its own


@pytest.fixture(scope="module")
def locust(tokenizer, tmp_path_factory):
    venv = tmp_path_factory.mktemp("locust")
    subprocess.run(["uv", "venv", "-q", venv], check=True)
    subprocess.run(
        [
            "uv",
            "pip",
            "install",
            "-q",
            "-p",
            venv,
            "--compile-bytecode",
            "--group",
            "load",
            "-e",
            ".",
        ],
        check=True,
        cwd=ROOT,
    )
    with (
        processes.sim_replicas(tokenizer, processes.free_ports(2), EngineSpec()) as fleet,
        processes.router(fleet.urls) as router,
    ):
        size = (
            "--prompt-tokens",
            300,
            "--output-tokens",
            4,
            "--fleet-cache-tokens",
            3000,
            "--user-rate",
            5,
        )

        def command(*options, files="loadtests/locustfile.py"):
            paths = ",".join(str(ROOT / file) for file in files.split(","))
            return list(
                map(str, [venv / "bin/locust", "-f", paths, "-H", router.url, *size, *options])
            )

        yield command


def run(command, exit_code=0):
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == exit_code, result.stderr[-3000:]
    return result.stderr


def rows_of(prefix):
    with open(f"{prefix}_stats.csv") as file:
        return {
            (row["Name"], row["Type"]) for row in csv.DictReader(file) if int(row["Request Count"])
        }


def tokens_of(prefix):
    with open(f"{prefix}_tokens.csv") as file:
        return {row["Name"]: row for row in csv.DictReader(file)}


def test_every_locust_user_reports_its_times_apart(locust, tmp_path):
    (tmp_path / "trace").write_text(
        '{"timestamp": 0, "input_length": 600, "output_length": 4, "hash_ids": [1, 2]}'
    )
    # Locust leaves a class out unless there is a user for each.
    workloads = (*WORKLOADS, "trace")
    run(
        locust(
            "--headless",
            "-u",
            len(workloads),
            "-r",
            len(workloads),
            "-t",
            "8s",
            "--trace",
            tmp_path / "trace",
            "--csv",
            tmp_path / "out",
            "--min-token-reuse",
            0.1,
        )
    )
    # That table is in milliseconds, so it holds nothing else.
    expected = {
        (name, kind) for name in workloads for kind in ("first token", "per token", "total")
    }
    assert rows_of(tmp_path / "out") == expected | {("Aggregated", "")}
    assert tokens_of(tmp_path / "out").keys() == {*workloads, "all"}


@pytest.mark.parametrize(("shape", "users"), [("step", ["5", "10"]), ("burst", ["2", "10"])])
def test_a_missed_threshold_sets_the_exit_code_under_each_shape(locust, shape, users):
    options = (
        "--headless",
        "-u",
        10,
        "--shape",
        shape,
        "--stages",
        2,
        "--stage-seconds",
        2,
        "--min-token-reuse",
        0.5,
    )
    log = run(
        locust(*options, "Unique", files="loadtests/locustfile.py,loadtests/shapes.py"), exit_code=1
    )
    assert "threshold missed: token reuse is 0.0%" in log
    assert [line.split()[-6] for line in log.splitlines() if "Shape test updating" in line] == users


def test_a_distributed_run_with_the_web_ui(locust, tmp_path):
    port, web_port = processes.free_ports(2)
    master = ("--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port, "--expect-workers", 2,
              "--web-host", "127.0.0.1", "--web-port", web_port, "--autostart", "--autoquit", 1, "-u", 4, "-r", 4,
              "-t", "5s", "--csv", tmp_path / "out", "--min-token-reuse", 0.1, "Chat")  # fmt: skip
    worker = locust("--worker", "--master-host", "127.0.0.1", "--master-port", port)
    with (
        processes.child(locust(*master)) as process,
        processes.child(worker),
        processes.child(worker),
    ):
        processes.wait_until_ok(processes.local_url(web_port), process)
        assert process.wait(60) == 0
    assert ("chat", "first token") in rows_of(tmp_path / "out")
    assert float(tokens_of(tmp_path / "out")["chat"]["Token Reuse"]) > 0.1


@contextlib.asynccontextmanager
async def web_ui(locust, *options, log=None):
    (port,) = processes.free_ports(1)
    command = locust("--web-host", "127.0.0.1", "--web-port", port, *options)
    with processes.child(command, log=log) as process:
        await asyncio.to_thread(processes.wait_until_ok, processes.local_url(port), process)
        yield processes.local_url(port)


async def test_each_run_from_the_form_starts_cold_and_is_judged_when_it_stops(
    locust, stack, tmp_path
):
    async def post(path, **form):
        async with stack.http.post(url + path, data=form) as reply:
            return await reply.json()

    replica, log = await stack.replica(), tmp_path / "log"
    form = {"user_count": 4, "spawn_rate": 4, "host": f"{replica.url}/", "user_rate": 20}
    async with web_ui(locust, "--logfile", log, "Chat") as url:
        refusal = await post("/swarm", **form, min_token_reuse="50%")
        assert refusal["message"] == "Min Token Reuse: write a number from 0 to 1"
        salts = []
        for least, verdict in ((0.995, "under 99.5%"), (0.01, "every threshold was met")):
            assert (await post("/swarm", **form, min_token_reuse=least))["success"]
            await until(lambda: len(replica.seen) > 30)
            await post("/stop")
            assert verdict in log.read_text().splitlines()[-1]
            await until(lambda: not replica.open_requests)
            salts.append(json.loads(replica.seen[10][2])["cache_salt"])
            replica.seen.clear()
    assert salts[0] != salts[1]


@pytest.mark.system
async def test_its_page_weighs_reuse_by_tokens_and_charts_first_tokens(locust, stack):
    async def answer(request):
        """One long miss, and then short hits: 75% of requests hit, and 7.3% of tokens."""
        if len(replica.seen) > 4:
            await asyncio.Event().wait()
        prompt, cached = (3800, 0) if len(replica.seen) == 1 else (100, 100)
        usage = {"prompt_tokens": prompt, "prompt_tokens_details": {"cached_tokens": cached}}
        last = {"choices": [{"finish_reason": "stop"}], "usage": usage}
        return web.Response(body=TOKEN + b"data: %b\n\n" % json.dumps(last).encode())

    replica = await stack.replica()
    replica.fault = answer
    async with web_ui(locust, "-H", replica.url, "Chat") as url, browser_page() as page:
        await page.goto(url)
        await page.get_by_text("Custom parameters").click()
        await page.locator("[name=minTokenReuse], [name=min_token_reuse]").fill("0.5")
        await page.get_by_role("button", name="Start").click()
        await until(lambda: len(replica.seen) > 4, seconds=60)
        too_long = asyncio.create_task(asyncio.sleep(10.1))  # for the fifth request to wait
        await expect(page.locator("#panel tr").last).to_contain_text(
            "4,100 300 7.3%", use_inner_text=True
        )
        await expect(page.locator("#panel path.p90")).to_have_attribute("d", re.compile("M.*L"))
        await too_long
        await page.get_by_role("button", name="Stop").click()
        missed = "This run: missed: 1 of 5 requests failed; token reuse is 7.3%, under 50%."
        await expect(page.locator("#verdict")).to_have_text(missed)


@pytest.mark.system
async def test_a_threshold_and_the_keys_outlast_a_reload_and_the_verdict_lists_them(locust, stack):
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    options = ("-H", router.url, "--api-keys", "acme-key", "Unique")
    async with web_ui(locust, *options) as url, browser_page() as page:
        await page.goto(url)
        assert "acme-key" not in await page.content()
        await page.get_by_text("Custom parameters").click()
        await page.locator("[name=minTokenReuse], [name=min_token_reuse]").fill("0.5")
        await page.get_by_role("button", name="Start").click()
        verdict = page.locator("#verdict")
        missed = "missed: token reuse is 0.0%, under 50%."
        await expect(verdict).to_have_text(f"So far: {missed}")
        for opens, submits in (("Edit", "Update"), ("New", "Start")):
            await page.reload()
            await page.get_by_role("button", name=opens, exact=True).click()
            async with page.expect_response("**/swarm"):
                await page.get_by_role("button", name=submits).click()
            await expect(verdict).to_have_text(f"So far: {missed}")
            await page.get_by_role("button", name="Stop").click()
            await expect(verdict).to_have_text(f"This run: {missed}")
        checks = page.locator("#checks")
        await expect(checks).to_contain_text("0.0% at least 50% missed", use_inner_text=True)
        await expect(checks).to_contain_text("ms not set", use_inner_text=True)


@pytest.mark.system
@pytest.mark.parametrize(("opening", "workers"), [(b": keep-alive\n\n", 1), (TOKEN, 0)])
async def test_users_that_hang_show_before_the_stop(locust, stack, opening, workers):
    async def hang(request):
        await (await open_stream(request)).write(opening)
        await asyncio.Event().wait()

    replica, (port,) = await stack.replica(), processes.free_ports(1)
    replica.fault = hang
    options = ["-H", replica.url, "--autostart", "-u", 3, "-r", 3]
    if workers:
        options += ["--master", "--master-bind-host", "127.0.0.1", "--master-bind-port", port]
        worker = locust("--worker", "--master-host", "127.0.0.1", "--master-port", port)
        stack.enter_context(processes.child(worker))
    async with web_ui(locust, *options, "Chat") as url, browser_page() as page:
        await page.goto(url)
        await expect(page.locator("#waiting")).to_contain_text("3 waiting for a token")
        await expect(page.locator("#verdict")).to_contain_text("3 of 3 requests failed or are hung")
        await page.get_by_role("button", name="Stop").click()
        stopped = "This run: missed: 3 of 3 requests failed."
        await expect(page.locator("#verdict")).to_have_text(stopped)


async def test_slow_requests_that_the_stop_cuts_off_count_against_the_threshold(locust, stack):
    async def slow_down(request):
        if len(replica.seen) > 2:
            await asyncio.Event().wait()
        return web.Response(body=TOKEN + b'data: {"choices":[{"finish_reason":"stop"}]}\n\n')

    replica = await stack.replica()
    replica.fault = slow_down
    options = ("--headless", "-u", 2, "-r", 2, "-t", "6s", "--max-first-token-ms", 2000, "Chat")
    log = await asyncio.to_thread(run, locust("-H", replica.url, *options), 1)
    assert "threshold missed: chat: p90 first token is" in log


@pytest.mark.system
@pytest.mark.parametrize(
    ("model", "exit_code", "shown"),
    [
        (
            "simulated",
            0,
            r"every threshold is met: Failed or hung requests: 0 of \d+ .*Token reuse",
        ),
        ("<b>x", 1, r"missed: .* failed with http 404: The model `<b>x` does not exist"),
    ],
)
async def test_a_headless_report_has_the_verdict_and_the_servers_reason(
    locust, tmp_path, model, exit_code, shown
):
    options = ("--headless", "-u", 2, "-t", "3s", "--model", model, "--html", tmp_path / "r.html")
    log = await asyncio.to_thread(run, locust(*options, "Chat"), exit_code)
    assert ("does not exist" in log) == bool(exit_code)
    async with browser_page() as page:
        await page.goto((tmp_path / "r.html").as_uri())
        await expect(page.locator("#panel")).to_be_visible()
        assert re.search(shown, " ".join((await page.locator("#panel").inner_text()).split()))
