"""`warmroute explain`."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from router.config.base import ConfigError
from router.config.settings import ModelSettings
from router.fleet.tokenizers.files import TokenizerMissing, find_tokenizer
from router.prompt.encoder import Encoder


def explain(
    first: Annotated[Path, Argument(help="A request body, as JSON.")],
    second: Annotated[Path, Argument(help="The request that should hit its cache.")],
    tokenizer: Annotated[str | None, Option(help="Default: the first request's model.")] = None,
    chat_template: Annotated[Path | None, Option(help="The replicas' custom template.")] = None,
    route: Annotated[str | None, Option(help="Default: guessed from each body.")] = None,
    block_size: Annotated[int, Option(min=1, help="The replicas' block size.")] = 16,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say how much of two requests the cache can share, and why not more."""
    from router.lab.tools import explain as lab

    a, b = lab.read_request(first, route), lab.read_request(second, route)
    model = str(a.body.get("model", ""))
    encoder = None
    try:
        if not tokenizer and "/" not in model:
            raise TokenizerMissing("the request's model is no Hugging Face name")
        spec = find_tokenizer(tokenizer or model, ModelSettings(chat_template=chat_template))
        encoder = Encoder(spec)
    except (TokenizerMissing, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        if tokenizer:
            raise ConfigError(f"--tokenizer: {cause}") from None
        print(f"Comparing bytes, as {cause}; give --tokenizer for tokens.", file=sys.stderr)
    found = lab.explain(a, b, encoder, block_size)
    if as_json:
        print(json.dumps(asdict(found), indent=2))
        return
    print(f"They share the first {found.shared:,} {found.unit}", end="")
    print(f", of {found.lengths[0]:,} and {found.lengths[1]:,}.")
    if found.reusable_blocks is not None:
        print(f"The second can reuse {found.reusable_blocks:,} block(s) of {block_size} tokens.")
    if any(found.differing):
        print(f"\n  after   {found.before!r}")
        print(f"  first   {found.differing[0]!r}\n  second  {found.differing[1]!r}\n")
    print("\n".join(found.causes))
