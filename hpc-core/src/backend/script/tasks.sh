# shellcheck shell=bash disable=SC2154,SC2034,SC2016
# For a job whose launcher starts this script again for each task, on the task's own node.
#
# The job's set-up is done once, before the launcher. Each task's shell then does for its copy of the program what
# the batch shell does for a single one.

# Makes hpc_command the launcher. Functions and settings go in a variable, since the nodes may share no folder.
hpc_start_tasks() {
    local IFS=$' \t\n' hpc_task=("$BASH" -pc 'eval "${HPC_TASK_SCRIPT?the launcher dropped it}"' hpc-task "${hpc_command[@]}")
    hpc_enter_stage tasks
    [ -z "$hpc_ranks" ] || hpc_choose_master
    export HPC_TASK_TEXT=$hpc_script HPC_TASK_SCRIPT
    HPC_TASK_SCRIPT=$(
        hpc_workdir=$PWD
        unset hpc_{command,task,script,launcher,variables,env,modules,setup,is_login,fetches_environment,task_name}
        unset hpc_{starts_tasks,attempts,warn_after,warns_by_term,waiter,waiter_PID}
        declare -p "${!hpc_@}"
        # shellcheck disable=SC2046
        declare -f $(compgen -A function hpc_)
        echo 'hpc_task_main "$@"'
    )
    hpc_command=("${hpc_launcher[@]}" "${hpc_task[@]}")
    [ -z "$hpc_ranks" ] || hpc_start_ranks "${hpc_task[@]}"
}

hpc_task_main() {
    local now
    set +o posix
    hpc_is_task=1 hpc_command=("$@") hpc_script=$HPC_TASK_TEXT hpc_jobs_path=$PATH PATH=/usr/bin:/bin:$PATH
    unset HPC_TASK_SCRIPT HPC_TASK_TEXT BASH_COMPAT FUNCNEST
    printf -v now '%(%s)T' -1
    SECONDS=$((now - hpc_started))
    # shellcheck disable=SC2317,SC2329
    hpc_fail() { printf 'hpc: %s\n' "$2" >&2 && exit 1; }
    if [ -n "$hpc_ranks" ]; then
        hpc_run_rank
    else
        # A task may be bound to some of the GPUs, so it can neither check nor sample them.
        hpc_gpu_count='' hpc_samples=''
        hpc_run_program
    fi
    hpc_exit
}
