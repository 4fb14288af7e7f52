"""The blocking API and the sandbox's seams have the same methods as the Protocols."""

import inspect
from typing import get_protocol_members

import pytest

from seamkit import Context, Sandbox, SyncContext, SyncSandbox
from seamkit.blocking import seams
from seamkit.blocking.sandbox import SyncTools
from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Job, Session, Shell
from seamkit.capabilities.subprocess import Process, Subprocess
from seamkit.capabilities.tools import Tools
from seamkit.core import forwarding

BLOCKING_CLASSES = {
    FileSystem: seams.SyncFileSystem,
    Subprocess: seams.SyncSubprocess,
    Process: seams.SyncProcess,
    Shell: seams.SyncShell,
    Session: seams.SyncSession,
    Job: seams.SyncJob,
    LLM: seams.SyncLLM,
    Tools: SyncTools,
}
FORWARDING_CLASSES = {
    FileSystem: forwarding.ForwardingFileSystem,
    Subprocess: forwarding.ForwardingSubprocess,
    Shell: forwarding.ForwardingShell,
    Session: forwarding.PinnedSession,
    LLM: forwarding.ForwardingLLM,
}
BLOCKING_NAMES = {"aclose": "close", "__aenter__": "__enter__", "__aexit__": "__exit__"}


def list_public_names(cls):
    return {name for name in dir(cls) if not name.startswith("_")}


def describe_member(cls, name):
    member = getattr(cls, name)
    if isinstance(member, property):
        return "property"
    parameters = inspect.signature(member).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.mark.parametrize(("protocol", "cls"), BLOCKING_CLASSES.items())
def test_a_blocking_class_has_exactly_the_members_of_its_protocol(protocol, cls):
    names = {name: BLOCKING_NAMES.get(name, name) for name in get_protocol_members(protocol)}
    assert {name for name in vars(cls) if not name.startswith("_")} <= set(names.values())
    for name, blocking_name in names.items():
        assert describe_member(cls, blocking_name) == describe_member(protocol, name)
        assert not inspect.iscoroutinefunction(getattr(cls, blocking_name))


@pytest.mark.parametrize(("protocol", "cls"), FORWARDING_CLASSES.items())
def test_a_forwarding_class_has_exactly_the_members_of_its_protocol(protocol, cls):
    assert list_public_names(cls) == list_public_names(protocol)
    for name in get_protocol_members(protocol):
        assert describe_member(cls, name) == describe_member(protocol, name)


def test_the_blocking_context_has_every_field_of_the_context():
    assert list_public_names(Context) <= list_public_names(SyncContext)


def test_the_blocking_sandbox_has_the_signatures_of_the_async_sandbox():
    for name in list_public_names(Sandbox) - {"aclose"}:
        assert describe_member(SyncSandbox, name) == describe_member(Sandbox, name)
