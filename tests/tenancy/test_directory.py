"""From files and headers to a caller, with no router running."""

import hashlib
from dataclasses import replace

import pytest

from router.config.settings import Settings
from router.tenancy import response_ids
from router.tenancy.directory import ANYONE, USER_HEADER, Directory
from router.tenancy.roster import Source, read
from router.tenancy.salt import derive_salt
from router.tenancy.sealing import CacheSpace
from tests.rig.stack import SECRET, TENANTS, key
from tests.tenancy.test_salt import salt

USERS = {
    "name": "users",
    "scope": "user",
    "api_keys": ["backend-key", {"key": "ann-key", "user": "ann"}],
}
INGRESS = {"addresses": ["192.0.2.0/28", "2001:db8::/64"]}


@pytest.fixture
def identify(config):
    def run(tenants, headers, peer=None, **settings):
        return Directory(read(config(tenants=tenants, **settings)).roster).identify(headers, peer)

    return run


def test_a_caller_carries_each_of_its_tenants_settings(identify):
    settings = {"scope": "group", "group": "g", "epoch": 2, "allow": ["priority"], "weight": 3}
    tenant = {**TENANTS[0], **settings, "models": ["m"], "priority": "high", "max_in_flight": 5}
    caller = identify([tenant], key("acme"))
    assert caller.space == CacheSpace(SECRET.encode(), "group", "g", 2, "", frozenset({"priority"}))
    assert (caller.tenant, caller.models, caller.max_in_flight) == ("acme", {"m"}, 5)
    assert caller.flow.weight == 3
    assert (caller.owner, caller.secret) == (("acme", ""), SECRET.encode())
    assert caller.may("priority") and not caller.may("data_parallel_rank")


def test_with_no_tenants_a_caller_has_no_name_and_may_do_anything():
    assert (ANYONE.owner, ANYONE.secret, ANYONE.may("priority")) == (("", ""), b"", True)


def test_an_empty_list_of_models_is_not_every_model(identify):
    assert identify([{**TENANTS[0], "models": []}], key("acme")).models == set()
    assert identify(TENANTS, key("acme")).models is None


def test_priorities_are_ordered_high_normal_low(identify):
    levels = ("high", "normal", "low")
    tenants = [{"name": name, "api_keys": f"{name}-key", "priority": name} for name in levels]
    high, normal, low = (identify(tenants, key(name)).flow.priority for name in levels)
    assert high < normal == ANYONE.flow.priority < low


def test_raising_a_tenants_epoch_gives_it_a_new_salt(identify):
    for epoch in (0, 1):
        caller = identify([{**TENANTS[0], "epoch": epoch}], key("acme"))
        assert salt(caller.space) == derive_salt(
            caller.secret, "organisation", "acme", epoch, "", ""
        )


def test_a_header_cannot_override_the_user_of_a_key(identify):
    as_bob = {USER_HEADER: "bob"}
    assert identify([USERS], key("ann") | as_bob).owner == ("users", "ann")
    assert identify([USERS], key("backend") | as_bob).owner == ("users", "bob")
    assert identify([USERS], key("backend")).owner == ("users", "")


def test_one_requests_user_is_not_the_next_ones(config):
    directory = Directory(read(config(tenants=[USERS])).roster)
    sent = [key("backend") | {USER_HEADER: "bob"}, key("ann"), key("backend"), key("ann")]
    assert [directory.identify(h, None).space.user for h in sent] == ["bob", "ann", "", "ann"]
    assert directory.identify(key("ann"), None) is directory.identify(key("ann"), None)


def test_users_count_only_under_the_user_scope(identify):
    caller = identify([{**USERS, "scope": "organisation"}], key("ann") | {USER_HEADER: "bob"})
    assert caller.owner == ("users", "")


def test_a_response_belongs_to_the_user_who_made_it(identify):
    ann, bob = (identify([USERS], key("backend") | {USER_HEADER: name}) for name in ("ann", "bob"))
    first, second = (response_ids.mint(ann.secret, "gpu1", ann.owner) for _ in range(2))
    assert first != second
    assert response_ids.holder_tag(ann.secret, first, ann.owner) == response_ids.replica_tag("gpu1")
    assert response_ids.holder_tag(bob.secret, first, bob.owner) is None
    assert response_ids.holder_tag(ann.secret, first + "0", ann.owner) is None


def test_a_response_id_cannot_be_bent_to_another_nonce_or_replica():
    minted = response_ids.mint(b"secret", "gpu1", ANYONE.owner)
    for place in (5, 21):
        bent = minted[:place] + ("1" if minted[place] == "0" else "0") + minted[place + 1 :]
        assert response_ids.holder_tag(b"secret", bent, ANYONE.owner) is None


@pytest.mark.parametrize(
    ("headers", "tenant"),
    [
        ({"Authorization": "BEARER  acme-key "}, "acme"),
        ({"X-Api-Key": "acme-key"}, "acme"),
        ({"Authorization": "Bearer acme-key", "X-Api-Key": "bolt-key"}, "acme"),
        ({"Authorization": "Bearer wrong", "X-Api-Key": "bolt-key"}, "bolt"),
        ({"Authorization": "Basic acme-key"}, None),
        ({"Authorization": "Bearer \udcff"}, None),
        ({"X-Warmroute-Tenant": "acme"}, None),
        ({}, None),
    ],
)
def test_a_bearer_key_comes_before_an_api_key(identify, headers, tenant):
    caller = identify(TENANTS, headers, "192.0.2.1")
    assert (caller and caller.tenant) == tenant


@pytest.mark.parametrize(
    ("peer", "named", "tenant"),
    [
        ("192.0.2.1", "acme", "acme"),
        ("::ffff:192.0.2.1", "acme", "acme"),
        ("2001:db8::1", "acme", "acme"),
        ("192.0.2.1", "nobody", None),
        ("192.0.2.1", None, "bolt"),
        ("192.0.2.16", "acme", "bolt"),
        (None, "acme", "bolt"),
    ],
)
def test_the_ingress_names_the_tenant_and_anyone_else_needs_a_key(identify, peer, named, tenant):
    headers = key("bolt") | ({"X-Warmroute-Tenant": named} if named else {})
    caller = identify([{"name": "acme"}, TENANTS[1]], headers, peer, ingress=INGRESS)
    assert (caller and caller.owner) == (tenant and (tenant, ""))


def test_keys_come_from_text_digests_files_and_variables(identify, tmp_path):
    (keys := tmp_path / "keys").write_text("one\n\n  # old\ntwo\n")
    (listed := tmp_path / "tenants").write_text("tenants: [{name: b, api_keys: [listed]}]")
    digest = hashlib.sha256(b"hashed").hexdigest()
    sources = ["inline", "inline", {"sha256": digest}, {"file": str(keys)}, {"env": "A_KEY"}]
    tenants = [{"name": "a", "api_keys": sources}]
    holders = {
        text: identify(tenants, {"X-Api-Key": text}, tenants_file=str(listed))
        for text in ("inline", "hashed", "one", "two", "from-env", "listed", "# old", "")
    }
    assert [caller and caller.tenant for caller in holders.values()] == [*"aaaaab", None, None]


@pytest.mark.parametrize(
    ("second", "problem"),
    [
        ({"name": "users", "api_keys": "k"}, "name: another tenant has this name"),
        ({"name": "b"}, "api_keys: nobody can call as this tenant"),
        ({"name": "b", "api_keys": ["k", "backend-key"]}, "api_keys[1]: another tenant or user"),
        ({"name": "b", "api_keys": {"env": "UNSET"}}, "api_keys[0]: UNSET holds no key"),
        ({"name": "b", "api_keys": {"file": "/dev/null"}}, "api_keys[0]: /dev/null holds no key"),
        ({"name": "b", "api_keys": " "}, "api_keys[0]: it holds no key"),
    ],
)
def test_a_mistake_names_its_place(config, second, problem):
    source = config(tenants=[USERS, second])
    reading = read(source)
    assert reading.problem.startswith(f"{source.config}: tenants[1].{problem}")
    assert reading.roster is None


def test_two_users_cannot_share_a_key(config):
    keys = [{"key": "k", "user": name} for name in ("ann", "ann", "bob", "cat")]
    lines = read(config(tenants=[{**USERS, "api_keys": keys}])).problem.splitlines()
    assert [line.partition(": tenants[0].")[2] for line in lines] == [
        f"api_keys[{index}]: another tenant or user has this key; make a new one"
        for index in (2, 3)
    ]


@pytest.mark.parametrize("text", ["tenants: [{name: a}]", "tenants: [{nom: a}]"])
def test_a_mistake_in_the_tenants_file_names_that_file(config, tmp_path, text):
    (listed := tmp_path / "tenants").write_text(text)
    assert read(config(tenants_file=str(listed))).problem.startswith(f"{listed}: tenants[0].")


def test_flags_and_settings_without_a_file_count_too(config):
    flagged = replace(config(tenants=TENANTS), flags={"salt_secret": "x" * 32})
    assert read(flagged).roster.secret == b"x" * 32
    settings = Settings.model_validate({"tenants": [{"name": "a"}], "salt_secret": SECRET})
    reading = read(Source(settings, {}, {}))
    assert reading.problem.startswith("settings: tenants[0].") and not reading.files


def test_a_tenant_has_rivals_only_if_there_are_others(identify):
    assert [identify(some, key("acme")).flow.has_rivals for some in (TENANTS[:1], TENANTS)] == [
        False,
        True,
    ]
