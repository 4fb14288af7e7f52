"""The docs' code runs and prints what they show, their configs load, and their links resolve."""

import ast
import doctest
import re
import runpy
import shlex
import socket
from itertools import takewhile
from pathlib import Path

import click
import pytest
import yaml

import seamkit
from seamkit import backends
from seamkit.cli.app import main
from seamkit.config import load_manifest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def for_each_block(language):
    """Parametrize a test with each code block in `language`, as a match of FENCE."""
    blocks = {}
    for page in PAGES:
        text = page.read_text()
        for block in FENCE.finditer(text):
            line = text.count("\n", 0, block.start()) + 1
            if block[1] == language:
                blocks[f"{page.relative_to(ROOT)}:{line}"] = block
    return pytest.mark.parametrize("block", blocks.values(), ids=blocks.keys())


def get_prose(page):
    return FENCE.sub("", page.read_text())


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", get_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def list_command_lines(page):
    """Return the words that follow `seamkit`, in blocks of shell and in the spans of prose."""
    lines = [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", get_prose(page))]
    for language, block in FENCE.findall(page.read_text()):
        if language in ("sh", "console", "yaml"):
            lines += block.replace("\\\n", " ").splitlines()
    start = re.compile(r"(?:^(?:[$#] |\w+=\S+ |\S*bin/)*|[|&] )seamkit ([a-z-].*)")
    return [shlex.split(match[1], comments=True) for line in lines if (match := start.search(line))]


@pytest.fixture
def project(workspace, monkeypatch):
    """The current directory, with an empty config. Nothing but loopback can be reached."""

    def restrict_to_loopback(function, get_host):
        def call_if_loopback(*arguments, **options):
            assert get_host(*arguments) in ("127.0.0.1", b"127.0.0.1", "::1", None)
            return function(*arguments, **options)

        return call_if_loopback

    def get_peer_host(sock, address):
        return None if sock.family == socket.AF_UNIX else address[0]

    monkeypatch.setattr(
        socket, "getaddrinfo", restrict_to_loopback(socket.getaddrinfo, lambda *a: a[0])
    )
    monkeypatch.setattr(
        socket.socket, "connect", restrict_to_loopback(socket.socket.connect, get_peer_host)
    )
    monkeypatch.chdir(workspace)
    (workspace / "seamkit.yaml").write_text("{}\n")
    return workspace


@for_each_block("python")
def test_a_python_block_prints_the_output_block_that_follows_it(block, project, tmp_path, capsys):
    """In an output block, `...` matches any text. Without one, the code must print nothing."""
    next_block = FENCE.match(block.string, block.end() + len("\n\n"))
    expected = next_block[2] if next_block and next_block[1] == "output" else ""
    (tmp_path / "block.py").write_text(block[2])
    runpy.run_path(str(tmp_path / "block.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert doctest.OutputChecker().check_output(expected, output, doctest.ELLIPSIS), output


@for_each_block("py")
def test_a_fragment_parses_and_uses_only_names_that_seamkit_exports(block):
    for node in ast.walk(ast.parse(block[2])):
        match node:
            case ast.Attribute(ast.Name("seamkit"), name):
                assert hasattr(seamkit, name)
            case ast.ImportFrom(module) if module.startswith("seamkit"):
                try:
                    exec(ast.unparse(node), {})
                except seamkit.ConfigError as missing_extra:
                    pytest.skip(str(missing_extra))


@for_each_block("yaml")
def test_a_yaml_block_loads(block, project):
    path = project / "block.yaml"
    path.write_text(block[2])
    match yaml.safe_load(block[2]):
        case {"plugin": _}:
            load_manifest(path)
        case {"environment": {"environment_class": name}}:  # mini-swe-agent's own config
            assert name.removeprefix("seamkit.backends.") in backends.__all__
        case _:
            seamkit.load_config(path)


@for_each_page
def test_relative_links_and_their_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]+`", "", get_prose(page))):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(link)
    assert not broken


@for_each_page
def test_named_files_of_the_repository_exist(page):
    names = re.findall(
        r"(?<![\w/.])(?:examples|scripts|benchmarks|providers|policies|runtime)/[\w/.-]*\w",
        page.read_text(),
    )
    assert not [name for name in names if not (ROOT / name).exists()]


@for_each_page
def test_command_lines_use_real_commands_and_options(page):
    root = click.Context(main)
    for words in list_command_lines(page):
        command = main if words[0].startswith("-") else main.get_command(root, words[0])
        assert command, words
        valid_options = {
            name
            for option in command.get_params(click.Context(command, root))
            for name in (*option.opts, *option.secondary_opts)
        }
        own_words = takewhile(lambda word: word not in ("--", "|", "&&", ">"), words)
        assert {word for word in own_words if re.match(r"--?[a-z]", word)} <= valid_options, words
