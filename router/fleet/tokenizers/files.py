"""Finds a model's tokenizer and chat templates, in a folder or on the Hugging Face Hub."""

import json
import re
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from router.config.loading import read_text
from router.config.settings import ModelSettings
from router.prompt import tekken
from router.prompt.chain import STRIDE
from router.prompt.encoder import TokenizerSpec

# A replica that runs offline gives its path in the Hub's cache as the model's root.
_HUB_CACHE_PATH = re.compile(r"models--([^/]+)/snapshots/([0-9a-f]+)")
_REPO_ID = re.compile(r"[\w.-]+(/[\w.-]+)?(@[\w./-]+)?")
# The architectures that vLLM renders in code, whatever template they ship.
_LAYOUTS = {
    "GptOssForCausalLM": "harmony",
    "DeepseekV32ForCausalLM": "deepseek_v32",
    "DeepseekV4ForCausalLM": "deepseek_v4",
    "DeepseekV4ForConditionalGeneration": "deepseek_v4",
    "DeepseekV41ForCausalLM": "deepseek_v41",
}


class TokenizerMissing(Exception):
    pass


def find_tokenizer(location: str, settings: ModelSettings) -> TokenizerSpec:
    """Blocks on disk and network. `location` is a folder, or `repo` or `repo@revision`."""
    files = _Files(location)
    tokenizer = files.path("tokenizer.json") or files.path(tekken.FILE_NAME)
    if tokenizer is None:
        raise TokenizerMissing(f"{location} has no tokenizer.json")
    config = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    variables = {**_special_tokens(config), **settings.chat_template_kwargs}
    custom = settings.chat_template
    templates = {"default": read_text(custom)} if custom else _templates(files, config)
    rendering = json.dumps([templates, variables, STRIDE], sort_keys=True, default=str)
    scheme = xxh3_64_hexdigest(tokenizer.read_bytes()) + xxh3_64_hexdigest(rendering.encode())
    architecture, *_ = files.json("config.json").get("architectures") or [""]
    layout = None if custom else _LAYOUTS.get(architecture)
    if tokenizer.name == tekken.FILE_NAME and not custom:
        layout = "mistral"
    return TokenizerSpec(
        scheme, str(tokenizer), templates, variables, layout, unanswered=files.unanswered
    )


class _Files:
    def __init__(self, location: str) -> None:
        self._folder: Path | None = None
        self._is_unreachable = False
        self.unanswered = ""  # the first file of which the Hub could not say whether it exists
        if (path := Path(location).expanduser()).exists():
            self._folder = path if path.is_dir() else path.parent
        elif cached := _HUB_CACHE_PATH.search(location):
            self._repo, self._revision = cached[1].replace("--", "/"), cached[2]
        elif _REPO_ID.fullmatch(location) and not location.startswith("."):
            self._repo, _, self._revision = location.partition("@")
        else:
            raise TokenizerMissing(f"{location} is no folder here, and no Hugging Face name")

    def path(self, name: str) -> Path | None:
        if self._folder:
            return self._folder / name if (self._folder / name).is_file() else None
        # Imported late: it is slow to load, and a router with a local tokenizer never needs it.
        from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache
        from huggingface_hub.utils.tqdm import disable_progress_bars

        disable_progress_bars()
        revision = self._revision or None
        try:
            cache_only = self._is_unreachable
            return Path(
                hf_hub_download(self._repo, name, revision=revision, local_files_only=cache_only)
            )
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.LocalEntryNotFoundError as error:
            # This stands for any failure, from a mirror's plain 404 to a timeout.
            cause = error.__cause__
            status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else 0
            is_absent = 400 <= status < 500 and status not in (408, 429)
            was_absent = try_to_load_from_cache(self._repo, name, revision=revision) is not None
            # The client tries for half a minute, so with no connection we ask it only once.
            self._is_unreachable = not status
            if constants.HF_HUB_OFFLINE or is_absent or was_absent:
                return None
            if name == "tokenizer.json":
                message = f"{self._repo} is not cached, and the Hub cannot give it"
                raise TokenizerMissing(message) from error
            self.unanswered = self.unanswered or name
            return None

    def json(self, name: str) -> dict[str, Any]:
        path = self.path(name)
        return dict(json.loads(read_text(path))) if path else {}


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    tokens = {}
    for name, token in config.items():
        text = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(text, str):
            tokens[name] = text
    return tokens


def _templates(files: _Files, config: dict[str, Any]) -> dict[str, str]:
    if path := files.path("chat_template.jinja"):
        templates = {"default": read_text(path)}
        if tool_use := files.path("additional_chat_templates/tool_use.jinja"):
            templates["tool_use"] = read_text(tool_use)
        return templates
    found = config.get("chat_template") or files.json("chat_template.json").get("chat_template")
    return templates_in(found)


def templates_in(value: Any) -> dict[str, str]:
    """From a `chat_template` field, which holds one template or several with names."""
    if isinstance(value, list):
        value = {t.get("name"): t.get("template") for t in value if isinstance(t, dict)}
    named = value if isinstance(value, dict) else {"default": value}
    return {
        name: source
        for name, source in named.items()
        if name in ("default", "tool_use") and source and isinstance(source, str)
    }
