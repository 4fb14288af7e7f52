import os

import pytest

from tests.targets.e2b_http import run_fake_service
from tests.targets.e2b_service import API_KEY


@pytest.fixture
def e2b_service():
    with run_fake_service() as service:
        yield service


@pytest.fixture
def e2b_provider(e2b_service, monkeypatch):
    """The real SDK with the fake service. With this domain, no request can reach the cloud."""
    monkeypatch.setenv("FAKE_E2B_KEY", API_KEY)
    return {
        "type": "e2b",
        "api_key_env": "FAKE_E2B_KEY",
        "domain": "localhost",
        "api_url": e2b_service.url,
        "sandbox_url": e2b_service.url,
    }


@pytest.fixture
def e2b_cloud_provider():
    """E2B's own cloud, billed to the account of the key."""
    template = os.environ.get("SEAMKIT_TEST_E2B_TEMPLATE", "base")
    return {"type": "e2b", "api_key_env": "SEAMKIT_TEST_E2B_KEY", "template": template}
