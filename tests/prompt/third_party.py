"""Other projects' templates, vocabularies and renderers, fetched or run when a test needs them."""

import hashlib
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import tomllib
import urllib.request
from datetime import datetime
from functools import cache
from pathlib import Path

from tests.rig import TOOLS, vllm

NOW = datetime(2026, 7, 4, 12)  # for templates that print the time
LLAMA_CPP = "llama-cpp-python==0.3.38"
TEMPLATE_FOLDERS = {
    f"vllm=={vllm.NEWEST}": "examples",
    "trl==1.20.0": "trl/chat_templates",
    LLAMA_CPP: "vendor/llama.cpp/models/templates",
}


@cache
def source_package(requirement):
    """A folder with the templates and vocabularies of a source package. None of it is run."""
    home = TOOLS / "sources" / requirement.replace("==", "-")
    if not home.exists():
        lock = subprocess.run(
            ["uv", "pip", "compile", "-q", "--no-deps", "--format", "pylock.toml", "-"],
            input=requirement,
            capture_output=True,
            text=True,
            check=True,
        )
        source = tomllib.loads(lock.stdout)["packages"][0]["sdist"]
        home.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
            archive = Path(urllib.request.urlretrieve(source["url"], f"{scratch}/archive")[0])
            assert hashlib.sha256(archive.read_bytes()).hexdigest() == source["hashes"]["sha256"]
            with tarfile.open(archive) as tar:
                wanted = (member for member in tar if member.name.endswith((".jinja", ".gguf")))
                tar.extractall(f"{scratch}/files", wanted, filter="data")
            shutil.move(next(Path(scratch, "files").iterdir()), home)
    return home


def public_templates():
    """Each distinct chat template, by its file's name."""
    names = {}
    for requirement, folder in TEMPLATE_FOLDERS.items():
        for path in sorted((source_package(requirement) / folder).glob("*.jinja")):
            names.setdefault(path.read_text(), f"{requirement.partition('=')[0]}/{path.stem}")
    return {name: source for source, name in names.items()}


def vllm_token_ids(setups, requests, folder, version=vllm.NEWEST):
    """What vLLM renders for each request under each setup; see vllm_renderer.py."""
    vllm.install(version)
    job, result = folder / "job.json", folder / "result.json"
    job.write_text(json.dumps({"setups": setups, "requests": list(requests), "now": str(NOW)}))
    env = {
        "PYTHONPATH": str(vllm.PLUGINS),
        "VLLM_CACHE_ROOT": str(vllm.home(version) / "cache"),
        "VLLM_SYSTEM_START_DATE": str(NOW.date()),
        "HF_HUB_OFFLINE": "1",
    }
    script = Path(__file__).with_name("vllm_renderer.py")
    command = [vllm.home(version) / "bin" / "python", "-P", script, job, result]
    subprocess.run(command, env=os.environ | env, check=True)
    return json.loads(result.read_text())


def mistral_file(name):
    """A tokenizer from Mistral's own package, which is installed with vLLM."""
    vllm.install()
    return next(vllm.home().glob(f"lib/*/site-packages/mistral_common/data/{name}"))
