"""One streaming Locust user for each of warmroute's workloads. See docs/measuring.md."""

import itertools
import random
import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import figures
import panel  # noqa: F401 - it adds itself and the verdict to the web UI and the report
import requests
import waiting
from gevent import GreenletExit, get_hub
from locust import User, constant_throughput, events, task
from locust.exception import StopUser
from locust.runners import WorkerRunner
from options import add_number

from router.config.base import ConfigError
from router.config.settings import base_url
from router.lab.bench import client
from router.lab.bench.client import Result, StreamReading, bearer, streaming
from router.lab.bench.reasons import reason_in
from router.lab.bench.schedule import schedule_of
from router.lab.traces.reading import read_trace
from router.lab.workloads.generators import WORKLOADS, Planned, Size
from router.prompt.chain import digest

FRESH = "fresh"

_NUMBERS = re.compile(r"\d[\d,.]*")


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    add = parser.add_argument
    add("--model", default="", help="default: the first chat model that the endpoint lists")
    add("--api-keys", default="", is_secret=True, env_var="LOCUST_API_KEYS", help="comma-separated")
    add("--salt", default=FRESH, help=f"{FRESH}: a new one, so each run starts cold; empty: none")
    add_number(parser, "--fleet-cache-tokens", 1_000_000, 1, help="the replicas' caches, summed")
    add_number(parser, "--prompt-tokens", 2000, 16)
    add_number(parser, "--output-tokens", 64, 1)
    add_number(parser, "--working-set", Size.working_set, 0.001)
    add_number(parser, "--user-rate", 0.5, 0.001, help="most requests a second for each user")
    add_number(parser, "--seed", 1, -1e18)
    add("--trace", default="", help="a Mooncake-format file, for the Trace user")


@events.init.add_listener
def start_the_clock(**_: Any) -> None:
    """gevent's clock stands still during imports, and their time would be taken off --run-time."""
    get_hub().loop.update_now()


class Source:
    """One workload's requests, which all its users in this process draw from in turn."""

    def __init__(self, user: "WorkloadUser") -> None:
        options, runner = user.environment.parsed_options, user.environment.runner
        self._salt = options.run_salt
        self._keys = [key.strip() for key in options.api_keys.split(",") if key.strip()]
        self._tenant_keys: dict[str, str] = {}
        self._reasons: dict[str, str] = {}
        self._model = options.model or self._chat_model(user.url)
        # Workers take every n-th user of one seeded workload, so together they play it once.
        worker, workers = max(0, runner.worker_index), options.run_workers
        self._planned = (
            request
            for index, request in enumerate(user.requests(options))
            if (digest(request.user) if request.user else index) % workers == worker % workers
        )

    def next(self) -> tuple[dict[str, Any], dict[str, str]]:
        request = next(self._planned)
        if self._keys and request.tenant not in self._tenant_keys:
            turn = digest(request.tenant) % len(self._keys)
            self._tenant_keys[request.tenant] = self._keys[turn]
        (scheduled,) = schedule_of([request], self._model, self._salt, self._tenant_keys)
        return streaming(scheduled.body()), scheduled.headers

    def refusal(self, what: str, body: bytes) -> str:
        """Locust gives each text a row, so the first stands for those that differ only in numbers."""
        reason = reason_in(body, (*self._keys, self._salt))
        return ": ".join(
            filter(None, (what, self._reasons.setdefault(_NUMBERS.sub("", reason), reason)))
        )

    def _chat_model(self, url: str) -> str:
        headers = bearer(self._keys[0] if self._keys else None)
        reply = requests.get(f"{url}/v1/models", headers=headers, timeout=10)
        if reply.status_code != 200:
            raise ConfigError(
                self.refusal(f"http {reply.status_code} for /v1/models", reply.content)
            )
        names = [str(card["id"]) for card in reply.json()["data"]]
        for name in names[: client.MODELS_TRIED] if len(names) > 1 else ():
            body = client.greeting(name)
            reply = requests.post(url + client.CHAT, json=body, headers=headers, timeout=60)
            if reply.status_code not in client.NO_CHAT:
                return name
        return names[0]


_sources: dict[str, Source] = {}


@events.test_start.add_listener
def begin_run(environment: Any, **_: Any) -> None:
    """A master's options reach its workers after this, so they all share the run's salt."""
    _sources.clear()
    options, runner = environment.parsed_options, environment.runner
    if not isinstance(runner, WorkerRunner):
        options.run_salt = secrets.token_hex(8) if options.salt == FRESH else options.salt
        options.run_workers = max(1, getattr(runner, "worker_count", 1))


class WorkloadUser(User):
    abstract = True
    workload = ""

    def requests(self, options: Any) -> Iterator[Planned]:
        size = Size(
            options.fleet_cache_tokens,
            options.prompt_tokens,
            options.output_tokens,
            options.working_set,
        )
        return WORKLOADS[self.workload](random.Random(f"{self.workload} {options.seed}"), size)

    def on_start(self) -> None:
        # Locust's own client would time a stream only up to its headers.
        self._http = requests.Session()
        self._pace = constant_throughput(self.environment.parsed_options.user_rate)
        try:
            self.url = base_url(self.host or "")
            if self.workload not in _sources:
                _sources.setdefault(self.workload, Source(self))
        except (ConfigError, requests.RequestException, ValueError, LookupError) as error:
            figures.report(self.environment, self.workload, Result(0, error=str(error)))
            raise StopUser from None

    def wait_time(self) -> float:
        return float(self._pace(self))

    @task
    def chat(self) -> None:
        with waiting.under_way(self.workload, Result(0)) as request:
            size = self._stream(_sources[self.workload], request)
        figures.report(self.environment, self.workload, request.result, size)

    def _stream(self, source: Source, request: waiting.Open) -> int:
        """Gives the reply's size in bytes."""
        (body, headers), result, size = source.next(), request.result, 0
        reading = StreamReading(result)
        request.heard_at = began = time.perf_counter()
        try:
            with self._http.post(
                self.url + client.CHAT, json=body, headers=headers, stream=True, timeout=300
            ) as reply:
                if reply.status_code != 200:
                    result.error = source.refusal(f"http {reply.status_code}", reply.content)
                for line in () if result.error else reply.iter_lines(chunk_size=None):
                    size += len(line) + 1
                    reading.feed(line, time.perf_counter() - began)
                    if result.error == "error event":
                        result.error = source.refusal(result.error, line)
                    # A keep-alive is no sign that the answer is coming.
                    if result.first_token_s is not None and line.startswith(b"data:"):
                        request.heard_at = time.perf_counter()
        except (requests.RequestException, ValueError) as error:
            result.error = type(error).__name__
        except GreenletExit:
            self._report_cut_off(request, time.perf_counter() - began)
            raise
        reading.end(time.perf_counter() - began)
        return size

    def _report_cut_off(self, request: waiting.Open, total_s: float) -> None:
        """Locust forgets the requests that a stop cuts off, which are most often the slowest."""
        environment, wait, result = self.environment, request.wait(), request.result
        limit_ms = environment.parsed_options.max_first_token_ms
        first_token_ms = 1000 * (result.first_token_s or total_s)
        if wait.has_token or 0 < limit_ms < first_token_ms:
            environment.stats.get(self.workload, figures.FIRST_TOKEN).log(first_token_ms, 0)
        if wait.silent_s > waiting.patience_s(environment):
            what = "a stalled stream" if wait.has_token else "no first token"
            result.error, result.total_s = f"{what} when the run stopped", total_s
            figures.report(environment, self.workload, result)


class Documents(WorkloadUser):
    workload = "documents"


class Chat(WorkloadUser):
    workload = "chat"


class Agents(WorkloadUser):
    workload = "agents"


class Hot(WorkloadUser):
    workload = "hot"


class OneDocument(WorkloadUser):
    workload = "one-document"


class Unique(WorkloadUser):
    workload = "unique"


class Tenants(WorkloadUser):
    workload = "tenants"


class LongAgents(WorkloadUser):
    workload = "long-agents"


class Trace(WorkloadUser):
    """Plays a trace in order, at the users' pace. `warmroute bench --trace` keeps its timing."""

    workload = "trace"

    def on_start(self) -> None:
        if not self.environment.parsed_options.trace:
            raise StopUser
        super().on_start()

    def requests(self, options: Any) -> Iterator[Planned]:
        return itertools.cycle(read_trace(Path(options.trace)))
