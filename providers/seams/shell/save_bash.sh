# Writes three NUL-terminated fields to STATE_FD (253): the working directory, the variables and the
# remaining state. It runs after the command, or from the EXIT trap if the command calls `exit`. A
# command's own EXIT trap replaces only the latter.
__seamkit_save() {
    __seamkit_status=$?
    builtin set +eutvx # These options would abort or trace later commands.
    builtin unset -v __seamkit_command BASH_EXECUTION_STRING
    builtin unset -f __seamkit_save
    [[ $PWD -ef . ]] || __seamkit_directory=$(builtin pwd -P)
    {
        builtin printf '%s\0' "${__seamkit_directory:-$PWD}"
        builtin declare -p
        builtin printf '\0'
        for ((__seamkit_item = ${#DIRSTACK[@]} - 1; __seamkit_item > 0; __seamkit_item--)); do
            builtin printf 'pushd -n %q >/dev/null\n' "${DIRSTACK[__seamkit_item]}"
        done
        for __seamkit_item in c n s v; do
            builtin printf 'ulimit -S%s ' "$__seamkit_item"
            builtin ulimit "-S$__seamkit_item"
        done
        builtin umask -p
        builtin echo 'shopt -s extglob' # A function may use extended patterns.
        builtin declare -f
        builtin echo '{ shopt -u extglob' # Parsed as one block, so no alias applies to it.
        builtin alias -p
        builtin shopt -spo # Only enabled options: listing all would slow down each command.
        builtin shopt -sp
        builtin printf '}\n\0'
    } >&253
    __seamkit_save() { :; }
    return "$__seamkit_status"
}
trap '{ __seamkit_save; } 2>/dev/null' EXIT
