# shellcheck shell=bash disable=SC2154,SC2034
# Running the program in Apptainer or Singularity. This comes after the modules, which may be what provides them.

# The first node checks before any launcher runs. Each task then enters the container.
hpc_set_up_container() {
    local hpc_mount
    hpc_enter_stage runtime
    if [ -n "$hpc_launcher_starts_container" ]; then
        hpc_launcher_has_containers || exit
    else
        hpc_find_runtime || exit
    fi
    for hpc_mount in "${!hpc_mount_sources[@]}"; do
        hpc_enter_stage mount "$hpc_mount"
        [ -e "${hpc_mount_sources[hpc_mount]}" ] || exit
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

# The spec's own PATH may be meant for the image, so the job's is searched too.
hpc_find_runtime() {
    local name folders=$PATH:$hpc_jobs_path:${hpc_runtime_path%/*}
    for name in "${hpc_runtime:-apptainer}" "${hpc_runtime:-singularity}"; do
        hpc_runtime_path=$(PATH=${folders%:} type -P "$name") && return
    done
}

# One trial run fills the runtime's cache for all the tasks, and tells a failed download from a failed program.
hpc_fetch_image() {
    local said
    hpc_is_fetched=1
    said=$("$hpc_runtime_path" exec "$hpc_image" /bin/sh -c : 2>&1 </dev/null) && return
    [[ $said != */bin/sh* ]] || return 0
    printf '%s\n' "$said" >&2
    return 1
}

hpc_enter_container() {
    local hpc_name hpc_mount hpc_options=(--pwd "$PWD") hpc_prefix=APPTAINER
    [[ $("$hpc_runtime_path" --version 2>/dev/null </dev/null) = apptainer* ]] || hpc_prefix=SINGULARITY
    hpc_choose_gpu_option
    [ -z "$hpc_folder" ] || hpc_options+=(--bind "$hpc_folder")
    for hpc_mount in "${hpc_mounts[@]}"; do hpc_options+=(--mount "$hpc_mount"); done
    # With the prefix, a variable outranks the image's own. Its value would then be read by a shell.
    export "${hpc_prefix}_NO_EVAL=1"
    for hpc_name in "${hpc_container_variables[@]}" {CUDA,ROCR}_VISIBLE_DEVICES HPC_{JOB_ID,ARRAY_INDEX,ATTEMPT,ATTEMPTS,END_TIME} \
        ${hpc_ranks:+MASTER_ADDR MASTER_PORT RANK LOCAL_RANK NODE_RANK WORLD_SIZE LOCAL_WORLD_SIZE "${!PET_@}"}; do
        if [[ $hpc_name = HOME && -d $HOME && $HOME != *:* ]]; then
            hpc_options+=(--home "$HOME")
        elif [ -n "${!hpc_name+set}" ]; then
            export "${hpc_prefix}ENV_$hpc_name=${!hpc_name}"
        fi
    done
    hpc_command=("$hpc_runtime_path" exec "${hpc_options[@]}" "$hpc_image" "${hpc_command[@]}")
}

# Adds to hpc_options the one that brings in the driver of the job's cards. Some sites set both makers' variables.
hpc_choose_gpu_option() {
    [[ -n $hpc_seen_gpus || ${CUDA_VISIBLE_DEVICES#NoDevFiles}$ROCR_VISIBLE_DEVICES ]] || return 0
    [ "$hpc_gpu_vendor" != intel ] || return 0
    if [[ $hpc_seen_gpus = AMD* || $hpc_gpu_vendor = amd ]]; then
        hpc_options+=(--rocm)
    elif [[ -z $hpc_seen_gpus && (-z $CUDA_VISIBLE_DEVICES || (-e /dev/kfd && ! -e /proc/driver/nvidia)) ]]; then
        hpc_options+=(--rocm)
    else
        hpc_options+=(--nv)
    fi
}

# A backend whose launcher starts containers redefines this, to say whether it can at this site.
hpc_launcher_has_containers() { false; }
