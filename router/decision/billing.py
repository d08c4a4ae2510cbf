"""Works out what a request has used: by the engine's counts, or else by those that we are sure of."""

from router.decision.parsing import ParsedBody
from router.decision.request import Request
from router.prompt.chain import STRIDE, Prompt
from router.telemetry.record import CLIENT_GONE, Bill

_PLACE_ERROR = 0.25  # of a place in a prompt that is found by its characters, from the end


def prompt_tokens(parsed: ParsedBody, context_tokens: int) -> int:
    """Our one count of a prompt. A longer one than the context is truncated or refused."""
    counted = parsed.prompt.counted or parsed.passed_tokens
    return min(counted, context_tokens * parsed.prompt.inputs) if context_tokens else counted


def longest_output(parsed: ParsedBody) -> int:
    """0 if the request sets no limit."""
    return parsed.max_output_tokens * parsed.choices * parsed.prompt.inputs


def bill_for(request: Request, parsed: ParsedBody, context_tokens: int, block_tokens: int) -> Bill:
    """For a request that was sent to a replica with this context and these blocks."""
    route, record = request.route, request.record
    if not route.may_run_model:
        return Bill()  # a stored response has usage, but was billed when it was made
    prompt, output = record.reported_tokens, record.output
    is_estimate = prompt is None or record.is_estimate
    if prompt is None:
        has_run = record.first_token_s is not None or record.status in (200, CLIENT_GONE)
        if record.audio_s or not (output if route.is_passed else has_run):
            return Bill()
        prompt = prompt_tokens(parsed, context_tokens)
    if is_estimate:
        room = context_tokens * parsed.choices * parsed.prompt.inputs
        output = min(output, longest_output(parsed) or room or output)
    if record.cached is not None:
        return Bill(prompt, record.cached, output, is_estimate)
    cached = _likely_hit(parsed.prompt, record.predicted, prompt, block_tokens)
    # A pooling route never reports a hit, and most often has no cache.
    return Bill(prompt, cached, output, is_estimate or cached > 0 or not route.is_pooling)


def _likely_hit(prompt: Prompt, predicted: int, tokens: int, block_tokens: int) -> int:
    """`predicted` is whole strides of earlier prompts. The engine also has part of the next stride,
    and the answer that it gave to the last of those prompts."""
    if not predicted:
        return 0
    hit = predicted + max(0, STRIDE - block_tokens) // 2
    slack = _PLACE_ERROR * (prompt.tokens - prompt.answer_at)
    if -slack <= prompt.answer_at - predicted <= STRIDE + slack:
        hit += prompt.answer_tokens
    if not prompt.exact and prompt.inputs == 1:
        hit = hit * tokens // prompt.tokens
    return max(0, min(hit, (tokens - 1) // block_tokens * block_tokens))
