"""File calls under rules, guards and approval."""

import pytest

import seamkit
from seamkit.capabilities.errors import Denied
from seamkit.capabilities.guards import FileRequest

pytestmark = pytest.mark.parametrize("provider", ["local", "docker"], indirect=True)

FILES = ["open/a", "d/plain", "d/vault/key", "e/x.lock", "e/plain", "asked/a", "asked/b", "f/.env"]
RULES = {"deny": {"read": ["vault/"], "write": ["*.lock"]}}


@pytest.fixture(autouse=True)
def create_files(workspace):
    for name in FILES:
        (workspace / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace / name).write_text("canary process.env")


@pytest.fixture
def in_place_config(config):
    """Hidden files are present in the sandbox, unlike in a copy."""
    return config | {"provider": config["provider"] | {"mount": True}}


def list_files(workspace):
    return {str(path.relative_to(workspace)) for path in workspace.rglob("*") if path.is_file()}


def make_read_guard(name):
    def deny_read(request):
        if isinstance(request, FileRequest) and request.access == "read":
            return "private" if request.path.endswith(name) else None
        return None

    return deny_read


@pytest.mark.parametrize("unenforced", [[], ["masks"]], ids=["masked", "waived"])
async def test_searches_skip_and_report_hidden_paths(in_place_config, unenforced):
    async with seamkit.open(
        {**in_place_config, "policy": {**RULES, "unenforced": unenforced}}
    ) as box:
        lines, names = await box.fs.grep("process.env"), await box.fs.glob("**")
        assert [match.path for match in lines] == names
        assert set(names) == set(FILES) - {"d/vault/key", "f/.env"}
        assert lines.skipped == names.skipped == ("d/vault/", "f/.env")
        assert (await box.tools.call("list", {"path": "d"})).text == (
            "plain  (18 bytes)\n[Skipped, as denied or unreadable: d/vault/]"
        )
        for call in (box.fs.list, box.fs.remove, lambda path: box.fs.grep("", path)):
            with pytest.raises(Denied, match="vault/"):
                await call("d/vault")


async def test_a_tree_with_a_denied_member_is_not_removed_or_moved(in_place_config, workspace):
    async with seamkit.open({**in_place_config, "policy": RULES}) as box:
        for tree, rule in {"d": "vault/", "e": "lock", "f": "env-files"}.items():
            with pytest.raises(Denied, match=rule):
                await box.fs.remove(tree, recursive=True)
            with pytest.raises(Denied, match=rule):
                await box.fs.move(tree, "elsewhere")
        for source, destination in [("open", "vault"), ("open/a", "a.lock")]:
            with pytest.raises(Denied):
                await box.fs.move(source, destination)
    assert list_files(workspace) == set(FILES)


async def test_no_operation_reveals_content_that_a_guard_denies(config):
    async with seamkit.open(config, guards=[make_read_guard("asked/b")]) as box:
        matches = await box.fs.grep("canary", "asked", limit=1)
        assert ([match.path for match in matches], matches.truncated, matches.skipped) == (
            ["asked/a"],
            False,
            (),
        )
        with pytest.raises(Denied, match="private"):
            await box.fs.edit("asked/b", "canary", "x")
        for source in ("asked/b", "asked"):
            with pytest.raises(Denied, match="private"):
                await box.fs.move(source, "readable")


async def test_a_tree_operation_asks_the_approver_once(in_place_config, workspace):
    def approve_request(question):
        asked_operations.append(question.request.operation)
        return True

    asked_operations = []
    (workspace / "asked/.env").write_text("canary")
    policy = {"ask": {"read": ["asked"]}}
    async with seamkit.open({**in_place_config, "policy": policy}, approver=approve_request) as box:
        assert [match.path for match in await box.fs.grep("canary", "asked")] == [
            "asked/a",
            "asked/b",
        ]
        await box.fs.edit("asked/a", "canary", "changed")
        with pytest.raises(Denied, match="env-files"):
            await box.fs.remove("asked", recursive=True)
    assert asked_operations == ["grep", "edit", "remove"]


async def test_a_file_granted_without_its_directory_is_writable(config, workspace):
    async with seamkit.open({**config, "policy": {"allow": {"write": ["open/a"]}}}) as box:
        await box.fs.write_stream("open/a", [b"x" * 2_000_000, b"old"])
        await box.fs.edit("open/a", "xold", "new")
    assert (workspace / "open/a").read_bytes() == b"x" * 1_999_999 + b"new"
    assert list_files(workspace) == set(FILES)


async def test_a_kernel_denial_names_a_rule_that_began_to_apply_after_the_check(config, workspace):
    def deny_after_first_check(request):
        return next(verdicts)

    verdicts = iter([None, "too late", "too late"])
    (workspace / "open/a").chmod(0)
    async with seamkit.open(config, guards=[deny_after_first_check]) as box:
        with pytest.raises(Denied, match="too late"):
            await box.fs.read_bytes("open/a")
