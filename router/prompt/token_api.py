"""Reads a request to vLLM's token route, whose prompt is already token ids."""

from router.prompt.body import Body
from router.prompt.chain import digest
from router.prompt.inputs import NEWEST, Input, Tick, Version
from router.prompt.media import likely_tokens

_ID_MASK = (1 << 32) - 1


def read_token_ids(body: Body, tick: Tick, vllm: Version = NEWEST) -> list[Input]:
    """All images have the same placeholder ids, so the first id of each is replaced by its hash."""
    ids, features, parts = body.get("token_ids"), body.get("features"), body.get("content_parts")
    if type(ids) is not list:
        return []
    ids = ids.copy() if features or parts else ids
    for modality, hashes in features["mm_hashes"].items() if features else ():
        for item, place in zip(hashes, features["mm_placeholders"][modality], strict=True):
            ids[place["offset"]] = digest(item) & _ID_MASK
    if parts:  # the replica expands these, and the request does not say where
        ids[0] = digest(repr(parts)) & _ID_MASK
    return [Input(ids, media_tokens=sum(map(likely_tokens, parts or ())))]
