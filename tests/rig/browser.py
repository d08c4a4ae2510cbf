"""Chromium from PATH, driven by Playwright."""

import contextlib
import shutil

from playwright.async_api import async_playwright, expect

_FLAGS = ["--disable-background-networking", "--disable-component-update"]

expect.set_options(timeout=30_000)


@contextlib.asynccontextmanager
async def browser_page(**options):
    """A page whose uncaught errors fail the test."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=_FLAGS
        )
        page, errors = await browser.new_page(**options), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        await browser.close()
        assert not errors
