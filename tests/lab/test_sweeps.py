"""What `simulate --sweep` advises, and how it reads."""

import json
import re

import pytest

from router.lab.display import print_table
from tests.release.surface import command

SMALL = ("--replicas", 2, "--requests", 60, "--output-tokens", 4)


def sweep(*options):
    answer = json.loads(command("simulate", "--json", *options).stdout)
    return answer["config"], " ".join(answer["notes"])


@pytest.mark.parametrize("search", [(), pytest.param(("--capacity",), marks=pytest.mark.slow)])
def test_no_change_is_advised_when_every_row_misses_the_slo(search):
    options = ("--slo-first-token-s", 0.001, "--policy", "round-robin", "--seeds", 1, *search)
    config, notes = sweep(*SMALL, *options, "--sweep", "policy=round-robin,warm")
    assert config == "" and "No row meets the SLO" in notes
    assert "The SLO: a first token within 0.001 s" in notes


@pytest.mark.parametrize("load", [SMALL, ("--replicas", 1, "--agents", 2, "--seconds", 30)])
def test_no_change_is_advised_when_all_rows_tie(load):
    config, notes = sweep(*load, "--sweep", "miss_cost=7,9")
    assert config == "" and "No row is clearly ahead" in notes


def test_a_clear_gain_is_advised_with_no_change_that_makes_no_difference():
    options = ("--workload", "documents", "--cache-tokens", 60_000, "--policy", "round-robin")
    sweeps = ("--sweep", "policy=round-robin,warm", "--sweep", "late_after_s=2,1")
    config, _ = sweep(*SMALL, "--requests", 120, "--working-set", 0.5, *options, *sweeps)
    assert "policy: warm" in config and "late_after_s: 1.0" in config


def test_a_run_too_short_to_warm_the_caches_says_how_long_a_run_would_do():
    options = (*SMALL, "--cache-tokens", 60_000, "--sweep", "miss_cost=8")
    enough = re.search(r"too short to warm the caches.*--requests (\d+)", sweep(*options)[1])
    assert "to warm the caches" not in sweep(*options, "--requests", enough[1])[1]


@pytest.mark.parametrize("load", [SMALL, ("--replicas", 1, "--agents", 2, "--seconds", 30)])
def test_no_word_or_number_of_a_sweep_breaks_at_80_columns(load, monkeypatch):
    def words_at(columns):
        monkeypatch.setenv("COLUMNS", str(columns))
        sweeps = ("--sweep", "policy=round-robin,warm", "--sweep", "split_above_tokens=100000")
        lines = command("simulate", *load, *sweeps).stdout.splitlines()
        assert max(map(len, lines)) <= columns
        return {word for line in lines for word in line.split() if "─" not in word}

    assert words_at(80) == words_at(400)


def test_columns_that_do_not_fit_go_on_below_with_their_rows_names(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "40")
    print_table(["", *"abcd"], [["row", *(f"{n},000,000.5" for n in range(4))]])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "row" in line]
    assert rows == [["row", "0,000,000.5", "1,000,000.5"], ["row", "2,000,000.5", "3,000,000.5"]]
