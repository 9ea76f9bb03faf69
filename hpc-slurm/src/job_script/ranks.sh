# shellcheck shell=bash disable=SC2034
# Slurm's part of a distributed job. srun starts the ranks, in blocks from the first node on.

hpc_start_ranks() { :; }
hpc_find_rank() { RANK=$SLURM_PROCID; }

# A node's name need not be a host's. Its address is the one by which Slurm's own daemons reach it.
hpc_find_master_address() {
    local first
    first=$(hpc_slurm "$BASHPID" scontrol show hostnames "$SLURM_JOB_NODELIST" 2>/dev/null)
    MASTER_ADDR=$HOSTNAME
    [ -n "$first" ] || return 0
    if [[ $(hpc_slurm "$BASHPID" scontrol show node "${first%%$'\n'*}") =~ NodeAddr=([^[:space:]]+) ]]; then
        MASTER_ADDR=${BASH_REMATCH[1]}
    fi
}
