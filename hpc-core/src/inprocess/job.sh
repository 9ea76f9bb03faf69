# shellcheck shell=bash disable=SC2154
# The local backend's part of the job script. Descriptor 3 leads to the process that started the job.

hpc_report_failure() { printf '\0%s=%s\0' "$1" "$2" >&3; }
hpc_report_rank() { printf '\0rank=%s\0' "$hpc_failed_rank" >&3; }

hpc_can_keep_samples() { :; }
hpc_keep_samples() { printf '\0samples=%s\0' "$1" >&3; }
# The ledger decides whether the job runs again, and what its state is.
hpc_requeue() { :; }
hpc_exit_unfinished() { hpc_exit; }
hpc_before_program() { exec 3>&-; }

# A process that has left its parent and its group still has the job's environment.
export HPC_LOCAL_MARK=$$.$RANDOM
hpc_mark=HPC_LOCAL_MARK=$HPC_LOCAL_MARK
hpc_note_daemons() {
    # shellcheck disable=SC2207
    hpc_leftovers+=($(grep -lzxF "$hpc_mark" /proc/[0-9]*/environ | cut -d/ -f3))
}
