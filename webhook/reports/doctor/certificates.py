"""Checks that the API server trusts the serving certificate, and that no certificate is about to expire."""

import base64
from datetime import UTC, datetime, timedelta

from cryptography.x509 import Certificate

from webhook import pki
from webhook.install.names import MOUNTED_SECRET_NAME, SELF_MANAGED_SECRET_NAME, format_service_host
from webhook.install.parameters import TLS_SELF_MANAGED
from webhook.reports.doctor.context import CheckContext, CheckResult

_EXPIRY_WARNING_PERIOD = timedelta(days=14)
_SELF_MANAGED_REMEDIATION = "A running replica fixes this automatically; see the other checks and the log."
_MOUNTED_REMEDIATION = (
    "Renew the certificate, and put its CA into caBundle; with cert-manager, describe the Certificate."
)


async def check_certificates(context: CheckContext, check: CheckResult) -> str:
    is_self_managed = TLS_SELF_MANAGED in context.features and not context.is_out_of_cluster
    remediation = _SELF_MANAGED_REMEDIATION if is_self_managed else _MOUNTED_REMEDIATION
    # Without a caBundle, the API server verifies a URL against its system trust roots.
    encoded_bundles = {
        config.get("caBundle", "") for config in context.client_configs if "caBundle" in config or "service" in config
    }
    bundles = [pki.parse_certificates(base64.b64decode(bundle)) for bundle in sorted(encoded_bundles)]
    if not all(bundles):
        check.add_error("doctor/untrusted", "a webhook entry has no CA in its caBundle", remediation)
    for bundle in filter(None, bundles):
        _check_expiry(check, "the CA in caBundle", max(bundle, key=lambda ca: ca.not_valid_after_utc), remediation)
    if context.is_out_of_cluster:
        return "only caBundle is checked, since the server runs outside the cluster"

    name = SELF_MANAGED_SECRET_NAME if is_self_managed else MOUNTED_SECRET_NAME
    title = f"Secret {context.install_namespace}/{name}"
    secret = await context.client.get("Secret", name, context.install_namespace) or {}
    chain = pki.parse_certificates(base64.b64decode(secret.get("data", {}).get("tls.crt") or ""))
    if not chain:
        check.add_error("doctor/no-certificate", f"{title} is missing, or has no certificate in tls.crt", remediation)
        return "none"
    if (host := format_service_host(context.install_namespace)) not in pki.get_subject_alt_names(chain[0]):
        check.add_error("doctor/untrusted", f"the certificate in {title} is not for {host}", remediation)
    if not all(_is_chain_trusted(bundle, chain) for bundle in filter(None, bundles)):
        check.add_error("doctor/untrusted", f"no CA in caBundle signed the certificate in {title}", remediation)
    _check_expiry(check, f"the certificate in {title}", chain[0], remediation)
    return f"{'self-managed' if is_self_managed else 'mounted'}, valid until {chain[0].not_valid_after_utc:%Y-%m-%d}"


def _is_chain_trusted(ca_bundle: list[Certificate], chain: list[Certificate]) -> bool:
    return any(certificate == ca or pki.is_signed_by(certificate, ca) for certificate in chain for ca in ca_bundle)


def _check_expiry(check: CheckResult, description: str, certificate: Certificate, remediation: str) -> None:
    now, expiry = datetime.now(UTC), certificate.not_valid_after_utc
    if now >= expiry:
        check.add_error("doctor/expired", f"{description} expired on {expiry:%Y-%m-%d}", remediation)
    # A short-lived certificate is always near expiry. Renewal is due with a third of its lifetime left, so warn at a
    # quarter.
    elif expiry - now < min(_EXPIRY_WARNING_PERIOD, (expiry - certificate.not_valid_before_utc) / 4):
        check.add_warning("doctor/expiring", f"{description} expires at {expiry:%Y-%m-%d %H:%M} UTC", remediation)
