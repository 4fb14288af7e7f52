"""Common YAML forms load as intended, or raise an error that states the cause."""

import pytest

from tests.support.config import get_patterns

RULES = "policy:\n  deny:\n    read:\n      - secrets/\n      - clé\n"


@pytest.mark.parametrize(
    "text",
    [
        RULES,
        "\ufeff" + RULES,
        RULES.replace("\n", "\r\n"),
        RULES.encode("utf-16"),
        f"---\n{RULES}...\n",
        f"---\n{RULES}---\n# nothing more\n",
        '{"policy": {\n\t"deny": {"read": ["secrets/", "clé"]}}}',
        "policy: {ask: &a {read: [secrets/, clé]}, deny: {<<: *a, write: []}}",
        "policy: {ask: {read: &a [secrets/, clé]}, deny: {read: *a}}",
    ],
)
def test_equivalent_yaml_forms_load_the_same_rules(load_layers, text):
    assert get_patterns(load_layers(text)) == ["secrets/", "clé"]


@pytest.mark.parametrize(
    "scalar",
    ["no", "on", "true", "null", "1e3", "8:30", "3.10", "010", "0x1F", "2024-01-02", ".inf"],
)
def test_an_unquoted_scalar_is_preserved_where_text_is_expected(load_layers, scalar):
    assert get_patterns(load_layers(f"policy: {{deny: {{commands: [{scalar}]}}}}")) == [scalar]


def test_variable_names_and_values_keep_their_source_text(load_layers):
    config = load_layers("env: {set: {ON: off, V: 3.10, CI: true, N: 1, T: 8:30}}")
    assert config.env_set == {"ON": "off", "V": "3.10", "CI": "true", "N": "1", "T": "8:30"}


def test_a_tilde_in_a_list_is_the_home_directory(load_layers):
    assert get_patterns(load_layers("policy: {deny: {read: [~]}}")) == ["~"]


def test_no_and_yes_are_booleans_where_a_boolean_is_expected(load_layers):
    config = load_layers("audit: no\nplugins: [{use: a, trusted: no}, {use: b, trusted: yes}]")
    assert config.audit is None
    assert [entry.trusted for entry in config.plugins] == [False, True]


@pytest.mark.parametrize("text", ["", "# nothing\n", "policy:\n  deny:\n    # read: [a]\n"])
def test_an_empty_file_or_section_adds_nothing(load_layers, text):
    assert get_patterns(load_layers(RULES, text)) == ["secrets/", "clé"]


@pytest.mark.parametrize(
    ("text", "line", "expected_message"),
    [
        ("policy:\n  deny:\n    write: [*.lock]", 3, "in quotes"),
        ("policy:\n  deny:\n    write:\n      - *lock", 4, "in quotes"),
        ("policy:\n  deny:\n    write:\n      - !keep", 4, "in quotes"),
        ("policy:\n  deny:\n    write:\n      - #notes#", 4, "found nothing"),
        ("policy:\n\tdeny: {}", 2, "not tabs"),
        ("policy: {}\n---\npolicy: {}", 3, "second YAML document"),
        ("policy:\n  deny: {read: [a]}\n  deny: {read: [b]}", 3, "duplicate key (first on line 2)"),
        ("policy:\n  deny:\n    read: secrets/", 3, "expected a list"),
        ("policy:\n  deny:\n  read: [secrets/]", 3, "policy.deny.read"),
        ("policy:\ndeny: {read: [secrets/]}", 2, "Did you mean policy.deny?"),
        ("policy:\n  deny:\n    read:\n      - a\n        - b", 4, "one item 'a - b'"),
        ("policy:\n  deny:\n    read: [a\n      b]", 3, "one item 'a b'"),
        ("policy:\n  deny:\n    commands:\n      - echo a: b", 4, "in quotes"),
        ("policy:\n  allow:\n    write:\n", 3, "has no value"),
        ("policy:\n  ask: &a {read: [x]}\n  deny: {<<: *a, read: [y]}", 3, "value that << merges"),
        ("provider: {type:docker}", 1, "space after the colon"),
        ("provider: docker", 1, "{type: docker"),
        ("workspace: ~", 1, "ambiguous"),
        ("ports: [8:30]", 1, "8:30"),
        ("```yaml\nttl: 1\n```", 1, "Markdown fence"),
        ("ttl:\xa01\nports: []", 2, "no-break space"),
        ("- a\n- b", 1, "expected a mapping"),
        ('workspace: "C:\\work"', 1, "backslash"),
        ('{"env": {"set": {"A": "\\ud83d\\ude00"}}}', 1, "the character itself"),
        ("workspace: !!python/object/apply:os.getcwd []", 1, "tag"),
        ("a: &a [*a]", 1, "no anchor"),
        (RULES.encode("latin-1"), 5, "UTF-8"),
    ],
)
def test_ambiguous_yaml_is_rejected_with_its_line_and_cause(
    load_error, text, line, expected_message
):
    error = load_error(text)
    assert error.line == line
    assert expected_message in str(error)


def test_a_file_over_the_size_limit_is_rejected(load_error):
    assert "1 MiB" in str(load_error("#" * (1 << 20) + "\n"))


def test_deep_nesting_is_rejected(load_error):
    assert "32 levels" in str(load_error("a: " + "[" * 50 + "]" * 50))


def test_alias_expansion_is_bounded(load_error):
    lines = [f"k{i + 1}: &k{i + 1} [{f'*k{i}, ' * 9}]" for i in range(12)]
    assert "100,000 values" in str(load_error("\n".join(["k0: &k0 x", *lines])))
