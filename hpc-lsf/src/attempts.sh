# shellcheck shell=bash disable=SC2154,SC2034
# LSF's part of a job with a number of attempts.

hpc_prepare_to_requeue() {
    if ! PATH+=:$LSF_BINDIR type -P brequeue >/dev/null; then
        echo "brequeue is not on its PATH"
    elif [ ! -e "$hpc_receipt.start" ]; then
        echo "LSF does not count its attempts, and it cannot write to the state folder"
    fi
}

hpc_explain_ending() { [ "$hpc_ending_signal" != USR2 ] || hpc_stopped_by=timeout; }

# LSF takes the job back by killing it. One that exited first would have ended.
hpc_requeue() {
    local id=$LSB_JOBID try
    ((LSB_JOBINDEX == 0)) || id+="[$LSB_JOBINDEX]"
    hpc_received=''
    (trap '' INT TERM && PATH=$hpc_programs_path:$PATH:$LSF_BINDIR && brequeue "$id") >/dev/null </dev/null || return
    for ((try = 0; try < 300 && ${#hpc_received} == 0; try++)); do sleep 0.2; done
    return 0
}
