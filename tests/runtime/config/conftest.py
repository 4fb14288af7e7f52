import pytest

from seamkit.capabilities.errors import ConfigError
from seamkit.config import load_config


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="seamkit.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write_file


@pytest.fixture
def load_layers(write_file):
    def load_layers(*texts, **options):
        return load_config(
            [write_file(text, f"{i}.yaml") for i, text in enumerate(texts)], **options
        )

    return load_layers


@pytest.fixture
def load_error(load_layers):
    def load_error(*texts, **options):
        with pytest.raises(ConfigError) as raised:
            load_layers(*texts, **options)
        return raised.value

    return load_error
