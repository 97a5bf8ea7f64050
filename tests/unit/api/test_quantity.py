"""Quantity parsing and formatting. The test vectors were recorded from kube-apiserver 1.34.3."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from webhook.api.quantity import QuantityError, canonicalize_quantity, describe_quantity, format_quantity, parse_millis

VECTORS = json.loads((Path(__file__).parents[2] / "fixtures" / "quantities.json").read_text())
# The API server's formatter overflows on 1000E, and stores 1.
ACCEPTED_VECTORS = [vector for vector in VECTORS if vector["code"] != 400 and vector["in"] != "1000E"]
# The API server returns these inputs unchanged, although they are not in canonical form.
NON_CANONICAL_OUTPUTS = {"+1", "01", "001Ki", "5.", "1E3", "1e+3", "1.234k", "1e+21"}


@pytest.mark.parametrize("vector", ACCEPTED_VECTORS, ids=lambda vector: repr(vector["in"]))
def test_canonicalize_quantity_matches_api_server(vector):
    actual, expected = canonicalize_quantity(vector["in"]), vector["webhook_saw"]
    assert parse_millis(actual) == parse_millis(expected)
    assert actual == expected or expected in NON_CANONICAL_OUTPUTS


@pytest.mark.parametrize(
    "raw_quantity", [*(vector["in"] for vector in VECTORS if vector["code"] == 400), "NaN", "1e3m", "1\n"]
)
def test_canonicalize_quantity_rejects_input_that_api_server_rejects(raw_quantity):
    with pytest.raises(QuantityError, match="is not a quantity"):
        canonicalize_quantity(raw_quantity)


def test_parse_millis_is_exact():
    assert [parse_millis(quantity) for quantity in ("1.1Gi", "1n", "-1n", "9E")] == [1181116006400, 1, -1, 9 * 10**21]


def test_parse_millis_saturates_huge_exponents_and_rejects_long_input():
    assert parse_millis("1e999999999") == parse_millis("1e99") > parse_millis("9E")
    assert parse_millis("1e-999999999") == 1
    with pytest.raises(QuantityError, match="at most 128"):
        parse_millis("1" * 129)


@given(st.integers(-(2**63), 2**63), st.booleans(), st.booleans())
def test_format_quantity_round_trips(amount, binary, exponent):
    assert parse_millis(format_quantity(amount, binary=binary, exponent=exponent)) == amount


def test_describe_quantity_uses_shorter_suffix_for_bytes():
    assert [describe_quantity("memory", parse_millis(quantity)) for quantity in ("1.5Gi", "100M")] == ["1536Mi", "100M"]
    assert describe_quantity("cpu", parse_millis("1024")) == "1024"
