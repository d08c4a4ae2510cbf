"""Caches with Mamba or sliding-window layers, on the simulated engine."""

import logging
from dataclasses import replace

import pytest

from router.fleet.metrics_page import parse_metrics
from router.lab.engine.hybrid import LAYOUTS
from router.lab.engine.profiles import DEFAULT_ENGINE
from router.lab.simulation.closed_loop import AgentRun
from router.lab.simulation.setup import Setup
from router.lab.simulation.world import World
from router.lab.workloads.agent_tasks import ClosedLoop
from router.lab.workloads.generators import Part, Planned
from router.lab.workloads.words import text_of
from router.routing.checkpoints import Spacing
from tests.rig.stack import chat, until

# The labels that vLLM 0.36 showed for each kind of cache.
FULL = {"block_size": 64, "num_gpu_blocks": 2700, "kv_cache_size_tokens": 172800}
GEMMA = {"block_size": 64, "num_gpu_blocks": 4000, "kv_cache_size_tokens": 189068}
QWEN = {"block_size": 576, "num_gpu_blocks": 300, "kv_cache_size_tokens": 168041}
QWEN |= {"mamba_block_size": 576}
# With a context of 1,000 tokens, each request wastes part of a block.
SHORT_CONTEXT = FULL | {"kv_cache_size_tokens": 168750, "kv_cache_max_concurrency": 168.75}


@pytest.mark.parametrize(
    ("labels", "spacing"),
    [
        (FULL, None),
        (SHORT_CONTEXT, None),
        (GEMMA, Spacing(64, 64)),
        (GEMMA | {"prefix_cache_retention_interval": 2048}, Spacing(64, 64, 2048)),
        (GEMMA | {"prefix_cache_retention_interval": None}, None),
        (QWEN, Spacing(576, 576)),
        (QWEN | {"prefix_match_unit": 64}, Spacing(64, 576)),
    ],
)
def test_a_hybrid_cache_is_recognised_from_its_metrics(labels, spacing):
    text = ",".join(f'{name}="{value}"' for name, value in labels.items())
    assert parse_metrics(f"vllm:cache_config_info{{{text}}} 1.0").engines[0].checkpoints == spacing


def test_the_size_of_the_simple_cpu_tier_is_read_from_its_own_series():
    page = parse_metrics(
        'vllm:simple_kv_offload_info{backend="cpu",capacity_blocks="300",engine="0"} 1.0\n'
        'vllm:cache_config_info{block_size="64",num_gpu_blocks="100",kv_cache_size_tokens="6400"} 1'
    )
    assert page.engines[0].cpu_tokens == 19_200 and not page.engines[0].has_unsized_tier


@pytest.mark.parametrize(("layout", "block"), [("gemma", 64), ("qwen", 576)])
async def test_at_a_fork_the_second_request_pays_and_the_third_follows_it(
    stack, caplog, layout, block
):
    replicas = await stack.replicas(3, layout=LAYOUTS[layout], block_tokens=block)
    router, rounds = await stack.router(replicas), []
    for question in range(3):
        bodies = [chat(text_of(document, 2800), 100 * document + question) for document in range(3)]
        rounds.append([await router.post(body) for body in bodies])
    for first, second, third in zip(*rounds, strict=True):
        assert first.replica == second.replica == third.replica
        assert second.predicted == second.cached == 0
        assert third.predicted == third.cached >= 2304
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING][1:]


async def test_a_fork_goes_where_its_document_is_even_when_that_is_not_its_home(stack):
    replicas = await stack.replicas(3, layout=LAYOUTS["gemma"], block_tokens=64)
    for replica in replicas[1:]:
        replica.health_status = 503
    router, documents = await stack.router(replicas), [text_of(seed, 2800) for seed in range(6)]
    for document in documents:
        await router.post(chat(document, 100))
    for replica in replicas[1:]:
        replica.health_status = 200
    await until(lambda: all(router.state(replica) == "up" for replica in replicas))
    found = {(await router.post(chat(document, 101))).replica for document in documents}
    assert found == {replicas[0].name}


async def test_a_next_turn_hits_and_an_edit_falls_back_to_an_earlier_turn(stack):
    router = await stack.router([await stack.replica(layout=LAYOUTS["gemma"], block_tokens=64)])
    turns = [text_of(seed, 1500) for seed in range(4)]
    first, second = await router.post(chat(*turns[:2])), await router.post(chat(*turns))
    edited = await router.post(chat(*turns[:3], 5))
    assert second.predicted == second.cached == first.json["usage"]["prompt_tokens"] // 64 * 64
    assert edited.predicted == edited.cached == second.cached


def task(rng):
    parts, turns = (Part("system", rng.getrandbits(48), 6500),), []
    for _ in range(rng.randint(5, 15)):
        parts += (Part("user", rng.getrandbits(48), 300),)
        turns.append(Planned(parts, 32))
    return turns


@pytest.mark.parametrize("replies_count", [True, False], ids=["by replies", "by counters"])
def test_agents_that_fit_only_by_the_reported_size_get_their_histories(monkeypatch, replies_count):
    if not replies_count:
        finished = World.finished
        monkeypatch.setattr(World, "finished", lambda w, r: uncounted(finished, w, r))
    engine = replace(
        DEFAULT_ENGINE, cache_tokens=189_068, block_tokens=256, layout=LAYOUTS["gemma"]
    )
    run = AgentRun(Setup(1, engine=replace(engine, prefill_tokens_per_s=10_000)), 100)
    run.start(ClosedLoop(21, task, 300, think_s=1))
    run.world.run_until(300)
    prompt, cached = map(sum, zip(*run.tokens, strict=True))
    (replica,) = run.world.routers[0].replicas
    assert cached / prompt > 0.7 and replica.capacity_tokens < 0.8 * replica.cache_tokens


def uncounted(finished, world, request):
    outcome = request.owner
    outcome.lease.close(output_tokens=request.output_tokens, now=world.now)
    finished(world, request)
