import pytest

from loadtests.benchmarks import refresh
from tests.rig import ROOT

BENCHMARK = """
import sys
from router.lab.display import print_table

print_table(["Case", "Ratio"], [["a|b", sys.argv[1]]])
print("Refused: 0\\n  Lost: 1")
sys.exit(sys.argv[1] == "crash")
"""
OLD = "| Old |\n|---|\n| 1 |"
NEW = "| Case | Ratio |\n|---|---|\n| a\\|b | 1 .5 |\n\nRefused: 0\n\nLost: 1"


def block(command, results=OLD):
    return f"Text.\n\n`{command}`\n\n<!-- results -->\n\n{results}\n\n<!-- end -->\n\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    (tmp_path / "fakes").mkdir()
    (tmp_path / "fakes" / "quick.py").write_text(BENCHMARK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(refresh, "PACKAGE", "fakes")
    monkeypatch.setattr(refresh, "PAGE", tmp_path / "benchmarks.md")
    return refresh.PAGE


def test_only_a_named_run_that_succeeds_replaces_its_results(page, monkeypatch):
    monkeypatch.setenv("RATIO", "1 .5")
    page.write_text(block("quick crash") + block("quick $RATIO") + block("other"))
    with pytest.raises(SystemExit, match=r"^`quick crash` failed, and keeps its old results\.$"):
        refresh.main(["quick"])
    assert page.read_text() == block("quick crash") + block("quick $RATIO", NEW) + block("other")


@pytest.mark.parametrize(
    ("names", "message"), [(["slow"], "use any of quick"), (None, "Set the variable NOT_SET")]
)
def test_a_mistake_is_named_before_anything_runs(page, names, message):
    page.write_text(text := block("quick 1") + block("quick $NOT_SET"))
    with pytest.raises(SystemExit, match=message):
        refresh.main(names)
    assert page.read_text() == text


def test_every_table_on_the_page_has_a_benchmark_that_writes_it():
    text = refresh.PAGE.read_text()
    assert "\n|" not in refresh.BLOCK.sub("", text)
    blocks = list(refresh.BLOCK.finditer(text))
    assert len(blocks) == text.count("\n<!-- results -->") > 0
    for found in blocks:
        assert (ROOT / "loadtests" / "benchmarks" / f"{found['name']}.py").exists()
