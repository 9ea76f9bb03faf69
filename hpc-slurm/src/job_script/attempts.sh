# shellcheck shell=bash disable=SC2154,SC2034
# Slurm's part of a job with a number of attempts.

hpc_prepare_to_requeue() {
    if ! hpc_slurm "$BASHPID" type -P scontrol squeue >/dev/null; then
        echo "scontrol and squeue are not on its PATH"
    elif ! hpc_has_attempts_left; then
        # Slurm would go on requeueing it after preemption or a node failure.
        hpc_slurm "$BASHPID" scontrol update "JobId=$HPC_JOB_ID" Requeue=0 >/dev/null 2>&1
    fi
}

# TERM is the same for a cancel, so the controller is asked. A job that it is ending can still be requeued, and keeps
# the time that it has to save its work. One in the grace time of a preemption is still running, and would lose that.
hpc_on_term() {
    local state preempted end reason
    IFS='|' read -r state preempted end reason < <(
        SLURM_TIME_FORMAT=%s hpc_slurm $$ squeue -h -t all -j "$HPC_JOB_ID" -O 'State:|,PreemptTime:|,EndTime:|,Reason:'
    )
    [ -z "$hpc_is_requeued" ] || return 0
    hpc_stopped_by=''
    if [[ $reason = TimeLimit* && $state != RUNNING ]]; then
        hpc_stopped_by=timeout
    # A job that is cancelled in its grace time ends later than it was preempted.
    elif [[ $preempted =~ ^[0-9]+$ ]] && [[ $state = RUNNING || ($end =~ ^[0-9]+$ && $end -le $((preempted + 1))) ]]; then
        hpc_stopped_by=preempted
    fi
    if [[ -n $hpc_stopped_by && $state != RUNNING ]] && hpc_has_attempts_left; then hpc_ask_for_requeue; fi
    # KILL may come before the program has ended.
    [[ -n $hpc_stopped_by && -n $hpc_receipt ]] || return 0
    hpc_write_record "$hpc_receipt.start" "empty=$hpc_empty_logs" "stopped=$hpc_stopped_by"
}

hpc_explain_ending() { :; }

# With Incomplete, a job that someone has cancelled meanwhile is left alone.
hpc_requeue() { [ -n "$hpc_is_requeued" ] || hpc_ask_for_requeue Incomplete; }

# Slurm may have requeued the job itself. It answers a requeue by signalling every process.
hpc_ask_for_requeue() {
    local said try
    hpc_is_requeued=1
    for ((try = 0; try < 5; try++)); do
        said=$(trap '' TERM && hpc_slurm $$ scontrol requeue "$@" "$HPC_JOB_ID" 2>&1) && return
        [[ $said != *'pending execution'* ]] || return 0
        [[ $said = *'nable to contact'* || $said = *'timed out'* ]] || break
    done
    printf '%s\n' "$said" >&2
    hpc_is_requeued=''
    return 1
}

# Like those for a failed start, these signals tell a client that can read no receipt.
hpc_exit_unfinished() {
    local signal=61
    if [ "$hpc_stopped_by" = timeout ]; then
        [ -z "$hpc_ending_signal" ] || hpc_exit
        signal=60
    fi
    trap - "$signal"
    kill "-$signal" $$
    exit 1
}
