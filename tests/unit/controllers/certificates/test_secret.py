"""The renewal of self-managed certificates, and the compatibility of their stored format."""

import base64
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from cryptography.hazmat.primitives import serialization

from webhook import pki
from webhook.controllers.certificates.secret import CertificateSecret

HOST = "podwright.podwright.svc"
SECRET_KEYS = ("ca.crt", "ca.key", "tls.crt", "tls.key")


def build_secret(*, ca_age_days=0.0, serving_age_days=0.0, previous_cas=()):
    now = datetime.now(UTC)
    ca_key_pair = pki.generate_ca(now=now - timedelta(ca_age_days))
    serving_key_pair = pki.issue_certificate(ca_key_pair, [HOST], now=now - timedelta(serving_age_days))
    return CertificateSecret((ca_key_pair.certificate, *previous_cas), ca_key_pair, serving_key_pair)


def renew_and_verify(secret, *published_cas, host=HOST, is_propagated=True):
    renewed_secret = secret.renew_if_due(host, published_cas, is_propagated=is_propagated)
    assert pki.is_signed_by(renewed_secret.serving_key_pair.certificate, renewed_secret.trusted_cas[0])
    assert CertificateSecret.from_secret_data(renewed_secret.to_secret_data()) == renewed_secret
    return renewed_secret


def test_secret_reads_and_writes_original_format():
    secret = build_secret(previous_cas=[pki.generate_ca().certificate])

    def encode_sec1_key(key_pair):
        key_format = serialization.PrivateFormat.TraditionalOpenSSL
        return key_pair.key.private_bytes(serialization.Encoding.PEM, key_format, serialization.NoEncryption())

    bundle = b"".join(ca.public_bytes(serialization.Encoding.PEM) for ca in secret.trusted_cas)
    pems = (
        bundle,
        encode_sec1_key(secret.ca_key_pair),
        secret.serving_key_pair.certificate_pem,
        encode_sec1_key(secret.serving_key_pair),
    )
    data = {key: base64.b64encode(pem).decode() for key, pem in zip(SECRET_KEYS, pems, strict=True)}
    assert CertificateSecret.from_secret_data(data | {"from-a-later-release": "AA=="}) == secret
    assert secret.to_secret_data() == data


def test_renewal_changes_nothing_in_first_two_thirds_of_validity_period():
    secret = build_secret(ca_age_days=2400, serving_age_days=240)
    assert renew_and_verify(secret) == secret


@pytest.mark.parametrize("age_days", [245, 400, -1], ids=["due", "expired", "not-yet-valid"])
def test_renewal_reissues_serving_certificate_with_same_ca(age_days):
    secret = build_secret(serving_age_days=age_days)
    renewed_secret = renew_and_verify(secret)
    assert renewed_secret.serving_key_pair != secret.serving_key_pair
    assert replace(renewed_secret, serving_key_pair=secret.serving_key_pair) == secret


def test_renewal_updates_host_name_when_secret_is_restored_into_another_namespace():
    renewed_secret = renew_and_verify(build_secret(), host="podwright.infra.svc")
    assert pki.get_subject_alt_names(renewed_secret.serving_key_pair.certificate) == ["podwright.infra.svc"]


def test_renewal_replaces_expiring_ca_and_keeps_it_trusted():
    secret = build_secret(ca_age_days=2450)
    renewed_secret = renew_and_verify(secret)
    assert renewed_secret.trusted_cas == (renewed_secret.ca_key_pair.certificate, secret.ca_key_pair.certificate)
    assert renew_and_verify(renewed_secret) == renewed_secret


@pytest.mark.parametrize(
    ("ca_age_days", "is_propagated", "expected_ca_count"), [(0.04, True, 2), (0.05, False, 2), (0.05, True, 1)]
)
def test_renewal_removes_previous_ca_only_after_overlap_and_propagation(ca_age_days, is_propagated, expected_ca_count):
    secret = build_secret(ca_age_days=ca_age_days, previous_cas=[pki.generate_ca().certificate])
    assert len(renew_and_verify(secret, is_propagated=is_propagated).trusted_cas) == expected_ca_count


def test_renewal_adopts_published_cas_only_when_secret_was_lost():
    published_ca = pki.generate_ca().certificate
    assert published_ca in renew_and_verify(CertificateSecret(), published_ca).trusted_cas
    assert published_ca not in renew_and_verify(build_secret(), published_ca).trusted_cas


@pytest.mark.parametrize("key", SECRET_KEYS)
@pytest.mark.parametrize("corruption", ["empty", "truncated", "mismatched"])
def test_renewal_repairs_corrupt_value(key, corruption):
    data = build_secret().to_secret_data()
    corrupt_values = {"empty": "", "truncated": data[key][:200], "mismatched": build_secret().to_secret_data()[key]}
    data[key] = corrupt_values[corruption]
    renewed_secret = renew_and_verify(CertificateSecret.from_secret_data(data))
    assert renewed_secret.to_secret_data()[key] != data[key]
    assert renew_and_verify(renewed_secret) == renewed_secret
