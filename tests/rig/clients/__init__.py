"""Real clients as programs, installed into the tools folder. They are pointed at loopback only."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

from tests.rig import TOOLS, vllm
from tests.rig.programs import program

HERE = Path(__file__).parent
PYTHON = TOOLS / "python-clients-1"
NODE = TOOLS / "node-clients-1"
SKYRL = TOOLS / "skyrl-client-1"

_PYTHON_PACKAGES = "openai-agents==0.30.0", "anthropic==2.25.0"
_NODE_PACKAGES = "openai@6.49", "@anthropic-ai/sdk@1.25", "undici@6", "@openai/codex@0.177.4"
_CODEX_CONFIG = """
model = "{model}"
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
env_key = "KEY"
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


async def skyrl(router_url, replica_urls, model):
    """It needs torch and transformers, so it runs in vLLM's environment."""
    if not (SKYRL / "done").exists():
        pip = ["uv", "pip", "install", "-q", "-p", vllm.home(), "--no-deps", "--target", SKYRL]
        subprocess.run([*pip, "--python-version", "3.12", "skyrl==0.5.0"], check=True)
        subprocess.run([*pip, "cloudpathlib", "orjson", "loguru", "ray", "msgpack"], check=True)
        (SKYRL / "done").touch()
    command = (
        vllm.home() / "bin/python",
        "-P",
        HERE / "trainer.py",
        router_url,
        model,
        *replica_urls,
    )
    return json.loads((await _output(*command, PYTHONPATH=SKYRL)).splitlines()[-1])


async def codex(url, idle_s, home, task="codex stream", model="simulated", key="none"):
    home.mkdir()
    config = _CODEX_CONFIG.format(url=url, idle_ms=int(1000 * idle_s), model=model)
    (home / "config.toml").write_text(config)
    command = NODE / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "--cd", home
    return [(await _output(*command, task, HOME=home, CODEX_HOME=home, KEY=key)).strip()]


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
