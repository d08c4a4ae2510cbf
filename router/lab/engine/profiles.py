"""Engines that `simulate --gpu` can name: one model on H100 SXM GPUs, in BF16.

The constants are fitted to the vLLM kernel timings that NVIDIA measured and published in
aiconfigurator-core 0.12.0 (Apache-2.0). Those timings leave out vLLM's own overhead, so a real
engine is somewhat slower. The speeds of loading and transfer are assumed: 20 GB/s for each GPU.
"""

from router.lab.engine.scheduler import EngineSpec

SOURCE = "NVIDIA's kernel timings in aiconfigurator-core 0.12.0"

PROFILES = {
    # Llama-3.1-8B on one GPU.
    "h100-8b": EngineSpec(
        cache_tokens=438_000,
        prefill_tokens_per_s=47_000,
        prefill_doubling_tokens=27_000,
        step_s=0.0062,
        decode_s_per_request=8e-6,
        kv_read_s_per_token=4.4e-8,
    ),
    # Qwen3-32B on two.
    "h100-32b": EngineSpec(
        cache_tokens=308_000,
        prefill_tokens_per_s=19_300,
        prefill_doubling_tokens=33_000,
        step_s=0.0134,
        decode_s_per_request=25e-6,
        kv_read_s_per_token=4.5e-8,
    ),
    # Llama-3.1-70B on four.
    "h100-70b": EngineSpec(
        cache_tokens=461_000,
        prefill_tokens_per_s=15_400,
        prefill_doubling_tokens=70_000,
        step_s=0.0149,
        decode_s_per_request=34e-6,
        kv_read_s_per_token=3e-8,
        load_tokens_per_s=250_000,
        transfer_tokens_per_s=250_000,
    ),
}
DEFAULT_GPU = "h100-8b"
DEFAULT_ENGINE = PROFILES[DEFAULT_GPU]
