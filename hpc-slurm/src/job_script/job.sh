# shellcheck shell=bash disable=SC2154,SC2034
# Slurm's part of the job script.

hpc_task_launcher=srun
# Slurm gives a step's signal to every process, and so kills a wrapper. This one, which processes ignore, stands for
# the warning, and each task's shell hands that to whoever handles it.
hpc_warning_carrier=URG
hpc_end_time=$SLURM_JOB_END_TIME
hpc_shares_gpu=${hpc_shares_gpu:-${SLURM_SHARDS_ON_NODE:+1}${CUDA_MPS_ACTIVE_THREAD_PERCENTAGE:+1}}
hpc_step_daemon=$PPID
hpc_name_node() { hpc_node=${SLURMD_NODENAME:-$HOSTNAME}; }
# What outlives a program is for the site's process tracker to kill or spare.
hpc_leaves_processes=1

# Slurm tells of a log that it cannot open by signal 53. The next ones reach a client that can read no receipt.
hpc_report_failure() {
    local signal
    case $1 in
        log) signal=53 ;; workdir) signal=54 ;; module) signal=55 ;; environment) signal=56 ;; gpu) signal=57 ;;
        image) signal=58 ;; container_runtime) signal=59 ;; *) return ;;
    esac
    trap - "$signal"
    kill "-$signal" $$
}

hpc_before_program() {
    export SLURM_TASK_PID=$BASHPID
    if [[ -n $hpc_starts_tasks && ${hpc_launcher[0]} = srun ]]; then
        hpc_launcher[0]=$(hpc_slurm "$BASHPID" type -P srun) || hpc_launcher[0]=srun
    fi
    [ -z "$hpc_is_packed" ] || unset "${!SLURM_ARRAY_@}"
    # Appending was our choice for the job's logs, and is not for those of its steps.
    [[ $hpc_log_mode != truncate-* ]] || unset SLURM_OPEN_MODE
}

# A warning comes after CONT too, so only the controller can tell one by TERM from the end.
hpc_is_ending() {
    [[ $1 = TERM && -n $hpc_follows_cont ]] || return 1
    [[ -z $hpc_warns_by_term || $(hpc_slurm "$hpc_pid" squeue -h -t all -o %T -j "$HPC_JOB_ID") != RUNNING ]]
}

# srun passes two signals on. It answers the others by killing its tasks, or not at all, so those go to the steps.
hpc_signal_tasks() {
    if [[ -n $hpc_starts_tasks && $1 = "${hpc_warning:-USR1}" ]]; then
        ! hpc_slurm "$2" scancel "--signal=$(kill -l "$hpc_warning_carrier")" "$HPC_JOB_ID" || return 0
    elif [[ -n $hpc_starts_tasks && $1 = "$hpc_warning_carrier" ]]; then
        return
    fi
    case $1 in
        USR1 | USR2) kill -s "$1" "${@:2}" ;;
        *) hpc_slurm "$2" scancel "--signal=$(kill -l "$1")" "$HPC_JOB_ID" ;;
    esac
}

# hpc_slurm PID COMMAND...: runs one of Slurm's commands, from wherever that process would find it, or else from beside
# Slurm's own programs.
hpc_slurm() (
    while IFS='' read -r -d '' entry; do
        [[ $entry != PATH=* ]] || PATH=${entry#PATH=}:$PATH
    done <"/proc/$1/environ"
    PATH=${hpc_programs_path:+$hpc_programs_path:}$PATH
    for pid in "$1" "$hpc_step_daemon"; do
        program=$(command -p readlink "/proc/$pid/exe") && PATH+=:${program%/*/*}/bin:${program%/*}
    done
    unset "${!SCANCEL_@}" "${!SQUEUE_@}" "${!SCONTROL_@}" SLURM_CLUSTERS
    "${@:2}" </dev/null
)
