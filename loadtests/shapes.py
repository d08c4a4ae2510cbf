"""Load in steps or in bursts: `-f loadtests/locustfile.py,loadtests/shapes.py`."""

from typing import Any

from locust import LoadTestShape, events
from options import add_number


@events.init_command_line_parser.add_listener
def add_options(parser: Any) -> None:
    parser.add_argument("--shape", choices=["step", "burst"], default="step")
    add_number(parser, "--stages", 6, 1)
    add_number(parser, "--stage-seconds", 60.0, 0.001)


class Stages(LoadTestShape):
    """Steps climb evenly to --users. Bursts alternate between a fifth of them and all."""

    use_common_options = True

    def tick(self) -> tuple[int, float] | None:
        options = self.runner.environment.parsed_options
        peak = options.num_users or 1
        stage = int(self.get_run_time() / options.stage_seconds)
        if stage >= options.stages:
            return None
        share = (stage + 1) / options.stages if options.shape == "step" else (0.2, 1)[stage % 2]
        return max(1, round(share * peak)), peak
