# shellcheck shell=bash
# bash reads this before the user's script, as its BASH_ENV, and becomes the job script, which starts bash again.

{
    command -p rm -f -- "${BASH_SOURCE[0]}"
    hpc_words=()
    while IFS='' read -r -d '' hpc_word; do hpc_words+=("$hpc_word"); done </proc/$$/cmdline
    unset hpc_word HPC_HOOK_START
    if [ -n "${HPC_HOOK_BASH_ENV+set}" ]; then BASH_ENV=$HPC_HOOK_BASH_ENV; else unset BASH_ENV; fi
    # shellcheck disable=SC2016
    builtin exec "$BASH" -pc 'hpc_text=$HPC_HOOK_SCRIPT; unset "${!HPC_HOOK_@}"; eval "$hpc_text"' hpc "${hpc_words[@]}" 2>&3 3>&-
} 3>&2 2>/dev/null
