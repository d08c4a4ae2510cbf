"""The `kv_transfer_params` of a prefill leg, of the decode leg that it hands over to, and of a pull."""

import secrets

import msgspec

PREFILL_PARAMS = b'{"do_remote_decode":true,"do_remote_prefill":false}'
NO_HANDOVER = "it gives no kv_transfer_params that a decoder can pull by; it needs NixlConnector"


class _Reply(msgspec.Struct):
    kv_transfer_params: msgspec.Raw


class _Handover(msgspec.Struct):
    """Parameters that lack one of these can stop the decoder's engine."""

    do_remote_prefill: bool
    remote_block_ids: list[msgspec.Raw]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: int
    transfer_mode: str = "pull"


def handover_in(reply: bytes) -> bytes | None:
    """The prefiller's parameters, byte for byte. None if a decoder must not be given them."""
    try:
        params = msgspec.json.decode(reply, type=_Reply).kv_transfer_params
        handover = msgspec.json.decode(params, type=_Handover)
    except (msgspec.MsgspecError, RecursionError):
        return None
    is_usable = handover.do_remote_prefill and handover.remote_block_ids
    return bytes(params) if is_usable and handover.transfer_mode == "pull" else None


def pull_params(address: str, engine: int = 0) -> dict[str, object]:
    """`address` is the `host:port` of a peer tier. vLLM adds each engine's number to the port."""
    host, _, port = address.rpartition(":")
    source = {"remote_host": host, "remote_port": int(port) + engine}
    return {"remote_kv_source": {"kv_request_id": secrets.token_hex(16), **source}}
