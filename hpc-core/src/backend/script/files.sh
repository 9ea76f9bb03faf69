# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# The job's working directory, its logs and its private folder.

# Left to themselves, schedulers run a job whose directory is missing in /tmp.
hpc_enter_workdir() {
    cd -- "$hpc_workdir" 2>/dev/null && return
    # The message goes to the log if that can be opened, but no folder is made for it.
    hpc_makes_log_folders=''
    if [ -z "$hpc_opens_logs" ] || hpc_open_outputs; then hpc_apply_log_mode; fi 2>/dev/null
    hpc_fail workdir "cannot enter the working directory $hpc_workdir"
}

hpc_open_logs() {
    if [ -n "$hpc_opens_logs" ]; then
        hpc_open_outputs || hpc_fail log "cannot open the log $hpc_log"
        [ -z "$hpc_stdin" ] || exec <"$hpc_stdin" || hpc_fail log "cannot open the input $hpc_stdin"
    fi
    hpc_apply_log_mode
}

hpc_open_outputs() {
    for hpc_log in "$hpc_stdout" ${hpc_stderr:+"$hpc_stderr"}; do
        [[ -z $hpc_makes_log_folders || -d ${hpc_log%/*}/ ]] || mkdir -p -- "${hpc_log%/*}"
        : >>"$hpc_log" || return
    done
    exec >>"$hpc_stdout"
    if [ -n "$hpc_stderr" ]; then exec 2>>"$hpc_stderr"; else exec 2>&1; fi
}

# Logs are always open for appending. This empties them where they must start afresh.
hpc_apply_log_mode() {
    local log logs=("/proc/$$/fd/1" "/proc/$$/fd/2")
    [ -z "$hpc_opens_logs" ] || logs=("$hpc_stdout" "$hpc_stderr")
    for log in "${logs[@]}"; do
        [[ -f $log && -s $log ]] || continue
        case $hpc_log_mode in
            truncate) : >"$log" ;;
            truncate-first) ((hpc_attempt > 0)) || : >"$log" ;;
            truncate-stale) ((hpc_attempt > 0)) || [ ! "$log" -ot "$0" ] || : >"$log" ;;
        esac
    done
}

# Makes hpc_folder, where programs can be run from if there is any such place.
hpc_make_folder() {
    local parent folder
    for parent in "${TMPDIR:-/tmp}" /tmp /var/tmp /dev/shm; do
        folder=$(mktemp -d "$parent/hpc.XXXXXXXX" 2>/dev/null) || continue
        [ -z "$hpc_folder" ] || rm -rf -- "$hpc_folder"
        hpc_folder=$folder
        : >"$folder/$hpc_script_name" && chmod 700 "$folder/$hpc_script_name"
        [ ! -x "$folder/$hpc_script_name" ] || return 0
    done
    [ -n "$hpc_folder" ]
}

# The script has a folder to itself, so that nothing in /tmp is taken for a file beside it.
hpc_write_script() {
    hpc_folder=''
    if [[ -n $hpc_script && -z $hpc_starts_tasks ]]; then
        hpc_make_folder && printf %s "$hpc_script" >"$hpc_folder/$hpc_script_name" ||
            hpc_fail environment "cannot write the script to a temporary folder"
        hpc_command=("${hpc_interpreter[@]}" "$hpc_folder/$hpc_script_name" "${hpc_command[@]}")
        hpc_script=''
    elif [ -n "$hpc_task_name" ]; then
        hpc_make_folder
    fi
}
