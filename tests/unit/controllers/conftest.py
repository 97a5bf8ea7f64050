import pytest

from tests.support.fake_client import FakeApiServer


@pytest.fixture
def server():
    return FakeApiServer()
