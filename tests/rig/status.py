"""Reads the status page's answers, and makes the trouble that it should show."""

import asyncio

from tests.rig.stack import CHAT, chat, key, until

LIMITED = "small"


async def status(router, query=""):
    return (await router.admin(f"/status?{query}")).json


async def found(router, query):
    return (await router.admin(f"/requests?{query}")).json["requests"]


def advice(shown):
    return [
        " ".join(problem.values()) for problem in shown["problems"] if problem["level"] != "note"
    ]


def named(request_id):
    return {"X-Request-Id": request_id}


def send(stack, router, body, headers=None):
    """Leaves a request under way until the test ends, or cancels it."""
    task = asyncio.create_task(router.post(body, CHAT, headers))
    stack.callback(task.cancel)
    return task


async def saturated(stack, **config):
    """One slot, and 32 streams that each keep it for 100 s. Most of them queue in the router."""
    replica = await stack.replica(max_num_seqs=1, step_s=0.5, prefill_tokens_per_s=1000)
    router = await stack.router([replica], queue={"max_wait_s": 600}, **config)
    headers = key("acme") if "tenants" in config else {}
    for n in range(32):
        send(stack, router, chat(n, stream=True, max_tokens=200), headers | named(f"job-{n}"))
        await until(lambda n=n: router.app.decider.limits.in_flight > n)
    await until(lambda: router.waiting("saturated") > 20)
    return router, replica


def fifteen_tenants(**limits):
    names = [f"team{n}" for n in range(14)]
    tenants = [{"name": name, "api_keys": [f"{name}-key"]} for name in (*names, LIMITED)]
    tenants[-1] |= limits
    return tenants


async def one_over_its_limit(router, each=4):
    """The tenant with the limit sends least."""
    for n in range(14):
        await asyncio.gather(*(router.post(chat("a"), CHAT, key(f"team{n}")) for _ in range(each)))
    return [(await router.post(chat(1), CHAT, key(LIMITED))).status for _ in range(2)]
