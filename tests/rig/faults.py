"""Faults for a test's replica that more than one file needs."""

import asyncio

from aiohttp import web


async def cut_long_json(request):
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await response.write(b"[" + b"1," * (1 << 20))
    await asyncio.sleep(0.2)
    request.transport.abort()
    return response
