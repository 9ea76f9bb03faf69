# shellcheck shell=bash disable=SC2154,SC2034
# Checks a job's GPUs against the hpc_gpu_* settings: see gpu/check.rs. A false stop would break a whole site, so
# whatever cannot be read, or is in doubt, passes.
#
# Each entry of hpc_gpus is NAME|MIB|SLICE|CAPABILITY, with what is not known left empty.

hpc_check_gpus() {
    local gpu fault='' found='' vendor='' is_count_sure='' is_node_mixed=''
    hpc_gpus=() hpc_seen_gpus=''
    if [ "$hpc_gpu_vendor" = amd ]; then
        hpc_read_amd_gpus || hpc_read_nvidia_gpus
    elif [ "$hpc_gpu_vendor" != intel ]; then
        # AMD's processors have graphics of their own, also beside an NVIDIA card whose tools are missing.
        hpc_read_nvidia_gpus || [ -e /proc/driver/nvidia ] || hpc_read_amd_gpus
    fi
    for gpu in "${hpc_gpus[@]}"; do
        hpc_seen_gpus+="$gpu;"
        [ -n "$fault" ] || hpc_judge_gpu "$gpu"
    done
    hpc_report_gpu
    if [[ -z $fault && -n $is_count_sure ]] && ((${#hpc_gpus[@]} < hpc_gpu_count)); then
        found="too few GPUs (${#hpc_gpus[@]})" fault="it asked for $hpc_gpu_count"
    fi
    [ -z "$fault" ] || hpc_fail gpu "on $hpc_node the job was given $found, and $fault"
}

# Sets `fault` and `found` if this GPU is less than was asked for.
hpc_judge_gpu() {
    local name=${1%%|*} rest=${1#*|} mib slice capability card=''
    mib=${rest%%|*} rest=${rest#*|}
    slice=${rest%|*} capability=${rest#*|}
    found=$name${slice:+ MIG $slice}${mib:+ with $mib MiB}
    found=${found/%MIG mig/in MIG mode}
    [ -z "$hpc_gpu_cards" ] || hpc_find_card "$name"
    if [[ -n $slice && -z $hpc_gpu_takes_slice ]]; then
        fault='it asked for a whole card'
    elif [[ -n $card && " $hpc_gpu_cards " != *" $card "* || ${hpc_gpu_vendor:-$vendor} != "$vendor" ]]; then
        fault="it asked for another card: ${hpc_gpu_cards:-one by $hpc_gpu_vendor}"
    elif { [[ $slice =~ ([0-9]+)gb ]] && ((BASH_REMATCH[1] < hpc_gpu_gib)); } || [[ -n $mib && $mib -lt $hpc_gpu_mib ]]; then
        fault="it asked for ${hpc_gpu_gib}G"
    elif [[ -n $capability && -n $hpc_gpu_capability ]] && ((${capability/./} < ${hpc_gpu_capability/./})); then
        fault="it asked for capability $hpc_gpu_capability, not $capability"
    fi
}

# Sets `card` to the longest spelling in the catalogue that words of this name make up.
hpc_find_card() {
    local rest="${1,,} " run word
    rest=${rest//[^a-z0-9]/ }
    while [ -n "$rest" ]; do
        run=''
        for word in $rest; do
            run+=$word
            [[ $hpc_known_cards != *" $run "* || ${#run} -le ${#card} ]] || card=$run
        done
        rest=${rest#* }
    done
}

hpc_read_nvidia_gpus() {
    local output line entry list=${CUDA_VISIBLE_DEVICES-} all=() uuids=() index=-1 has_slices='' is_whole=1
    local row='^([0-9]+), *([^,]*), *([^,|;]+), *([1-9][0-9]*)?[^,]*, *([^,]*)(, *([0-9]+\.[0-9]))?'
    # An empty list hides every card, so this job's GPUs are another maker's.
    [[ -n $list || -z ${CUDA_VISIBLE_DEVICES+set} ]] || return
    # Drivers before 510 refuse the whole query for compute_cap.
    hpc_nvidia_smi "--query-gpu=index,uuid,name,memory.total,mig.mode.current${hpc_gpu_capability:+,compute_cap}" \
        --format=csv,noheader,nounits || return
    if [[ $output = 'No devices were found'* && -n $list && ! -e /dev/kfd ]]; then
        is_count_sure=1
        return
    fi
    while [ -n "$output" ]; do
        line=${output%%$'\n'*}
        output=${output:${#line}+1}
        [[ $line =~ $row ]] || { is_whole=''; continue; }
        index=$((10#${BASH_REMATCH[1]}))
        all[index]="${BASH_REMATCH[3]}|${BASH_REMATCH[4]}||${BASH_REMATCH[7]}" uuids[index]=${BASH_REMATCH[2]}
        # Of a card in MIG mode, a job can only use some slice.
        [[ ${BASH_REMATCH[5]} != Enabled* ]] || has_slices=1 all[index]="${BASH_REMATCH[3]}||mig|${BASH_REMATCH[7]}"
    done
    ((index >= 0)) || return
    vendor=nvidia
    if [[ -n $has_slices && $list != GPU-* && ($list = MIG-* || ${#all[@]} = 1) ]]; then
        hpc_read_slices
    elif [[ $list != MIG-* && (-z $has_slices || -n $list) ]]; then
        hpc_select_gpus "$list"
        [ -n "$is_whole" ] || is_count_sure=''
    fi
    return 0
}

# Only the short listing has the slices. Their count is not checked, since they have had two kinds of name.
hpc_read_slices() {
    local card='' uuid
    hpc_nvidia_smi -L
    while [ -n "$output" ]; do
        line=${output%%$'\n'*}
        output=${output:${#line}+1}
        if [[ $line =~ ^GPU\ ([0-9]+): ]]; then
            card=${all[10#${BASH_REMATCH[1]}]}
        elif [[ -n $card && $line =~ MIG\ +([0-9a-z.+]+).*UUID:\ ([^\)]+) ]]; then
            uuid=${BASH_REMATCH[2]}
            [[ $list = MIG-* && ,$list, != *",$uuid,"* ]] || hpc_gpus+=("${card%%|*}||${BASH_REMATCH[1]}|${card##*|}")
            # Given a divided card, CUDA takes its first slice.
            [[ $list = MIG-* || ${#hpc_gpus[@]} = 0 ]] || break
        fi
    done
}

hpc_read_amd_gpus() {
    local nodes=${hpc_sysfs-/sys}/class/kfd/kfd/topology/nodes number text name mib bank all=() uuids=() is_whole=1
    for ((number = 0; ; number++)); do
        [ -d "$nodes/$number" ] || { ((number == 0)) && continue; break; }
        # A cgroup denies other jobs' cards. ROCm passes over them too.
        text='' mib=0
        { read -r -d '' text <"$nodes/$number/properties"; } 2>/dev/null
        [[ $text =~ simd_count\ [1-9] && $text =~ device_id\ ([0-9]+) ]] || continue
        # A card that is not in the catalogue may be the processor's own graphics.
        [[ $hpc_amd_ids =~ \ ${BASH_REMATCH[1]}=([^ ]+) ]] || return
        name="AMD Instinct ${BASH_REMATCH[1]}"
        # Some MI250X have the MI250's id, and only more compute units.
        [[ $name != *MI250 || $text != *'simd_count 440'* ]] || name+=X
        for bank in "$nodes/$number"/mem_banks/*/properties; do
            { read -r -d '' text <"$bank"; } 2>/dev/null
            [[ $text =~ heap_type\ [12].size_in_bytes\ ([0-9]+) ]] && mib=$((mib + (BASH_REMATCH[1] >> 20)))
        done
        # The MI300A shares the host's memory, and reports only a part of it.
        [[ $mib != 0 && $name != *MI300A ]] || mib=''
        all+=("$name|$mib||")
    done
    ((${#all[@]} > 0)) || return
    vendor=amd
    hpc_select_gpus "${ROCR_VISIBLE_DEVICES:-${HIP_VISIBLE_DEVICES:-$GPU_DEVICE_ORDINAL}}"
    return 0
}

# Tells later submissions what this node has: see gpu/learnt.rs.
hpc_report_gpu() {
    local gpu known='' line=$hpc_node$'\t'$hpc_gpu_type$'\t'${hpc_gpus[0]}$'\t'
    [[ -n $hpc_gpu_reports && ${#hpc_gpus[@]} -gt 0 ]] || return 0
    # Where one name covers several cards, this job's say nothing of the next one's.
    [[ -z $is_node_mixed || -n $hpc_gpu_type ]] || return 0
    for gpu in "${hpc_gpus[@]}"; do [ "$gpu" = "${hpc_gpus[0]}" ] || return 0; done
    {
        read -r -d '' known <"$hpc_gpu_reports"
        [[ $'\n'$known$'\t' = *$'\n'"$line"* ]] || printf '%s\n' "$line" >>"$hpc_gpu_reports"
    } 2>/dev/null
}
