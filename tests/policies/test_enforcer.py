import os
import pty
import threading

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamkit.capabilities.guards import Denial, HostRequest, ModelRequest, Question, ToolRequest
from seamkit.capabilities.settings import Limits
from seamkit.config import load_config
from seamkit.policies.approval import TerminalApprover, current_approver
from seamkit.policies.policy import Policy
from tests.support.policies import (
    HOST_WORKSPACE,
    build_command_request,
    build_enforcer,
    build_file_request,
    build_policy,
    get_denied_error,
)

BASH_REQUEST = ToolRequest("shell", "bash", {"command": "rm a"})


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def read_until(fd, expected):
    output = b""
    while expected not in output:
        await anyio.wait_readable(fd)
        output += os.read(fd, 1000)
    return output


def create_approver(answer, questions):
    async def approver(question):
        questions.append(question)
        return answer

    return approver


async def test_a_denial_names_the_call_the_rule_and_the_remedy():
    error = await get_denied_error(build_enforcer(), build_file_request("read", ".env"))
    assert error.rule == "env-files"
    assert str(error) == (
        "read .env (built-in rule env-files). To allow it, add env-files to policy.without."
    )


@pytest.mark.parametrize("verdict", ["no", "", Denial("no"), True, False, 0, "allow"])
async def test_any_verdict_but_none_denies(verdict):
    def sync_guard(request):
        return verdict

    async def async_guard(request):
        return verdict

    for guard in (sync_guard, async_guard):
        assert (
            await get_denied_error(build_enforcer(guards=[guard]), BASH_REQUEST)
        ).rule == guard.__name__


async def test_a_guard_that_raises_denies_and_leaks_no_secret():
    def failing_guard(request):
        raise KeyError("hunter2")

    error = await get_denied_error(
        build_enforcer(guards=[failing_guard], secrets={"KEY": "hunter2"}), BASH_REQUEST
    )
    assert "KeyError: '[redacted KEY]'" in str(error)


async def test_a_guard_that_times_out_denies():
    released = threading.Event()
    for guard in (lambda _: released.wait() and None, lambda _: anyio.sleep_forever()):
        error = await get_denied_error(
            build_enforcer(guards=[guard], guard_timeout=0.05), BASH_REQUEST
        )
        assert "TimeoutError: timed out after 0.05 s" in str(error)
    released.set()


async def test_a_guard_added_later_applies_to_existing_enforcers():
    enforcer = build_enforcer()
    assert await enforcer.is_allowed(BASH_REQUEST)
    enforcer.enforcement.guards.append(lambda request: "no")
    assert not await enforcer.is_allowed(BASH_REQUEST)


@pytest.mark.parametrize(
    "approver",
    [None, lambda _: False, lambda _: "no", lambda _: 1, lambda _: 1 / 0, lambda _: anyio.sleep(9)],
)
async def test_any_answer_but_true_or_always_denies(approver):
    enforcer = build_enforcer("ask.commands rm", approver=approver, approval_timeout=0.1)
    assert (
        await get_denied_error(enforcer, build_command_request("rm a"))
    ).rule == "ask.commands rm"


@pytest.mark.parametrize(("answer", "question_count"), [(True, 3), ("always", 2)])
async def test_true_approves_once_and_always_approves_identical_requests(answer, question_count):
    questions = []
    enforcer = build_enforcer("ask.commands rm", approver=create_approver(answer, questions))
    for command in ("rm a", "rm a", "rm b"):
        async with enforcer.authorize_request(build_command_request(command)) as outcome:
            assert outcome.approved
    assert len(questions) == question_count


async def test_always_also_approves_identical_pending_requests():
    questions = []

    async def approver(question):
        questions.append(question)
        if len(questions) < 3:
            await anyio.sleep_forever()
        return "always"

    async def make_call():
        assert not await get_denied_error(enforcer, build_command_request("rm a"))

    enforcer = build_enforcer("ask.commands rm", approver=approver)
    async with anyio.create_task_group() as task_group:
        for _ in range(3):
            task_group.start_soon(make_call)
    assert len(questions) == 3


async def test_the_terminal_shows_that_a_question_was_withdrawn():
    master_fd, slave_fd = pty.openpty()

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(
            TerminalApprover(os.ttyname(slave_fd)), Question(BASH_REQUEST, "rule", "text")
        )
        await read_until(master_fd, b"[N]o")
        task_group.cancel_scope.cancel()
    with anyio.fail_after(30):
        await read_until(master_fd, b"withdrawn")
    os.close(master_fd)
    os.close(slave_fd)


async def test_the_approver_is_not_called_if_a_guard_denies():
    questions = []
    enforcer = build_enforcer(
        "ask.commands rm", approver=create_approver(True, questions), guards=[lambda _: "no"]
    )
    assert await get_denied_error(enforcer, build_command_request("rm a"))
    assert not questions


async def test_approving_a_tool_approves_nothing_that_it_calls():
    enforcer = build_enforcer(
        "ask.tools bash",
        "ask.commands rm",
        approver=lambda question: question.request is BASH_REQUEST,
    )
    async with enforcer.authorize_request(BASH_REQUEST):
        assert await get_denied_error(enforcer, build_command_request("rm a"))


async def test_current_approver_overrides_the_sandbox_approver():
    enforcer = build_enforcer("ask.tools bash", approver=lambda _: False)
    token = current_approver.set(lambda _: True)
    assert not await get_denied_error(enforcer, BASH_REQUEST)
    current_approver.reset(token)
    assert await get_denied_error(enforcer, BASH_REQUEST)


async def test_the_question_has_the_whole_call_with_control_characters_escaped():
    questions = []
    enforcer = build_enforcer("ask.commands rm", approver=create_approver(False, questions))
    await get_denied_error(enforcer, build_command_request("rm a\r\x1b[2K\u202e" + "x" * 5000))
    assert questions[0].text == r"run rm a\r\x1b[2K\u202e" + "x" * 5000


@pytest.mark.parametrize(
    ("typed_input", "answer"), [(b"y\n", True), (b"A\n", "always"), (b"\n", False)]
)
async def test_the_terminal_approver_discards_input_typed_before_the_prompt(typed_input, answer):
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, b"always\n")
    os.read(master_fd, 100)

    async def type_answer():
        assert b"run rm a" in await read_until(master_fd, b"[N]o")
        os.write(master_fd, typed_input)

    async with anyio.create_task_group() as task_group:
        task_group.start_soon(type_answer)
        approver = TerminalApprover(os.ttyname(slave_fd))
        assert await approver(Question(BASH_REQUEST, "ask.commands rm", "run rm a")) == answer
    os.close(master_fd)
    os.close(slave_fd)


async def test_concurrent_calls_cannot_exceed_the_call_limit():
    enforcer = build_enforcer(policy=build_policy(limits=Limits(calls=3)), guards=[lambda _: None])
    results = []

    async def make_call():
        results.append(await get_denied_error(enforcer, BASH_REQUEST))

    async with anyio.create_task_group() as task_group:
        for _ in range(8):
            task_group.start_soon(make_call)
    assert results.count(None) == 3
    assert not await get_denied_error(enforcer, ToolRequest("files", "read", {}))


async def test_observers_receive_each_outcome_and_change_none():
    enforcer, events = build_enforcer(), []
    enforcer.enforcement.observers += [lambda event: 1 / 0, events.append]
    async with enforcer.authorize_request(build_command_request("false")) as outcome:
        outcome.summary = "exit 1"
    await get_denied_error(enforcer, build_file_request("read", ".env"))
    with anyio.move_on_after(0.01):
        async with enforcer.authorize_request(BASH_REQUEST):
            await anyio.sleep_forever()
    assert [(event.decision, event.rule, event.outcome) for event in events] == [
        ("allowed", "", "exit 1"),
        ("denied", "env-files", "not run"),
        ("allowed", "", "cancelled"),
    ]


REQUESTS = [
    *(
        build_file_request(access, path)
        for access in ("read", "write")
        for path in ("a", "a/b.k", "c/a", "/d/e")
    ),
    *map(build_command_request, ("rm a", "git push", ("git", "log"))),
    BASH_REQUEST,
    HostRequest("", "x.a.test", 443),
    ModelRequest("", "default", "m"),
]
GUARDS = st.lists(
    st.dictionaries(st.integers(0, len(REQUESTS) - 1), st.sampled_from(["no", True, KeyError()])),
    max_size=4,
)


def subsets_of(*items):
    return st.lists(st.sampled_from(items), max_size=2, unique=True)


HOSTS = subsets_of("*", "*.a.test", "x.a.test:443")
PATTERNS = subsets_of("a", "a/", "*.k", "c/a", "/d")
RULES = st.fixed_dictionaries(
    {},
    optional={
        "read": PATTERNS,
        "write": PATTERNS,
        "commands": subsets_of("rm", "git", "git push"),
        "tools": subsets_of("bash", "*"),
        "hosts": HOSTS,
    },
)
ALLOW = {"read": subsets_of("/", "/d", "a"), "write": subsets_of("/", ".", "a"), "hosts": HOSTS}
LAYERS = st.fixed_dictionaries(
    {},
    optional={
        "allow": st.fixed_dictionaries({}, optional=ALLOW),
        "deny": RULES,
        "ask": RULES,
        "without": subsets_of("env-files", "git-hooks", "own-config"),
    },
)


def create_guard(verdicts):
    async def guard(request):
        verdict = verdicts.get(REQUESTS.index(request))
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    return guard


def get_denying_rules(layers, guards):
    """Return the denying rule by index in `REQUESTS`, with an approver that always approves."""
    policy_settings = load_config([{"policy": layer} for layer in layers]).policy
    guards = [*map(create_guard, guards)]
    enforcer = build_enforcer(
        policy=Policy(policy_settings, HOST_WORKSPACE),
        guards=guards,
        approver=create_approver(True, []),
    )

    async def authorize_all():
        return {
            index: error.rule
            for index, request in enumerate(REQUESTS)
            if (error := await get_denied_error(enforcer, request))
        }

    return anyio.run(authorize_all)


@settings(max_examples=60)
@given(LAYERS, GUARDS, GUARDS, st.randoms())
def test_more_guards_in_any_order_allow_nothing_new(layer, guards, extra_guards, random):
    shuffled_guards = random.sample(guards + extra_guards, len(guards + extra_guards))
    denied_indexes = {*get_denying_rules([layer], shuffled_guards)}
    assert denied_indexes == {*get_denying_rules([layer], guards)} | {
        index for verdicts in extra_guards for index in verdicts
    }


@settings(max_examples=60)
@given(st.lists(LAYERS, min_size=1, max_size=2), LAYERS, GUARDS)
def test_an_extra_layer_allows_nothing_that_a_rule_or_guard_denied(layers, extra_layer, guards):
    denied_indexes = {
        index
        for index, rule in get_denying_rules(layers, guards).items()
        if not rule.startswith("allow.")
    }
    assert denied_indexes <= {*get_denying_rules([*layers, extra_layer], guards)}
