import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.capabilities.errors import ConfigError
from tests.support.policies import build_command_request, build_enforcer, get_violated_rule

ENFORCER = build_enforcer("deny.commands touch", "deny.commands git push", "deny.commands rm -rf")


@pytest.mark.parametrize(
    "command",
    [
        "true && touch m",
        "echo m | xargs touch",
        "echo m | xargs -n 1 -I {} touch {}",
        "echo m | xargs -0I {} touch {}",
        'echo "$(touch m)"',
        "echo `touch m`",
        "cat <(touch m)",
        "/usr/bin/touch m",
        "A=1 env -u B C=2 touch m",
        "env -S 'touch m'",
        "sudo -u root -- nice -n 5 timeout -s KILL 3 touch m",
        "time touch m",
        "! touch m",
        "sh -c 'touch m'",
        'bash -o pipefail -lc "cd a; sh -c \\"touch m\\""',
        "bash <<END\ntouch m\nEND",
        "true && bash <<'END'\ntouch m\nEND",
        "bash <<< 'touch m'",
        "cat <<END\n$(touch m)\nEND",
        "cat <<END && touch m\na\nEND",
        "eval 'touch m'",
        "trap 'touch m' EXIT",
        r"find . -exec touch {} \;",
        "t'ou'ch m",
        r"\touch m",
        r"$'\x74ouch' m",
        "tou\\\nch m",
        "f() { touch m; }; f",
        "for a in b; do (touch m) & done",
        "touch m\necho 'unclosed",
        "git push",
        "git -C x -c a=b --no-pager push origin",
        "git >log push",
        "true && git 2>&1 push",
        "rm -fr a",
        "rm a -r -v -f",
        "sh -c 'A=1 git push'",
        "bash -c -o pipefail 'A=1; git push'",
        "trap 'A=1 touch m' EXIT",
        "su me --command='touch m'",
        "time { git push; }",
        "alias gp='git push'",
        'cat > notes.md <<END\nRun `git push` "now".\nEND',
        "cat <<END\n  $(touch m)\nEND",
        "cat <<END > a; git push\na\nEND",
        "eval " * 40 + "true",
        ("touch", "m"),
        ("/bin/env", "git", "push"),
        ("sh", "-c", "true; touch m"),
    ],
)
def test_a_denied_command_is_detected_inside_any_syntax_or_wrapper(command):
    assert get_violated_rule(ENFORCER, build_command_request(command))


@pytest.mark.parametrize(
    "command",
    [
        "echo touch",
        "echo 'a; touch m' '$(touch m)'",
        "true # touch m",
        "cat <<'END'\ntouch m $(touch m)\nEND",
        "cat <<'END'\n`touch m`\nEND",
        'cat <<END\ntouch $(date) "; touch m" \\`touch m\\`\nEND',
        "sh -c 'ls /bin/touch'",
        "python -c 'print(1)/touch'",
        "npm run touch",
        r"find . -exec rm {} \; -printf x",
        "touched m",
        "command -v touch",
        "xargs grep touch",
        "sudo echo touch",
        "sh script.sh touch",
        "git commit -m push",
        "git stash push",
        "git -C x stash push",
        "rm -r a",
        "",
        ("echo", "a; touch m"),
        (),
    ],
)
def test_a_program_name_used_as_data_does_not_match(command):
    assert get_violated_rule(ENFORCER, build_command_request(command)) is None


@pytest.mark.parametrize(
    ("rule", "denied_command", "allowed_command"),
    [
        ("rm -rf", "rm -R --force a", "rm -R a"),
        ("git push --force", "git push -f origin", "git push --force-with-lease"),
        ("git push --force*", "git push -f origin", "git push --follow-tags"),
        ("git push *", "git push", "git pull origin"),
        ("kubectl delete --force", "kubectl delete a --force", "kubectl delete -f a.yaml"),
        ("kubectl delete -n prod", "kubectl -n prod delete pod a", "kubectl delete pod a -n dev"),
        ("curl -X POST", "curl a.test -X POST", "curl -X GET a.test"),
        ("rm *.db", "rm a.txt a.db", "rm a.txt"),
        ("rm -r build", "rm -r dist ./build/", "rm -r builds"),
        ("dd of=/dev/*", "dd if=a of=/dev/b", "dd if=/dev/b of=a"),
        ("find -exec", "find . -exec ls {} +", "find . -executable"),
        ("make deploy", "make ENV=prod deploy", "make ENV=deploy test"),
        ("cargo publish", "cargo +nightly publish", "cargo +nightly help publish"),
        ("pip install", "python3.12 -u -m pip install a", "python -m pip show install"),
        ("pip install", "uv pip install a", "uv pip list"),
        ("pip3 install", "uv run --with a pip install b", "pipx install a"),
        ("python2", "python2 a.py", "python3 a.py"),
        ("python manage.py flush", "poetry run python3 ./manage.py flush", "python manage.py test"),
        ("prisma migrate reset", "npx -y prisma@6 migrate reset", "npx prisma migrate dev"),
        ("./deploy.sh", "bash -x deploy.sh", "cat deploy.sh"),
    ],
)
def test_a_rule_matches_equivalent_forms_of_its_command(rule, denied_command, allowed_command):
    enforcer = build_enforcer(f"deny.commands {rule}")
    assert get_violated_rule(enforcer, build_command_request(denied_command))
    assert get_violated_rule(enforcer, build_command_request(allowed_command)) is None


def test_a_rule_that_ends_in_colon_star_is_a_config_error():
    with pytest.raises(ConfigError, match="would not match git push"):
        build_enforcer("deny.commands git push:*")


@given(st.text(" \n\\'\"`$(){}<>|&;#-=ax\udcff", max_size=30))
def test_no_following_line_prevents_detection_of_a_command(following_lines):
    assert get_violated_rule(ENFORCER, build_command_request(f"touch m\n{following_lines}"))
