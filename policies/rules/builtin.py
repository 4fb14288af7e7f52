"""The deny rules that apply unless `policy.without` names them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from seamkit.capabilities.grant import PathRule
from seamkit.policies.rules.paths import ANY_DIRECTORIES_REGEX, COMPONENT_END_REGEX, PathPattern
from seamkit.providers.portable.backup_names import BACKUP_SUFFIX_REGEX, RSYNC_SUFFIX_REGEX
from seamkit.providers.portable.path_rules import GIT_HOOKS as GIT_HOOKS

ENV_FILES = "env-files"
OWN_CONFIG = "own-config"
RULE_NAMES = (ENV_FILES, GIT_HOOKS, OWN_CONFIG)

_TEMPLATE_WORD_REGEX = "(?:example|sample|template|tmpl|tpl|dist|schema)"
_ENV_TEMPLATE_REGEX = rf"(?:[^/]*[.-]{_TEMPLATE_WORD_REGEX}|\.?{_TEMPLATE_WORD_REGEX}\.env)\Z"
_ENV_NAME_REGEX = "|".join(
    (
        rf"(?:[^/]*\.env|[.#]*\.envrc){BACKUP_SUFFIX_REGEX}?",
        r"[.#]*\.env(?:rc)?[.-][^/]*",
        rf"\.[^/]*\.env{RSYNC_SUFFIX_REGEX}",
    )
)
# A submodule's name may contain slashes, and a branch in it may be called "config" or "hooks".
_SUBMODULE_REGEX = r"modules/[^/]+/(?:(?!refs/(?:heads|tags|remotes|notes)/)[^/]+/)*"
_NESTED_GIT_DIRECTORY_REGEX = rf"(?:worktrees/[^/]+/)?(?:{_SUBMODULE_REGEX})?"
_GIT_CODE_REGEX_BY_LITERAL = frozendict(
    hooks="hooks" + COMPONENT_END_REGEX,
    config=r"config(?:\.worktree)?\Z",
    dir=r"(?:commondir|gitdir)\Z",
)

PINNED_GIT_DIRECTORY = re.compile(r"/\.git(?:/(?:modules|worktrees)(?:/[^/]+)?)?\Z")
"""The directories that cannot be renamed without moving files out of git-hooks."""


def create_env_files_rule(workspace: str) -> PathRule:
    """Return the rule that hides env files and their backups, except templates."""
    name_regex = rf"(?!{_ENV_TEMPLATE_REGEX})(?:{_ENV_NAME_REGEX})\Z"
    return PathRule(
        ENV_FILES,
        hides=True,
        regex=_escape_directory(workspace) + ANY_DIRECTORIES_REGEX + name_regex,
        literal=".env",
        base=workspace,
        is_builtin=True,
        exempts_tracked_files=True,
    )


def create_git_hooks_rules(
    workspace: str, git_directories: Sequence[str], git_code_paths: Sequence[str]
) -> Iterator[PathRule]:
    """Yield the rules that deny writing any path from which git loads code."""
    create_rule = partial(PathRule, GIT_HOOKS, hides=False, is_builtin=True, protects_git=True)
    dot_git_regex = rf"{_escape_directory(workspace)}(?:[^/]+/)*\.git"
    yield create_rule(regex=dot_git_regex + r"\Z", literal=".git", base=workspace)
    prefix_by_base = {workspace: dot_git_regex + "/"}
    prefix_by_base |= {path: _escape_directory(path) for path in git_directories}
    for base, prefix_regex in prefix_by_base.items():
        for literal, name_regex in _GIT_CODE_REGEX_BY_LITERAL.items():
            regex = prefix_regex + _NESTED_GIT_DIRECTORY_REGEX + name_regex
            yield create_rule(regex=regex, literal=literal, base=base, pins=1)
    for path in git_code_paths:
        rule = PathPattern(path).compile(GIT_HOOKS, workspace, hides=False)
        yield replace(rule, is_builtin=True, protects_git=True)


def create_own_config_rule(pattern: PathPattern, workspace: str, *, hides: bool) -> PathRule:
    """Return the rule that protects one of seamkit's own files."""
    return replace(pattern.compile(OWN_CONFIG, workspace, hides=hides), is_builtin=True)


def _escape_directory(directory: str) -> str:
    return re.escape(directory.rstrip("/") + "/")
