"""The router's own errors, in the shape of the API that was called."""

import json
import re
from typing import Any

from router.api.routes import Api

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    **_OPENAI_TYPES,
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
TOO_LONG = re.compile(rb"maximum context length|maximum model length|max_model_len")
_MESSAGE = re.compile(rb'"message": ?("(?:[^"\\]|\\.){1,2000}")')


class ApiError(Exception):
    """`code` is logged and counted. `message` goes to the caller alone."""

    def __init__(self, status: int, code: str, message: str, allow: str = "") -> None:
        super().__init__(status, code, message)
        self.status, self.code, self.message = status, code, message
        self.headers = {"Allow": allow} if allow else _HEADERS.get(status, {})

    @property
    def closes_connection(self) -> bool:
        """A router that is out of files needs the client's socket back."""
        return self.code == "router_exhausted"

    def body(self, api: Api) -> dict[str, Any]:
        ours = self.status >= 500
        if api == "messages":
            kind = _ANTHROPIC_TYPES.get(
                self.status, "api_error" if ours else "invalid_request_error"
            )
            return {"type": "error", "error": {"type": kind, "message": self.message}}
        kind = _OPENAI_TYPES.get(self.status, "server_error" if ours else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": None, "code": self.code}}

    def event(self, api: Api) -> bytes:
        """Ends a stream whose status has already been sent. The official SDKs raise on an `error`
        event, while Codex skips that and reads `response.failed`."""
        body = self.body(api)
        if api == "openai":
            return f"data: {json.dumps(body)}\n\n".encode()
        events = [body]
        if api == "responses":
            failed = {"object": "response", "status": "failed", "output": [], **body}
            if wait_s := self.status == 429 and self.headers.get("Retry-After"):
                # Codex waits for as long as a message with this code says, and tries again.
                message = f"{self.message} Please try again in {wait_s}s."
                failed["error"] = {"code": "rate_limit_exceeded", "message": message}
            events = [
                {**body, **body["error"], "type": "error", "sequence_number": 0},
                {"type": "response.failed", "sequence_number": 1, "response": failed},
            ]
        return "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()


def quoted_error(status: int, body: bytes) -> ApiError:
    """A replica's error as one of ours, for a client whose stream is already open."""
    found = _MESSAGE.search(body, 0, 8192)
    try:
        message = str(json.loads(found[1] if found else b""))
    except ValueError:
        message = f"The replica answered with status {status}, and not with a stream."
    code = "context_length_exceeded" if TOO_LONG.search(body, 0, 8192) else "upstream_error"
    return ApiError(status if status >= 400 else 502, code, message)
