"""The picker's TLS: the operator's certificate, read again when it is renewed, or one made here."""

import datetime
import logging
import ssl
from pathlib import Path

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from router.config.base import ConfigError
from router.config.picker import PickerSettings
from router.tls import load_identity, trusting

log = logging.getLogger(__name__)

_Files = tuple[bytes, bytes, bytes | None]  # the key, the certificate and the clients' authority


class Certificates:
    def __init__(self, settings: PickerSettings) -> None:
        self._settings = settings
        self._own = None if settings.cert_file else _self_signed()
        self._files = self._read()
        self._check()
        self._renewed: grpc.ServerCertificateConfiguration | None = None

    def credentials(self) -> grpc.ServerCredentials:
        return grpc.dynamic_ssl_server_credentials(
            _configuration(self._files),
            lambda: self._renewed,  # type: ignore[arg-type, return-value]
            require_client_authentication=self._settings.client_ca_file is not None,
        )

    def reload(self) -> None:
        """It reads files, so call it in a thread. The last good certificate stays in use."""
        try:
            if (files := self._read()) != self._files:
                self._files = files
                self._check()
                self._renewed = _configuration(files)
                log.info("the picker has a renewed certificate")
        except ConfigError as error:
            log.warning("%s; keeping the last certificate", error)

    def _read(self) -> _Files:
        settings = self._settings
        key, certificate = self._own or (_read(settings.key_file), _read(settings.cert_file))
        return key, certificate, _read(settings.client_ca_file) or None

    def _check(self) -> None:
        """gRPC would only say that it cannot bind the port."""
        settings, context = self._settings, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        if settings.cert_file:
            load_identity(context, "picker", settings.cert_file, settings.key_file)
        if settings.client_ca_file:
            trusting("picker.client_ca_file", settings.client_ca_file)


def _read(path: Path | None) -> bytes:
    try:
        return path.read_bytes() if path else b""
    except OSError as error:
        raise ConfigError(f"picker: {path} cannot be read: {error.strerror}") from None


def _configuration(files: _Files) -> grpc.ServerCertificateConfiguration:
    return grpc.ssl_server_certificate_configuration([files[:2]], files[2])


def _self_signed() -> tuple[bytes, bytes]:
    """It encrypts and proves nothing, which is what gateways expect of a picker by default."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "warmroute")])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("warmroute")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return private, certificate.public_bytes(pem)
