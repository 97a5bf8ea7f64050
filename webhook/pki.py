"""Generates and parses keys and certificates. Keys are ECDSA P-256, whose handshake costs a third less than RSA's."""

import ipaddress
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
ONE_YEAR = timedelta(days=365)
# Certificates are backdated by this duration, to tolerate clients whose clocks are slow.
_CLOCK_SKEW = timedelta(hours=1)


@dataclass(frozen=True)
class KeyPair:
    certificate: x509.Certificate
    key: ec.EllipticCurvePrivateKey = field(compare=False, repr=False)

    @property
    def certificate_pem(self) -> bytes:
        return self.certificate.public_bytes(serialization.Encoding.PEM)

    @property
    def key_pem(self) -> bytes:
        return self.key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
        )


def generate_ca(lifetime: timedelta = 10 * ONE_YEAR, now: datetime | None = None) -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = _build_subject_name("Podwright CA")
    builder = _create_certificate_builder(name, key, lifetime, now, is_ca=True).issuer_name(name)
    return KeyPair(builder.sign(key, hashes.SHA256()), key)


def issue_certificate(
    ca: KeyPair, names: Iterable[str], lifetime: timedelta = ONE_YEAR, now: datetime | None = None
) -> KeyPair:
    """Issue a serving certificate, signed by `ca`, for the DNS names and IP addresses in `names`."""
    key = ec.generate_private_key(ec.SECP256R1())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca.key.public_key())
    builder = (
        _create_certificate_builder(_build_subject_name("Podwright"), key, lifetime, now, is_ca=False)
        .issuer_name(ca.certificate.subject)
        .add_extension(issuer_id, critical=False)
        .add_extension(x509.SubjectAlternativeName([_build_subject_alt_name(name) for name in names]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return KeyPair(builder.sign(ca.key, hashes.SHA256()), key)


def get_issue_time(certificate: x509.Certificate) -> datetime:
    """Return the time at which this module issued `certificate`, correcting for the backdating."""
    return certificate.not_valid_before_utc + _CLOCK_SKEW


def encode_pem_bundle(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(serialization.Encoding.PEM) for certificate in certificates)


def parse_certificates(pem: bytes) -> list[x509.Certificate]:
    """Return the certificates in `pem`, or [] if it is malformed."""
    try:
        return x509.load_pem_x509_certificates(pem)
    except (ValueError, x509.InvalidVersion):
        return []


def parse_key_pair(certificates_pem: bytes, key_pem: bytes) -> KeyPair | None:
    """Return the key with its certificate from `certificates_pem`, or None if it has none or is not a valid EC key."""
    try:
        key = serialization.load_pem_private_key(key_pem, password=None)
        matching_certificates = [
            certificate
            for certificate in parse_certificates(certificates_pem)
            if certificate.public_key() == key.public_key()
        ]
    except (ValueError, TypeError, UnsupportedAlgorithm):
        return None
    if not matching_certificates or not isinstance(key, ec.EllipticCurvePrivateKey):
        return None
    return KeyPair(matching_certificates[0], key)


@lru_cache(maxsize=16)
def is_signed_by(certificate: x509.Certificate, ca_certificate: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(ca_certificate)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def get_subject_alt_names(certificate: x509.Certificate) -> list[str]:
    """Return the DNS names and IP addresses that `certificate` is valid for."""
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except (ValueError, x509.ExtensionNotFound):
        return []
    return [str(name.value) for name in names]


def write_certificate_files(output_directory: Path, names: Iterable[str]) -> None:
    """Write ca.crt, tls.crt and tls.key for `names` to `output_directory`. The new CA's private key is discarded."""
    ca = generate_ca()
    key_pair = issue_certificate(ca, names)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "ca.crt").write_bytes(ca.certificate_pem)
    (output_directory / "tls.crt").write_bytes(key_pair.certificate_pem)
    (output_directory / "tls.key").unlink(missing_ok=True)
    with os.fdopen(os.open(output_directory / "tls.key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(key_pair.key_pem)


def _build_subject_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _build_subject_alt_name(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _create_certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, lifetime: timedelta, now: datetime | None, *, is_ca: bool
) -> x509.CertificateBuilder:
    """Create a builder with the key identifier and key usage that Python 3.13's strict verification requires."""
    now = now or datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(ca=is_ca, path_length=0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )
