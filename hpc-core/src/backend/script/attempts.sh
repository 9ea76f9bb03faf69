# shellcheck shell=bash disable=SC2154,SC2034
# For a job with a number of attempts: it has the scheduler queue it again, so that no client is needed.
#
# hpc_stopped_by is "timeout" or "preempted" once an attempt is known to be unfinished.

# Runs in the program's process, after the set-up. A job that could not resume fails now, and not after a day's work.
hpc_begin_attempt() {
    local obstacle
    echo "path $PATH" >&"$hpc_stage_fd"
    ((hpc_attempts > 1)) || return 0
    obstacle=$(hpc_prepare_to_requeue)
    [ -z "$obstacle" ] || { hpc_enter_stage attempts "$obstacle" && exit 1; }
}

hpc_has_attempts_left() { ((hpc_attempt + 1 < hpc_attempts)); }

# Returns if the program has finished or failed, or the job was cancelled.
hpc_end_attempt() {
    if [[ -z $hpc_stopped_by && -n $hpc_ending_signal ]]; then
        hpc_explain_ending
    elif [ -z "$hpc_stopped_by" ] && hpc_was_warned; then
        hpc_stopped_by=timeout
    fi
    [ -n "$hpc_stopped_by" ] || return 0

    if hpc_has_attempts_left; then
        # The scheduler may kill this shell as it takes the job back.
        hpc_write_end_record "stopped=$hpc_stopped_by" requeued=1
        if hpc_requeue; then exit "$hpc_code"; fi
        echo "hpc: the scheduler did not queue the job again" >&2
    fi
    hpc_write_end_record "stopped=$hpc_stopped_by"
    hpc_exit_unfinished
}

# A backend that has attempts redefines these.

# Prints why the job could not be queued again, if it could not.
hpc_prepare_to_requeue() { :; }

# Runs in the batch shell as TERM comes, which KILL may follow before the program has ended.
hpc_on_term() { :; }

# Sets hpc_stopped_by if that is why the scheduler sent hpc_ending_signal.
hpc_explain_ending() { ((hpc_limit == 0 || SECONDS + 2 < hpc_limit)) || hpc_stopped_by=timeout; }

# Queues the job again, unless it has been cancelled. hpc_programs_path is where the program found commands.
hpc_requeue() { false; }

# Ends the last attempt so that the scheduler does not take it for a success.
hpc_exit_unfinished() { exit $((hpc_code == 0 ? 1 : hpc_code)); }
