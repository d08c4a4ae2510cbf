"""What the status page's search finds, and in which order."""

import time

import pytest

from router.api.paths import shown_path
from router.telemetry.record import Record
from tests.rig.status import found

pytestmark = pytest.mark.virtual_time


async def with_history(stack, *records):
    router = await stack.router([await stack.replica()], health={"interval_s": 1})
    router.app.reporter.unread.extend(records)
    return router


def ended(request_id, status=200, **fields):
    return Record(request_id, time.monotonic(), status=status, **fields)


async def test_an_exact_id_comes_before_newer_ids_that_hold_it_and_a_cut_list_says_so(stack):
    router = await with_history(stack, *(ended(f"req-{n}") for n in (1, *range(100, 122))))
    answer = (await router.admin("/requests?q=req-1")).json
    assert [story["id"] for story in answer["requests"][:2]] == ["req-1", "req-121"]
    assert answer["more_ended"] and len(answer["requests"]) == 20
    assert not (await router.admin("/requests?q=req-11")).json["more_ended"]
    assert len(await found(router, "q=req-1&exact=1")) == 1


async def test_whatever_the_page_shows_can_be_searched_for(stack):
    router = await with_history(
        stack,
        ended("one", 429, tenant="acme", error="rate_limit_exceeded"),
        ended("two", tenant="acme", reason="least_load", route="/v1/messages"),
        ended("three", 404, tenant="Große Firma", path="POST /chat"),
        ended("id-404-429", tenant="acme2", replica="gpu:8404", reason="overload"),
    )
    for text, ids in {
        "429": ["one"],
        "404": ["three"],
        "Acme": ["two", "one", "id-404-429"],
        "least load": ["two"],
        "least_load": ["two"],
        "429 rate_limit_exceeded": ["one"],
        "acme 200": ["id-404-429", "two"],
        "acme 404": [],
        "GROSSE firma": ["three"],
        "/v1/messages": ["two"],
        "POST /chat": ["three"],
        "-404-": ["id-404-429"],
    }.items():
        for _ in range(2):  # the page asks again each second
            assert [story["id"] for story in await found(router, f"q={text}")] == ids, text


async def test_a_path_is_shown_without_what_could_be_a_key():
    assert shown_path("GET", "/sk-a1b2/v1beta/chat.json") == "GET /…/v1beta/chat.json"
    assert len(shown_path("GET", "/word" * 999)) < 60
