import os
import re

import pytest
from pydantic import BaseModel

from router.config.base import ConfigError
from router.config.loading import _section_in, load_settings
from router.config.settings import Settings
from router.startup import check_settings, watch_config
from tests.rig import ROOT
from tests.rig.stack import SECRET

ENV = {"WARMROUTE_SALT_SECRET": SECRET}


@pytest.fixture
def load(tmp_path):
    def run(text, flags=None, env=ENV, encoding="utf-8"):
        file = tmp_path / "config.yaml"
        file.write_bytes(text.encode(encoding))
        settings = load_settings(file, flags or {}, env)
        check_settings(settings, file)
        watch_config(settings, file, {}, env)
        return settings

    return run


def test_flags_beat_variables_which_beat_the_file(load):
    env = {"WARMROUTE_PORT": "2", "WARMROUTE_ADMIN_PORT": "20", "WARMROUTE_QUEUE__MAX_WAIT_S": "7"}
    settings = load(
        "port: 1\nadmin_port: 10\nqueue: {max_requests: 5}", {"port": 3, "host": None}, env
    )
    assert (settings.port, settings.admin_port, settings.host) == (3, 20, "127.0.0.1")
    assert (settings.queue.max_requests, settings.queue.max_wait_s) == (5, 7)


def test_kubernetes_service_links_are_not_settings(load):
    env = {
        "WARMROUTE_PORT": "tcp://192.0.2.1:80",
        "WARMROUTE_SERVICE_HOST": "192.0.2.1",
        "WARMROUTE_REPLICAS": "a:1, b:2",
    }
    settings = load("", env=env)
    assert settings.port == 8000 and [r.url for r in settings.replicas] == [
        "http://a:1",
        "http://b:2",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_bom_crlf_and_loose_urls_just_work(load, encoding):
    text = "replicas:\r\n  - gpu:8000\r\n  - http://gpu:8000/v1/\r\n  - url: https://[::1]:8443/a/v1\r\n"
    urls = [replica.url for replica in load(text, encoding=encoding).replicas]
    assert urls == ["http://gpu:8000", "http://gpu:8000", "https://[::1]:8443/a"]


def test_yaml_does_not_reinterpret_names_and_keys(load):
    settings = load(
        "tenants: [{name: no, api_keys: [007]}]\nmodels: {m: {chat_template_kwargs: {think: false}}}"
    )
    assert (settings.tenants[0].name, settings.tenants[0].api_keys[0].key.get_secret_value()) == (
        "no",
        "007",
    )
    assert settings.models["m"].chat_template_kwargs == {"think": False}


def test_another_encoding_and_endless_nesting_are_named(load):
    with pytest.raises(ConfigError, match="save it as UTF-8"):
        load("# caf\xe9 noir\nport: 1", encoding="cp1252")
    with pytest.raises(ConfigError, match="nesting"):
        load("models: " + "[" * 200_000)


@pytest.mark.parametrize("text", ["tenants:", "tenants: []"])
def test_an_emptied_list_of_tenants_still_asks_for_keys(load, text):
    assert load(text).has_tenants


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("polcy: warm", "polcy: no such setting; did you mean `policy`?"),
        ("policy: fast", "policy: it must be 'warm', 'prefix-hash'"),
        ("queue: {max_wait_s: -1}", "queue.max_wait_s: it must be greater than 0"),
        ("replicas: ['ftp://hunter2']", "replicas[0].url: write it as http://host:port"),
        ("replicas: ['http://a:hunter2@b']", "leave the credential out"),
        ("port: 1\nport: 2", "line 2: not valid YAML: this key appears twice"),
        ("tenants:\n\t- hunter2", "line 2: not valid YAML: a tab; indent with spaces"),
        (
            "tenants: [{name: a, api_key: hunter2}]",
            "tenants[0].api_key: no such setting; did you mean `api_keys`?",
        ),
        ("port:\xa01\nhost: a", "line 2: not valid YAML: a no-break space"),
        ("tenants: [{name: a}]", "tenants[0].api_keys: nobody can call"),
        ("tenants: [{name: a, api_keys: [*hunter2]}]", "line 1: not valid YAML"),
        ("tenants: [{name: a, api_keys: [{env: UNSET}]}]", "UNSET holds no key"),
        ("tenants: [{name: a, api_keys: [k], group: g}]", "set both `scope: group`"),
        (
            "tenants: [{name: a, api_keys: [hunter2]}, {name: b, api_keys: [hunter2]}]",
            "another tenant or user has this key",
        ),
        ("redis: http://:hunter2@r", "redis: start the URL with one of redis://"),
        ("redis: redis+sentinel://:hunter2@r", "redis: write it as"),
        ("chat_template: /nowhere.jinja", "chat_template: /nowhere.jinja: cannot be read"),
        ("tokenizer: ./nowhere", "tokenizer: ./nowhere does not exist"),
    ],
)
def test_a_mistake_names_its_file_field_and_fix_and_no_secret(load, text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert "config.yaml: " in str(error.value) and message in str(error.value)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("secret", ["", "short"])
def test_tenants_without_a_long_secret_stop_start_up(warmroute, tmp_path, secret):
    (tmp_path / "c.yaml").write_text("tenants: [{name: a, api_keys: [k]}]")
    env = {**os.environ, "WARMROUTE_SALT_SECRET": secret}
    result = warmroute(
        "serve", "--replica", "127.0.0.1:1", "--config", tmp_path / "c.yaml", env=env, expect=2
    )
    assert "set WARMROUTE_SALT_SECRET" in result.stderr


def test_check_config_lists_every_mistake(warmroute, tmp_path):
    (tmp_path / "c.yaml").write_text("port: x\nlog_level: loud")
    assert len(warmroute("check-config", tmp_path / "c.yaml", expect=2).stderr.splitlines()) == 2


def test_every_setting_is_in_the_docs():
    def names(model: type[BaseModel]):
        for name, field in model.model_fields.items():
            yield name
            if section := _section_in(field.annotation):
                yield from names(section)

    docs = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in names(Settings) if not re.search(rf"[`. {{]{name}[`.:]", docs)] == []
