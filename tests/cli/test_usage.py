import csv
import gzip
import io
import itertools
import json
import logging
import lzma

import pytest

from router.config.base import ConfigError
from router.telemetry.logs import _Formatter
from tests.release.surface import command

IDS = itertools.count()


def line(**fields):
    given = {"version": 1, "time": "2027-01-01T23:59:59Z", "id": f"r{next(IDS)}", "tenant": "acme", "user": "",
             "model": "m", "route": "/v1/completions", "status": 200, "prompt_tokens": 100,
             "cached_tokens": 64, "output_tokens": 7, "estimated": False}  # fmt: skip
    return json.dumps(given | fields) + "\n"


@pytest.fixture
def total(tmp_path):
    def run(text, *options):
        (file := tmp_path / "usage.jsonl").write_text(text)
        return command("usage", file, *options)

    return run


def test_totals_are_by_tenant_model_and_day_over_all_files(total, tmp_path):
    (old := tmp_path / "usage.1.gz").write_bytes(gzip.compress(line(estimated=True).encode()))
    text = (
        line()
        + line(time="2027-01-01T23:30:00-01:00", newer_field=1)
        + line(tenant="bolt", version=1.0)
    )
    rows = json.loads(total(text, old, old, "--json").stdout)
    assert rows[0] == {"tenant": "acme", "model": "m", "day": "2027-01-01", "requests": 2,
                       "estimated_requests": 1, "prompt_tokens": 200, "cached_tokens": 128,
                       "output_tokens": 14, "audio_seconds": 0}  # fmt: skip
    assert [(r["tenant"], r["day"]) for r in rows[1:]] == [("acme", "2027-01-02"), ("bolt", "2027-01-01")]  # fmt: skip


def test_the_table_has_a_total_and_shows_names_as_text(total):
    table = total(line(user="[red]\x1b[2J") + line(prompt_tokens=1000), "--by", "user").stdout
    assert r"[red]\x1b[2J" in table and table.split()[-6:] == "Total 2 0 1,100 128 14".split()  # noqa: SIM905


def test_no_name_can_run_as_a_formula_or_leave_its_cell(total):
    users = ["=1+1", " @SUM(A1)", "-2", "+3", "\t=4", 'a",=5\n=6', "plain"]
    text = total("".join(line(user=user) for user in users), "--by", "user", "--csv").stdout
    cells = {row["user"] for row in csv.DictReader(io.StringIO(text))}
    assert cells == {"'=1+1", "' @SUM(A1)", "'-2", "'+3", r"\t=4", r'a",=5\n=6', "plain"}


def test_lines_that_cannot_be_read_are_named_and_fail_the_command(total):
    text = "\ufeff" + line() + '{"version":1,"ti\n\n' + line(version=2) + line(output_tokens=-1)
    result = total(text + line(), "--format", "json")
    assert json.loads(result.stdout)[0]["requests"] == 2 and result.exit_code == 2
    for named in ("line 2: ", "line 4: it is of version 2", "line 5: a count", "3 line(s)"):
        assert named in result.stderr
    assert total("not a log").exit_code == 2


def requests_in(result):
    assert result.exit_code == 0, result.stderr
    return sum(row["requests"] for row in json.loads(result.stdout))


def test_a_line_counts_once_however_many_files_hold_it(total, tmp_path):
    old, new = line() + line(), line()
    (copy := tmp_path / "usage.1").write_text(old)
    (packed := tmp_path / "usage.1.gz").write_bytes(gzip.compress(old.encode()))
    result = total(old + new, copy, packed, "--json")
    assert requests_in(result) == 3 and "4 line(s) were given again" in result.stderr


@pytest.mark.parametrize("pack", [lzma.compress, lambda data: data.decode().encode("utf-16")])
def test_one_file_that_cannot_be_read_fails_the_command(total, tmp_path, pack):
    (other := tmp_path / "usage.1").write_bytes(pack(line().encode()))
    result = total(line(), other)
    assert result.exit_code == 2 and "usage.1: line 1: it is not UTF-8" in result.stderr


def test_a_line_whose_halves_stand_round_another_routers_lines_is_mended(total):
    torn, *others = (line().replace(": ", ":") for _ in range(3))
    for at in range(len('{"version":'), len(torn) - 1):
        assert requests_in(total(torn[:at] + "".join(others) + torn[at:], "--json")) == 3
        assert total(torn[:at] + "".join(others)).exit_code == 2


@pytest.mark.parametrize(
    "prefix",
    ["", "[pod/warmroute-5d9c-x2/router] ", "2027-01-01T23:59:59.123456789Z ",
     "[pod/w/router] 2027-01-01T23:59:59.1+01:00 ", "2027-01-01T23:59:59.123456789Z stdout F "],
)  # fmt: skip
@pytest.mark.parametrize("as_json", [True, False])
def test_a_pods_log_is_read_with_whatever_else_it_holds(total, prefix, as_json):
    forged = logging.makeLogRecord({"msg": line().strip(), "levelname": "INFO"})
    own = _Formatter(as_json).format(forged) + "\n"
    lines = ["UserWarning: a library's\n", own, line(), own, line()]
    assert requests_in(total("".join(prefix + text for text in lines), "--json")) == 2
    assert total("".join(prefix + text for text in (*lines, line()[:90]))).exit_code == 2


def test_a_missing_file_or_an_unknown_grouping_is_an_error(total, tmp_path):
    with pytest.raises(ConfigError, match="gone: cannot be read: No such file"):
        total(line(), tmp_path / "gone")
    with pytest.raises(ConfigError, match="`week` is not known"):
        total(line(), "--by", "week")
