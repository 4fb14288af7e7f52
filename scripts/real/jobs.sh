# Real work, beside downloads/. `bash jobs.sh NAME` runs one job, and prints what is compared.
# `bash jobs.sh NAME prepare` runs on the host before it, and `bash jobs.sh NAME inspect` after it.
set -euo pipefail
downloads=$PWD/downloads
export PIP_NO_INDEX=1 PIP_FIND_LINKS=$downloads PIP_DISABLE_PIP_VERSION_CHECK=1
export npm_config_offline=true npm_config_audit=false npm_config_update_notifier=false

require_program() { command -v "$1" >/dev/null || exit 77; }

unpack() { tar -xf "$downloads"/$1 --strip-components 1; }

run_pytest() { .venv/bin/pytest -q "$@" | tee /dev/stderr | tail -1 | sed 's/ in [0-9].*//'; }

job_click_with_pip() {
    unpack 'click-*.tar.gz'
    python3 -m venv .venv
    .venv/bin/pip install -q . pytest
    run_pytest
}

job_simplejson_with_uv() {
    unpack 'simplejson-*.tar.gz'
    python3 -m zipfile -e "$downloads"/uv-*.whl tool
    install tool/uv-*.data/scripts/uv uv
    ./uv venv -q --offline --python python3
    ./uv pip install -q --offline --no-index --find-links "$downloads" . pytest
    rm -r simplejson
    find .venv -name "_speedups*.so"
    run_pytest --pyargs simplejson
}

job_minimist_with_npm() {
    require_program npm
    unpack 'minimist-*.tgz'
    tar -xf "$downloads/tape.tar"
    node_modules/.bin/tape 'test/*.js' | tail -5
    mkdir user
    cd user
    npm init -y >&2
    npm install "$downloads"/minimist-*.tgz >&2
    node -p 'require("minimist")(["-a1"]).a'
}

job_gzip_with_make() {
    require_program gcc
    unpack 'gzip_*.orig.tar'
    ./configure -q --prefix "$PWD/installed" CFLAGS=-O0 >&2
    make -s -j2 check install | grep -E '^(# |PASS|FAIL)'
}

job_cargo() {
    require_program cargo
    cargo init -q --lib --name sample --vcs none
    cargo test -q --offline | sed 's/; finished.*//'
}

job_java() {
    require_program javac
    echo 'class A { public static void main(String[] a) throws Exception {
        System.out.println(java.net.InetAddress.getLocalHost() != null);
        System.out.println(new java.io.File(System.getProperty("user.home")).canWrite()); } }' >A.java
    javac A.java
    jar cfe a.jar A A.class
    java -jar a.jar
}

job_pyenv() {
    require_program pyenv
    pyenv local "$(pyenv versions --bare | tail -1)"
    python -c 'import ssl, sqlite3, sys; print(sys.version)'
}

# The same identity and dates give the same commit ids.
use_fixed_git_identity() {
    export GIT_{AUTHOR,COMMITTER}_{NAME=test,EMAIL=test@localhost,DATE='1800000000 +0000'}
}

create_repository() {
    use_fixed_git_identity
    git init -q -b main
    printf '%s\n' node_modules/ .venv/ .env > .gitignore
}

print_repository() {
    git log --format='%H %s' --stat
    git status --porcelain
}

prepare_vite() {
    tar -xf "$downloads/vite-and-husky.tar"
    printf 'VITE_TITLE=public\nAPI_SECRET=private\n' >.env
    echo 'console.log(import.meta.env.VITE_TITLE); import.meta.hot.accept()' >main.js
    echo '<script type="module" src="/main.js"></script>' >index.html
}

job_vite() {
    require_program node
    node -e 'process.exit(parseInt(process.versions.node) < 22 ? 77 : 0)'
    node ../hot-reload.mjs
}

inspect_vite() { cat .env main.js; }

prepare_pre_commit() {
    create_repository
    cat >.pre-commit-config.yaml <<'END'
repos:
  - repo: local
    hooks:
      - {id: no-todo, name: no-todo, language: pygrep, entry: TODO, files: '[.]txt$'}
END
    git add -A
    git commit -qm 'Add the hook'
}

job_pre_commit() {
    use_fixed_git_identity
    python3 -m venv .venv
    .venv/bin/pip install -q pre-commit
    .venv/bin/pre-commit install
    commit_rejected_then_accepted
}

commit_rejected_then_accepted() {
    echo TODO >notes.txt
    git add notes.txt
    git commit -qm Rejected >&2 && echo 'the hook did not run'
    echo finished >notes.txt
    git commit -qam Accepted >&2
}

inspect_pre_commit() { print_repository; }

prepare_husky() {
    create_repository
    tar -xf "$downloads/vite-and-husky.tar"
    node_modules/.bin/husky
    echo '! git grep -q --cached TODO -- "*.txt"' >.husky/pre-commit
    git add -A
    git commit -qm 'Add the hook'
}

job_husky() {
    use_fixed_git_identity
    commit_rejected_then_accepted
}

inspect_husky() { print_repository; }

prepare_git_lfs() {
    create_repository
    git lfs install --local
    git lfs track '*.bin'
    seq 100000 >old.bin
    git add -A
    git commit -qm 'Add a large file'
}

job_git_lfs() {
    require_program git-lfs
    use_fixed_git_identity
    seq 200000 >new.bin
    echo 1 >>old.bin
    git add -A
    git commit -qm 'Change the large files'
    git checkout -q HEAD~ -- old.bin
    cksum ./*.bin
}

inspect_git_lfs() {
    print_repository
    git lfs fsck
    git show HEAD:new.bin
    cksum ./*.bin
}

mkdir -p "$1"
cd "$1"
step=${2:-job}_$1
if [[ $step == job_* ]] || declare -F "$step" >/dev/null; then "$step"; fi
