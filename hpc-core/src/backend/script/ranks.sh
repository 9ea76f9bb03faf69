# shellcheck shell=bash disable=SC2154,SC2034,SC2030,SC2031
# For a distributed job: what each rank is told, and which of them failed first.
#
# A launcher gives the highest exit code of its tasks, and names none. So a rank that fails says so in a line on
# standard error, which is the one channel that every launcher has, and the batch shell reads that in the job's log.

hpc_prepare_for_ranks() {
    unset MASTER_ADDR MASTER_PORT
    hpc_first_node=$hpc_node hpc_errors_start=''
    [[ ! -f /proc/$$/fd/2 || ! -r /proc/$$/fd/2 ]] || hpc_errors_start=$(stat -Lc %s "/proc/$$/fd/2")
    # A rank that never starts must not be left with the log of an earlier job.
    local RANK
    [[ $hpc_attempt = 0 && $hpc_log_mode != append ]] || return 0
    for ((RANK = 1; RANK < hpc_ranks; RANK++)); do
        hpc_empty_rank_log "${hpc_rank_stdout[@]}"
        hpc_empty_rank_log "${hpc_rank_stderr[@]}"
    done
}

# The spec's variables and set-up lines may have chosen already.
hpc_choose_master() {
    if [ -z "$MASTER_ADDR" ]; then
        MASTER_ADDR=127.0.0.1
        ((hpc_ranks == hpc_ranks_per_node)) || hpc_find_master_address
    fi
    [ -n "$MASTER_PORT" ] || PATH=/usr/bin:/bin:$PATH hpc_reserve_port 2>/dev/null
    export MASTER_ADDR MASTER_PORT
}

# The kernel gives each open UDP socket a number of its own, so jobs that hold one never pick the same TCP port.
# The number is moved below the range that outgoing connections use.
hpc_reserve_port() {
    local try low high fd socket number
    MASTER_PORT=$((10000 + $$ % 20000))
    read -r low high </proc/sys/net/ipv4/ip_local_port_range || return
    for ((try = 0; try < 20; try++)); do
        exec {fd}<>/dev/udp/127.0.0.1/9 || return
        socket=$(readlink "/proc/self/fd/$fd")
        # While other sockets come and go, the kernel may list ours twice, or not at all.
        number=$(sed -nE "/^ *([^ ]+ +){9}${socket//[^0-9]/} /{s/^[^:]+:[^:]+:([0-9A-F]+) .*/\\1/p;q;}" /proc/net/udp)
        [ -n "$number" ] || continue
        MASTER_PORT=$((16#$number))
        ((2 * low - high <= 1024)) || MASTER_PORT=$((MASTER_PORT - (high - low + 1)))
        printf -v number %04X "$MASTER_PORT"
        grep -qE "^ *[0-9]+: [0-9A-F]+:$number " /proc/net/tcp /proc/net/tcp6 || return 0
    done
}

hpc_run_rank() {
    hpc_name_node
    hpc_find_rank
    export RANK WORLD_SIZE=$hpc_ranks LOCAL_WORLD_SIZE=$hpc_ranks_per_node
    export LOCAL_RANK=$((RANK % hpc_ranks_per_node)) NODE_RANK=$((RANK / hpc_ranks_per_node))
    # torchrun takes its options from these.
    if ((hpc_ranks_per_node == 1)); then
        export PET_NNODES=$hpc_ranks PET_NODE_RANK=$RANK PET_MASTER_ADDR=$MASTER_ADDR PET_MASTER_PORT=$MASTER_PORT
    fi
    # shellcheck disable=SC2317,SC2329
    hpc_fail() { hpc_say_of_rank "could not start ($1): $2" && exit 1; }
    # One rank checks and samples the GPUs of each node, as the batch shell does those of the first.
    [[ $LOCAL_RANK = 0 && $hpc_node != "$hpc_first_node" ]] || hpc_gpu_count='' hpc_samples=''
    hpc_run_program
    ((hpc_code != 0)) || return 0
    hpc_say_of_rank "exited with code $hpc_code"
    # The launcher would end the other ranks while they are saving their work. The relay does so if they go on.
    if [ -n "$hpc_errors_start" ] && { [ -n "$hpc_ending_signal" ] || hpc_was_warned; }; then hpc_code=0; fi
}

hpc_say_of_rank() { printf 'hpc: rank %s of job %s on %s %s\n' "$RANK" "$HPC_JOB_ID" "$hpc_node" "$1" >&2; }

# Rank 0 writes through the launcher, to the job's own logs.
hpc_open_rank_streams() {
    hpc_enter_stage log
    [ -z "$hpc_stdin" ] || exec <"$hpc_stdin" || exit
    ((RANK > 0)) || return 0
    if ((${#hpc_rank_stdout[@]} > 0)); then
        hpc_prepare_rank_log "${hpc_rank_stdout[@]}" && exec >>"$hpc_log" || exit
    fi
    if ((${#hpc_rank_stderr[@]} > 0)); then
        hpc_prepare_rank_log "${hpc_rank_stderr[@]}" && exec 2>>"$hpc_log" || exit
    fi
}

# hpc_name_rank_log PIECE...: sets hpc_log to the pieces with the rank between them.
hpc_name_rank_log() {
    printf -v hpc_log "%s$RANK" "$@"
    hpc_log=${hpc_log%"$RANK"}
}

hpc_empty_rank_log() {
    hpc_name_rank_log "$@"
    [ ! -s "$hpc_log" ] || { : >"$hpc_log"; } 2>/dev/null
}

hpc_prepare_rank_log() {
    hpc_name_rank_log "$@"
    [ -d "${hpc_log%/*}/" ] || command -p mkdir -p -- "${hpc_log%/*}"
    [[ $hpc_attempt -gt 0 || $hpc_log_mode = append ]] || : >"$hpc_log"
}

# Whether a rank has failed. If so, BASH_REMATCH has its line, which is among the last that the job wrote.
hpc_has_failed_rank() {
    local log=/proc/$$/fd/$hpc_stderr_fd size
    local pattern="hpc: rank ([0-9]+) of job $HPC_JOB_ID on ([^ ]+) (exited with code ([0-9]+)|could not start \(([a-z_]+)\): (.*))"
    [ -n "$hpc_errors_start" ] || return 1
    size=$(stat -Lc %s "$log")
    ((size - hpc_errors_start < 1 << 24)) || hpc_errors_start=$((size - (1 << 24)))
    [[ $(tail -c "+$((hpc_errors_start + 1))" "$log" 2>/dev/null | grep -aEom1 "$pattern") =~ $pattern ]]
}

# Gives the job the exit code of the first rank that failed.
hpc_find_failed_rank() {
    [[ $hpc_code != 0 || -n $hpc_received$hpc_warn_after ]] && hpc_has_failed_rank || return 0
    hpc_failed_rank="${BASH_REMATCH[1]} ${BASH_REMATCH[2]}"
    hpc_report_rank
    [ -z "${BASH_REMATCH[5]}" ] || hpc_fail "${BASH_REMATCH[5]}" "${BASH_REMATCH[6]}"
    hpc_code=${BASH_REMATCH[4]}
}

# A backend redefines those of these that its scheduler needs.

# Sets MASTER_ADDR to an address by which other nodes reach that of rank 0.
hpc_find_master_address() { MASTER_ADDR=$HOSTNAME; }

# hpc_start_ranks COMMAND...: returns if hpc_command starts all the ranks, and ends them all once one fails.
hpc_start_ranks() {
    local hpc_rank hpc_pids=() hpc_pause=0.02
    hpc_enter_stage program
    exec {hpc_stage_fd}>&-
    for ((hpc_rank = 0; hpc_rank < hpc_ranks; hpc_rank++)); do
        # bash would have a background command ignore these.
        (trap - INT QUIT && export HPC_TASK_RANK=$hpc_rank && hpc_start_rank "$@") &
        hpc_pids+=($!)
    done
    # The ranks get their signals without this shell, and are killed when it exits.
    trap '' "${hpc_signals[@]}"
    exec 2>/dev/null
    hpc_code=0 hpc_give_up_at=''
    while ((${#hpc_pids[@]} > 0)) && [[ -z $hpc_give_up_at || $SECONDS -lt $hpc_give_up_at ]]; do
        command -p sleep "$hpc_pause"
        ((SECONDS < 5)) || hpc_pause=0.5
        for hpc_rank in "${!hpc_pids[@]}"; do
            kill -0 "${hpc_pids[hpc_rank]}" || hpc_collect_rank
        done
    done
    exit "$hpc_code"
}

# After the first failure, the other ranks have a few seconds to save their work.
hpc_collect_rank() {
    local code=0
    wait "${hpc_pids[hpc_rank]}" || code=$?
    unset 'hpc_pids[hpc_rank]'
    ((code != 0 && hpc_code == 0)) || return 0
    hpc_code=$code hpc_give_up_at=$((SECONDS + 10))
    kill -s CONT "${hpc_pids[@]}" && kill -s TERM "${hpc_pids[@]}"
}

# hpc_start_rank COMMAND...: becomes the command, on the node of rank $HPC_TASK_RANK.
hpc_start_rank() { exec "$@"; }

# Sets RANK, in a task.
hpc_find_rank() { RANK=$HPC_TASK_RANK; }

# Tells the scheduler of hpc_failed_rank.
hpc_report_rank() { :; }
