"""Load in steps or in bursts: `-f loadtests/locustfile.py,loadtests/shapes.py`."""

from typing import Any

from locust import LoadTestShape, events


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.add_argument("--shape", choices=["step", "burst"], default="step")
    parser.add_argument("--stages", type=int, default=6)
    parser.add_argument("--stage-seconds", type=float, default=60)


class Stages(LoadTestShape):
    """Steps climb evenly to --users. Bursts alternate between a fifth of them and all."""

    use_common_options = True

    def __init__(self) -> None:
        super().__init__()
        self._peak = 0

    def tick(self) -> tuple[int, float] | None:
        options = self.runner.environment.parsed_options
        self._peak = self._peak or options.num_users or 1
        stage = int(self.get_run_time() / options.stage_seconds)
        if stage >= options.stages:
            return None
        share = (stage + 1) / options.stages if options.shape == "step" else (0.2, 1)[stage % 2]
        return max(1, round(share * self._peak)), self._peak
