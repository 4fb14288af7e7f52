import pytest

from seamkit.testing import ProviderContract


class TestEveryProvider(ProviderContract):
    pass


class TestOnTrio(ProviderContract):
    @pytest.fixture
    def anyio_backend(self):
        return "trio"

    @pytest.fixture
    def provider(self, local_provider):
        return local_provider


class TestOnTheOldestPython(ProviderContract):
    @pytest.fixture
    def provider(self, old_python):
        return {"type": "command", "argv": ["env"], "python": old_python}
