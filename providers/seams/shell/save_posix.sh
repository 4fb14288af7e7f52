# The equivalent of save_bash.sh for a POSIX sh, which cannot print its functions and aliases as
# commands. They therefore do not persist.
__seamkit_save() {
    __seamkit_status=$?
    set +euvx
    unset __seamkit_command
    [ "$PWD" -ef . ] || __seamkit_directory=$(pwd -P)
    {
        printf '%s\0' "${__seamkit_directory:-$PWD}"
        set
        export -p
        printf '\0'
        for __seamkit_item in c n s v; do
            printf 'ulimit -S%s ' "$__seamkit_item"
            ulimit "-S$__seamkit_item"
        done
        printf 'umask '
        umask
        set +o
        printf '\0'
    } >|/dev/fd/253
    return "$__seamkit_status"
}
trap '{ __seamkit_save; } 2>/dev/null' EXIT
