"""Each way in which a client may compress a body. A name starts with its Content-Encoding."""

import gzip
import sys
import zlib

import brotli

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd


def _in_two(pack):
    return lambda data: pack(data[: len(data) // 2]) + pack(data[len(data) // 2 :])


PACKERS = {
    "gzip": gzip.compress,
    "gzip of two members": _in_two(gzip.compress),
    "deflate": zlib.compress,
    "deflate with no header": lambda data: zlib.compress(data, wbits=-15),
    "br": lambda data: brotli.compress(data, quality=1),
    "zstd": zstd.compress,
    "zstd of two frames": _in_two(zstd.compress),
}
