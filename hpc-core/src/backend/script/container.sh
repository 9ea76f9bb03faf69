# shellcheck shell=bash disable=SC2154,SC2034
# Running the program in Apptainer or Singularity. This comes after the modules, which may be what provides them.

# The first node checks before any launcher runs. Each task then enters the container.
hpc_set_up_container() {
    local path
    hpc_enter_stage runtime
    if [ -n "$hpc_launcher_starts_container" ]; then
        hpc_launcher_has_containers || exit
    else
        [ -n "$hpc_runtime" ] || for hpc_runtime in apptainer singularity; do ! type -P "$hpc_runtime" >/dev/null || break; done
        type -P "$hpc_runtime" >/dev/null || exit
    fi
    for path in "${!hpc_mount_sources[@]}"; do
        hpc_enter_stage mount "$path"
        [ -e "${hpc_mount_sources[path]}" ] || exit
    done
    hpc_enter_stage image
    if [[ $hpc_image = /* ]]; then
        [ -r "$hpc_image" ] || exit
    elif [[ -z $hpc_launcher_starts_container && -z $hpc_is_fetched ]]; then
        hpc_fetch_image || exit
    fi

    if [ -n "$hpc_launcher_starts_container" ]; then
        hpc_image=''
    elif [ -z "$hpc_starts_tasks" ]; then
        hpc_enter_container
    fi
}

# One trial run fills the runtime's cache for all the tasks, and tells a failed download from a failed program.
hpc_fetch_image() {
    local said
    hpc_is_fetched=1
    said=$("$hpc_runtime" exec "$hpc_image" /bin/sh -c : 2>&1 </dev/null) && return
    [[ $said != */bin/sh* ]] || return 0
    printf '%s\n' "$said" >&2
    return 1
}

hpc_enter_container() {
    local name mount options=(--pwd "$PWD") prefix=APPTAINER
    [[ $("$hpc_runtime" --version 2>/dev/null </dev/null) = apptainer* ]] || prefix=SINGULARITY
    hpc_choose_gpu_option
    [ -z "$hpc_folder" ] || options+=(--bind "$hpc_folder")
    for mount in "${hpc_mounts[@]}"; do options+=(--mount "$mount"); done
    # With the prefix, a variable outranks the image's own. Its value would then be read by a shell.
    export "${prefix}_NO_EVAL=1"
    for name in "${hpc_container_variables[@]}" {CUDA,ROCR}_VISIBLE_DEVICES HPC_{JOB_ID,ARRAY_INDEX,ATTEMPT,ATTEMPTS,END_TIME} \
        ${hpc_ranks:+MASTER_ADDR MASTER_PORT RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE "${!PET_@}"}; do
        [ -z "${!name+set}" ] || export "${prefix}ENV_$name=${!name}"
    done
    hpc_command=("$hpc_runtime" exec "${options[@]}" "$hpc_image" "${hpc_command[@]}")
}

# Adds to `options` the one that brings in the driver of the job's cards. Some sites set both makers' variables.
hpc_choose_gpu_option() {
    [[ -n $hpc_seen_gpus || ${CUDA_VISIBLE_DEVICES#NoDevFiles}$ROCR_VISIBLE_DEVICES ]] || return 0
    [ "$hpc_gpu_vendor" != intel ] || return 0
    if [[ $hpc_seen_gpus = AMD* || $hpc_gpu_vendor = amd ]]; then
        options+=(--rocm)
    elif [[ -z $hpc_seen_gpus && (-z $CUDA_VISIBLE_DEVICES || (-e /dev/kfd && ! -e /proc/driver/nvidia)) ]]; then
        options+=(--rocm)
    else
        options+=(--nv)
    fi
}

# A backend whose launcher starts containers redefines this, to say whether it can at this site.
hpc_launcher_has_containers() { false; }
