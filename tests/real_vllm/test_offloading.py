import pytest

from router.lab.workloads.words import text_of
from tests.rig import vllm
from tests.rig.stack import until

pytestmark = pytest.mark.vllm

GPU_TOKENS = 2048
PROMPTS = range(12)  # of about 500 tokens, so three times the GPU's cache


@pytest.fixture(scope="module")
def offloading():
    flags = [*vllm.gpu_cache(GPU_TOKENS), "--kv-offloading-size", 0.25]
    with vllm.replicas(flags, VLLM_SERVER_DEV_MODE="1", LAB_TOKEN_MS="0") as (url,):
        yield url


async def test_hits_in_the_cpu_tier_are_predicted_until_it_is_emptied(stack, offloading):
    router = await stack.router([offloading])
    (replica,) = router.app.placer.replicas.values()

    async def ask_all():
        bodies = (
            {"model": vllm.MODEL, "prompt": text_of(n, 500), "max_tokens": 1} for n in PROMPTS
        )
        replies = [await router.post(body, "/v1/completions") for body in bodies]
        return [(reply.predicted > 400, reply.cached > 400) for reply in replies]

    async def reset(query=""):
        async with stack.http.post(f"{offloading}/reset_prefix_cache{query}") as reply:
            return (await reply.json())["success"]

    def from_cpu():
        return router.app.fleet.server_of[replica].page.engines[0].cached_by_source()["cpu"]

    assert await ask_all() == [(False, False)] * 12
    await until(lambda: not replica.offload_is_assumed)
    assert replica.offload_tokens == pytest.approx(0.25 * 2**30 / 23_040, rel=0.01)
    await until(reset)  # only the GPU's
    assert await ask_all() == [(True, True)] * 12
    await until(lambda: from_cpu() > 12 * 400)

    await until(lambda: reset("?reset_external=true"))
    assert await ask_all() == [(True, False)] * 3 + [(False, False)] * 9
    assert await ask_all() == [(True, True)] * 12 and replica.times_emptied == 1
