import hashlib
import hmac
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.api.errors import ApiError
from router.api.routes import ROUTES
from router.decision.parsing import parse_body
from router.prompt.body import BadBody, Body
from router.prompt.encoder import Encoders
from router.prompt.fingerprint import Fingerprinter, Model
from router.prompt.inputs import unlimited
from router.tenancy import response_ids
from router.tenancy.directory import Caller
from router.tenancy.salt import derive_salt, media_id, response_mac
from router.tenancy.sealing import CacheSpace, seal
from tests.rig.stack import SECRET

ACME = CacheSpace(SECRET.encode(), "organisation", "acme", 0, "", frozenset())
BOLTS_SALT = derive_salt(ACME.secret, "organisation", "bolt", 0, "", "")


def sealed(fields, space=ACME):
    body = Body(json.dumps(fields).encode())
    seal(body, space, unlimited)
    return json.loads(body.encode())


def salt(space=ACME, **fields):
    return sealed(fields, space)["cache_salt"]


def test_vectors():
    """A change here empties every tenant's cache at the next upgrade."""
    assert salt() == "b5b0b928bdc628d9b24af41a71508a5f123dbb86cce0c023c4c292832d96221c"
    assert (
        salt(replace(ACME, scope="user", user="ann", epoch=2), cache_salt="x")
        == "3302bd0d841a6e1a15f90a94220b6378aebb7b37eeb56d971dfe5afb946a4d25"
    )
    assert media_id(salt(), "photo") == "bc50f9919df8f6b360c1bb5646aa36db"
    assert response_mac(ACME.secret, "00", "11", "acme", "") == "13d125a5fdee4dfdf1110da8a9b1804d"
    assert response_ids.replica_tag("gpu/vllm-0") == "f71a9d080b"


def test_the_salt_is_the_documented_hmac():
    message = b"\0\0\0\x10warmroute salt 1\0\0\0\x0corganisation\0\0\0\x04acme\0\0\0\x010" + bytes(
        8
    )
    assert salt() == hmac.new(SECRET.encode(), message, hashlib.sha256).hexdigest()


def test_no_two_identities_share_a_salt():
    users = replace(ACME, scope="user")
    salts = [
        salt(),
        salt(replace(ACME, epoch=1)),
        salt(replace(ACME, scope="group")),
        salt(replace(ACME, secret=b"another")),
        salt(cache_salt="own"),
        salt(users, user="ab", cache_salt="c"),
        salt(users, user="a", cache_salt="bc"),
        salt(replace(ACME, scope="request")),
        salt(replace(ACME, scope="request")),
    ]
    assert len(set(salts)) == len(salts)


def test_a_user_comes_from_the_credential_before_the_body():
    users, ann = replace(ACME, scope="user"), replace(ACME, scope="user", user="ann")
    assert (
        salt(ann, user="bob") == salt(users, user="ann") == salt(users, metadata={"user_id": "ann"})
    )
    with pytest.raises(BadBody, match="Name the user"):
        salt(users)


def test_the_user_is_the_first_field_that_holds_a_name():
    users = replace(ACME, scope="user")
    ann = salt(users, user="ann", safety_identifier="bob")
    for not_a_name in ("", 7, None):
        fields = {"safety_identifier": "ann", "metadata": {"user_id": "bob"}}
        assert salt(users, user=not_a_name, **fields) == ann


def test_a_clients_salt_may_be_any_text_and_nothing_else():
    assert salt(cache_salt="\udc00") != salt(cache_salt="\udc01")
    assert len(salt(replace(ACME, scope="request"))) == len(salt()) == 64
    with pytest.raises(BadBody, match=r"^`cache_salt` must be a string"):
        salt(cache_salt=7)


def test_messages_with_no_media_id_go_on_byte_for_byte():
    body = Body(b'{"messages": [ {"content":  "\\u0041"} ]}')
    seal(body, ACME, unlimited)
    assert b'[ {"content":  "\\u0041"} ]' in body.encode()


def test_side_doors_are_closed_unless_allowed():
    doors = {
        "kv_transfer_params": {"a": 1},
        "ec_transfer_params": {},
        "priority": -9,
    }
    extra = {"kv_cache_report_mode": "full", "kv_transfer_params": "x", "own": 1}
    sent = {**doors, "vllm_xargs": extra}
    assert sealed(sent) == {"vllm_xargs": {"own": 1}, "cache_salt": salt()}
    allow = frozenset(("kv_transfer_params", "priority", "kv_cache_report_mode"))
    assert sealed(sent | {"mm_payload": "x"}, replace(ACME, allow=allow)) == {
        **sent,
        "cache_salt": salt(),
    }


def test_media_uuids_are_namespaced_and_tool_data_is_not():
    image = {"type": "image_url", "uuid": 7}
    tool_use = {"type": "tool_use", "input": {"uuid": "mine"}}
    sent = {
        "messages": [[{"role": "user", "content": [image, tool_use]}]],
        "input": [{"type": "function_call_output", "output": [image]}],
        "documents": {"content": [image]},
    }
    expected = json.dumps(sent).replace('"uuid": 7', f'"uuid": "{media_id(salt(), "7")}"')
    assert sealed(sent) == {**json.loads(expected), "cache_salt": salt()}
    assert sealed(sent, replace(ACME, name="bolt"))["documents"] != sealed(sent)["documents"]


SPELLINGS = st.lists(st.booleans(), min_size=10, max_size=10).map(
    lambda escaped: "".join(
        f"\\u{ord(c):04x}" if e else c for c, e in zip("cache_salt", escaped, strict=True)
    )
)
NAMES = SPELLINGS | st.sampled_from(
    ["Cache_Salt", "cache_salt ", "extra_body", "\\ud800", 'a\\",\\"cache_salt']
)
VALUES = st.sampled_from(
    [
        "null",
        '""',
        '"own"',
        f'"{BOLTS_SALT}"',
        "7",
        "NaN",
        "[]",
        '{"cache_salt":"x"}',
        '"\\udc00"',
        '"}"',
    ]
)


@settings(max_examples=1500)
@given(
    pairs=st.lists(st.tuples(NAMES, VALUES), max_size=5),
    space=st.sampled_from(["", " ", "\r\n\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32-le"]),
    path=st.sampled_from(
        [path for path, route in ROUTES.items() if route.method == "POST" and not route.takes_form]
    ),
)
def test_no_spelling_loses_or_chooses_the_salt(pairs, space, encoding, path):
    text = "{" + ",".join(f'{space}"{name}"{space}:{value}' for name, value in pairs) + "}" + space
    own = json.loads(text).get("cache_salt")
    context = (ROUTES[path], Caller("acme", ACME), {"m": Model("m", "m")})
    try:
        parsed = parse_body(
            text.encode(encoding), *context, Fingerprinter(Encoders(), 1024), unlimited
        )
    except ApiError as error:
        assert error.status == 400 and not isinstance(own, str | None)
        return
    sent = parsed.body + (b'"request_id":"x"}' if parsed.needs_id else b"")
    salts = [
        value
        for name, value in json.loads(sent.decode(), object_pairs_hook=list)
        if name == "cache_salt"
    ]
    derived = derive_salt(ACME.secret, "organisation", "acme", 0, "", own or "")
    assert salts == [own if ROUTES[path].echoes_salt else derived]
    assert salts != [BOLTS_SALT] or not ROUTES[path].may_run_model
