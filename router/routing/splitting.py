"""Says when a prompt's KV should come from another replica, and from which.

Both rules begin with a lease that the policy has already booked on the replica that will answer. So
a request waits in the queue before its first leg and never between two, and it can always fall back
on that lease.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from router.prompt.chain import STRIDE, WIDTH
from router.routing.job import Job
from router.routing.placement import Lease, Placer
from router.routing.replica import Replica

Role = Literal["prefill", "decode", "both"]

SPLIT_ABOVE_TOKENS = 4096

# Computing a prompt on a decoder stalls its streams, so a prefiller is worth a longer wait, up to
# this. Past it the decoders help out, and then their backlog makes requests wait in the fair queue.
_TIMES_AS_LONG, _MORE_S = 2, 5.0
# A pull takes a few of the engine's steps however little it brings.
_LEAST_PULL_TOKENS, _LEAST_PULL_S = 256, 0.01


def book_prefill(
    placer: Placer,
    decode: Lease,
    prefillers: Sequence[Replica],
    now: float,
    above_tokens: int = SPLIT_ABOVE_TOKENS,
    unarrived_tokens: int = 0,
) -> Lease | None:
    """The prefill leg's lease, or None if the decoder should compute the prompt itself.

    `unarrived_tokens` count as cached on the decoder, but another request has yet to bring them.
    """
    prompt, decoder = decode.prompt, decode.replica
    if not prefillers or prompt.tokens - decode.cached + unarrived_tokens <= above_tokens:
        return None
    choice = placer.policy(prompt, placer.match(prompt), prefillers)
    prefiller, held = choice.replica, choice.held
    split_s = (prefiller.prefill + prompt.tokens - held) / prefiller.prefill_rate
    # A decoder's own rate is measured on prompts that it was mostly spared.
    unsplit_s = decoder.prefill / min(decoder.prefill_rate, prefiller.prefill_rate)
    if split_s > _TIMES_AS_LONG * unsplit_s + _MORE_S:
        return None
    decode.receive(prompt.tokens)
    return placer.book(Job(prompt, indexed=decode.indexed), choice, now)


def unarrived_tokens(decode: Lease, splits: Iterable[tuple[Lease, int]]) -> int:
    """How much of a lease's predicted hit is still with a prefiller.

    `splits` are the decoder's leases that await their KV, each with the tokens that it had before.
    """
    end = int(decode.cached / decode.prompt.scale) // STRIDE * WIDTH
    last = decode.prompt.chain[end - WIDTH : end] if end else b""
    had = [own for other, own in splits if last and other.prompt.chain[end - WIDTH : end] == last]
    return max(0, decode.cached - min(had, default=decode.cached))


def choose_holder(
    placer: Placer, lease: Lease, may_send: Callable[[Replica], bool]
) -> tuple[Replica | None, int]:
    """The replica to pull from and the tokens that it holds, if that beats computing them."""
    prompt, receiver = lease.prompt, lease.replica
    least = lease.cached + max(_LEAST_PULL_TOKENS, _LEAST_PULL_S * receiver.prefill_rate)
    if prompt.tokens < least or not lease.indexed:
        return None, 0
    held = placer.occupancy.offloaded(prompt.chain, prompt.scale)
    holders = [r for r, tokens in held.items() if tokens >= least and r is not receiver]
    holders.sort(key=lambda replica: (-held[replica], replica.requests))
    holder = next(filter(may_send, holders), None)
    return (holder, held[holder]) if holder else (None, 0)
