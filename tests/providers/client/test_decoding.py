import copy
from typing import Literal

import pytest

from seamkit.providers.client.decoding import MIN_COLUMNAR_ROW_COUNT, ProtocolError, decode
from seamkit.providers.portable.protocol.base import AbsolutePath, TypedDict
from seamkit.providers.portable.protocol.errors import ErrorCode
from tests.support.intercepting_provider import generate_corruptions


class Row(TypedDict):
    path: AbsolutePath
    kind: Literal["file", "directory"]
    size: int | None
    mtime: float
    span: tuple[int, str]
    code: ErrorCode


ROW = {"path": "/a", "kind": "file", "size": 1, "mtime": 2, "span": [3, ""], "code": "not_found"}


def test_a_list_of_rows_is_decoded_like_each_row_alone():
    valid_rows = [ROW] * MIN_COLUMNAR_ROW_COUNT
    renamed_field = {"other" if name == "size" else name: value for name, value in ROW.items()}
    for row in [ROW, renamed_field, ROW | {"extra": 1}, *generate_corruptions(ROW)]:
        try:
            expected = decode(Row, row)
        except ProtocolError:
            with pytest.raises(ProtocolError):
                decode(list[Row], [*valid_rows, row])
        else:
            assert repr(decode(list[Row], [*valid_rows, row])[-1]) == repr(expected)


def test_decoding_converts_fields_without_modifying_its_input():
    rows = [copy.deepcopy(ROW) for _ in range(MIN_COLUMNAR_ROW_COUNT)]
    decoded_row = decode(list[Row], rows)[0]
    assert decoded_row["span"] == (3, "")
    assert decoded_row["code"] is ErrorCode.NOT_FOUND
    assert rows == [ROW] * MIN_COLUMNAR_ROW_COUNT


def test_a_bool_is_not_accepted_as_an_int():
    with pytest.raises(ProtocolError):
        decode(list[int], [True] * MIN_COLUMNAR_ROW_COUNT)
