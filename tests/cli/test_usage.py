import csv
import gzip
import io
import itertools
import json
import logging
import lzma
from fractions import Fraction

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


def test_months_and_a_range_that_includes_both_of_its_days_in_utc(total):
    times = ["2027-12-31T23:59:59Z", "2028-01-01T00:00:00Z", "2028-02-01T00:30:00+01:00",
             "2028-02-29T23:59:59.999999Z", "2028-03-01T00:00:00Z"]  # fmt: skip
    text = "".join(line(time=time) for time in times)
    for since, until in (("2028-01-01", "2028-02-29"), ("2028-01", "2028-02")):
        result = total(text, "--by", "month", "--since", since, "--until", until, "--json")
        rows = [(row["month"], row["requests"]) for row in json.loads(result.stdout)]
        assert rows == [("2028-01", 2), ("2028-02", 1)]
    assert requests_in(total(text, "--until", "2028-01-01", "--json")) == 2
    assert "No request" in total(text, "--since", "2029-01").stderr


@pytest.mark.parametrize("day", ["01/02/2027", "2027-02-30", "2027-13", "2027-01-01T12:00", ""])
def test_a_date_that_is_wrong_or_ambiguous_is_an_error(total, day):
    with pytest.raises(ConfigError, match=r"--until: .* is no date"):
        total(line(), "--until", day)


def test_a_range_that_runs_backwards_is_an_error(total):
    with pytest.raises(ConfigError, match="is after --until"):
        total(line(), "--since", "2027-02", "--until", "2027-01-31")


PRICES = "m: {input: 0.3, cached_input: 0.1, output: 0.7}\n"
MISSED = {"new": 30, "system_changed": 5, "evicted": 1}
MONEY = ("cost", "cache_saved", "avoidable_cost")


@pytest.fixture
def bill(total, tmp_path):
    def run(text, *options, prices=PRICES):
        (file := tmp_path / "prices.yaml").write_text(prices)
        return total(text, "--prices", file, "--by", "tenant", *options)

    return run


def test_misses_are_totalled_by_cause_in_every_format(total):
    text = line(missed=MISSED) + line(missed={"evicted": 34, "later_cause": 2}) + line()
    expected = {"evicted": 35, "new": 30, "system_changed": 5, "later_cause": 2}
    assert json.loads(total(text, "--json").stdout)[0]["missed"] == expected
    (row,) = csv.DictReader(io.StringIO(total(text, "--csv").stdout))
    assert {cause: int(row[f"missed_{cause}"]) for cause in expected} == expected
    assert "Total evicted 35 Total new 30" in " ".join(total(text).stdout.split())


@pytest.mark.parametrize("missed", [{"evicted": -1}, {"a,=1": 1}, ["new"]])
def test_a_line_with_impossible_misses_is_named(total, missed):
    result = total(line(missed=missed))
    assert result.exit_code == 2 and "line 1: " in result.stderr


def test_every_format_has_the_exact_cost_saving_and_avoidable_cost(bill):
    """36 x 0.3 + 64 x 0.1 + 7 x 0.7; 64 x 0.2; and 6 x 0.2, each over a million."""
    text, expected = line(missed=MISSED), ["0.0000221", "0.0000128", "0.0000012"]
    result = bill(text, "--json")
    assert [json.loads(result.stdout)[0][name] for name in MONEY] == expected
    assert (result.exit_code, result.stderr) == (0, "")
    assert bill(text, "--csv").stdout.split()[-1].split(",")[-3:] == expected
    assert bill(text).stdout.split()[-4:] == ["Total", *expected]


def test_each_model_has_its_own_price_and_no_digit_is_lost(bill):
    price, tokens = "1." + "123456789" * 4, 10**15 + 1
    prices = PRICES + f"3.10: {{input: {price}, cached_input: 0, output: 0}}"
    text = line() + line(model="3.10", prompt_tokens=tokens, cached_tokens=0)
    (row,) = json.loads(bill(text, "--json", prices=prices).stdout)
    assert Fraction(row["cost"]) == (Fraction(price) * tokens + Fraction("22.1")) / 10**6


def test_a_tiny_amount_has_no_exponent(bill):
    assert bill(line(missed={"moved": 1}), "--csv").stdout.split()[-1].endswith(",0.0000002")


def test_a_model_with_no_price_is_named_and_leaves_no_partial_cost(bill):
    refused = line(model="typo", prompt_tokens=0, cached_tokens=0, output_tokens=0)
    text = line() + refused + line(tenant="bolt") + line(tenant="bolt", model="other")
    result = bill(text, "--json")
    assert [row["cost"] for row in json.loads(result.stdout)] == ["0.0000221", None]
    assert result.exit_code == 2 and "`other` has no price" in result.stderr
    assert "typo" not in result.stderr
    assert bill(text).stdout.split()[-7:] == ["Total", *["no", "price"] * 3]


def test_what_the_costs_leave_out_is_said(bill):
    result = bill(line(audio_seconds=90) + line(missed=MISSED) + line(cached_tokens=100))
    assert "90 s of audio" in result.stderr and "leaves out 1 request(s)" in result.stderr
    result = bill(line(id="odd", cached_tokens=101))
    assert result.exit_code == 2 and "'odd': more tokens are cached" in result.stderr


@pytest.mark.parametrize(
    ("prices", "message"),
    [
        ("", "it has no prices"),
        ("m: 0.3", "m: write {input"),
        (PRICES + PRICES, "appears twice"),
        (PRICES.replace("0.7", "1,5"), "m: a price has a comma"),
        (PRICES.replace("0.7", "'1,500'"), "m: output: write a number"),
        *((PRICES.replace("0.7", bad), "m: output: write a number")
          for bad in ("-1", "$1", ".nan", "1e999999", "!!float 0.7", "null")),
        (PRICES.replace("0.1", "0.4"), "are they swapped"),
        (PRICES.replace("cached_input", "cached"), "cached_input: it is required"),
    ],
)  # fmt: skip
def test_a_mistake_in_the_prices_is_named(bill, prices, message):
    with pytest.raises(ConfigError, match=message):
        bill(line(), prices=prices)
