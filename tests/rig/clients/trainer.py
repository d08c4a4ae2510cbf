"""Ten training steps through SkyRL's own client. Prints the reason that each turn ended with."""

import asyncio
import itertools
import json
import os
import random
import re
import sys
import types
import typing

import aiohttp
import typing_extensions

typing.TypedDict = typing_extensions.TypedDict  # SkyRL is written for Python 3.12
# This package's own imports need most of the trainer, and the client uses none of them.
sys.modules["skyrl.train.utils"] = package = types.ModuleType("skyrl.train.utils")
package.__path__ = [f"{os.environ['PYTHONPATH']}/skyrl/train/utils"]

from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (  # noqa: E402
    RemoteInferenceClient,
)


async def rollout(client, prompt, session):
    reasons = []
    for length in (80, 10, 10):
        sampling = {"max_tokens": length, "logprobs": None}
        batch = {
            "prompt_token_ids": [prompt],
            "sampling_params": sampling,
            "session_ids": [session],
        }
        answer = await client.generate(batch)
        prompt = prompt + answer["response_ids"][0] + random.choices(range(100, 999), k=60)
        reasons += answer["stop_reasons"]
    await client.finish_session(session)
    return reasons


async def until_running(replica_urls):
    async with aiohttp.ClientSession() as http:
        for url in itertools.cycle(replica_urls):
            async with http.get(f"{url}/metrics") as reply:
                if re.search(r"\nvllm:num_requests_running\S* [1-9]", await reply.text()):
                    return


async def update_weights(client, step):
    """Each way of doing so, while a batch runs."""
    if step % 3 == 0:
        await client.pause("keep", clear_cache=bool(step % 2))
        await asyncio.sleep(1.5)
        await client.resume()
    elif step % 3 == 1:
        await client.sleep(level=1)
        await asyncio.sleep(1.5)
        await client.wake_up()
    else:
        await client.reset_prefix_cache(reset_running_requests=True)


async def main(router_url, model, *replica_urls):
    reasons = []
    async with RemoteInferenceClient(router_url, list(replica_urls), 1, model) as client:
        for step in range(10):
            prompts = [random.choices(range(100, 999), k=600) for _ in range(2)]
            batch = asyncio.gather(
                *(rollout(client, prompts[n % 2], f"{step}-{n}") for n in range(8))
            )
            await (asyncio.wait_for(until_running(replica_urls), 60) if step < 5 else batch)
            await update_weights(client, step)
            reasons.append([reason for own in await batch for reason in own])
    print(json.dumps(reasons))


asyncio.run(main(*sys.argv[1:]))
