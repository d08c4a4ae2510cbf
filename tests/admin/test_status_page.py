"""The status page in Chromium."""

import asyncio
import re
import signal
import time

import pytest
from playwright.async_api import expect

from router.admin.status.words import REASONS
from router.lab import processes
from router.lab.workloads.words import text_of
from tests.rig.browser import browser_page
from tests.rig.stack import CHAT, TENANTS, chat, key
from tests.rig.status import fifteen_tenants, named, one_over_its_limit, saturated, send

pytestmark = pytest.mark.system

MARKUP = '<img src=x onerror="document.title=1">`b`'


async def redrawn(page):
    for _ in range(2):
        await page.wait_for_event("response", lambda response: "/status?" in response.url)


async def test_trouble_is_marked_and_readable_at_any_width_and_names_stay_text(stack, redis):
    model = f"{MARKUP}/{'a-long-name' * 8}"
    good, closed, down = replicas = await stack.replicas(3, model=model)
    closed.ignores_salt_on = [CHAT]
    tenants = [{"name": MARKUP, "api_keys": ["acme-key"], "tokens_per_minute": 1_000_000}]
    router = await stack.router(replicas, tenants=tenants, redis=redis.url)
    await router.post(chat(1, model=model), headers=key("acme") | {"X-Request-Id": "x" * 128})
    await router.post(chat(1, model="other"), headers=key("acme"))
    await down.stop()
    redis.kill()
    async with browser_page() as page:
        fetched = []
        page.on("request", lambda request: fetched.append(request.url))
        await page.goto(router.admin_url)
        for replica, mark, cause in (
            (good, ".pill.good", "up"),
            (closed, ".pill.bad", "gives cache hits across salts"),
            (down, ".pill.bad", "cannot connect"),
        ):
            row = page.locator("#replicas tr", has_text=replica.name)
            await expect(row.locator(mark)).to_be_visible()
            await expect(row).to_contain_text(cause)
        await expect(page.locator("#problems")).to_contain_text(re.compile("RedisIt is away"))
        await expect(page.locator("#tenants")).to_contain_text("Redis is away")
        await expect(page.locator("#tenants")).not_to_contain_text("count all routers")
        await expect(page.locator("body")).not_to_contain_text("Connect call failed")
        await expect(page.locator("#state .bad")).to_contain_text("problems")
        await expect(page.locator("#errors .detail")).to_contain_text(re.compile("^1 in .*: 404"))
        await expect(page.locator(".request").first).to_contain_text("404")
        await expect(page.locator("#replicas h3")).to_have_text(model)
        await expect(page.locator("#tenants td b")).to_have_text(MARKUP)
        assert await page.locator("main img").count() == 0
        assert all(url.startswith(router.admin_url) for url in fetched)

        server = router.app.fleet.servers[down.name]
        server.note_down = lambda *_: None
        server.problem = "a long cause " * 40 + "y" * 200
        await expect(page.locator("#replicas")).to_contain_text("y" * 200)
        await page.locator(".request summary").last.click()
        backgrounds = set()
        for width, scheme in ((320, "dark"), (390, "light"), (1060, "light"), (1280, "dark")):
            await page.set_viewport_size({"width": width, "height": 800})
            await page.emulate_media(color_scheme=scheme)
            assert await page.evaluate("document.documentElement.scrollWidth") == width
            for name in await page.locator("#replicas .name b").all():
                assert (await name.bounding_box())["height"] < 25
            backgrounds.add(await page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert len(backgrounds) == 2


async def test_a_request_is_found_by_keyboard_and_redraws_disturb_nothing(stack):
    router = await stack.router(await stack.replicas(2), tenants=TENANTS)
    wanted = await router.post(chat(1), headers=key("acme"))
    await asyncio.gather(*(router.post(chat("a"), headers=key("bolt")) for _ in range(60)))
    async with browser_page() as page:
        await page.goto(router.admin_url)
        selected = []
        for text in (".request code", "#replicas .name b"):
            await page.locator(text).first.select_text()
            selected.append(await page.evaluate("String(getSelection())"))
            await asyncio.gather(*(router.post(chat(n), headers=key("bolt")) for n in range(25)))
            await redrawn(page)
            assert await page.evaluate("String(getSelection())") == selected[-1] != ""

        await page.keyboard.press("/")
        await page.keyboard.insert_text(wanted.headers["X-Request-Id"])
        story = page.locator(".story")
        await expect(story).to_have_count(1)
        await expect(story).to_be_visible()
        await expect(story).to_contain_text(REASONS[wanted.reason])
        await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await redrawn(page)
        await expect(story).to_be_hidden()
        await expect(page.locator(".request summary")).to_be_focused()

        await page.reload()
        await expect(story).to_be_visible()
        await page.locator("#saved button").press("Enter")
        await expect(page.get_by_role("dialog")).to_contain_text("fastest prefill speed")
        await page.keyboard.press("Escape")
        await expect(page.get_by_role("dialog")).to_be_hidden()


async def test_a_saturated_fleet_is_a_warning_that_leads_to_the_requests_that_wait(stack):
    router, _ = await saturated(stack)
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await expect(page.locator("#state .warn")).to_contain_text("Serving, with")
        await expect(page.locator("#first-token .value")).to_contain_text("≥")
        await expect(page.locator("#queue")).to_contain_text("Longest wait")
        warning = page.locator(".problem", has_text="every replica is saturated")
        await expect(warning.locator("b")).to_have_text("simulated")
        await warning.get_by_role("link").click()
        await expect(page.locator(".request .pill")).to_have_text(["queued"] * 20)
        await expect(page.locator("#requests")).to_contain_text(re.compile(r"\d+ more under way"))
        for width in (390, 1280):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate("document.documentElement.scrollWidth") == width


async def test_a_held_request_opens_among_ids_that_hold_its_own_and_is_followed_to_its_end(
    stack, no_room
):
    router = await stack.router([await stack.replica()], queue={"max_hold_s": 200})
    turn = send(stack, router, chat(1, stream=True), named("req-1"))
    for n in range(100, 122):
        await router.post({"prompt": "a"}, "/tokenize", named(f"req-{n}"))
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await page.get_by_label("Find a request").fill("req-1")
        story = page.locator(".request[open]")
        await expect(story.locator("summary code")).to_have_text("req-1")
        await expect(story).to_contain_text(re.compile(r"held until .* has waited \d+ s"))
        await expect(page.locator("#requests")).to_contain_text("The list is cut")
        router.app.scheduler.stop_holding(time.monotonic())
        await turn
        await expect(story.locator(".pill")).to_have_text("200")
        await expect(story).to_contain_text("No cache had room")
        await expect(story).not_to_contain_text("until a cache had room")


async def test_a_tenant_over_its_limit_is_named_and_first_and_what_is_shown_is_found(stack):
    tenants = fifteen_tenants(requests_per_minute=1)
    router = await stack.router([await stack.replica()], tenants=tenants)
    await router.post(chat("a", model="other"), headers=key("team1") | named("lost"))
    await router.post(chat("a"), headers=key("team1") | named("id-404"))
    await one_over_its_limit(router)
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await expect(page.locator(".problem.warn")).to_contain_text(
            re.compile("Tenant small.*limit of 1 request a minute")
        )
        first = page.locator("#tenants tbody tr").first
        await expect(first).to_contain_text(re.compile("small.*1 refused"))
        for text, shown in (("429", ["429"]), ("Small", ["429", "200"]), ("404", ["404"])):
            await page.get_by_label("Find a request").fill(text)
            await expect(page.locator(".request .pill")).to_have_text(shown)
        await expect(page.locator(".story")).to_contain_text("No replica serves that model")
        await expect(page.locator(".request")).not_to_contain_text(re.compile("unlisted|attempt"))


async def test_a_scrape_of_the_api_port_is_named_and_leaves_the_page_healthy(stack):
    router = await stack.router([await stack.replica()])
    await router.post(chat(1))
    await router.get("/metrics")
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await expect(page.locator(".problem.note b")).to_have_text("GET /metrics")
        await expect(page.locator("#state")).to_have_text("Healthy")
        await expect(page.locator("#errors .detail")).to_contain_text("None in")


async def test_a_large_fleet_shows_its_trouble_first_and_the_rest_on_request(stack):
    asleep = await stack.replica(cache_tokens=1024)
    router = await stack.router([await stack.replica(engines=40, cache_tokens=1024), asleep])
    asleep.ranks[0].asleep = True
    async with browser_page() as page:
        await page.goto(router.admin_url)
        rows = page.locator("#replicas tbody tr")
        await expect(rows.first).to_contain_text("asleep")
        assert (await rows.count(), await page.locator(".map i").count()) == (12, 41)
        await page.get_by_role("button", name="Show 29 more").press("Enter")
        await expect(rows).to_have_count(41)
        await page.get_by_label("Filter replicas").fill("#39")
        await expect(rows).to_have_count(1)
        await page.locator("#health .chart").hover(position={"x": 250, "y": 20})
        await expect(page.locator("#health .axis b")).to_have_text("40")


async def test_a_frozen_router_shows_as_stale_with_the_age_of_its_figures(stack):
    starting = processes.router([(await stack.replica()).url])
    router = await asyncio.to_thread(starting.__enter__)
    stack.push(starting)
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await expect(page.locator("#state")).to_have_text("Healthy")
        router.process.send_signal(signal.SIGSTOP)
        try:
            await expect(page.locator("#stale")).to_contain_text(re.compile(r"are \d\ss old"))
            await expect(page.locator("#state")).to_have_text("Not answering")
        finally:
            router.process.send_signal(signal.SIGCONT)
        await expect(page.locator("#stale")).to_be_hidden()
        await expect(page.locator("#state")).to_have_text("Healthy")
        router.process.kill()
        await expect(page.locator("#stale")).to_be_visible()


async def test_the_page_asks_for_the_token_and_keeps_it_over_a_reload(stack):
    replica = await stack.replica()
    router = await stack.router([replica], admin_token="the-token")
    async with browser_page() as page:
        await page.goto(router.admin_url)
        await expect(page.get_by_role("alert")).to_contain_text("admin_token")
        await expect(page.locator("main")).to_be_hidden()
        await page.get_by_label("Admin token").fill("a/guess")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text("wrong")
        await page.get_by_label("Admin token").fill("the-token")
        await page.keyboard.press("Enter")
        await expect(page.locator("#replicas")).to_contain_text(replica.name)
        await page.reload()
        await expect(page.locator("#replicas")).to_contain_text(replica.name)
        await expect(page.locator("#sign-in")).to_be_hidden()
        assert "the-token" not in page.url


async def test_a_tenants_misses_are_listed_with_what_to_do(stack):
    router = await stack.router([await stack.replica()], tenants=TENANTS)
    for minute in range(10):
        body = chat(f"It is 12:0{minute}. {text_of(1, 2000)}", f"Question {minute}")
        await router.post(body, headers=key("acme"))
    async with browser_page() as page:
        await page.goto(router.admin_url)
        row = page.locator("#misses tbody tr")
        await expect(row).to_contain_text(
            re.compile("acme.*system prompt changed.*Change the prompt")
        )
        await expect(page.locator("#problems")).to_contain_text("Tenant acme")
