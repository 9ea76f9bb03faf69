# shellcheck shell=bash disable=SC2154,SC2016
# For a packed job whose own id is also the whole array's.

# Puts commands on PATH in which that id means this task alone, as it would in a job of its own.
hpc_confine_commands() {
    local name real
    mkdir "$hpc_folder/bin" || return
    for name in "${hpc_job_commands[@]}"; do
        real=$(type -P "$name") || continue
        {
            echo '#!/bin/bash -p'
            declare -p hpc_number hpc_task_name
            declare -f hpc_run_for_task
            printf 'hpc_run_for_task %q "$@"\n' "$real"
        } >"$hpc_folder/bin/$name" && chmod 700 "$hpc_folder/bin/$name"
    done
    PATH=$hpc_folder/bin:$PATH
}

hpc_run_for_task() {
    local word previous='' words=()
    for word; do
        case ${word,,} in
            "$hpc_number") [[ $previous = -s || $previous = --signal ]] || word=$hpc_task_name ;;
            -j"$hpc_number" | *job="$hpc_number" | *jobs="$hpc_number" | *jobid="$hpc_number")
                word=${word%"$hpc_number"}$hpc_task_name
                ;;
        esac
        words+=("$word")
        previous=$word
    done
    exec "${words[@]}"
}
