# shellcheck shell=bash disable=SC2154,SC2034
# Asking the driver about a job's own GPUs, for the check and for the sampler.

# Sets `output`. A sick driver hangs its tool, which is then left behind.
hpc_nvidia_smi() {
    local fd pid PATH=${HPC_ENV_PATH:+$HPC_ENV_PATH:}$hpc_jobs_path:$PATH
    output=''
    hash nvidia-smi 2>/dev/null || return
    exec {fd}< <(exec nvidia-smi "$@" </dev/null 2>&1)
    pid=$!
    read -r -d '' -t 5 -u "$fd" output
    (($? <= 128)) || { kill -KILL "$pid" 2>/dev/null; output=''; }
    exec {fd}<&-
    [ -n "$output" ]
}

# Adds to hpc_gpus those entries of `all` that a list of indices or `uuids` names.
hpc_select_gpus() {
    local entry index
    for entry in "${all[@]}"; do [ "$entry" = "${all[*]: -1}" ] || is_node_mixed=1; done
    # With no list and cards of several kinds, nothing says which are the job's.
    [[ -n $1 || -z $is_node_mixed ]] || return
    is_count_sure=1
    for entry in ${1//[^A-Za-z0-9-]/ }; do
        for index in "${!all[@]}"; do
            [[ $entry = "$index" || $entry = GPU-* && ${uuids[index]} = "$entry"* ]] || continue
            hpc_gpus+=("${all[index]}")
            continue 2
        done
        # Inside a cgroup the cards are numbered anew, and the list may still have the node's numbers.
        [[ $entry =~ ^[0-9]+$ && -n $is_whole ]] || { is_count_sure=''; continue; }
        hpc_gpus=("${all[@]}")
        return
    done
    [ -n "$1" ] || hpc_gpus=("${all[@]}")
}
