"""The fingerprint format. Changing any value made here empties every fleet's affinity."""

import struct
import sys
from array import array
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from router.prompt.outline import Outline

STRIDE = 64  # tokens per fingerprint
WIDTH = 8  # bytes per fingerprint in a chain
TOKEN_BYTES = 4  # a packed token id; also the bytes of text that count as one token

_STRIDE_BYTES = STRIDE * TOKEN_BYTES


class Prompt(msgspec.Struct, gc=False):
    """All that routing knows of a request's text."""

    chain: bytes = b""  # one fingerprint per stride, each covering everything before it
    tokens: int = 0
    exact: bool = False  # the tokens are the engine's own, so a prediction can be checked
    opening: int = 0  # a digest of the conversation through its first user message
    opening_tokens: int = 0
    scale: float = 1.0  # the engine's tokens for each token that the chain stands for
    # For a count that is an estimate: what it was made of, and for which model. See calibration.py.
    ingredients: tuple[float, ...] = ()
    counted_as: str = ""
    guessed: int = 0  # of the tokens, those that are only a guess at load, as for an image
    inputs: int = 1  # the prompts in a batch
    # The model's last answer in a conversation: about where it starts, and its length.
    answer_at: int = 0
    answer_tokens: int = 0
    chars: int = 0  # of the text that was tokenized
    outline: Outline | None = None

    @property
    def counted(self) -> int:
        """The tokens that may be set against a limit, or billed."""
        return max(0, self.tokens - self.guessed)


def digest(*fields: str) -> int:
    return xxh3_64_intdigest(framed(*fields))


def framed(*fields: str) -> bytes:
    """Each field carries its length, so that ("ab", "c") and ("a", "bc") differ."""
    data = b""
    for field in fields:
        encoded = field.encode("utf-8", "surrogatepass")
        data += b"%d:%b" % (len(encoded), encoded)
    return data


def pack(token_ids: Sequence[int]) -> bytes:
    packed = array("I", token_ids)
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def extend(last: int, data: bytes) -> tuple[bytes, int, bytes]:
    """Fingerprints of the whole strides in `data`, the last of them, and the data left over."""
    whole = len(data) - len(data) % _STRIDE_BYTES
    fingerprints = [
        last := xxh3_64_intdigest(data[start : start + _STRIDE_BYTES], last)
        for start in range(0, whole, _STRIDE_BYTES)
    ]
    return struct.pack(f"<{len(fingerprints)}Q", *fingerprints), last, data[whole:]


def short_chain(root: int, data: bytes) -> bytes:
    """The one fingerprint of a prompt that is shorter than a stride."""
    return xxh3_64_intdigest(data, root).to_bytes(WIDTH, "little") if data else b""


def chain_of(root: int, data: bytes) -> bytes:
    return extend(root, data)[0] or short_chain(root, data)


def fingerprint_at(chain: bytes, index: int) -> int:
    return int.from_bytes(chain[index * WIDTH : (index + 1) * WIDTH], "little")
