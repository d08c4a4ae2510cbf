"""`check-config` finds what would stop `serve`."""

import pytest

from router.config.base import ConfigError
from tests.release.surface import command

WITH_SECRETS = """
replicas: [https://gpu1:8000]
tenants: [{name: a, api_keys: [{env: A_KEY}, {file: /run/secrets/keys}]}]
tenants_file: /run/secrets/tenants.yaml
tls: {cert_file: /run/secrets/tls.crt, key_file: /run/secrets/tls.key}
upstream_tls: {ca_file: /run/secrets/ca.crt}
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    def run(text, *options):
        (tmp_path / "c.yaml").write_text(text)
        return command("check-config", "c.yaml", *options)

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("usage_log: gone/usage.jsonl", "usage_log: .* the folder gone does not exist"),
        ("usage_log: .", "usage_log: .* it is a folder"),
        ("record_trace: gone/trace.jsonl", "record_trace: .* does not exist"),
        ("host: 192.0.2.1", "host: 192.0.2.1 is no address of this machine"),
        ("tls:", "tls.cert_file: it is required"),
        ("tls: {cert_file: gone, key_file: c.yaml}", "tls.cert_file: gone: cannot be read"),
        ("tls: {cert_file: c.yaml, key_file: c.yaml}", "must be a PEM certificate"),
        ("upstream_tls: {ca_file: c.yaml}", "upstream_tls.ca_file: it must hold PEM"),
        ("upstream_tls: {server_name: a}\nreplicas: gpu1:8000", "no replica would use it"),
    ],
)
def test_what_would_stop_serve_is_named(check, text, message):
    with pytest.raises(ConfigError, match=message):
        check(text)


def test_it_makes_no_file_and_says_what_serve_still_needs(check, tmp_path):
    assert "also needs --replica" in check("usage_log: usage.jsonl").stdout
    assert not (tmp_path / "usage.jsonl").exists()


def test_a_pipeline_with_no_secrets_checks_the_rest_and_says_what_it_skipped(check):
    with pytest.raises(ConfigError, match="salt_secret"):
        check(WITH_SECRETS)
    result = check(WITH_SECRETS, "--no-secrets")
    assert result.exit_code == 0 and result.stdout.startswith("OK")
    for skipped in ("salt_secret", "A_KEY", "/keys", "tenants.yaml", "tls.key", "ca.crt"):
        assert skipped in result.stderr
    for mistake in ("polcy: warm", "salt_secret: short", "canary: {trust_routes: /a}"):
        with pytest.raises(ConfigError, match=mistake.partition(":")[0]):
            check(WITH_SECRETS + mistake, "--no-secrets")
