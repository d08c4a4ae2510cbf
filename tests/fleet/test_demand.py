"""The scaling signal, on simulated engines."""

from statistics import fmean

import pytest

from loadtests.benchmarks.autoscaling import Case, Hpa, start_traffic
from router.fleet.demand import Demand
from router.lab.simulation.closed_loop import AgentRun
from router.lab.simulation.setup import Setup


def signal(case, replicas, seconds):
    """Its mean, and the p90 first-token time, over the second half."""
    run = AgentRun(Setup(replicas, engine=case.setup.engine), seconds / 2)
    (router,), samples = run.world.routers, []
    demand = Demand(router.scheduler)

    def sample():
        demand.sample(run.world.now, router.replicas)
        samples.extend(needed for *_, needed in demand.by_model())
        run.world.after(1, sample)

    sample()
    start_traffic(case, run)
    run.world.run_until(seconds)
    times = sorted(outcome.first_token_s for outcome in run.served)
    return fmean(samples[seconds // 2 :]), times[len(times) * 9 // 10]


@pytest.mark.parametrize(("traffic", "seconds"), [("answers", 400), ("paced", 2000)])
def test_a_pool_far_too_large_names_a_size_that_is_enough_and_asks_for_no_more(traffic, seconds):
    case = Case(traffic, "h100-70b", 12, 1000, 1)
    needed, _ = signal(case, 12, seconds)
    then, first_token_s = signal(case, round(needed + 0.5), seconds)
    assert then == pytest.approx(needed, rel=0.15) and first_token_s < 2
    short, first_token_s = signal(case, round(needed / 2), seconds)
    assert short > needed * 0.9 and first_token_s > 2


def test_the_examples_autoscaler_grows_at_once_and_shrinks_slowly():
    hpa, sizes = Hpa(2), []
    for step in range(200):
        hpa.sync(20 if step < 3 else 1, 15 * step)
        sizes.append(hpa.replicas)
    assert sizes[:3] == [6, 12, 20] and sizes[100] == 20 and 10 < sizes[-1] < 20
