"""The page with a CPU tier was captured from vLLM 0.33.0. The others are edits of captured ones."""

import re

import pytest

from router.fleet.cache_sizes import GivenSizes, sizes_of
from router.fleet.metrics_page import parse_metrics
from router.lab.engine.replica import MODEL
from tests.rig import DATA
from tests.rig.stack import chat, until

TIERED = (DATA / "metrics_cpu_tier.txt").read_text()
PLAIN = re.sub(r"(?m)^vllm:(?!cache_config_info).*\n", "", TIERED)
GPU, CPU = 8192, 32_768
ASSUMED = (GPU, 8 * GPU, True)
EXTERNAL_HITS = 'vllm:external_prefix_cache_hits_total{engine="0"} 512.0\n'


def sizes(text, *given):
    shown = parse_metrics(text).engines[0]
    return sizes_of(shown, shown.cache_tokens, *given)


def labelled(name, value):
    return re.sub(f'\\b{name}="\\w*"', f'{name}="{value}"', PLAIN)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        pytest.param(PLAIN, (GPU, 0, False), id="no tier"),
        pytest.param(TIERED, (GPU, CPU, False), id="a CPU tier and a peer tier"),
        pytest.param(TIERED.replace("1:p2p", "1:fs"), (GPU, 4 * CPU, True), id="a disk below it"),
        pytest.param(TIERED.replace(f'"{CPU}"', '"None"'), ASSUMED, id="no size in tokens"),
        pytest.param(labelled("kv_offloading_size", 0.5), ASSUMED, id="before the first step"),
        pytest.param(
            labelled("simple_cpu_offload_num_blocks", 1024), (GPU, 16_384, False), id="in blocks"
        ),
        pytest.param(PLAIN + "lmcache:num_hit_tokens_total 0.0\n", ASSUMED, id="LMCache"),
        pytest.param(PLAIN + EXTERNAL_HITS, ASSUMED, id="hits from an unknown store"),
        pytest.param(
            PLAIN + EXTERNAL_HITS + 'vllm:nixl_xfer_time_seconds_count{engine="0"} 2\n',
            (GPU, 0, False),
            id="hits from a prefiller",
        ),
        pytest.param(
            PLAIN + 'vllm:mooncake_store_operation_total{engine="0"} 0\n',
            (GPU, 0, False),
            id="a store's series that has never moved",
        ),
        pytest.param(
            TIERED.replace('caching="True"', 'caching="False"'), (0, CPU, False), id="only a tier"
        ),
    ],
)
def test_sizes_come_from_the_metrics(text, expected):
    assert sizes(text) == expected


def test_a_replicas_own_sizes_beat_its_models_and_zero_ignores_the_tier():
    assert sizes(TIERED, GivenSizes(None, 0), GivenSizes(100, 900)) == (100, 0, False)


def test_hits_are_told_apart_by_source_on_old_versions_too():
    engine = parse_metrics(TIERED).engines[0]
    assert engine.has_peer_tier and engine.report(has_adapters=False).loaded_tokens == 212_432
    found = engine.cached_by_source()
    assert found == {"gpu": 333_344, "cpu": 212_432, "disk": 0, "peer": 0, "other": 0}
    old = parse_metrics(re.sub(".*by_source.*", "", TIERED)).engines[0]
    assert old.cached_by_source() == found | {"cpu": 0, "other": 212_432}


async def test_prompts_that_have_left_the_gpus_go_back_to_the_replica_whose_tier_has_them(stack):
    router = await stack.router(await stack.replicas(3, cache_tokens=1024, offload_tokens=8192))
    homes = [(await router.post(chat(n))).replica for n in range(30)]
    again = [await router.post(chat(n)) for n in range(30)]
    assert [(reply.replica, reply.reason, reply.predicted) for reply in again] == [
        (home, "warm", 192) for home in homes
    ]
    assert min(reply.cached for reply in again) >= 192


async def test_a_discovered_replica_takes_its_sizes_from_its_model(stack):
    replica = await stack.replica()
    given = {MODEL: {"cache_tokens": 5000, "offload_tokens": 70_000}}
    router = await stack.router([], dns=[f"127.0.0.1:{replica.port}"], models=given)
    (found,) = await until(router.app.placer.replicas.values)
    assert (found.cache_tokens, found.capacity_tokens) == (5000, 70_000)
