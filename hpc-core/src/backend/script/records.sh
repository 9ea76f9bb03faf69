# shellcheck shell=bash disable=SC2154,SC2034
# What the job leaves in the receipts folder: see state/receipt.rs. Where that is out of reach, the job runs without.

# The job and a client in doubt race to create the fence. It then holds the job's number, or "void".
hpc_pass_fence() {
    local holder='' try
    [ -n "$hpc_fence" ] || return 0
    set -C
    { echo "$hpc_number" >"$hpc_fence"; } 2>/dev/null
    set +C
    # Another task of the array may have created it, and not yet written to it.
    for ((try = 0; try < 10; try++)); do
        [[ -r $hpc_fence ]] || return 0
        read -r holder <"$hpc_fence" && break
        holder=''
        sleep 0.1
    done
    [[ -z $holder || $holder = "$hpc_number" ]]
}

# Counts attempts where the scheduler does not, carries over where this job's output begins, and keeps the last
# attempt's record.
hpc_read_earlier_attempt() {
    local file line=''
    hpc_log_offsets=0,0
    for file in ${hpc_receipt:+"$hpc_receipt.start" "$hpc_receipt"}; do
        [ ! -r "$file" ] || read -r line <"$file"
    done
    if [[ $line =~ attempt=([0-9]+).offsets=([0-9,]+) ]]; then
        : "${hpc_attempt:=$((BASH_REMATCH[1] + 1))}"
        hpc_log_offsets=${BASH_REMATCH[2]}
        { printf '%s\t\n' "$line" >>"$hpc_receipt.earlier"; } 2>/dev/null
    fi
    : "${hpc_attempt:=0}"
    [[ -z $hpc_receipt || ! -e $hpc_receipt ]] || rm -f -- "$hpc_receipt"
}

hpc_write_start_record() {
    local out=/proc/$$/fd/1 err=/proc/$$/fd/2
    hpc_empty_logs=''
    [ -n "$hpc_receipt" ] || return 0
    if [[ $hpc_log_mode = append && $hpc_attempt = 0 ]]; then
        hpc_log_offsets=$(stat -Lc %s "$out"),$(stat -Lc %s "$err")
    fi
    if [ -n "$hpc_reports_logs" ]; then
        hpc_found_stdout=$(readlink "$out") hpc_found_stderr=$(readlink "$err")
    fi
    [ -s "$out" ] || hpc_empty_logs+=stdout,
    [ -s "$err" ] || hpc_empty_logs+=stderr,
    hpc_write_record "$hpc_receipt.start" "empty=$hpc_empty_logs"
}

# hpc_write_end_record [NAME=VALUE]...
hpc_write_end_record() {
    [ -n "$hpc_receipt" ] || return 0
    hpc_write_record "$hpc_receipt" "code=$hpc_code" "signal=$hpc_ending_signal" "seconds=$SECONDS" "limit=$hpc_limit" \
        ${hpc_failed_rank:+"rank=$hpc_failed_rank"} "$@"
    [ ! -e "$hpc_receipt.start" ] || rm -f -- "$hpc_receipt.start"
}

# hpc_write_record FILE [NAME=VALUE]...: one line of fields, each ended by a tab.
hpc_write_record() {
    local field line='' fields=(
        format=1 "file=${1##*/}" "attempt=$hpc_attempt" "offsets=$hpc_log_offsets" "${@:2}"
        "started=$hpc_started" "stdout=$hpc_found_stdout" "stderr=$hpc_found_stderr"
        "gpus=$hpc_seen_gpus" "count=$hpc_gpus_in_all"
        "nodes=$hpc_nodes" "host=$HOSTNAME" "cuda=$CUDA_VISIBLE_DEVICES" "rocr=$ROCR_VISIBLE_DEVICES"
    )
    for field in "${fields[@]}"; do
        field=${field//\%/%25}
        field=${field//$'\t'/%09}
        line+=${field//$'\n'/%0A}$'\t'
    done
    { printf '%s\n' "$line" >"$1"; } 2>/dev/null
}
