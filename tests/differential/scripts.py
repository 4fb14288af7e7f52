"""Seeded random scripts of file and git operations."""

import random
import shlex
from typing import NamedTuple

FILES = ("a.txt", "b.txt", "src/main.py", "src/lib/util.py", "docs/é x.md", "build/out.o", "x.log")
DIRECTORIES = ("src", "src/lib", "docs", "build", "moved", "empty/inner")
BRANCHES = ("main", "feature", "fix/one")

SETUP = """
git init -q -b main .
mkdir -p src/lib build
printf 'build/\\n*.log\\n' > .gitignore
for name in a.txt src/main.py src/lib/util.py build/out.o; do seq 5 > $name; done
git add -A
git commit -qm initial
"""

FILE_COMMANDS = (
    'mkdir -p "$(dirname {file})" && echo {word} > {file}',
    'mkdir -p "$(dirname {file})" && echo {word} > {file}',
    "echo {word} >> {file}",
    "echo {word} > saving.tmp && mv saving.tmp {file}",
    "sed -i 1s/.*/{word}/ {file}",
    "seq {number}0000 > {file}",
    ": > {file}",
    "rm -f {file}",
    "rm -rf {directory}",
    "mkdir -p {directory}",
    "mv {file} {other_file}",
    "mv -T {directory} {other_directory}",
    "cp -rT {directory} copy && rm -rf {other_directory} && mv -T copy {other_directory}",
    "chmod +x {file}",
    "chmod 600 {file}",
    "ln -sfn a.txt link",
    "rm -rf link && mkdir link && echo {word} > link/inner",
    "rm -rf {directory} && echo {word} > {directory}",
    "mkdir -p build && mv {file} build/moved && gzip -nf build/moved",
)

GIT_COMMANDS = (
    "git add -A",
    "git add {file}",
    "git add -N .",
    "git rm -qf --cached {file}",
    "git mv {file} {other_file}",
    "git add -A && git commit -qm {word}",
    "git add -A && git commit -qm {word}",
    "git commit -qam {word}",
    "git commit -q --amend -m {word}",
    "git reset -q",
    "git reset -q --hard",
    "git reset -q --soft HEAD~",
    "git checkout -q {branch}",
    "git checkout -q -b {branch}",
    "git checkout -q --detach",
    "git branch -qD {branch}",
    "git tag v{number}",
    "git tag -a -m {word} release{number}",
    "git tag -d v{number}",
    "git stash -q",
    "git stash pop -q",
    "git merge -q --no-edit {branch}",
    "git merge --abort",
    "git clean -qfd",
    "git pack-refs --all",
    "git status --porcelain",
)


class Step(NamedTuple):
    command: str
    on_host: bool
    """Whether the user runs it on the host, between the sandbox's calls."""


def generate_script(seed, step_count):
    generator = random.Random(seed)
    for index in range(step_count):
        template = generator.choice(generator.choice((FILE_COMMANDS, GIT_COMMANDS)))
        file, other_file = map(shlex.quote, generator.sample(FILES, 2))
        directory, other_directory = generator.sample(DIRECTORIES, 2)
        command = template.format(
            file=file,
            other_file=other_file,
            directory=directory,
            other_directory=other_directory,
            branch=generator.choice(BRANCHES),
            number=generator.randint(1, 3),
            word=f"step{index}",
        )
        yield Step(command, on_host=generator.random() < 0.3)
