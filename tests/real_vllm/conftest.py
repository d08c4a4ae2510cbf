import pytest

from tests.rig import vllm


@pytest.fixture(scope="package")
def fleet():
    """Three replicas with the model's own template and 46,592 tokens of cache each."""
    with vllm.replicas([], [], [], VLLM_ENABLE_RESPONSES_API_STORE="1") as urls:
        yield urls


@pytest.fixture(scope="package")
def cacheless():
    with vllm.replicas(["--no-enable-prefix-caching"]) as (url,):
        yield url
