"""Filtering a dotenv file keeps the exposed entries as they are written, and nothing else."""

import pytest

from seamkit.providers.workspace.sync.dotenv import filter_dotenv

PEM = '"-----BEGIN KEY-----\nAbc1==\nxyz="'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("PORT=1\nKEY=canary\nVITE_A=2", "PORT=1\nVITE_A=2\n"),
        ("\ufeffPORT=1\r\nKEY=canary\r\n", "PORT=1\n"),
        ("  export PORT = '1 # 2' # canary\n", "export PORT = '1 # 2'\n"),
        ("PORT=1 # canary\n# VITE_A=canary\nVITE_B=#fff", "PORT=1\nVITE_B=#fff\n"),
        ("PORT= # canary\n", "PORT= \n"),
        ("PORT: 1\nport=canary\nPORTAL=canary", "PORT: 1\n"),
        ("VITE_A=http://host/?a=1&b=2", "VITE_A=http://host/?a=1&b=2\n"),
        ('VITE_A="a \\" b"\nKEY=canary', 'VITE_A="a \\" b"\n'),
        (f"VITE_A={PEM}\nKEY=canary", f"VITE_A={PEM}\n"),
        ('KEY="a\nPORT=canary\n"\nVITE_A=1', "VITE_A=1\n"),
        ("KEY='a\nPORT=canary\n'", ""),
        ("KEY=`a\nPORT=canary\n`", ""),
        ("KEY=canary\nVITE_A=${KEY}\nPORT=$KEY", "VITE_A=${KEY}\nPORT=$KEY\n"),
        ('PORT="1\nKEY=canary\nOTHER="', ""),
        ('PORT="1\nKEY="canary"\nVITE_A=1', "VITE_A=1\n"),
        ("export PORT=1 KEY=canary\nVITE_A=1;KEY=canary", ""),
        ("", ""),
    ],
)
def test_only_exposed_entries_are_kept(text, expected):
    assert filter_dotenv(text.encode(), ["PORT", "VITE_*"]) == expected.encode()


def test_utf_16_is_converted_and_other_bytes_are_kept():
    assert filter_dotenv("PORT=é\r\n".encode("utf-16"), ["PORT"]) == "PORT=é\n".encode()
    assert filter_dotenv(b"PORT=\xe9\n", ["PORT"]) == b"PORT=\xe9\n"
