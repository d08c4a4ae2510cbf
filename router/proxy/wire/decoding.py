"""aiohttp's decompression, run only once a caller is known and for as long as its body is wanted."""

from collections.abc import Iterator
from typing import cast

from aiohttp import StreamReader
from aiohttp.http_exceptions import ContentEncodingError
from aiohttp.http_parser import DeflateBuffer

ENCODINGS = ("gzip", "deflate", "br", "zstd")
UNDECODABLE = ContentEncodingError


class Decoder:
    """It stands in for the stream that `DeflateBuffer` writes to."""

    _low_water = 0

    def __init__(self, encoding: str) -> None:
        self._piece = b""
        self._buffer = DeflateBuffer(cast("StreamReader", self), encoding)

    def pieces(self, chunk: bytes) -> Iterator[bytes]:
        """A small chunk can stand for gigabytes, so each piece is made only when it is asked for."""
        has_more = True
        while has_more:
            has_more, chunk = self._buffer.feed_data(chunk, len(chunk)), b""
            piece, self._piece = self._piece, b""
            yield piece

    def feed_data(self, piece: bytes, size: int) -> None:
        self._piece = piece
