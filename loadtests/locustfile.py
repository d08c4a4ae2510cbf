"""One streaming Locust user for each of warmroute's workloads. See docs/measuring.md."""

import itertools
import random
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import figures
import requests
from locust import User, constant_throughput, events, task
from locust.exception import StopUser

from router.config.base import ConfigError
from router.lab.bench.client import Result, StreamReading, bearer, streaming
from router.lab.bench.schedule import schedule_of
from router.lab.workloads.generators import WORKLOADS, Planned, Size
from router.lab.workloads.trace import read_trace
from router.prompt.chain import digest


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    add = parser.add_argument
    add("--model", default="", help="default: the first that the endpoint lists")
    add("--api-keys", default="", is_secret=True, env_var="LOCUST_API_KEYS", help="comma-separated")
    add("--salt", default=secrets.token_hex(8), help="fresh, so a run starts cold; empty for none")
    add("--fleet-cache-tokens", type=int, default=1_000_000, help="the replicas' caches, summed")
    add("--prompt-tokens", type=int, default=2000)
    add("--output-tokens", type=int, default=64)
    add("--working-set", type=float, default=Size.working_set)
    add("--user-rate", type=float, default=0.5, help="most requests a second for each user")
    add("--seed", type=int, default=1)
    add("--trace", default="", help="a Mooncake-format file, for the Trace user")


class Source:
    """One workload's requests, which all its users in this process draw from in turn."""

    def __init__(self, user: "WorkloadUser") -> None:
        options, runner = user.environment.parsed_options, user.environment.runner
        self._salt = options.salt
        self._keys = [key.strip() for key in options.api_keys.split(",") if key.strip()]
        self._tenant_keys: dict[str, str] = {}
        self._model = options.model or self._first_model(user.host)
        # Workers take every n-th user of one seeded workload, so together they play it once.
        worker, workers = max(0, runner.worker_index), max(1, options.expect_workers)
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

    def _first_model(self, host: str) -> str:
        headers = bearer(self._keys[0] if self._keys else None)
        reply = requests.get(f"{host}/v1/models", headers=headers, timeout=10)
        reply.raise_for_status()
        return str(reply.json()["data"][0]["id"])


_sources: dict[str, Source] = {}
events.test_start.add_listener(lambda **_: _sources.clear())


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
            if self.workload not in _sources:
                _sources.setdefault(self.workload, Source(self))
        except (ConfigError, requests.RequestException) as error:
            figures.report(self.environment, self.workload, Result(0, error=str(error)))
            raise StopUser from None

    def wait_time(self) -> float:
        return float(self._pace(self))

    @task
    def chat(self) -> None:
        body, headers = _sources[self.workload].next()
        result = Result(0)
        reading, began = StreamReading(result), time.perf_counter()
        try:
            url = f"{self.host}/v1/chat/completions"
            with self._http.post(
                url, json=body, headers=headers, stream=True, timeout=300
            ) as reply:
                if reply.status_code != 200:
                    result.error = f"http {reply.status_code}"
                for line in reply.iter_lines(chunk_size=None):
                    reading.feed(line, time.perf_counter() - began)
        except (requests.RequestException, ValueError) as error:
            result.error = type(error).__name__
        reading.end(time.perf_counter() - began)
        figures.report(self.environment, self.workload, result)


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
    """Plays a trace in order, at the users' engine. `warmroute bench --trace` keeps its timing."""

    workload = "trace"

    def on_start(self) -> None:
        if not self.environment.parsed_options.trace:
            raise StopUser
        super().on_start()

    def requests(self, options: Any) -> Iterator[Planned]:
        return itertools.cycle(read_trace(Path(options.trace)))
