"""A comparison as one HTML file, with its plots inside it."""

import base64
import io
from statistics import fmean

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from router.lab.bench.compare import Comparison
from router.lab.bench.conditions import conditions
from router.lab.statistics import margin_95

COLOURS = ("#6b7785", "#d9772b", "#2a7ab0", "#3c9160", "#9a5fb4", "#b8453c")
STYLE = {"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left",
         "legend.frameon": False, "text.parse_math": False}  # fmt: skip

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>warmroute bench</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; margin: 24px auto; max-width: 1000px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { border-bottom: 1px solid #e2e5e9; padding: 3px 0 3px 28px; text-align: right; }
th:first-child, td:first-child { padding-left: 0; text-align: left; }
img { width: 100%; } .ACCEPTED { color: #17703a; } .REJECTED, .INCOMPARABLE { color: #b3261e; }
</style>
<h1>Against {{ comparison.baseline }}</h1>
{% for j in comparison.judgements %}
<p><b class="{{ j.verdict }}">{{ j.verdict }}</b> {{ j.label }}: {{ j.reasons | join("; ") }}.</p>
{% endfor %}
{% for caution in comparison.cautions() %}<p>{{ caution }}</p>{% endfor %}
<p>The rule: {{ comparison.rule }}</p>
<img alt="First-token times, reuse and engine time for each run"
  src="data:image/svg+xml;base64,{{ plots }}">
{% for title, headings, rows in tables %}<h2>{{ title }}</h2>
<table><tr>{% for cell in headings %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}</td>{% endfor %}</tr>
{% endfor %}</table>{% endfor %}
</html>
"""


def render_report(comparison: Comparison) -> str:
    firsts = [conditions(runs[0].manifest) for runs in comparison.groups.values()]
    names = dict.fromkeys(name for first in firsts for name in first)
    manifests = [[name, *(first.get(name, "") for first in firsts)] for name in names]
    tables = [
        ("Figures", comparison.headings(), comparison.rows()),
        ("Manifest of each label's first run", ["", *comparison.groups], manifests),
    ]
    page = jinja2.Environment(autoescape=True).from_string(_PAGE)
    return page.render(comparison=comparison, plots=_image(comparison), tables=tables)


def plots(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(11, 7), layout="constrained")
    (spread, timeline), (reuse, engine) = figure.subplots(2, 2)
    _first_token_times(comparison, spread, timeline)
    _bars(comparison, reuse, "Reuse, %", ["Token reuse, %", "Request reuse, %"])
    phases = [f"Engine {phase}, mean ms" for phase in ("queue", "prefill", "decode")]
    _bars(comparison, engine, "Time in the engine, mean ms a request", phases)
    figure.legend(*spread.get_legend_handles_labels(), loc="outside upper left", ncols=6)
    return figure


def _image(comparison: Comparison) -> str:
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        plots(comparison).savefig(image, format="svg")
    return base64.b64encode(image.getvalue()).decode()


def _first_token_times(comparison: Comparison, spread: Axes, timeline: Axes) -> None:
    for index, (label, runs) in enumerate(comparison.groups.items()):
        colour = COLOURS[index % len(COLOURS)]
        results = [result for run in runs for result in run.results]
        points = [
            (r.at, 1000 * r.first_token_s) for r in results if r.first_token_s and not r.error
        ]
        times = sorted(ms for _, ms in points)
        # Failed requests stay in the denominator, so the curve ends at the share that was answered.
        shares = [100 * rank / len(results) for rank in range(1, len(times) + 1)]
        failed = sum(bool(result.error) for result in results) / len(results)
        name = f" {label}" + f" ({failed:.1%} failed)" * bool(failed)
        spread.step(times, shares, where="post", color=colour, label=name, linewidth=2)
        shown = points[:: 1 + len(points) // 1500]
        timeline.scatter([at for at, _ in shown], [ms for _, ms in shown], 7, colour, alpha=0.55)
    if not any(len(line.get_xydata()) for line in spread.lines):  # type: ignore[arg-type]
        # A log scale cannot be fitted to no points.
        spread.set_xlim(1, 1000)
        timeline.set_ylim(1, 1000)
        for axes in (spread, timeline):
            axes.text(0.5, 0.5, "No request was answered", ha="center", transform=axes.transAxes)
    spread.set(
        title="Requests with a first token by then, %", xlabel="ms", xscale="log", ylim=(0, 102)
    )
    timeline.set(title="First token through the run, ms", xlabel="seconds", yscale="log")
    for axis in (spread.xaxis, timeline.yaxis):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    spread.grid(alpha=0.25)


def _bars(comparison: Comparison, axes: Axes, title: str, figures: list[str]) -> None:
    width = 0.8 / len(comparison.groups)
    for index, label in enumerate(comparison.groups):
        found = [comparison.values(label, figure) for figure in figures]
        bars = axes.bar(
            [place - 0.4 + width * (index + 0.5) for place in range(len(figures))],
            [fmean(values) if values else 0 for values in found],
            width * 0.92,
            yerr=[margin_95(values) or 0 for values in found],
            color=COLOURS[index % len(COLOURS)],
        )
        axes.bar_label(bars, [f"{fmean(v):,.0f}" if v else "missing" for v in found], padding=2)
    names = [figure.partition(",")[0].removeprefix("Engine ").lower() for figure in figures]
    axes.set_xticks(range(len(figures)), names)
    axes.margins(y=0.12)
    axes.set(title=title, ylim=(0, None))
