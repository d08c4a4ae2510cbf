"""Learns what each model charges for the prompts that we cannot count exactly.

Such a prompt is described by the amounts of its ingredients: text of several kinds, messages, images
and so on. The engine's count is taken to be a weighted sum of those. A Kalman filter moves the
weights toward each reply's usage, quickly for an ingredient that it has seen little of.

Only counts change. Chains do not, so routers that have learned different things still agree.
"""

from collections.abc import Sequence

import numpy

from router.prompt.chain import TOKEN_BYTES, Prompt
from router.prompt.inputs import Chat, Media

# Each ingredient's weight before anything is learned, and how far off that may be.
_PRIORS = {
    "tokens": (1, 0.1),  # text that a tokenizer has counted
    # Other text, in units of four bytes.
    "letters": (1, 0.5),
    "spaces": (1, 1),
    "digits": (1, 2),
    "symbols": (1, 2),
    "two-byte characters": (1, 1),
    "longer characters": (1, 1),
    "request": (0, 30),
    "messages": (0, 3),
    "tool list": (0, 150),
    "tools": (0, 10),
    # Media, in its likely tokens. Some models charge by the image and not by its size.
    "image": (1, 1),
    "images": (0, 500),
    "unsized image": (1, 1),
    "audio": (1, 1),
    "unsized audio": (1, 1),
    "unsized video": (1, 1),
}
_INDEX = {name: index for index, name in enumerate(_PRIORS)}
_IS_MEDIA = numpy.arange(len(_PRIORS)) >= _INDEX["image"]
_WEIGHTS = numpy.array([weight for weight, _ in _PRIORS.values()], dtype=float)
_COVARIANCE = numpy.diag([float(spread) ** 2 for _, spread in _PRIORS.values()])

_NOISE = 0.04  # how far a count may be from the sum when the weights are right
_FORGETTING = 1e-4  # each reply brings back this much of the first uncertainty
_OUTLIER_SPREADS = 3
_MAX_FACTOR = 16  # an estimate stays within this factor of the uncorrected one
_SAMPLE_BYTES = 2048


def _kind_of(byte: int) -> str:
    if byte >= 0x80:
        return "two-byte characters" if byte < 0xE0 else "longer characters"
    if chr(byte).isalnum():
        return "letters" if chr(byte).isalpha() else "digits"
    return "spaces" if chr(byte) == " " else "symbols"


def _byte_units() -> numpy.ndarray:
    """For each byte value, what it adds to each ingredient. A character counts at its first byte."""
    units = numpy.zeros((256, len(_PRIORS)))
    for byte in (*range(0x80), *range(0xC0, 0x100)):
        length = 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0)
        units[byte, _INDEX[_kind_of(byte)]] = length / TOKEN_BYTES
    return units


_BYTE_UNITS = _byte_units()


def ingredients(chat: Chat | None, tokens: int, uncounted: bytes = b"") -> tuple[float, ...]:
    """`tokens` is the whole text's count. If no tokenizer made it, `uncounted` is that text."""
    amounts = [0.0] * len(_PRIORS)
    media: Sequence[Media] = chat.media if chat else ()
    filled = sum(item.filled_tokens for item in media)
    if uncounted:
        # A step that no character's length divides, so that every kind of byte is sampled.
        step = len(uncounted) // _SAMPLE_BYTES // 6 * 6 + 1
        counts = numpy.bincount(numpy.frombuffer(uncounted, "u1")[::step], minlength=256)
        amounts = (counts @ _BYTE_UNITS * step).tolist()
        for name, share in (("letters", 0.75), ("spaces", 0.25)):  # of the filler
            amounts[_INDEX[name]] = max(0, amounts[_INDEX[name]] - share * filled)
    else:
        amounts[_INDEX["tokens"]] = max(0, tokens - filled)
    if chat:
        amounts[_INDEX["request"]], amounts[_INDEX["messages"]] = 1, len(chat.messages)
        if chat.tools:
            amounts[_INDEX["tool list"]], amounts[_INDEX["tools"]] = 1, len(chat.tools)
    for item in media:
        amounts[_INDEX[item.kind if item.is_sized else f"unsized {item.kind}"]] += item.tokens
        amounts[_INDEX["images"]] += item.kind == "image"
    return tuple(amounts)


class _Filter:
    def __init__(self) -> None:
        self.weights, self._covariance = _WEIGHTS.copy(), _COVARIANCE.copy()

    def doubt(self, amounts: numpy.ndarray) -> int:
        """Of the tokens that these amounts come to, those that the replies have not yet borne out."""
        spread = float(amounts @ self._covariance @ amounts) ** 0.5
        return round(max(0, min(float(self.weights @ amounts), _OUTLIER_SPREADS * spread)))

    def update(self, amounts: numpy.ndarray, actual: int) -> None:
        self._covariance += _FORGETTING * (_COVARIANCE - self._covariance)
        direction = self._covariance @ amounts
        error = actual - self.weights @ amounts
        variance = amounts @ direction + (_NOISE * actual + 2) ** 2
        # One odd request, such as an hour of video, must not undo what many have taught.
        variance = max(variance, abs(error) * variance**0.5 / _OUTLIER_SPREADS)
        self.weights += direction * (error / variance)
        self._covariance -= numpy.outer(direction, direction / variance)


class Calibration:
    """Holds a few numbers for each model, and nothing of any prompt."""

    def __init__(self) -> None:
        self._filters: dict[str, _Filter] = {}

    def correct(self, prompt: Prompt) -> None:
        """Brings the counts of a prompt that has ingredients in line with what was learned."""
        if not prompt.tokens or not (learned := self._filters.get(prompt.counted_as)):
            return
        factor = float(learned.weights @ prompt.ingredients) / prompt.tokens
        factor = min(max(factor, 1 / _MAX_FACTOR), _MAX_FACTOR)
        if prompt.guessed:
            prompt.guessed = learned.doubt(_IS_MEDIA * prompt.ingredients)
        prompt.tokens = max(1, round(prompt.tokens * factor))
        prompt.opening_tokens = round(prompt.opening_tokens * factor)
        prompt.answer_at = round(prompt.answer_at * factor)
        prompt.answer_tokens = round(prompt.answer_tokens * factor)
        prompt.scale *= factor

    def learn(self, prompt: Prompt, actual_tokens: int) -> None:
        if actual_tokens > 0:
            if prompt.counted_as not in self._filters:
                self._filters[prompt.counted_as] = _Filter()
            self._filters[prompt.counted_as].update(numpy.array(prompt.ingredients), actual_tokens)
