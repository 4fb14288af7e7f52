from pathlib import Path

import pytest

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.settings import Limits, Rule
from seamkit.config import PluginEntry, load_config, load_manifest
from seamkit.providers.ssh import SSH
from tests.support.config import FULL_CONFIG, MANIFEST


def test_every_key_loads(write_file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    config = load_config(file := write_file(FULL_CONFIG))
    assert config.workspace == tmp_path
    assert config.provider == SSH(
        "build", 22, key_file=home / ".ssh/id", known_hosts=tmp_path / "hosts"
    )
    assert Rule("deny", "write", "*.lock", f"{file}:5") in config.policy.rules
    assert Rule("allow", "write", ".", f"{file}:4") in config.policy.rules
    assert len(config.policy.rules) == 7
    assert config.policy.explicit_allow_kinds == {"read", "write", "hosts"}
    assert config.policy.limits == Limits(120, 2 << 30, 2, 512)
    assert (config.env_set, config.env.passed) == ({"CI": "1"}, ("CUDA_VISIBLE_DEVICES",))
    assert (config.shell.init, config.ports) == ("source /opt/env/bin/activate", (5173,))
    assert config.plugins[0].use == "files"
    assert config.plugins[2] == PluginEntry(
        tmp_path / "plugins/reviewer", secrets=("VISION_PROVIDER_KEY",), base_directory=tmp_path
    )
    assert config.llm["default"].api_key_env == "KEY"
    assert (config.audit, config.ttl) == (home / "logs/audit.jsonl", 3600)
    assert config.files == (file,)


def test_the_defaults_are_the_same_with_and_without_a_file(load_layers, state_directory):
    config = load_config()
    assert config == load_config({})
    assert config.workspace is None
    assert config.policy.limits.max_timeout is None
    assert [entry.use for entry in config.plugins] == ["files", "shell"]
    assert config.audit == state_directory / "audit.jsonl"


def test_a_dict_may_contain_objects_and_paths_relative_to_the_current_directory():
    provider = SSH("build")
    config = load_config({"workspace": Path("src"), "provider": provider, "audit": False})
    assert (config.workspace, config.audit) == (Path.cwd() / "src", None)
    assert config.provider is provider


def test_a_route_keeps_the_types_of_its_extra_body(load_layers):
    config = load_layers(
        "llm: {a: {type: openai, model: 4.10, extra_body: {t: 0.50, s: null, x: true}}}"
    )
    assert config.llm["a"].model == "4.10"
    assert config.llm["a"].extra_body == {"t": 0.5, "s": None, "x": True}


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GiB", 2 << 30), ("2g", 2 << 30), ("1.5 GB", 1_500_000_000), ("512Mi", 512 << 20)],
)
def test_sizes_accept_units(load_layers, text, size):
    assert load_layers(f"policy: {{limits: {{memory: {text}}}}}").policy.limits.memory == size


@pytest.mark.parametrize(
    ("text", "seconds"), [("10m", 600), ("1h30m", 5400), ("1e3", 1000), ("010", 10), ("500ms", 0.5)]
)
def test_durations_accept_units(load_layers, text, seconds):
    assert load_layers(f"ttl: {text}").ttl == seconds


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("polcy.deny.read=[a]", "Did you mean policy?"),
        ("policy.deny.commands=['curl * | sh']", "not one simple command"),
        ("policy.ask.commands=['Bash(rm:*)']", "not one simple command"),
        ("policy.deny.comands=[a]", "Did you mean commands?"),
        ("env.passed=[A]", "Did you mean pass?"),
        ("provider.type=dokcer", "Did you mean docker?"),
        ("provider={type: ssh, hots: a}", "Did you mean host?"),
        ("provider={type: ssh}", "provider.host: this key is required"),
        ("provider={type: ssh, host: a, port: 0}", "provider.port: 0 is not between"),
        ("provider.image=python", "provider.type: this key is required"),
        ("policy.without=[env-file]", "Did you mean env-files?"),
        ("policy.unenforced=[netwrk]", "Did you mean network?"),
        ("plugins=[{use: a, secret: [A]}]", "Did you mean secrets?"),
        ("plugins=[{trusted: true}]", "either use"),
        ("plugins=[{plugin: {name: ../up, command: [a]}}]", "not a name"),
        ("llm.a={type: openai, modle: m}", "Did you mean model?"),
        ("llm.a={type: openai}", "needs a model"),
        ("policy.deny.read=['!keep']", "no exceptions"),
        ("policy.deny.read=['#a']", "comment"),
        ("policy.deny.read=['*.{pem,key}']", "braces"),
        ("policy.deny.read=['a, b']", "several"),
        ("policy.deny.read=['$HOME/.ssh']", "variable"),
        ("policy.deny.read=['secrets\\key']", "backslash"),
        ("policy.deny.read=[“a”]", "typographic"),
        ("policy.deny.read=['a\u200b']", "invisible"),
        ("policy.deny.read=['']", "empty"),
        ("policy.allow.read=['src/*']", "literal"),
        ("policy.deny.hosts=['https://example.com']", "no scheme"),
        ("policy.allow.hosts=['a.*.com']", "not a host"),
        ("policy.allow.hosts=['a.com:99999']", "not a host"),
        ("policy.limits.memory=512", "Add a unit"),
        ("policy.limits.timeout=8:30", "10m"),
        ("policy.limits.timeout=-1", "above 0"),
        ("policy.limits.cpus=true", "expected a number"),
        ("ports=[70000]", "65536"),
        ("workspace=", "empty"),
        ("workspace", "not key=value"),
    ],
)
def test_an_invalid_value_is_rejected_with_its_cause(load_error, setting, expected_message):
    assert expected_message in str(load_error(overrides=[setting]))


@pytest.mark.parametrize(
    "setting", ["files=[a]", "origins={}", "policy.origins={}", "plugins=[{use: a, base: b}]"]
)
def test_a_field_that_the_loader_sets_is_not_a_key(load_error, setting):
    assert "unknown key" in str(load_error(overrides=[setting]))


def test_rules_are_distinct_and_in_the_order_of_definition(load_layers):
    config = load_layers(
        "policy: {deny: {write: [a], read: [b]}}", "policy: {deny: {write: [a, c]}}"
    )
    assert [rule.pattern for rule in config.policy.rules] == ["a", "c", "b"]
    assert config.policy.rules[0].origin.endswith("0.yaml:1")


def test_an_error_has_the_file_line_and_key(load_error, tmp_path):
    error = load_error("ttl: 1\n", "policy:\n  deny:\n    read:\n      - a\n      - '!b'\n")
    assert (error.file, error.line) == (str(tmp_path / "1.yaml"), 5)
    assert error.key == "policy.deny.read[1]"


def test_a_secret_written_instead_of_its_name_is_not_in_the_error(load_error):
    assert "sk-123" not in str(load_error("plugins: [{use: a, secrets: [KEY=sk-123]}]"))


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        load_config(tmp_path / "absent.yaml")


def test_a_manifest_loads_from_a_file_and_inline(write_file):
    manifest = load_manifest(write_file(MANIFEST))
    assert manifest.permissions == ("image.read", "model.invoke")
    assert manifest.filesystem.read == ("/workspace/assets",)
    inline = write_file("plugins:\n- " + MANIFEST.replace("\n", "\n  "))
    assert load_config(inline).plugins[0].manifest == manifest


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("image.read", "image.raed", r":4: plugin.permissions\[0\]: .*Did you mean image.read"),
        ("network", "netwrok", ":5: plugin.netwrok: unknown key. Did you mean network"),
        ("api.example-model.com", "'http://a'", ":5: .*not a host"),
        ("  entry", "  command: [a]\n  entry", "not both"),
        ("/workspace/assets", "'src/*'", r":6: plugin.filesystem.read\[0\]: .*literal"),
        ("  entry: reviewer.py", "  command: []", ":3: plugin.command: .*names no program"),
        ("  name: vision-reviewer\n", "", "plugin.name: this key is required"),
    ],
)
def test_an_invalid_manifest_is_rejected_with_its_cause(write_file, old, new, message):
    with pytest.raises(ConfigError, match=message):
        load_manifest(write_file(MANIFEST.replace(old, new)))


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("audit: $HOME/audit.jsonl", "none is expanded"),
        ("provider: {type: ssh, host: a, key_file: '${HOME}/key'}", "none is expanded"),
        ("audit: None", "write false"),
        ("env: {set: {PATH: '/opt/bin:$PATH'}}", "shell.init"),
        ("env: {set: {TOKEN: '${TOKEN}'}}", "env.pass"),
        ("shell:\n  init:\n    source a\n    export B=1", "init: |"),
    ],
)
def test_a_value_that_would_be_misread_as_literal_text_is_rejected(
    load_error, text, expected_message
):
    assert expected_message in str(load_error(text))


def test_a_dollar_sign_is_otherwise_text():
    variables = {"A": "pa$$word $AB", "LD_LIBRARY_PATH": "$ORIGIN/lib"}
    assert load_config({"env": {"set": variables}}).env_set == variables
