"""The `seamkit agent` command."""

import sys
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import anyio
import click

import seamkit
from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.guards import Answer, Question
from seamkit.capabilities.llm import Route
from seamkit.cli.options import config_options, create_terminal_approver, json_option
from seamkit.cli.output import print_diagnostic, print_json
from seamkit.cli.transcript import Transcript
from seamkit.config import Config
from seamkit.consumers import agent as agents
from seamkit.consumers.agent import Agent, Result, Settings, State
from seamkit.consumers.agent.log import read_history
from seamkit.providers.llm.routes import Routes
from seamkit.state.sessions import find_log, new_log

RESUME_NOTICE = "The session was resumed. The shell's directory, variables and jobs were reset."

_STATUS_SUMMARIES = {
    "verified": ("green", "verified"),
    "unverified": ("yellow", "the model stopped; its work was not verified (see --verify)"),
    "refused": ("red", "the model refused"),
    "limit": ("red", "stopped at the step or token limit"),
    "unfinished": ("red", "the loop ended before the model or the verify command finished"),
}
_POSITIVE_INT = click.IntRange(min=1)


@click.command("agent")
@config_options
@json_option
@click.option("--verify", metavar="COMMAND", help="Must succeed for the task to be complete.")
@click.option(
    "--verify-timeout", type=_POSITIVE_INT, metavar="SECONDS", help="Default: limits.timeout."
)
@click.option("--route", metavar="NAME", help="The entry of llm to use.")
@click.option("--summary-route", metavar="NAME", help="The entry of llm that writes summaries.")
@click.option("--system", metavar="TEXT", help="Replace the system prompt.")
@click.option("--max-steps", type=_POSITIVE_INT, default=100, metavar="N", help="Default: 100.")
@click.option("--max-tokens", type=_POSITIVE_INT, metavar="N", help="Stop after this many tokens.")
@click.option(
    "--context-tokens", type=_POSITIVE_INT, metavar="N", help="Context budget. Default: 100000."
)
@click.option("--subagents", is_flag=True, help="Enable the delegate tool.")
@click.option("--resume", metavar="SESSION", help="Continue a session.")
@click.option("--fork", metavar="SESSION", help="Continue a copy of a session.")
@click.option("--at", type=click.IntRange(min=0), metavar="STEP", help="Fork after this step.")
@click.option("--replay", metavar="SESSION", help="Repeat a session's calls, without a model.")
@click.argument("task", required=False)
def command(
    config: Config,
    as_json: bool,
    task: str | None,
    subagents: bool,
    resume: str | None,
    fork: str | None,
    at: int | None,
    replay: str | None,
    **options: Any,
) -> None:
    """Run a model on a task, with the sandbox's tools.

    TASK may be - for stdin. A SESSION is an id, a log's path, or "last". The exit code is 0 if
    the model ended its turn and --verify, if set, passed.

    \b
      seamkit agent -c seamkit.yaml --verify 'pytest -q' 'Fix the failing test'
      seamkit agent -c seamkit.yaml --resume last
    """
    task = sys.stdin.read() if task == "-" else task
    _check_usage(task, resume, fork, at, replay)
    source = find_log(name) if (name := resume or fork or replay) else None
    initial_state = State.from_entries(read_history(source, at) if source else ())
    settings = Settings(**options)
    if subagents or any(tool.name == agents.delegate.name for tool in initial_state.tools):
        settings = replace(settings, tools=(agents.plan, agents.delegate))
    if replay:
        config = replace(config, llm={"default": Route("replay", log=source)})
        settings = replace(settings, route="default", summary_route="default")
    settings = settings.apply_defaults(initial_state.setup)
    for route in filter(None, (settings.route, settings.summary_route)):
        Routes(config.llm).get_fallback_chain(route)

    log = source if source and resume else new_log()
    if resume:
        _check_workspace(log, initial_state, config)
    elif source and fork:
        agents.fork(source, log, step=at)
    transcript = Transcript(text_to_stdout=not as_json)
    try:
        with closing(transcript):
            replay_log = source if replay else None
            result = anyio.run(_run_agent, config, settings, log, task, replay_log, transcript)
    except BaseException as error:
        if log.exists() and not isinstance(error, InvalidArgument):
            print_diagnostic(
                f"to continue, use the same config with --resume {_get_session_name(log)}", "yellow"
            )
        raise
    _print_result(result, as_json)
    sys.exit(int(result.status not in ("verified", "unverified")))


async def _run_agent(
    config: Config,
    settings: Settings,
    log: Path,
    task: str | None,
    replay_log: Path | None,
    transcript: Transcript,
) -> Result:
    approver = create_terminal_approver()

    async def ask_user(question: Question) -> Answer:
        await transcript.flush()
        return await approver(question) if approver else False

    async with seamkit.open(config, approver=ask_user if approver else None) as box:
        with Agent(box, log, settings, on_event=transcript) as agent:
            agent.record("workspace", path=_get_workspace_path(config))
            if agent.state.steps and not agent.state.has_pending("inject"):
                agent.inject(RESUME_NOTICE)
            if not replay_log:
                return await agent.run(task)
        return await agents.replay(box, replay_log, log, settings, on_event=transcript)


def _check_usage(
    task: str | None, resume: str | None, fork: str | None, at: int | None, replay: str | None
) -> None:
    session_option_count = sum(map(bool, (resume, fork, replay)))
    if session_option_count > 1:
        raise click.UsageError("Pass only one of --resume, --fork and --replay.")
    if at is not None and not fork:
        raise click.UsageError("--at needs --fork.")
    if replay and task is not None:
        raise click.UsageError("--replay takes no TASK.")
    if (task is not None or not session_option_count) and not (task or "").strip():
        raise click.UsageError("Pass a TASK, or --resume a session.")


def _check_workspace(log: Path, state: State, config: Config) -> None:
    """Reject a session from another workspace, because resuming it would edit the wrong files."""
    if state.workspace not in (None, _get_workspace_path(config)):
        raise InvalidArgument(
            f"session {_get_session_name(log)} ran in {state.workspace}, "
            f"not in {_get_workspace_path(config)}. "
            "Resume it from there, or use --fork to continue here."
        )


def _get_workspace_path(config: Config) -> str:
    return str((config.workspace or Path.cwd()).resolve())


def _get_session_name(log: Path) -> str:
    return log.stem if log.parent == new_log().parent else str(log)


def _print_result(result: Result, as_json: bool) -> None:
    if as_json:
        print_json(asdict(result))
    color, summary = _STATUS_SUMMARIES[result.status]
    usage = f"{result.steps} step{'s' * (result.steps != 1)}, {result.tokens:,} tokens"
    print_diagnostic(f"{summary}. {usage}; session {_get_session_name(result.log)}", color)
