import pytest


@pytest.fixture
def local_provider():
    return {"type": "local"}
