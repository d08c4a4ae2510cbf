"""The memory that is kept in order to resume streams, and to explain misses."""

import random
import tracemalloc
from collections.abc import Callable
from typing import Annotated

import typer

from router.config.settings import LimitSettings
from router.decision.buffers import BodyBuffer, BodyBuffers
from router.lab.display import print_table
from router.lab.engine.replies import ChatReply
from router.lab.workloads.words import WORDS
from router.prompt.chain import STRIDE, WIDTH
from router.prompt.outline import Outline
from router.proxy.resume.transcript import Transcript
from router.routing.replica import Replica
from router.telemetry.miss_causes import History

TINY = ["--share 0.002"]

STREAMS, ANSWER_TOKENS, BODY_BYTES = 5000, 1000, 32 << 10
CONVERSATIONS, PROMPT_TOKENS, TURNS = 100_000, 8000, 3


def streams(count: int) -> object:
    buffers, reply, kept = BodyBuffers(LimitSettings()), ChatReply("i" * 32, "m" * 32, 1, False), []
    events = [reply.token(f" {word}") for word in WORDS]
    for _ in range(count):
        (body := BodyBuffer(buffers, "")).add(random.randbytes(BODY_BYTES))
        kept.append(transcript := Transcript("openai", body))
        for event in random.choices(events, k=random.randint(0, 2 * ANSWER_TOKENS)):
            transcript.feed(event)
    return kept


def conversations(count: int) -> object:
    history, replica = History(), Replica("replica")
    for _ in range(count):
        chain, last_turn = random.randbytes(PROMPT_TOKENS // STRIDE * WIDTH), 0
        pieces = [(500.0, [random.getrandbits(64) for _ in range(16)])]
        for _ in range(TURNS):
            outline = Outline(1, 2, 3, 4, random.getrandbits(64), last_turn, [], pieces)
            history.begin(replica, chain, outline)
            chain, last_turn = chain + random.randbytes(8 * WIDTH), outline.turn
    return history


def peak_megabytes(fill: Callable[[int], object], count: int) -> str:
    tracemalloc.start()
    fill(count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:,.0f}"


def main(share: Annotated[float, typer.Option(help="Of the usual numbers.")] = 1) -> None:
    open_streams, chats = int(share * STREAMS), int(share * CONVERSATIONS)
    rows = [
        [
            f"To resume {open_streams:,} streams, with bodies of 32 KB and 1,000 tokens so far",
            peak_megabytes(streams, open_streams),
        ],
        [
            f"To explain the misses of {chats:,} conversations of 8,000 tokens",
            peak_megabytes(conversations, chats),
        ],
    ]
    print_table(["Kept", "Peak, MB"], rows)


if __name__ == "__main__":
    typer.run(main)
