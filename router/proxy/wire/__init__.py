"""HTTP at the level of bytes, and the only code that touches aiohttp's internals.

aiohttp's public client and responses cost more CPU than all the rest of the router, so these
modules go beneath them. tests/proxy/wire has a test for each thing that they rely on.
"""
