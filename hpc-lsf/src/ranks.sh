# shellcheck shell=bash disable=SC2154,SC2034
# LSF's part of a distributed job. blaunch lets the other tasks run on when one fails, so each rank has its own.

# Sets `hosts`, with an entry for each task.
hpc_list_hosts() {
    if [ -r "$LSB_DJOB_HOSTFILE" ]; then mapfile -t hosts <"$LSB_DJOB_HOSTFILE"; else read -r -a hosts <<<"$LSB_HOSTS"; fi
}

hpc_name_node() {
    local hosts
    hpc_list_hosts
    hpc_node=${hosts[${HPC_TASK_RANK:-0}]:-$HOSTNAME}
}

hpc_find_master_address() {
    MASTER_ADDR=$hpc_node
    command -p getent hosts "$MASTER_ADDR" >/dev/null || MASTER_ADDR=$HOSTNAME
}

hpc_start_rank() {
    local hosts
    ((hpc_ranks > 1)) || exec "$@"
    hpc_list_hosts
    exec "${hpc_launcher[@]}" "${hosts[HPC_TASK_RANK]}" "$@"
}
