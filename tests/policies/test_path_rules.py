"""The semantics of `PathRuleSet`, which the host and the worker share."""

from dataclasses import asdict, replace

import pytest

from seamkit.providers.portable.path_rules import DirectoryRuleSet, PathRuleSet
from tests.support.policies import build_policy


def compile_rules(*rule_names, workspace="/w", **options) -> PathRuleSet:
    """Return the built-in rules followed by `rule_names`."""
    rules = build_policy(*rule_names).compile_path_rules(workspace, "/home/u")
    return PathRuleSet.from_messages([rule.to_message() for rule in rules], **options)


def get_names(rules):
    return list(dict.fromkeys(rule.name for rule in rules))


def test_a_message_has_every_field_of_its_rule():
    for rule in build_policy("ask.read a/*/b").compile_path_rules("/w", "/home/u"):
        assert rule.to_message() == asdict(rule)


def test_builtin_behaviour_is_in_the_fields_of_a_rule():
    policy = build_policy("deny.read a", read_only_files=["/w/config.yaml"])
    assert {
        (rule.name, rule.is_builtin, rule.exempts_tracked_files, rule.protects_git)
        for rule in policy.compile_path_rules("/w", "/home/u", ["/main/.git"], ["/w/.husky"])
    } == {
        ("env-files", True, True, False),
        ("git-hooks", True, False, True),
        ("own-config", True, False, False),
        ("deny.read a", False, False, False),
    }


def test_match_returns_every_matching_rule_in_order():
    rules = compile_rules("deny.write *.pem", "deny.read b", "ask.read a.*")
    assert get_names(rules.match("/w/x/a.pem")) == ["deny.write *.pem", "ask.read a.*"]
    assert rules.match("/w/x/c") == []


def test_a_directory_rule_matches_the_directory_and_its_contents_but_no_file():
    rules = compile_rules("deny.read vault/")
    assert rules.match("/w/vault", is_directory=True) == rules.match("/w/vault/") != []
    assert rules.match("/w/vault/a/b")
    assert not rules.match("/w/vault")


def test_match_any_type_matches_file_rules_and_directory_rules():
    rules = compile_rules("deny.read .env/")
    assert get_names(rules.match_any_type("/w/.env")) == ["env-files", "deny.read .env/"]


@pytest.mark.parametrize(
    ("rule_name", "denies_reading"),
    [("deny.read a", True), ("ask.read a", True), ("deny.write a", False), ("ask.write a", False)],
)
def test_every_rule_denies_writing_and_a_read_rule_denies_reading(rule_name, denies_reading):
    rules = compile_rules(rule_name)
    assert rules.is_denied("/w/a", writing=True)
    assert rules.is_denied("/w/a", writing=False) == denies_reading
    assert not rules.is_denied("/w/b", writing=True)


def test_an_exempt_path_is_exempt_only_from_a_rule_that_exempts_tracked_files():
    rules, exempt_paths = compile_rules("deny.read a/.env"), {"/w/.env", "/w/a/.env"}
    assert not rules.is_denied("/w/.env", writing=True, exempt_paths=exempt_paths)
    assert rules.is_denied("/w/a/.env", writing=False, exempt_paths=exempt_paths)
    assert rules.is_denied("/w/b/.env", writing=False, exempt_paths=exempt_paths)


def test_the_name_of_a_rule_does_not_grant_an_exemption():
    [rule] = build_policy("deny.read /w/.env", disposable=True).compile_path_rules("/w", "/home/u")
    rules = PathRuleSet.from_messages([replace(rule, name="env-files").to_message()])
    assert rules.is_denied("/w/.env", writing=False, exempt_paths={"/w/.env"})


def test_ignore_case_only_adds_matches():
    exact_rules, folding_rules = compile_rules(), compile_rules(ignore_case=True)
    assert folding_rules.match("/w/.ENV") and not exact_rules.match("/w/.ENV")
    assert folding_rules.match("/w/.env.EXAMPLE") and exact_rules.match("/w/.env.EXAMPLE")
    assert not folding_rules.match("/w/.env.example")


def test_resolve_base_also_matches_below_the_target_of_a_symlinked_base(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    workspace = str(tmp_path.resolve())
    lexical_rules = compile_rules("deny.read link/key", workspace=workspace)
    resolving_rules = compile_rules("deny.read link/key", workspace=workspace, resolve_base=True)
    assert not lexical_rules.match(f"{workspace}/real/key")
    assert resolving_rules.match(f"{workspace}/real/key")
    assert resolving_rules.match(f"{workspace}/link/key")
    assert not resolving_rules.match(f"{workspace}/real/other")


def test_a_regex_is_compiled_only_for_a_path_that_contains_the_literal():
    [rule] = build_policy("deny.read a/key", disposable=True).compile_path_rules("/w", "/home/u")
    rules = PathRuleSet.from_messages([replace(rule, regex="(").to_message()])
    assert rules.match("/w/a/other") == []


def test_find_rules_based_in_returns_the_rules_that_a_rename_would_bypass():
    rules = compile_rules("deny.read a/b/key")
    for path in ("/w/a", "/w/a/b"):
        assert get_names(rules.find_rules_based_in(path)) == ["deny.read a/b/key"]
    assert rules.find_rules_based_in("/w/a/bc") == []


def test_a_directory_rule_set_drops_the_rules_that_cannot_match_below_it():
    rules = compile_rules("deny.read a/key", "deny.write *.lock").filter(
        lambda rule: not rule.is_builtin
    )
    root_rules = DirectoryRuleSet(rules.rules, "/w/")
    assert root_rules.enter_directory("/w/a/").may_match_name("key")
    assert get_names(root_rules.enter_directory("/w/b/").rules) == ["deny.write *.lock"]
    assert get_names(root_rules.enter_directory("/w/a/b/").rules) == ["deny.write *.lock"]
    assert get_names(root_rules.enter_read_only_directory("/w/a/").rules) == ["deny.read a/key"]
