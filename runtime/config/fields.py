"""The mapping between a dataclass's fields and the keys of a config file."""

import dataclasses
from typing import Any, get_origin

from seamkit.capabilities.formats import SetByLoader


def get_fields_by_key(dataclass: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields that a file can set. `dataclass` is a class or an instance."""
    return {
        field.metadata.get("alias", field.name): field
        for field in dataclasses.fields(dataclass)
        if field.init and get_origin(field.type) is not SetByLoader
    }


def get_values_by_key(instance: Any) -> dict[str, Any]:
    """Return the mapping from which the dataclass `instance` would be loaded."""
    fields = get_fields_by_key(instance)
    return {key: getattr(instance, field.name) for key, field in fields.items()}
