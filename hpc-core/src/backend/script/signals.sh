# shellcheck shell=bash disable=SC2154,SC2034
# Getting each signal to the program once.
#
# A scheduler signals the batch shell alone, its process group, or every process of the job, and does not say which.
# So two more shells listen: one in the batch shell's group, and one in a group of its own, as the program is.

# hpc_trap_all FUNCTION: calls it with the name of any signal that comes.
hpc_trap_all() {
    local signal
    for signal in "${hpc_signals[@]}"; do
        # shellcheck disable=SC2064
        trap "$1 $signal" "$signal"
    done
}

hpc_note_signal() { hpc_noted[$1]=$SECONDS; }

# hpc_take_noted SIGNAL: whether this shell was sent it just now.
hpc_take_noted() {
    local time=${hpc_noted[$1]}
    hpc_noted[$1]=''
    [ -n "$time" ] && ((SECONDS - time <= 3))
}

# Reads the batch shell's signals, and writes each with how it was sent: "group" or "alone".
hpc_watch_group() {
    local signal signals more
    declare -A hpc_noted=()
    hpc_trap_all hpc_note_signal
    while hpc_read signals; do
        # The sender may be going from process to process. Before bash 5.2, `read` takes ALRM for its timeout.
        [[ $signals != *ALRM* ]] || sleep 0.2
        if read -r -t 0.2 more; then signals+=" $more" && sleep 0.2; fi
        while read -r -t 0 && read -r more; do signals+=" $more"; done
        # bash runs traps in order of number, and CONT is the one that schedulers send first.
        [[ $signals != *CONT* ]] || signals="CONT ${signals//CONT/}"
        for signal in $signals; do
            if hpc_take_noted "$signal"; then echo "$signal group"; else echo "$signal alone"; fi
        done
    done
}

# Runs until the batch shell is done or dead. Its exit code is the signal that ended the job, or 0.
hpc_relay_signals() {
    local signal reach continued='' ending=0 check_ranks_at=''
    declare -A hpc_noted=()
    hpc_trap_all hpc_note_signal
    hpc_savers=() hpc_leftovers=()
    while hpc_next_signal; do
        ! hpc_take_noted "$signal" || reach=all
        hpc_follows_cont='' hpc_ends_job=''
        [[ -z $continued ]] || ((SECONDS - continued > 3)) || hpc_follows_cont=1
        continued=''
        if [ "$signal" = CONT ]; then
            continued=$SECONDS
            [ "$reach" = all ] || kill -s CONT -- "-$hpc_pid"
            continue
        fi
        if hpc_is_ending "$signal"; then hpc_ends_job=1 ending=$(kill -l "$signal"); fi
        hpc_deliver "$signal" "$reach"
        if [[ $signal = "$hpc_warning" && -n $hpc_ranks && -n $hpc_starts_tasks ]]; then
            check_ranks_at=$((SECONDS + hpc_warning_seconds + 125))
        fi
    done
    hpc_end_processes "$ending"
    [ -z "$hpc_folder" ] || rm -rf -- "$hpc_folder"
    return "$ending"
}

# Sets signal and reach, from the watcher or when the job's own warning is due.
hpc_next_signal() {
    local due
    while [ -n "$hpc_warn_after$check_ranks_at" ]; do
        due=${hpc_warn_after:-$check_ranks_at}
        ((due <= ${check_ranks_at:-$due})) || due=$check_ranks_at
        if ((SECONDS < due)); then
            read -r -t $((due - SECONDS)) signal reach && return
            [ $? -gt 128 ] || return 1
        elif [ "$due" = "$hpc_warn_after" ]; then
            signal=$hpc_warning reach=alone hpc_warn_after=''
            return
        else
            # The ranks have had their time to save. If one has failed meanwhile, the others must not run on.
            check_ranks_at=''
            ! hpc_has_failed_rank || kill -s KILL -- "-$hpc_pid"
        fi
    done
    hpc_read signal reach
}

# hpc_deliver SIGNAL REACH: signals whoever should have it and has not had it yet.
hpc_deliver() {
    local signal=$1 reach=$2 number pid top targets=()
    number=$(kill -l "$signal")
    hpc_list_processes
    hpc_handlers=() hpc_launchers=()
    hpc_find_top
    hpc_find_handlers "$top" "$signal" "$number"
    if [ -n "$hpc_ends_job" ]; then
        hpc_savers+=("${hpc_handlers[@]}" "${hpc_launchers[@]}")
        [ "$reach" != all ] || hpc_savers+=("${hpc_members[@]}")
        hpc_note_descendants "$hpc_pid"
    fi

    if [ "$reach" = all ]; then
        return
    elif [ ! -e /proc/self/stat ]; then
        targets=("-$hpc_pid")
    elif [[ $reach = group && ${hpc_handlers[0]} = "$hpc_pid" ]]; then
        for pid in "${hpc_members[@]}"; do
            if hpc_is_launcher "$pid"; then hpc_note_launcher "$pid"; else targets+=("$pid"); fi
        done
    elif ((${#hpc_handlers[@]} + ${#hpc_launchers[@]} == 0)); then
        targets=("$top")
    else
        targets=("${hpc_handlers[@]}")
        ! hpc_must_stop "$signal" || targets+=("$top")
    fi
    ((${#targets[@]} == 0)) || kill -s "$signal" -- "${targets[@]}"
    # When it ends a job, the scheduler signals the tasks itself.
    [ -n "$hpc_ends_job" ] || ((${#hpc_launchers[@]} == 0)) || hpc_signal_tasks "$signal" "${hpc_launchers[@]}"
}

# hpc_must_stop SIGNAL: whether a program with no handler of its own gets it too, and so runs no further command.
hpc_must_stop() {
    [[ ${hpc_handlers[0]} != "$top" && ${hpc_launchers[0]} != "$top" ]] || return 1
    [ -n "$hpc_ends_job" ] || { [ "$1" = TERM ] && ! hpc_is_shell "$top"; }
}

# hpc_end_processes ENDING: waits for those that are saving their work, gives a `tee` a moment, and kills what is left.
hpc_end_processes() {
    local pid try
    for pid in "${hpc_savers[@]}"; do
        while hpc_is_running "$pid" && hpc_is_running $$; do sleep 0.1; done
    done
    if hpc_is_running "$hpc_pid"; then
        hpc_list_processes
        hpc_note_descendants "$hpc_pid"
    else
        for ((try = 0; try < 10; try++)); do
            kill -0 -- "-$hpc_pid" || break
            sleep 0.05
        done
        (($1 != 0)) || [ -z "$hpc_leaves_processes" ] || return 0
    fi
    # To a task, the other tasks would look like daemons.
    if [ -z "$hpc_is_task" ] && { (($1 != 0)) || hpc_is_running "$hpc_pid"; }; then hpc_note_daemons; fi
    kill -s KILL -- "-$hpc_pid" "${hpc_leftovers[@]}"
}
