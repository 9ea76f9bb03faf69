# shellcheck shell=bash disable=SC2154,SC2034
# Samples what a GPU job uses on this node, and keeps running totals in one line: see usage/samples.rs.

# The sampler reads a pipe on which nothing comes, so that it sleeps with no child and ends with this shell.
hpc_start_sampler() {
    hpc_can_keep_samples || return 0
    exec {hpc_to_sampler}> >(hpc_sample_until_closed >/dev/null)
    hpc_sampler=$!
}

hpc_sample_until_closed() {
    local pause=2 last=$SECONDS card_seconds=0 busy=0 points=() step=1 next_point=0
    local cards=0 busy_cards=() peak='' size='' ticks=0 resident=0 curve
    trap '' "${hpc_signals[@]}"
    exec {hpc_stdin_fd}<&- {hpc_stdout_fd}>&- {hpc_stderr_fd}>&-
    while read -r -t "$pause"; (($? > 128)); do
        hpc_sample_gpus $((SECONDS - last))
        last=$SECONDS pause=$((pause > 15 ? 30 : pause * 2))
        hpc_sample_processes
        hpc_extend_curve
        hpc_keep_samples "attempt=$hpc_attempt node=${hpc_node//[^A-Za-z0-9_-]/_} seconds=$SECONDS cards=$cards \
busy_cards=${#busy_cards[@]} shared=$hpc_shares_gpu curve=$curve peak=$peak size=$size ticks=$ticks resident=$resident \
asked=$hpc_memory_mib end"
    done
}

# hpc_sample_gpus SECONDS: counts a reading of each card for this long.
hpc_sample_gpus() {
    local all=() uuids=() hpc_gpus=() is_whole=1 is_node_mixed='' is_count_sure index percent used total
    hpc_read_nvidia_usage || hpc_read_amd_usage
    for index in "${!hpc_gpus[@]}"; do
        IFS='|' read -r percent used total <<<"${hpc_gpus[index]}"
        cards=${#hpc_gpus[@]}
        [ -z "$percent" ] || card_seconds=$((card_seconds + $1)) busy=$((busy + $1 * 10#$percent))
        [[ -z $percent || $percent = 0 ]] || busy_cards[index]=1
        [[ -z $used || (-n $peak && $used -le $peak) ]] || peak=$used size=$total
    done
}

# hpc_select_own_gpus LIST: with no list, the cards in sight are the job's only if there are no others.
hpc_select_own_gpus() {
    if [ -n "$1" ]; then
        hpc_select_gpus "$1"
    elif ((${#all[@]} == hpc_gpus_on_node)); then
        hpc_gpus=("${all[@]}")
    fi
}

hpc_read_nvidia_usage() {
    local output line row='^([0-9]+), *([^,]*), *([0-9]*)[^,]*, *([0-9]*)[^,]*, *([0-9]*)[^,]*(, *Enabled)?'
    [[ -n $CUDA_VISIBLE_DEVICES || -z ${CUDA_VISIBLE_DEVICES+set} ]] || return
    hpc_nvidia_smi --query-gpu=index,uuid,utilization.gpu,memory.used,memory.total,mig.mode.current --format=csv,noheader,nounits || return
    while read -r line; do
        [[ $line =~ $row ]] || { is_whole=''; continue; }
        index=$((10#${BASH_REMATCH[1]}))
        all[index]="${BASH_REMATCH[3]}|${BASH_REMATCH[4]}|${BASH_REMATCH[5]}" uuids[index]=${BASH_REMATCH[2]}
        # The driver does not say what one slice of a card uses.
        [ -z "${BASH_REMATCH[6]}" ] || all[index]='||'
    done <<<"${output%$'\n'}"
    ((${#all[@]} > 0)) || return
    hpc_select_own_gpus "$CUDA_VISIBLE_DEVICES"
}

hpc_read_amd_usage() {
    local class=${hpc_sysfs-/sys}/class number text device
    for ((number = 0; ; number++)); do
        [ -d "$class/kfd/kfd/topology/nodes/$number" ] || { ((number == 0)) && continue; break; }
        text='' percent='' used='' total=''
        read -r -d '' text <"$class/kfd/kfd/topology/nodes/$number/properties"
        [[ $text =~ simd_count\ [1-9] && $text =~ drm_render_minor\ ([0-9]+) ]] || continue
        device=$class/drm/renderD${BASH_REMATCH[1]}/device
        read -r percent <"$device/gpu_busy_percent"
        read -r used <"$device/mem_info_vram_used"
        read -r total <"$device/mem_info_vram_total"
        all+=("$percent|${used:+$((used >> 20))}|${total:+$((total >> 20))}")
    done
    ((${#all[@]} == 0)) || hpc_select_own_gpus "${ROCR_VISIBLE_DEVICES:-${HIP_VISIBLE_DEVICES:-$GPU_DEVICE_ORDINAL}}"
}

# The job's processes are known by their environment, since a launcher's tasks are not this shell's children.
hpc_sample_processes() {
    local file line name value cpu=0 kib=0 mark=${hpc_mark:-HPC_JOB_ID=$HPC_JOB_ID}
    while read -r file; do
        read -r line <"${file%/*}/stat" || continue
        # After the name come 11 other fields, and then its own and its ended children's user and system time.
        # shellcheck disable=SC2086
        set -- ${line##*) }
        cpu=$((cpu + ${12} + ${13} + ${14} + ${15}))
        while read -r name value _; do
            [ "$name" != VmRSS: ] || { kib=$((kib + value)) && break; }
        done <"${file%/*}/status"
    done < <(grep -slzxF "$mark" /proc/[0-9]*/environ)
    ((cpu <= ticks)) || ticks=$cpu
    ((kib <= resident)) || resident=$kib
}

# Sets `curve` to the totals at up to 33 times. When it is full, every other one is dropped.
hpc_extend_curve() {
    local index kept=()
    printf -v curve '%s,' "${points[@]}" "$card_seconds:$busy"
    ((SECONDS >= next_point)) || return 0
    points+=("$card_seconds:$busy")
    if ((${#points[@]} >= 32)); then
        for ((index = 1; index < 32; index += 2)); do kept+=("${points[index]}"); done
        points=("${kept[@]}") step=$((SECONDS / 16))
    fi
    next_point=$((SECONDS + step))
}

# A backend with no receipts may redefine these.

hpc_can_keep_samples() { [ -e "$hpc_receipt.start" ]; }

# The file is written over and not emptied first, so that a reader never finds it blank. `declare -f` garbles `1<>`.
hpc_keep_samples() {
    printf 'samples %s %s\n' "${hpc_receipt##*/}" "$1" 9<>"$hpc_receipt.$hpc_attempt.${hpc_node//[^A-Za-z0-9_-]/_}.usage" >&9
}
