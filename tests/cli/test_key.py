import re

import pytest

from router.api.surface import own_version
from router.config.base import ConfigError
from router.tenancy.roster import Source
from router.tenancy.tenants import Tenants
from router.tenancy.watcher import ConfigWatcher
from tests.release.surface import command
from tests.rig.stack import SECRET

ENV = {"WARMROUTE_SALT_SECRET": SECRET}


def test_the_printed_line_admits_the_printed_key_and_does_not_hold_it(tmp_path):
    key, line = re.findall(r"^  (.+)$", command("key", 'no: "é"').stdout, re.MULTILINE)
    (file := tmp_path / "c.yaml").write_text(f"tenants:\n  {line}", "utf-8")
    assert (
        Tenants(ConfigWatcher(Source(file, {}, ENV)).snapshot)
        .identify({"X-Api-Key": key}, None)
        .tenant
        == 'no: "é"'
    )
    assert key not in line and key not in command("key").stdout
    assert command("check-config", file, env=ENV).stderr == ""
    with pytest.raises(ConfigError, match="printable"):
        command("key", "a\nb")


def test_a_short_key_is_warned_of_and_not_shown(tmp_path):
    (file := tmp_path / "c.yaml").write_text("tenants: [{name: acme, api_keys: [hunter2]}]")
    result = command("check-config", file, env=ENV)
    assert result.exit_code == 0 and "characters: acme." in result.stderr
    assert "hunter2" not in result.output


def test_the_version_is_printed():
    assert command("--version").stdout == f"warmroute {own_version()}\n"
