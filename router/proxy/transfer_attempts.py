"""The two kinds of attempt that carry KV transfer parameters."""

import re

from router.api.events import closing_error, split_comments
from router.decision.metering import Metering
from router.decision.retries import Cause
from router.decision.transfers import Transfer, Transfers
from router.fleet.handover import PREFILL_PARAMS
from router.proxy.attempt import Attempt
from router.proxy.connections import Connections
from router.proxy.headers import reply_headers
from router.proxy.reply import Reply
from router.proxy.resume.transcript import Transcript
from router.proxy.wire.upstream import BROKEN, Connection

# A decoder that keeps its blocks for the next turn names them in its reply. Generated text cannot
# pose as this, since its quotes are escaped.
_PARAMS = re.compile(rb'"kv_transfer_params": ?\{[^{}]*\}')
_NO_PARAMS = b'"kv_transfer_params":null'
_EVENT = re.compile(rb"^data:", re.MULTILINE)
# vLLM sends so many events before it says whether the KV has come.
_OPENING_EVENTS = {"/v1/chat/completions": 1, "/v1/messages": 1, "/v1/responses": 2}
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")


class Prefill(Attempt):
    """Has the prefiller compute the prompt. None of its reply is for the client."""

    __slots__ = ()
    has_fallback = True

    def __init__(self, reply: Reply, transfer: Transfer, connections: Connections) -> None:
        super().__init__(reply, transfer.decision, connections)
        assert transfer.prefill
        self.server, self.lease = transfer.source, transfer.prefill
        transfer.abort = self.abort

    async def _read_plain(self) -> bytes:
        return self.first + await self.payload.read()

    def _request(self, header_lines: list[bytes], body: list[bytes] | None = None) -> list[bytes]:
        return super()._request(header_lines, self.decision.prefill_parts(PREFILL_PARAMS))


class Receive(Attempt):
    """Has the replica that answers fetch the KV. The client gets nothing until that has worked."""

    __slots__ = ("_transfer", "_transfers")
    has_fallback = True

    def __init__(
        self, reply: Reply, transfer: Transfer, connections: Connections, transfers: Transfers
    ) -> None:
        super().__init__(reply, transfer.decision, connections)
        self._transfer, self._transfers = transfer, transfers
        transfer.abort = self.abort

    @property
    def status(self) -> int:
        return (self.is_stream and closing_error(self.first)) or self.head.code

    async def start(self, header_lines: list[bytes]) -> Cause | None:
        if not (cause := await super().start(header_lines)):
            self.first = _PARAMS.sub(_NO_PARAMS, self.first)
        return cause

    def began_answer(
        self, metering: Metering, transcript: Transcript | None, may_splice: bool
    ) -> None:
        super().began_answer(metering, transcript, may_splice)
        if pass_on := self._pass_on:
            self._pass_on = lambda data: not _PARAMS.search(data) and pass_on(data)

    async def read(self, may_splice: bool = True) -> bytes:
        """Gives whole events, so that no parameters are cut in two."""
        data = await super().read(may_splice)
        while data and not data.endswith(_EVENT_ENDS) and (more := await super().read(False)):
            data += more
        return _PARAMS.sub(_NO_PARAMS, data)

    async def _ask(self, connection: Connection, header_lines: list[bytes]) -> bool:
        """Parameters are sent once, and not after a slow connect."""
        if self._connection is not None or not self._transfers.is_fresh(self._transfer):
            self.abort("stale")
            return False
        return await super()._ask(connection, header_lines)

    async def _read_plain(self) -> bytes:
        return self.first + await self.payload.read()

    async def _await_first_event(self) -> None:
        await super()._await_first_event()
        opening = _OPENING_EVENTS.get(self.decision.request.route.path, 0)
        while not (self.aborted or self.payload.at_eof() or self._has_passed(opening)):
            try:
                data = await self.payload.readany()
            except BROKEN:
                self.abort("reset")
                return
            if self.first.endswith(_EVENT_ENDS):
                comments, data = split_comments(data)
                if comments:
                    await self.reply.keep_alive(comments, reply_headers(self.head))
            self.first += data

    def _has_passed(self, events: int) -> bool:
        return self.first.endswith(_EVENT_ENDS) and len(_EVENT.findall(self.first)) > events

    def _request(self, header_lines: list[bytes], body: list[bytes] | None = None) -> list[bytes]:
        return super()._request(header_lines, self.decision.body_parts(self._transfer.params))
