# shellcheck shell=bash disable=SC2154,SC2016
# For a packed job whose own id is also the whole array's.

# Puts commands on PATH in which that id means this task alone, as it would in a job of its own.
hpc_confine_commands() {
    local name real
    command -p mkdir "$hpc_folder/bin" || return
    for name in "${hpc_job_commands[@]}"; do
        real=$(type -P "$name") || continue
        {
            echo '#!/bin/bash -p'
            declare -p hpc_number hpc_task_name hpc_submit_command hpc_before_dependency
            declare -f hpc_run_for_task
            printf 'hpc_run_for_task %q "$@"\n' "$real"
        } >"$hpc_folder/bin/$name" && command -p chmod 700 "$hpc_folder/bin/$name"
    done
    PATH=$hpc_folder/bin:$PATH
}

# A command that submits a job may pass the id on to that job's script, so there only dependencies are changed.
hpc_run_for_task() {
    local word previous='' words=() dependency="^(.*$hpc_before_dependency)$hpc_number([^0-9_[].*)?\$"
    for word; do
        if [[ $word =~ $dependency ]]; then
            word=${BASH_REMATCH[1]}$hpc_task_name${BASH_REMATCH[-1]}
        elif [ "${1##*/}" != "$hpc_submit_command" ]; then
            case ${word,,} in
                "$hpc_number") [[ $previous = -s || $previous = --signal ]] || word=$hpc_task_name ;;
                -j"$hpc_number" | *job="$hpc_number" | *jobs="$hpc_number" | *jobid="$hpc_number")
                    word=${word%"$hpc_number"}$hpc_task_name
                    ;;
            esac
        fi
        words+=("$word")
        previous=$word
    done
    exec "${words[@]}"
}
