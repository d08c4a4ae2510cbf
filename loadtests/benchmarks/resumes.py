"""Streams whose replica is killed, on real vLLM.

By default, answers from real greedy inference are cut and set beside uncut ones. With --minutes, one
of three replicas is killed every minute under load.
"""

import asyncio
import contextlib
import random
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any

import anthropic
import openai
import typer
from huggingface_hub import snapshot_download

from loadtests.benchmarks.common import SECRET, config_flags, metric, scratch, tenants
from router.lab import processes
from router.lab.display import print_table
from tests.rig import vllm

TINY = ["--signal SIGTERM --prompts 1"]

KINDS = ("completions", "chat", "stop string", "tools", "reasoning", "messages", "responses")
TOPICS = (
    "rivers",
    "bread",
    "sorting a list in Python",
    "the Moon",
    "chess",
    "glass",
    "tea",
    "bees",
)
TOKENS, WAVES = 80, 3
# Reasoning is laid out as Qwen3 does it.
TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\\n' ~ tools | tojson ~ '<|im_end|>\\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' ~ m.role ~ '\\n' }}{% if m.role == 'assistant' %}"
    "{{ '<think>\\n' ~ (m.reasoning or '\\n') ~ '</think>' }}{% endif %}"
    "{{ m.content ~ '<|im_end|>\\n' }}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|im_start|>assistant\\n<think>\\n' ~ ('' if enable_thinking else '\\n</think>') }}{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}


def reasoning_tokenizer(folder: Path) -> Path:
    """The model's own, with two unused tokens renamed."""
    source = Path(snapshot_download(vllm.MODEL, allow_patterns="tokenizer*"))
    (folder := folder / "thinking").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        text = (source / name).read_text()
        text = text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>")
        (folder / name).write_text(text)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


class Sdks:
    def __init__(self, url: str) -> None:
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="team", max_retries=0)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="team", max_retries=0)

    async def answer(self, kind: str, topic: str, tokens: int) -> AsyncIterator[Any]:
        """Each piece of text, and last the reason for the ending with the usage."""
        question = f"Write a long essay about {topic}."
        said: Any = [{"role": "user", "content": question}]
        greedy: Any = {"model": vllm.MODEL, "extra_body": {"temperature": 0}}
        greedy["extra_body"]["chat_template_kwargs"] = {"enable_thinking": kind == "reasoning"}
        if kind == "messages":
            async with self.anthropic.messages.stream(
                messages=said, max_tokens=tokens, **greedy
            ) as events:
                async for text in events.text_stream:
                    yield text
                last = await events.get_final_message()
            yield last.stop_reason, last.usage.output_tokens
        elif kind == "responses":
            async with self.openai.responses.stream(
                input=question, max_output_tokens=tokens, **greedy
            ) as stream:
                numbers = []
                async for event in stream:
                    numbers.append(event.sequence_number)
                    if event.type == "response.output_text.delta":
                        yield event.delta
            assert numbers == list(range(len(numbers)))
            yield event.type, event.response.usage.output_tokens, event.response.output_text
        else:
            async for piece in self._chunks(kind, said, tokens, greedy):
                yield piece

    async def _chunks(self, kind: str, said: Any, tokens: int, greedy: Any) -> AsyncIterator[Any]:
        greedy |= {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
        if kind == "completions":
            del greedy["extra_body"]["chat_template_kwargs"]
            stream = await self.openai.completions.create(
                prompt=f"{said[0]['content']}\n\nFirst,", **greedy
            )
        else:
            more: Any = {"tools": {"tools": [TOOL]}, "stop string": {"stop": ["of the world"]}}
            stream = await self.openai.chat.completions.create(
                messages=said, **greedy, **more.get(kind, {})
            )
        ids, reason = set(), None
        async for chunk in stream:
            ids.add(chunk.id)
            for choice in chunk.choices:
                reason, delta = choice.finish_reason or reason, getattr(choice, "delta", None)
                thought = getattr(delta, "reasoning", None) or ""
                yield thought.upper() + (delta.content or "") if delta else choice.text
        yield reason, len(ids), chunk.usage.prompt_tokens, chunk.usage.completion_tokens


async def whole(answer: AsyncIterator[Any], after_s: float = 0) -> tuple[list[str], Any]:
    await asyncio.sleep(after_s)
    try:
        *texts, ending = [piece async for piece in answer]
    except (openai.APIError, anthropic.APIError):
        return [], "failed"
    return texts, ending


async def cut_answers(
    server: vllm.Server, config: list[str], number: int, prompts: int
) -> Counter[tuple[str, str]]:
    """All the answers begin on `server`, in waves, so that they are cut at different points."""
    found, jobs = Counter[tuple[str, str]](), [(k, t) for k in KINDS for t in TOPICS[:prompts]]
    with processes.router([], *config, env=SECRET) as router:
        sdks = Sdks(router.url)
        uncut = await asyncio.gather(*(whole(sdks.answer(*job, TOKENS)) for job in jobs))
        progress = Counter[tuple[str, str]]()

        async def watched(job: tuple[str, str]) -> AsyncIterator[Any]:
            async for piece in sdks.answer(*job, TOKENS):
                progress[job] += 1
                yield piece

        tasks = []
        for wave in (jobs[start::WAVES] for start in random.sample(range(WAVES), WAVES)):
            tasks += [(job, asyncio.create_task(whole(watched(job)))) for job in wave]
            pieces = random.randint(3, 20)
            while not all(progress[job] >= pieces or task.done() for job, task in tasks):
                await asyncio.sleep(0.01)
        found.update((job[0], "cut") for job, task in tasks if not task.done())
        (server.signal if number == signal.SIGKILL else server.process.send_signal)(number)
        for job, task in tasks:
            (texts, ending), (expected, expected_ending) = await task, uncut[jobs.index(job)]
            is_equal = "".join(texts) == "".join(expected) and ending == expected_ending
            found[job[0], "failed" if ending == "failed" else "equal" if is_equal else "other"] += 1
            if not is_equal:
                print(
                    job,
                    ["".join(expected), "".join(texts)],
                    expected_ending,
                    ending,
                    file=sys.stderr,
                )
        found["all", "resumed"] = int(metric(router, "cut_streams_total", 'outcome="resumed"'))
    return found


def compare(signals: list[str], prompts: int) -> None:
    with scratch() as folder:
        tokenizer = reasoning_tokenizer(folder)
        flags = ["--dtype", "float32", "--tokenizer", tokenizer, "--reasoning-parser", "qwen3",
                 "--chat-template", tokenizer / "chat_template.jinja", "--max-model-len", 1024,
                 "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]  # fmt: skip
        rows = []
        with vllm.servers(*[flags] * (1 + len(signals)), worker="TorchWorker") as (spare, *doomed):
            for name, server in zip(signals, doomed, strict=True):
                # The spare's weight is so low that it gets requests only once the other has gone.
                replicas = [{"url": server.url}, {"url": spare.url, "weight": 1e-6}]
                settings = {
                    "replicas": replicas,
                    "tenants": tenants("team"),
                    "policy": "prefix-hash",
                }
                settings["routing"] = {"hash_load_factor": 1000}
                config = config_flags(folder, tokenizer=str(tokenizer), **settings)
                found = asyncio.run(cut_answers(server, config, signal.Signals[name], prompts))
                rows += [
                    [name, k, *(found[k, n] for n in ("cut", "equal", "other", "failed"))]
                    for k in KINDS
                ]
                print(
                    f"{name}: {found['all', 'resumed']} of {len(KINDS) * prompts} were cut and resumed"
                )
    print_table(["Signal", "Stream", "Under way", "Equal", "Another answer", "Failed"], rows)
    if any(row[-1] for row in rows) or not found["all", "resumed"]:
        raise typer.Exit(1)


async def churn(minutes: int, streams: int) -> None:
    ends = Counter[bool]()
    with scratch() as folder, contextlib.ExitStack() as stack:
        servers = stack.enter_context(vllm.servers([], [], [], LAB_STEP_MS="100"))
        config = config_flags(folder, tenants=tenants("team"), usage_log=str(folder / "usage"))
        with processes.router([server.url for server in servers], *config, env=SECRET) as router:
            sdks, is_running = Sdks(router.url), True

            async def user(kind: str) -> None:
                while is_running:
                    _, ending = await whole(
                        sdks.answer(kind, str(random.random()), random.randint(50, 300))
                    )
                    ends[ending == "failed"] += 1

            kinds = "completions", "chat", "messages", "responses"
            users = asyncio.gather(*(user(kinds[n % len(kinds)]) for n in range(streams)))
            for minute in range(minutes):
                next_minute = asyncio.create_task(asyncio.sleep(60))
                await asyncio.sleep(10)
                servers[minute % 3].signal(signal.SIGKILL)
                port = int(servers[minute % 3].url.rpartition(":")[2])
                fresh = vllm.servers([], port=port, LAB_STEP_MS="100")
                (servers[minute % 3],) = await asyncio.to_thread(stack.enter_context, fresh)
                await next_minute
            is_running = False
            await users
            resumed = int(metric(router, "cut_streams_total", 'outcome="resumed"'))
        lines = len((folder / "usage").read_text().splitlines())
    print_table(
        ["Kills", "Streams", "Resumed", "Failed", "Usage lines"],
        [[minutes, ends.total(), resumed, ends[True], lines]],
    )


def main(
    signals: Annotated[list[str] | None, typer.Option("--signal", help="Repeat it.")] = None,
    prompts: Annotated[int, typer.Option(max=len(TOPICS), help="For each kind of stream.")] = 4,
    minutes: int = 0,
    streams: Annotated[int, typer.Option(help="At once, with --minutes.")] = 48,
) -> None:
    if minutes:
        asyncio.run(churn(minutes, streams))
    else:
        compare(signals or ["SIGKILL", "SIGTERM"], prompts)


if __name__ == "__main__":
    typer.run(main)
