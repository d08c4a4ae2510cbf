"""Limits for a minute on one router. tests/hints/test_limits.py has several."""

import asyncio

import anthropic
import openai
import pytest

from router.api.errors import ApiError
from router.api.usage import Usage
from tests.rig.limited import Limited
from tests.rig.sdks import Sdks
from tests.rig.stack import CHAT, TENANTS, chat, key

virtual_time = pytest.mark.virtual_time


async def test_the_sdks_see_their_own_error_and_headers_and_other_tenants_are_served(stack):
    limited = {**TENANTS[0], "requests_per_minute": 2, "tokens_per_minute": 5000}
    router = await stack.router([await stack.replica()], tenants=[limited, TENANTS[1]])
    sdks = Sdks(stack, router.url)
    with pytest.raises(openai.RateLimitError, match="lower max_tokens") as never:
        await sdks.call("chat", tokens=6000)
    assert never.value.response.headers["x-should-retry"] == "false"
    stream = await sdks.call("messages", stream=True)
    assert stream.response.headers["anthropic-ratelimit-requests-remaining"] == "1"
    await stream.close()
    served = await router.post(chat(1), headers=key("acme"))
    assert served.headers["x-ratelimit-limit-tokens"] == "5000"
    assert 4000 < int(served.headers["x-ratelimit-remaining-tokens"]) < 4800
    for api, error in (("responses", openai), ("messages", anthropic)):
        with pytest.raises(error.RateLimitError, match="its 2 requests a minute") as refused:
            await sdks.call(api)
        headers = refused.value.response.headers
        assert 0 < int(headers["retry-after-ms"]) <= 1000 * int(headers["Retry-After"]) <= 60_000
        assert headers["x-ratelimit-remaining-requests"] == "0"
        assert headers["anthropic-ratelimit-requests-limit"] == "2"
    assert (await router.post(chat(1), CHAT, key("bolt"))).status == 200


@virtual_time
async def test_no_minute_holds_more_than_the_limit_and_the_limit_is_reached():
    rig, served = Limited(requests_per_minute=30), []
    for step in range(360):
        served += [step / 2] * await rig.served(1)
        await asyncio.sleep(0.5)
    assert max(sum(start <= at < start + 59 for at in served) for start in served) == 30
    assert 90 <= len(served) <= 96


@virtual_time
@pytest.mark.parametrize("limit", [{"requests_per_minute": 3}, {"tokens_per_minute": 1000}])
async def test_retry_after_is_neither_early_nor_late(limit):
    rig = Limited(**limit)
    for _ in range(3):
        assert await rig.served(1, max_tokens=300, usage=Usage(10, 0, 300))
        await asyncio.sleep(10)
    with pytest.raises(ApiError) as refused:
        await rig.ask(max_tokens=300)
    assert refused.value.headers["Retry-After"] == "30"
    await asyncio.sleep(int(refused.value.headers["retry-after-ms"]) / 1000 - 0.1)
    assert not await rig.served(1, max_tokens=300)
    await asyncio.sleep(0.1)
    assert await rig.served(1, max_tokens=300)


async def test_tokens_are_reserved_at_admission_and_settled_for_what_was_used():
    rig = Limited(tokens_per_minute=1000)
    first = await rig.ask(max_tokens=300, n=2)
    assert rig.used() == (1, first.parsed.prompt.tokens + 600)
    assert not await rig.served(1, max_tokens=500)
    first.body_parts()
    first.saw_usage(Usage(20, 16, 5))
    first.settle()
    assert rig.used() == (1, 25)
    assert await rig.served(1, max_tokens=None, usage=Usage(20, 0, 2000))
    assert rig.used() == (2, 2045) and not await rig.served(1)
    assert rig.held() == (0, 0, 0, 0)


async def test_a_negative_max_tokens_earns_nothing():
    rig = Limited(tokens_per_minute=1000)
    await rig.ask(max_tokens=-5000)
    assert rig.used()[1] > 0


async def test_a_request_that_fails_gives_its_tokens_back():
    rig = Limited(tokens_per_minute=1000)
    decision = await rig.ask(max_tokens=900)
    decision.request.record.status = 400
    decision.settle()
    assert rig.used() == (1, 0)


async def test_max_in_flight_still_counts_requests_inside_the_router():
    rig = Limited(max_in_flight=1, requests_per_minute=10)
    first = await rig.ask()
    with pytest.raises(ApiError, match="tenant_limit"):
        await rig.ask()
    first.settle()
    assert await rig.served(20) == 9
