"""Who may read the admin port."""

import pytest

from router.admin.access import refusal_for

OPEN, GUARDED = ("/healthz", "/readyz", "/metrics", "/"), ("/status", "/requests", "/fleet")


async def test_with_a_token_even_loopback_needs_it_for_tenants_and_requests(stack):
    router = await stack.router([await stack.replica()], admin_token="the-token\n")
    for given, status in ((None, 401), ("the-toke", 401), ("", 401), ("the-token", 200)):
        headers = None if given is None else {"Authorization": f"Bearer {given}"}
        assert {(await router.admin(path, headers)).status for path in GUARDED} == {status}
        assert {(await router.admin(path, headers)).status for path in OPEN} == {200}


async def test_with_none_a_proxy_on_this_machine_opens_nothing(stack):
    router, passed_on = (
        await stack.router([await stack.replica()]),
        {"X-Forwarded-For": "192.0.2.1"},
    )
    assert {(await router.admin(path)).status for path in GUARDED} == {200}
    assert {(await router.admin(path, passed_on)).status for path in GUARDED} == {403}
    assert {(await router.admin(path, passed_on)).status for path in OPEN} == {200}


@pytest.mark.parametrize(
    ("peer", "host", "is_open"),
    [
        ("127.0.0.1", "localhost:9000", True),
        ("::1", "[::1]:9000", True),
        ("::ffff:127.0.0.1", "127.0.0.1", True),
        ("192.0.2.1", "localhost:9000", False),
        ("::ffff:192.0.2.1", "127.0.0.1", False),
        (None, "localhost", False),
        ("127.0.0.1", "rebound.example.com:9000", False),
    ],
)
def test_with_none_only_a_loopback_client_is_shown_them(peer, host, is_open):
    assert (refusal_for("", {"Host": host}, peer) is None) == is_open
