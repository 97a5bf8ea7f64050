"""Smoke tests for the fuzz targets, which otherwise run only under `make fuzz`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz.targets import REVIEW_FILES, TARGETS
from webhook.server.decoding import BadReviewError
from webhook.server.request_limits import check_request_limits


@pytest.mark.parametrize("name", TARGETS)
@given(data=st.data())
def test_fuzz_target_passes_on_mutated_seeds(name, data):
    target, load_seeds = TARGETS[name]
    seed = data.draw(st.sampled_from(list(load_seeds())))
    offset = data.draw(st.integers(0, len(seed)))
    target(seed[:offset] + data.draw(st.binary(max_size=3)) + seed[offset + data.draw(st.integers(0, 3)) :])


def test_check_request_limits_rejects_invalid_utf_8_in_lazily_decoded_field():
    [body] = [path.read_bytes() for path in REVIEW_FILES if path.stem == "pod-replicaset"]
    assert check_request_limits(body.replace(b'"f:labels"', '"f:läbels"'.encode()))
    with pytest.raises(BadReviewError, match="not JSON in UTF-8"):
        check_request_limits(body.replace(b'"f:labels"', b'"f:l\xffbels"'))
