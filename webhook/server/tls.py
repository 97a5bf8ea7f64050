"""The serving certificate and its TLS context, which are reloaded without closing the listener."""

import asyncio
import logging
import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol

from webhook import pki
from webhook.controllers.certificates.ca_bundle import PROPAGATION_DELAY_SECONDS, CaBundleWatcher
from webhook.errors import PodwrightError
from webhook.install.names import SELF_MANAGED_SECRET_NAME

log = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 0.5


class KeyPairSource(Protocol):
    name: str

    def read_key_pair(self) -> tuple[bytes, bytes] | None:
        """Return the PEM certificate chain and private key to serve, or None if the source has no usable pair yet."""


class DirectoryKeyPairSource:
    """Reads the key pair from files that are renewed externally, for example by cert-manager."""

    def __init__(self, directory: Path) -> None:
        self._chain_path, self._key_path = directory / "tls.crt", directory / "tls.key"
        self.name = f"{self._chain_path} and {self._key_path}"

    def read_key_pair(self) -> tuple[bytes, bytes]:
        remediation = "; `podwright certs` generates one"
        return _read_file(self._chain_path, remediation), _read_file(self._key_path, remediation)


class SecretKeyPairSource:
    """Reads the key pair from the self-managed Secret, once the API server trusts its CA."""

    name = f"tls.crt and tls.key in Secret {SELF_MANAGED_SECRET_NAME}"

    def __init__(self, ca_bundle_watcher: CaBundleWatcher) -> None:
        self._ca_bundle_watcher = ca_bundle_watcher

    def read_key_pair(self) -> tuple[bytes, bytes] | None:
        key_pair = self._ca_bundle_watcher.secret.serving_key_pair
        if key_pair and self._ca_bundle_watcher.is_trusted_for(PROPAGATION_DELAY_SECONDS):
            return key_pair.certificate_pem, key_pair.key_pem
        return None


class ServingCertificate:
    """Serves the last valid key pair, even if its source becomes invalid or is deleted."""

    def __init__(self, source: KeyPairSource, client_ca_path: Path | None) -> None:
        self._source, self._client_ca_path = source, client_ca_path
        # None until a key pair is loaded.
        self.expires_at: datetime | None = None
        self.last_error: str | None = None
        self._loaded_pems: object = None
        # An SSLContext is unusable after a failed load. So each key pair gets a new context, and the listening
        # context only switches each connection to the newest one, in its SNI callback.
        self.listening_context = self._current_context = self._create_context(self._read_client_ca())
        self.listening_context.sni_callback = self._select_current_context
        self._reload_key_pair()

    async def poll_source(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            try:
                self._reload_key_pair()
                self.last_error = None
            except PodwrightError as error:
                if self.last_error != str(error):
                    log.error("%s%s", error, "; keeping the last valid certificate" if self.expires_at else "")
                self.last_error = str(error)

    def _select_current_context(
        self, connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object
    ) -> None:
        connection.context = self._current_context

    def _reload_key_pair(self) -> None:
        key_pair, client_ca_pem = self._source.read_key_pair(), self._read_client_ca()
        if key_pair is None or (key_pair, client_ca_pem) == self._loaded_pems:
            return
        context = self._create_context(client_ca_pem)
        try:
            with _expose_as_path(key_pair[0]) as chain_path, _expose_as_path(key_pair[1]) as key_path:
                context.load_cert_chain(chain_path, key_path, password="")
            certificate = pki.parse_certificates(key_pair[0])[0]
        except (OSError, IndexError):
            raise PodwrightError(f"{self._source.name} are not a PEM certificate and its key") from None
        not_before, not_after = certificate.not_valid_before_utc, certificate.not_valid_after_utc
        # With clock skew a certificate may not be valid yet. Accept it only if there is no other to serve.
        if (now := datetime.now(UTC)) > not_after or (now < not_before and self.expires_at):
            validity = f"from {not_before:%F %R} to {not_after:%F %R} UTC"
            raise PodwrightError(f"{self._source.name} are valid only {validity}")
        self._current_context, self._loaded_pems, self.expires_at = context, (key_pair, client_ca_pem), not_after
        log.info("certificate loaded; it expires %s", not_after)

    def _read_client_ca(self) -> bytes | None:
        return _read_file(self._client_ca_path) if self._client_ca_path else None

    def _create_context(self, client_ca_pem: bytes | None) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.num_tickets = 0  # The API server never resumes a session.
        if client_ca_pem is not None:
            if not (ca_certificates := pki.parse_certificates(client_ca_pem)):
                raise PodwrightError(f"{self._client_ca_path}: contains no PEM certificate")
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=pki.encode_pem_bundle(ca_certificates).decode())
        return context


@contextmanager
def _expose_as_path(pem: bytes) -> Iterator[str]:
    """Yield the path of a pipe that contains `pem`. `ssl` loads only from paths, and a pipe keeps the key off disk."""
    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb"):  # noqa: PTH123
        with open(write_fd, "wb") as pipe:  # noqa: PTH123
            os.set_blocking(write_fd, False)  # Fail instead of blocking if `pem` exceeds the pipe's 64 kB buffer.
            pipe.write(pem)
        yield f"/dev/fd/{read_fd}"


def _read_file(path: Path, remediation: str = "") -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise PodwrightError(f"{path}: {error.strerror}{remediation}") from None
