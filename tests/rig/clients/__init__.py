"""Real clients as programs, installed into the tools folder. They are pointed at loopback only."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.rig import TOOLS
from tests.rig.programs import program

HERE = Path(__file__).parent
PYTHON = TOOLS / "python-clients-1"
NODE = TOOLS / "node-clients-1"

_PYTHON_PACKAGES = "openai-agents==0.30.0", "anthropic==2.25.0"
_NODE_PACKAGES = "openai@6.49", "@anthropic-ai/sdk@1.25", "undici@6", "@openai/codex@0.177.4"
_CODEX_CONFIG = """
model = "simulated"
model_provider = "router"
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features.plugins = false
features.apps = false

[model_providers.router]
name = "router"
base_url = "{url}/v1"
stream_idle_timeout_ms = {idle_ms}
stream_max_retries = 0
"""


def install():
    if not (PYTHON / "done").exists():
        subprocess.run(["uv", "venv", "-q", "--clear", PYTHON], check=True)
        subprocess.run(["uv", "pip", "install", "-q", "-p", PYTHON, *_PYTHON_PACKAGES], check=True)
        (PYTHON / "done").touch()
    if not (NODE / "done").exists():
        command = ["npm", "install", "--silent", "--prefix", NODE, *_NODE_PACKAGES]
        subprocess.run(command, check=True, env=os.environ | {"PATH": _path()})
        (NODE / "done").touch()


async def python_sdks(url, timeout_s):
    return json.loads(await _output(PYTHON / "bin/python", "-P", HERE / "sdks.py", url, timeout_s))


async def node_sdks(url, timeout_s):
    script = shutil.copy(HERE / "sdks.mjs", NODE)
    return json.loads(await _output(program("node"), script, url, timeout_s))


async def codex(url, idle_s, home):
    home.mkdir()
    (home / "config.toml").write_text(_CODEX_CONFIG.format(url=url, idle_ms=int(1000 * idle_s)))
    command = NODE / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--cd", home
    return [(await _output(*command, "codex stream", HOME=home, CODEX_HOME=home)).strip()]


def _path():
    return f"{Path(program('node')).parent}:{os.environ['PATH']}"


async def _output(*command, **env):
    process = await asyncio.create_subprocess_exec(
        *map(str, command),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={"PATH": _path(), **{name: str(value) for name, value in env.items()}},
    )
    try:
        printed, errors = await process.communicate()
    finally:
        if process.returncode is None:
            process.terminate()
    assert process.returncode == 0, errors.decode()[-3000:]
    return printed.decode()
