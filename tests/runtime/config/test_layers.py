import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from seamkit.capabilities.errors import ConfigError
from seamkit.config import load_config
from seamkit.providers.command import Command
from seamkit.providers.ssh import SSH
from seamkit.state.paths import get_user_config_path
from tests.support.config import FULL_CONFIG, get_patterns

RULES = {"policy": {"deny": {"read": ["a"], "hosts": ["b"]}, "ask": {"commands": ["c"]}}}


def write_user_file(name, text):
    path = get_user_config_path().parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    return path


def test_layer_order_is_profile_user_config_files_overrides(load_layers):
    write_user_file("bundles/mine.yaml", "env: {set: {A: p, B: p, C: p, D: p}}")
    write_user_file("config.yaml", "env: {set: {B: u, C: u, D: u}}")
    config = load_layers("env: {set: {C: f, D: f}}", profile="mine", overrides=["env.set.D=s"])
    assert config.env_set == {"A": "p", "B": "u", "C": "f", "D": "s"}
    assert len(config.files) == 3


def test_a_later_list_replaces_but_deny_accumulates(load_layers):
    config = load_layers(
        *(f"policy: {{allow: {{read: [{x}]}}, deny: {{read: [{x}]}}}}" for x in "ab")
    )
    assert (get_patterns(config, "allow"), get_patterns(config)) == (["b"], ["a", "b"])


ANY_VALUE = st.sampled_from([None, [], ["x"], [None], {}, "", "x", False])


def section_strategy(values, *keys):
    return ANY_VALUE | st.dictionaries(st.sampled_from(keys), values, min_size=1)


LAYER = st.fixed_dictionaries(
    {
        "policy": section_strategy(
            section_strategy(ANY_VALUE, "read", "hosts", "commands"), "deny", "ask", "allow"
        )
    }
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.lists(LAYER, min_size=1, max_size=2))
def test_a_later_layer_cannot_remove_a_deny_or_ask_rule(layers):
    with suppress(ConfigError):
        assert set(load_config(RULES).policy.rules) <= set(
            load_config([RULES, *layers]).policy.rules
        )


@pytest.mark.parametrize(
    "setting", ["policy=null", "policy.deny=null", "policy.deny.read=null", "policy.deny.read=[]"]
)
def test_an_override_cannot_remove_a_deny_rule(setting):
    assert get_patterns(load_config(RULES, overrides=[setting])) == ["a", "b"]


def test_a_later_layer_cannot_hide_an_error(load_error):
    assert load_error("policy: [deny]", "policy: {}").key == "policy"


def test_null_restores_the_default(load_layers):
    config = load_layers("ttl: 5\npolicy: {allow: {write: []}}", "ttl: null\npolicy: {allow: null}")
    assert (config.ttl, config.policy.explicit_allow_kinds) == (None, set())


def test_a_provider_keeps_its_keys_until_its_type_changes(load_layers):
    first = "provider: {type: ssh, host: a, directory: /srv}"
    assert load_layers(first, "provider: {type: ssh, port: 2}").provider == SSH(
        "a", 2, directory="/srv"
    )
    assert load_layers(first, "provider: {type: command, argv: [env]}").provider == Command(
        ("env",)
    )


def test_each_path_is_relative_to_its_own_file(write_file, tmp_path):
    first = write_file("provider: {type: ssh, host: a, key_file: key}", "a/c.yaml")
    provider = load_config(
        [first, write_file("provider: {known_hosts: hosts}", "b/c.yaml")]
    ).provider
    assert (provider.key_file, provider.known_hosts) == (tmp_path / "a/key", tmp_path / "b/hosts")


def test_an_unquoted_override_is_not_parsed_as_yaml():
    assert load_config(overrides=["shell.init=*a: b=c # d"]).shell.init == "*a: b=c # d"


def test_a_project_file_is_read_only_when_named(write_file, tmp_path, monkeypatch):
    write_file("policy: {without: [env-files]}")
    monkeypatch.chdir(tmp_path)
    assert not load_config(overrides=["ttl=1"]).policy.without
    assert load_config("seamkit.yaml").policy.without == {"env-files"}


def test_a_loaded_config_can_be_used_as_a_layer(write_file):
    config = load_config(write_file(FULL_CONFIG))
    assert load_config(config) is config
    assert load_config([config, {}]) == config
    assert load_config(config, overrides=["provider.port=2"]).provider.port == 2


def test_read_only_allows_no_write():
    policy = load_config(profile="read-only").policy
    assert (policy.explicit_allow_kinds, policy.rules) == ({"write"}, ())


def test_overriding_read_only_logs_a_warning(load_layers, caplog):
    load_layers("policy: {allow: {write: [src]}}", profile="read-only")
    assert "src stays writable" in caplog.text


def test_the_container_profile_is_rejected_for_the_local_provider():
    assert load_config({"provider": Command(("env",))}, profile="container").policy.disposable
    with pytest.raises(ConfigError, match="local provider's is not disposable"):
        load_config(profile="container")


def test_a_users_profile_lists_bundles():
    write_user_file("bundles/ci.yaml", "ttl: 5")
    write_user_file("profiles/extra.yml", "ports: [80]")
    profile = write_user_file("profiles/review.yaml", "bundles: [read-only, ci, ./extra.yml]")
    config = load_config(profile="review")
    assert (config.policy.explicit_allow_kinds, config.ttl, config.ports) == ({"write"}, 5, (80,))
    assert profile in config.files


def test_an_unknown_profile_suggests_the_most_similar_name():
    with pytest.raises(ConfigError, match="Did you mean read-only"):
        load_config(profile="readonly")


def test_another_package_adds_a_provider(write_file, tmp_path, monkeypatch):
    write_file("Name: example\nVersion: 1\n", "example-1.dist-info/METADATA")
    entry = f"[seamkit.providers]\nexample = {__name__}:ThirdPartyProvider\n"
    write_file(entry, "example-1.dist-info/entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    assert load_config(
        {"provider": {"type": "example", "host": "a"}}
    ).provider == ThirdPartyProvider("a")


class ThirdPartyProvider(SSH):
    pass


def test_with_no_config_no_parser_is_imported():
    argv = [sys.executable, "-X", "importtime", "-m", "seamkit", "exec", "--", "true"]
    imports = subprocess.run(argv, capture_output=True, text=True, check=True).stderr.splitlines()
    module_names = {line.split()[-1] for line in imports}
    assert "anyio" in module_names
    assert not module_names & {
        "pydantic",
        "yaml",
        "jinja2",
        "jsonschema",
        "tree_sitter",
        "tqdm",
        "docker",
    }


def test_a_rule_list_may_be_any_iterable_and_contain_paths(tmp_path):
    second_layer = {"policy": {"deny": {"read": (path for path in [tmp_path])}}}
    assert get_patterns(load_config([RULES, second_layer])) == ["a", str(tmp_path), "b"]
