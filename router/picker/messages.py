"""The parts of Envoy's ext_proc protocol and of gRPC's health protocol that the picker uses.

They are declared here because the published stubs, `xds-protos`, overwrite files of the packages
that tracing needs. Only numbers and types reach the wire, and fields that are left out are skipped.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.struct_pb2 import Struct

from router.api.surface import Headers

EXT_PROC = "envoy.service.ext_proc.v3.ExternalProcessor"
HEALTH = "grpc.health.v1.Health"
FULL_DUPLEX = 4  # the body mode FULL_DUPLEX_STREAMED
SERVING, NOT_SERVING, SERVICE_UNKNOWN = 1, 2, 3

Message = Any  # the classes are made at run time

_OVERWRITE_OR_ADD = 2
# Each field is "number type", and "repeated" or "oneof" if it is that.
_MESSAGES = {
    "ProcessingRequest": {
        "request_headers": "2 HttpHeaders oneof",
        "response_headers": "3 HttpHeaders oneof",
        "request_body": "4 HttpBody oneof",
        "response_body": "5 HttpBody oneof",
        "request_trailers": "6 bytes oneof",
        "response_trailers": "7 bytes oneof",
        "metadata_context": "8 Metadata",
        "protocol_config": "11 ProtocolConfiguration",
    },
    "ProtocolConfiguration": {"request_body_mode": "1 int32", "response_body_mode": "2 int32"},
    "HttpHeaders": {"headers": "1 HeaderMap", "end_of_stream": "3 bool"},
    "HeaderMap": {"headers": "1 HeaderValue repeated"},
    "HeaderValue": {"key": "1 bytes", "value": "2 bytes", "raw_value": "3 bytes"},
    "HttpBody": {"body": "1 bytes", "end_of_stream": "2 bool"},
    "Metadata": {"filter_metadata": "1 Namespace repeated"},
    "Namespace": {"key": "1 string", "value": "2 bytes"},  # the value is a Struct
    "ProcessingResponse": {
        "request_headers": "1 PhaseResponse oneof",
        "response_headers": "2 PhaseResponse oneof",
        "request_body": "3 PhaseResponse oneof",
        "response_body": "4 PhaseResponse oneof",
        "request_trailers": "5 bytes oneof",
        "response_trailers": "6 bytes oneof",
        "immediate_response": "7 ImmediateResponse oneof",
        "dynamic_metadata": "8 bytes",  # a Struct
    },
    "PhaseResponse": {"response": "1 CommonResponse"},
    "CommonResponse": {"header_mutation": "2 HeaderMutation", "body_mutation": "3 BodyMutation"},
    "HeaderMutation": {
        "set_headers": "1 HeaderValueOption repeated",
        "remove_headers": "2 bytes repeated",
    },
    "HeaderValueOption": {"header": "1 HeaderValue", "append_action": "3 int32"},
    "BodyMutation": {"streamed_response": "3 HttpBody"},
    "ImmediateResponse": {
        "status": "1 HttpStatus",
        "headers": "2 HeaderMutation",
        "body": "3 bytes",
        "details": "5 string",
    },
    "HttpStatus": {"code": "1 int32"},
    "HealthCheckRequest": {"service": "1 string"},
    "HealthCheckResponse": {"status": "1 int32"},
}


def _classes() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="picker.proto", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        if any(text.endswith("oneof") for text in fields.values()):
            message.oneof_decl.add(name="phase")
        for field_name, text in fields.items():
            number, kind, *flags = text.split()
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if "repeated" in flags else field.LABEL_OPTIONAL
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if "oneof" in flags:
                field.oneof_index = 0
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


_CLASSES = _classes()
ProcessingRequest = _CLASSES["ProcessingRequest"]
ProcessingResponse = _CLASSES["ProcessingResponse"]
HealthCheckRequest = _CLASSES["HealthCheckRequest"]
HealthCheckResponse = _CLASSES["HealthCheckResponse"]


def headers_in(part: Message) -> list[tuple[str, str]]:
    """They are decoded as the proxy's are, since a user's name in a header is part of a salt."""
    return [
        (_text(header.key), _text(header.raw_value or header.value))
        for header in part.headers.headers
    ]


def encoded(headers: Mapping[str, str]) -> Headers:
    return tuple((name.encode(), _bytes(value)) for name, value in headers.items())


def metadata_in(message: Message, namespace: str) -> bytes:
    """A namespace's Struct, still encoded; empty if the message has none."""
    for entry in message.metadata_context.filter_metadata:
        if entry.key == namespace:
            return bytes(entry.value)
    return b""


def change_headers(
    phase: str, to_set: Headers, to_remove: Iterable[str], metadata: dict[str, Any] | None = None
) -> Message:
    reply = ProcessingResponse()
    mutation = getattr(reply, phase).response.header_mutation
    _set(mutation, to_set)
    mutation.remove_headers.extend(map(_bytes, to_remove))
    if metadata:
        struct = Struct()
        struct.update(metadata)
        reply.dynamic_metadata = struct.SerializeToString()
    return reply


def body_chunk(phase: str, data: bytes, is_last: bool) -> Message:
    reply = ProcessingResponse()
    chunk = getattr(reply, phase).response.body_mutation.streamed_response
    chunk.body, chunk.end_of_stream = data, is_last
    return reply


def keep_trailers(phase: str) -> Message:
    return ProcessingResponse(**{phase: b""})


def answer(status: int, headers: Headers, body: bytes, details: str = "") -> Message:
    """A reply of the picker's own. `details` reaches the gateway's access log."""
    reply = ProcessingResponse(
        immediate_response={"status": {"code": status}, "body": body, "details": details}
    )
    _set(reply.immediate_response.headers, headers)
    return reply


def _set(mutation: Message, headers: Headers) -> None:
    for name, value in headers:
        option = mutation.set_headers.add(append_action=_OVERWRITE_OR_ADD)
        option.header.key, option.header.raw_value = name.lower(), value


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
