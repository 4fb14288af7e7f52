import json
from pathlib import Path

import pydantic
import pytest
import yaml
from jsonschema import Draft202012Validator
from packaging.version import Version

from seamkit.config.schema import generate_schemas
from tests.support.config import FULL_CONFIG, MANIFEST

REPOSITORY = Path(__file__).parents[3]


def is_valid(name, text):
    schema = json.loads((REPOSITORY / "docs/schemas" / name).read_text())
    return Draft202012Validator(schema).is_valid(yaml.safe_load(text))


@pytest.mark.skipif(
    Version(pydantic.VERSION) < Version("2.14"), reason="older versions keep fewer descriptions"
)
def test_the_schemas_are_current():
    for name, text in generate_schemas().items():
        committed = json.loads((REPOSITORY / "docs/schemas" / name).read_text())
        assert committed == json.loads(text), "run: python -m seamkit.config.schema docs/schemas"


def test_the_schemas_accept_valid_files():
    assert is_valid("config.json", FULL_CONFIG)
    assert is_valid("config.json", (REPOSITORY / "runtime/cli/template.yaml").read_text())
    assert is_valid("manifest.json", MANIFEST)


@pytest.mark.parametrize("key", ["deny", "key_file", "pass", "secrets: ", "base_url"])
def test_the_config_schema_rejects_a_misspelled_key(key):
    assert not is_valid("config.json", FULL_CONFIG.replace(key, "x" + key))
