"""The format and the renewal logic of the Secret with the self-managed certificates.

Every release must be able to read what an earlier release stored. All four keys are PEM:

    ca.crt   every CA that the API server must trust
    ca.key   the private key of the current CA, which is one of those
    tls.crt  the serving certificate
    tls.key  its private key
"""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography.x509 import Certificate

from webhook import pki

# How long a replaced CA stays trusted, for a replica that is disconnected from the API server during the rotation.
CA_OVERLAP_DURATION = timedelta(hours=1)


@dataclass(frozen=True)
class CertificateSecret:
    trusted_cas: tuple[Certificate, ...] = ()
    ca_key_pair: pki.KeyPair | None = None
    serving_key_pair: pki.KeyPair | None = None

    @classmethod
    def from_secret_data(cls, data: Mapping[str, str]) -> "CertificateSecret":
        """Parse a Secret's `data`. A corrupt value is treated as missing."""
        ca_crt, ca_key, tls_crt, tls_key = (
            base64.b64decode(data.get(key) or "") for key in ("ca.crt", "ca.key", "tls.crt", "tls.key")
        )
        return cls(
            tuple(pki.parse_certificates(ca_crt)),
            pki.parse_key_pair(ca_crt, ca_key),
            pki.parse_key_pair(tls_crt, tls_key),
        )

    def to_secret_data(self) -> dict[str, str]:
        pem_by_key = {"ca.crt": pki.encode_pem_bundle(self.trusted_cas)}
        for stem, key_pair in (("ca", self.ca_key_pair), ("tls", self.serving_key_pair)):
            if key_pair:
                pem_by_key = {f"{stem}.crt": key_pair.certificate_pem, f"{stem}.key": key_pair.key_pem} | pem_by_key
        return {key: base64.b64encode(pem).decode() for key, pem in pem_by_key.items()}

    def renew_if_due(
        self, host: str, published_cas: Iterable[Certificate], *, is_propagated: bool
    ) -> "CertificateSecret":
        """Return the Secret's desired content, which equals `self` if no renewal is due.

        `published_cas` are the CAs in the webhook configurations. `is_propagated` is whether all replicas have had time
        to load `serving_key_pair`.
        """
        now, ca_key_pair, serving_key_pair = datetime.now(UTC), self.ca_key_pair, self.serving_key_pair
        # If the Secret was lost, replicas still serve a certificate that a published CA signed.
        previous_cas = self.trusted_cas if ca_key_pair else (*self.trusted_cas, *published_cas)
        if not ca_key_pair or _needs_renewal(ca_key_pair.certificate, now):
            ca_key_pair = pki.generate_ca()
        elif (
            is_propagated
            and now > pki.get_issue_time(ca_key_pair.certificate) + CA_OVERLAP_DURATION
            and _is_valid_for_host(serving_key_pair, ca_key_pair, host)
        ):
            previous_cas = ()
        if (
            not serving_key_pair
            or not _is_valid_for_host(serving_key_pair, ca_key_pair, host)
            or _needs_renewal(serving_key_pair.certificate, now)
        ):
            serving_key_pair = pki.issue_certificate(ca_key_pair, [host])
        unexpired_cas = (ca for ca in previous_cas if now < ca.not_valid_after_utc)
        trusted_cas = tuple(dict.fromkeys((ca_key_pair.certificate, *unexpired_cas)))
        return CertificateSecret(trusted_cas, ca_key_pair, serving_key_pair)


def _needs_renewal(certificate: Certificate, now: datetime) -> bool:
    """Return whether `now` is in the last third of the certificate's validity period, or outside that period."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return not start <= now < end - (end - start) / 3


def _is_valid_for_host(serving_key_pair: pki.KeyPair | None, ca_key_pair: pki.KeyPair, host: str) -> bool:
    if serving_key_pair is None:
        return False
    certificate = serving_key_pair.certificate
    return pki.is_signed_by(certificate, ca_key_pair.certificate) and host in pki.get_subject_alt_names(certificate)
