# Operations that programs expect to work. `bash common_tasks.sh NAME` runs one in a new directory.
set -euo pipefail

git() { command git -c user.name=A -c user.email=a@example.com -c init.defaultBranch=main "$@"; }

task_identity() {
    [[ $(whoami) == "$(python3 -c 'import getpass; print(getpass.getuser())')" ]]
    id -gn >/dev/null
}

task_local_host_names_resolve() {
    getent ahosts localhost | grep '^127\.' >/dev/null
    python3 -c 'import socket; socket.create_server((socket.gethostname(), 0)).close()'
}

task_standard_streams() {
    [[ $(echo a >/dev/stdout) == a && $(echo b | cat /dev/stdin) == b ]]
    [[ $({ echo c | tee /dev/stderr >/dev/null; } 2>&1) == c ]]
    (echo d >/dev/stdout) >file
    diff <(echo d) file
    echo e > >(cat >file)
    wait $!
    [[ $(<file) == e ]]
}

task_temporary_files() {
    cat >"$(mktemp)" <<<a
    mv "$(mktemp -d)" moved
    printf '#!/bin/sh\n' >"/tmp/program.$$"
    chmod +x "/tmp/program.$$"
    "/tmp/program.$$"
    rm "/tmp/program.$$"
    mkfifo pipe
    echo a >pipe &
    [[ $(<pipe) == a ]]
    rm pipe
    flock lock true
}

task_archives() {
    mkdir -p a/b out
    echo text >a/b/c
    ln a/b/c a/hard
    ln -s b/c a/soft
    tar --owner=4321 --group=4321 -czf a.tgz a
    tar -C out -xzf a.tgz
    cp -a out/a copy
    install -D -m 755 a/hard bin/installed
    diff -r a copy
}

task_git() {
    git init -q one
    echo a >one/a
    git -C one add a
    git -C one commit -qm first
    git clone -q one two
    git -C two worktree add -q ../three
    git -C three commit -q --allow-empty -m second
    git -C two gc -q
    rm -rf one two three
}

task_processes() {
    sleep 86399.$$ &
    until ps -eo args | grep "^sleep 86399\.$$" >/dev/null; do sleep 0.05; done
    pkill -P $$ sleep
    ! wait $!
}

task_threads_sockets_and_terminals() {
    python3 -c 'import asyncio, time; asyncio.run(asyncio.to_thread(time.sleep, 0.05))'
    python3 -c 'import multiprocessing; multiprocessing.Manager().list([1]).pop()'
    python3 -c 'import os; os.ttyname(os.openpty()[1])'
    python3 -c 'import sqlite3; sqlite3.connect("db").execute("pragma journal_mode=wal")'
}

task_system_information() {
    nproc
    df .
    head -c1 /dev/urandom /dev/zero /proc/cpuinfo /proc/meminfo /etc/os-release
    ls / /dev
} >/dev/null

mkdir "$1"
cd "$1"
"task_$1"
