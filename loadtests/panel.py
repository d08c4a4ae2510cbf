"""Adds the verdict, token reuse and a chart of first tokens below Locust's own page and report."""

import time
from collections import Counter, deque
from pathlib import Path
from typing import Any, NamedTuple

import figures
import gevent
import jinja2
import verdict
from flask import Response, request
from locust import events
from locust.runners import STATE_RUNNING, STATE_SPAWNING, WorkerRunner

from router.lab.statistics import percentile

_STEP_S, _WINDOW_STEPS = 2, 5  # a point stands for the last ten seconds, as in Locust's charts
_MOST_POINTS = 1800

_TEMPLATE = jinja2.Environment(autoescape=True).from_string(
    Path(__file__).with_name("panel.html").read_text(encoding="utf-8")
)
_SECTION = '<section id="panel">'
_REFRESH = """<script>setInterval(async () => {
  const reply = await fetch("panel");
  if (reply.ok && !reply.redirected) document.getElementById("panel").innerHTML = await reply.text();
}, 2000)</script>"""


class Point(NamedTuple):
    at: float
    p50: float | None
    p90: float | None
    reuse: float | None


class Panel:
    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self.begin()
        self._has_run = False

    def begin(self, **_: Any) -> None:
        self._began_at, self._has_run = time.monotonic(), True
        self._points: deque[Point] = deque(maxlen=_MOST_POINTS)
        self._totals = deque([(Counter[int](), Counter[str]())], maxlen=_WINDOW_STEPS)

    def follow(self) -> None:
        while True:
            gevent.sleep(_STEP_S)
            if self._is_running():
                self._add_point()

    def html(self) -> str:
        environment = self._environment
        if not (self._has_run or environment.stats.total.num_requests):
            return ""
        return _TEMPLATE.render(
            is_running=self._is_running(),
            missed=verdict.missed_thresholds(environment),
            checks=verdict.checks(environment),
            waits=verdict.waits_in_words(environment),
            reasons=verdict.reasons(environment),
            rows=[(name, n, figures.token_reuse(n)) for name, n in figures.token_rows()],
            points=self._points,
        )

    def added_to(self, page: str, script: str = "") -> str:
        start, end, rest = page.rpartition("</body>")
        return f"{start}{_SECTION}{self.html()}</section>{script}{end}{rest}"

    def add_to_report(self, **_: Any) -> None:
        """Locust writes `--html` with no hook, just before it quits."""
        name = self._environment.parsed_options.html_file
        if name and (file := Path(name)).is_file():
            page = file.read_text(encoding="utf-8")
            if _SECTION not in page:  # or else it is an earlier run's
                file.write_text(self.added_to(page), encoding="utf-8")

    def _is_running(self) -> bool:
        return self._environment.runner.state in (STATE_RUNNING, STATE_SPAWNING)

    def _add_point(self) -> None:
        times, tokens = Counter[int](), figures.all_tokens()
        for row in self._environment.stats.entries.values():
            if row.method == figures.FIRST_TOKEN:
                times.update(row.response_times)
        old_times, old_tokens = self._totals[0]
        self._totals.append((times, tokens))
        recent = list((times - old_times).elements())
        reuse = figures.token_reuse(tokens - old_tokens)
        at = time.monotonic() - self._began_at
        self._points.append(
            Point(at, percentile(recent, 50), percentile(recent, 90), reuse and 100 * reuse)
        )


@events.init.add_listener
def add_panel(environment: Any, web_ui: Any = None, **_: Any) -> None:
    if isinstance(environment.runner, WorkerRunner):
        return
    panel = Panel(environment)
    events.test_start.add_listener(panel.begin)
    events.reset_stats.add_listener(panel.begin)
    events.quit.add_listener(panel.add_to_report)
    gevent.spawn(panel.follow)
    if not web_ui:
        return
    path = f"{environment.parsed_options.web_base_path or ''}/panel"
    web_ui.app.add_url_rule(path, "panel", web_ui.auth_required_if_enabled(panel.html))

    @web_ui.app.after_request
    def append(response: Response) -> Response:
        is_live = request.endpoint == "locust.index"
        if response.status_code == 200 and (is_live or request.endpoint == "locust.stats_report"):
            response.set_data(panel.added_to(response.get_data(as_text=True), _REFRESH * is_live))
        return response
