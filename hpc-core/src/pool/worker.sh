# shellcheck shell=bash disable=SC2154
# A pool's worker: it runs the tasks of one group, a few at once, until none is left. docs/pools.md lists the files.
#
#   supervisor    hpc_supervise   stops tasks that are cancelled or out of time, and decides when to leave
#   |- guard      hpc_guard       ends the slots and their tasks once the supervisor has gone
#   `- slot       hpc_run_slot    claims a task, runs it, and writes down how it ended
#      `- task                    leads a process group
#
# Every name here has the prefix, since tasks must get the user's own variables unchanged.

hpc_group=$1 hpc_worker=$2 hpc_slots=$3 hpc_limit=$4
hpc_run=$hpc_worker.${HPC_ATTEMPT:-0} hpc_end_time=${HPC_END_TIME:-0} hpc_batch_shell=$HPC_BATCH_PID hpc_node=${HPC_NODE:-$HOSTNAME}
unset HPC_ARRAY_INDEX HPC_ATTEMPTS HPC_END_TIME HPC_BATCH_PID HPC_NODE
# For this long a task that was told to stop may save its work.
hpc_grace=10 hpc_workdir=$PWD
hpc_unreachable=78 hpc_out_of_time=75

hpc_main() {
    if [[ ! -d $hpc_group/queue || ! -w $hpc_group/queue ]]; then exit "$hpc_unreachable"; fi
    hpc_keep_shell_options
    set -C
    hpc_put_back_earlier_tasks
    [ ! -e "$hpc_group/queue/left.$hpc_worker" ] || exit 0
    hpc_local=$(command -p mktemp -d) || exit 1
    # What a task's own bash would not look for on the PATH. The program `true` will do for the builtin.
    hpc_shell_commands=$(BASH_ENV='' bash -c 'echo; compgen -bk -A function -X true && echo .' 2>/dev/null) || hpc_shell_commands=''
    printf -v hpc_epoch '%(%s)T' -1
    SECONDS=0
    exec {hpc_to_guard}> >(hpc_guard)
    for ((hpc_slot = 0; hpc_slot < hpc_slots; hpc_slot++)); do
        hpc_run_slot </dev/null 2>/dev/null {hpc_to_guard}>&- &
        hpc_pids[hpc_slot]=$!
        echo $! >&"$hpc_to_guard"
    done
    hpc_supervise 2>/dev/null
}

# If the user exports their shell's options, tasks must get those, and not this shell's.
hpc_keep_shell_options() {
    export -n SHELLOPTS BASHOPTS
    mapfile -t hpc_shell_options < <(command -p grep -szE '^(SHELL|BASH)OPTS=' "/proc/$$/environ" | command -p tr '\0' '\n')
}

# When the scheduler runs a worker again, what its slots were running before can go back in the queue at once.
hpc_put_back_earlier_tasks() {
    for hpc_file in "$hpc_group/journals/$hpc_worker".*; do
        [ -f "$hpc_file" ] || continue
        read -r hpc_event hpc_number hpc_position hpc_attempt hpc_time < <(command -p tail -n 1 "$hpc_file")
        [[ $hpc_event = start && -n $hpc_time ]] || continue
        { : >"$hpc_group/queue/${hpc_number}_$hpc_position.$((hpc_attempt + 1))"; } 2>/dev/null
    done
}

# The slots go first, so that none takes the death of its task for the task's own end.
hpc_guard() {
    trap '' HUP INT TERM USR2
    mapfile -t hpc_pids
    exec 2>/dev/null
    kill -s KILL "${hpc_pids[@]}"
    hpc_tasks=()
    for hpc_file in "$hpc_local"/*.status; do
        read -r hpc_state _ hpc_pid _ <"$hpc_file"
        [ "$hpc_state" != running ] || hpc_tasks+=("-$hpc_pid")
    done
    if kill -s TERM -- "${hpc_tasks[@]}"; then command -p sleep 0.2 && kill -s KILL -- "${hpc_tasks[@]}"; fi
    for ((hpc_slot = 0; hpc_slot < hpc_slots; hpc_slot++)); do hpc_signal_task KILL; done
    command -p rm -rf -- "$hpc_local"
}

hpc_supervise() {
    hpc_dry_looks=0
    while ((${#hpc_pids[@]} > 0)); do
        command -p sleep 0.25
        # With its folder removed, no task could be cancelled or reported.
        [ -d "$hpc_group" ] || exit "$hpc_unreachable"
        hpc_is_dry=1 hpc_linger=0
        # Tasks that have come after a pause are likely to do so again.
        [ ! -e "$hpc_local/expects-more" ] || hpc_linger=30
        for hpc_slot in "${!hpc_pids[@]}"; do
            if kill -0 "${hpc_pids[hpc_slot]}"; then hpc_watch_slot; else hpc_collect_slot; fi
        done
        hpc_dry_looks=$((hpc_is_dry ? hpc_dry_looks + 1 : 0))
        [[ $hpc_dry_looks -gt 2 && ! -e $hpc_local/leaving ]] || continue
        # Whoever adds a task now sees this file and sends another worker, or else the slots' last look finds the task.
        [ -n "$hpc_needs_time" ] || : >"$hpc_group/queue/left.$hpc_worker"
        : >"$hpc_local/leaving"
    done
    # An attempt that ends after its warning is run again, with a new time limit.
    if [[ -n $hpc_needs_time && -n $hpc_batch_shell ]]; then kill -s URG "$hpc_batch_shell" && command -p sleep 0.5; fi
    exit 0
}

hpc_collect_slot() {
    wait "${hpc_pids[hpc_slot]}"
    hpc_code=$?
    unset 'hpc_pids[hpc_slot]'
    ((hpc_code == 0 || hpc_code == hpc_out_of_time)) || exit "$hpc_code"
    ((hpc_code == 0)) || hpc_needs_time=1
}

hpc_watch_slot() {
    hpc_state=''
    read -r hpc_state hpc_since hpc_pid hpc_number hpc_position <"$hpc_local/$hpc_slot.status"
    [[ $hpc_state = idle ]] && ((SECONDS - hpc_since >= hpc_linger && SECONDS >= 4)) || hpc_is_dry=0
    [ "$hpc_state" = running ] || return
    hpc_file=$hpc_local/${hpc_number}_$hpc_position.$hpc_pid
    if [ -e "$hpc_file" ]; then
        ((SECONDS - hpc_stopped_at[hpc_slot] < hpc_grace)) || hpc_signal_task KILL "$hpc_pid"
        return
    elif hpc_is_cancelled; then
        echo cancelled >"$hpc_file"
    elif ((hpc_limit > 0 && SECONDS - hpc_since > hpc_limit)) || hpc_has_had_all_time; then
        echo timeout >"$hpc_file"
    else
        return
    fi
    hpc_stopped_at[hpc_slot]=$SECONDS
    hpc_signal_task TERM "$hpc_pid"
}

# Whether the task has run for all of this worker's time, so that no other worker would do better.
hpc_has_had_all_time() { ((hpc_end_time > 0 && hpc_since <= 5 && hpc_epoch + SECONDS + 2 >= hpc_end_time)); }

# hpc_signal_task SIGNAL [GROUP]: signals the group, and those processes of this slot that have left theirs, as `timeout`
# and daemons do. Fails if there is none.
hpc_signal_task() {
    hpc_targets=()
    for hpc_path in $(command -p grep -slzxF "HPC_SLOT=$hpc_local/$hpc_slot" /proc/[0-9]*/environ); do
        read -r hpc_line <"${hpc_path%/*}/stat" || continue
        # After the name come the state, the parent and the group.
        [[ ${hpc_line##*) } =~ ^.\ [0-9]+\ $2\  ]] || hpc_targets+=("${hpc_line%% *}")
    done
    kill -s "$1" -- ${2:+"-$2"} "${hpc_targets[@]}"
}

# NFS remembers that a file was missing, until its folder is opened.
hpc_is_cancelled() {
    : <"$hpc_group/requests"
    [[ -e $hpc_group/requests/$hpc_number || -e $hpc_group/requests/${hpc_number}_$hpc_position ]]
}

hpc_run_slot() {
    # With a handler here, the job script leaves the tasks to the guard.
    trap 'exit 143' TERM
    trap 'exit 130' INT
    set -m
    hpc_take_own_gpus
    hpc_journal=$hpc_group/journals/$hpc_run.$hpc_slot hpc_is_idle='' hpc_pause=0.02 hpc_longest=-1 hpc_searched_at=0 hpc_last_start=$((1 << 40))
    echo "node $hpc_node" >>"$hpc_journal" || exit 1
    while :; do
        hpc_is_last_look=''
        [ ! -e "$hpc_local/leaving" ] || hpc_is_last_look=1
        hpc_had_run=$((hpc_longest >= 0)) hpc_has_run=''
        hpc_look_for_tasks
        if [ -n "$hpc_has_run" ]; then
            [[ -z $hpc_is_idle || $hpc_had_run = 0 ]] || : >|"$hpc_local/expects-more"
            hpc_is_idle='' hpc_pause=0.02
            continue
        fi
        [ -z "$hpc_is_last_look" ] || exit 0
        [ -n "$hpc_is_idle" ] || { hpc_is_idle=$SECONDS && hpc_say_idle; }
        ((SECONDS - hpc_is_idle < 2)) || hpc_pause=0.25
        command -p sleep "$hpc_pause"
    done
}

# Gives this slot its share of the worker's cards. On AMD's, the later variables count within the first.
hpc_take_own_gpus() {
    ((hpc_slots > 1)) || return 0
    hpc_renumbers=''
    for hpc_name in ROCR_VISIBLE_DEVICES CUDA_VISIBLE_DEVICES HIP_VISIBLE_DEVICES GPU_DEVICE_ORDINAL ZE_AFFINITY_MASK; do
        IFS=, read -r -a hpc_devices <<<"${!hpc_name}"
        hpc_each=$((${#hpc_devices[@]} / hpc_slots))
        ((hpc_each > 0)) || continue
        [ -z "$hpc_renumbers" ] || hpc_devices=("${!hpc_devices[@]}")
        printf -v hpc_list '%s,' "${hpc_devices[@]:(hpc_renumbers ? 0 : hpc_slot * hpc_each):hpc_each}"
        export "$hpc_name=${hpc_list%,}"
        [[ $hpc_name != ROCR* || ! -e /dev/kfd ]] || hpc_renumbers=1
    done
}

# A status is written over and not emptied first, so that the supervisor never finds it blank.
hpc_say_idle() { echo "idle $SECONDS" 1<>"$hpc_local/$hpc_slot.status"; }

# Runs the tasks that were put back, and then what is left of the oldest batch.
hpc_look_for_tasks() {
    for hpc_file in "$hpc_group"/queue/[0-9]*_*; do
        [[ $hpc_file =~ /([0-9]+)_([0-9]+)\.([0-9]+)$ ]] || continue
        hpc_number=${BASH_REMATCH[1]} hpc_position=${BASH_REMATCH[2]} hpc_attempt=${BASH_REMATCH[3]}
        [ ! -e "$hpc_group/claims/$hpc_number/$hpc_position.$hpc_attempt" ] || continue
        if hpc_load_batch && ((hpc_attempt < hpc_most_attempts)) && hpc_claim; then hpc_run_task; fi
    done
    for hpc_file in "$hpc_group"/queue/[0-9]*; do
        hpc_number=${hpc_file##*/}
        [[ $hpc_number != *[^0-9]* && -z ${hpc_seen[hpc_number]} ]] || continue
        hpc_seen[hpc_number]=1
        hpc_load_batch || continue
        hpc_run_batch
        [ -z "$hpc_has_run" ] || return
    done
}

# Opens a batch's table: a line for the batch, and then one for each task. Only so many of the pool's slots take an
# array that limits its running tasks.
hpc_load_batch() {
    [ ! -e "$hpc_group/requests/$hpc_number" ] || return
    exec 9<"$hpc_group/queue/$hpc_number" || return
    hpc_next_line=0
    hpc_read_line 0
    ((hpc_throttle == 0 || ${hpc_worker%.*} * hpc_slots + hpc_slot < hpc_throttle))
}

hpc_run_batch() {
    hpc_attempt=0 hpc_position=0
    while ((hpc_position < hpc_count)); do
        if hpc_claim; then
            hpc_run_task || return
        elif [ -e "$hpc_group/claims/$hpc_number/$hpc_position.0" ]; then
            hpc_skip_claimed
        else
            # Either the batch has been cleared away, or the folder cannot be written.
            [ ! -d "$hpc_group/claims/$hpc_number" ] || exit 1
            return
        fi
        hpc_position=$((hpc_position + 1))
    done
}

# Tasks are claimed in order, so the last claim is found in a few steps however many slots there are.
hpc_skip_claimed() {
    hpc_step=1
    while [ -e "$hpc_group/claims/$hpc_number/$((hpc_position + hpc_step)).0" ]; do
        hpc_position=$((hpc_position + hpc_step)) hpc_step=$((hpc_step * 2))
    done
    while (((hpc_step /= 2) > 0)); do
        [ ! -e "$hpc_group/claims/$hpc_number/$((hpc_position + hpc_step)).0" ] || hpc_position=$((hpc_position + hpc_step))
    done
}

# What follows runs for every task. bash copies a function's body at each call, so rare cases have their own.

# hpc_read_line NUMBER: runs a line of the table. Held in memory, the whole table would make each fork slower.
# So would `mapfile -s`, which leaks a line each time.
hpc_read_line() {
    mapfile -n $(($1 - hpc_next_line + 1)) -u 9 hpc_lines
    hpc_line=${hpc_lines[$1 - hpc_next_line]} hpc_next_line=$(($1 + 1))
    [[ $hpc_line = *$'\n' ]] || exit 1
    ((${#hpc_line} == 1)) || eval "$hpc_line"
}

hpc_claim() {
    ((SECONDS <= hpc_last_start)) || hpc_leave_if_unclaimed
    echo "$hpc_run" >"$hpc_group/claims/$hpc_number/$hpc_position.$hpc_attempt"
}

hpc_leave_if_unclaimed() {
    [ -e "$hpc_group/claims/$hpc_number/$hpc_position.$hpc_attempt" ] || exit "$hpc_out_of_time"
}

# The start is written before a cancel is looked for. A client that sees a cancel and no start knows that it never runs.
# Fails if the whole batch has been cancelled.
hpc_run_task() {
    hpc_has_run=1 hpc_since=$SECONDS hpc_task="$hpc_number $hpc_position $hpc_attempt" hpc_code=0 hpc_verdict=exited
    echo "start $hpc_task $((hpc_epoch + SECONDS))" >>"$hpc_journal" || exit 1
    hpc_index=$hpc_position hpc_args=() hpc_own_variables=()
    hpc_name_streams
    hpc_read_line $((hpc_position + 1))
    if hpc_is_cancelled; then
        hpc_verdict=skipped
    elif hpc_start_task || hpc_create_folders_and_start; then
        echo "running $SECONDS $! $hpc_number $hpc_position" 1<>"$hpc_local/$hpc_slot.status"
        wait $! || hpc_code=$?
        # bash would remember thousands of ended children, and go through them at each fork.
        disown -a
        # Processes that have left the group are searched for once a second at most.
        if [[ $hpc_code -gt 128 || $SECONDS != "$hpc_searched_at" || -e $hpc_local/${hpc_number}_$hpc_position.$! ]] || kill -0 -- "-$!"; then
            hpc_end_processes $!
        fi
    fi
    echo "end $hpc_task $((hpc_epoch + SECONDS)) $hpc_code $hpc_verdict" >>"$hpc_journal" || exit 1
    ((SECONDS - hpc_since <= hpc_longest)) || hpc_note_longest
    [[ $hpc_verdict = exited || ! -e $hpc_group/requests/$hpc_number ]]
}

# A later attempt adds to its logs.
hpc_start_task() {
    if ((hpc_attempt > 0)); then
        hpc_fork >>"$hpc_stdout" 2>>"${hpc_stderr:-$hpc_stdout}"
    elif [ -n "$hpc_stderr" ]; then
        hpc_fork >|"$hpc_stdout" 2>|"$hpc_stderr"
    else
        hpc_fork >|"$hpc_stdout" 2>&1
    fi <"${hpc_stdin:-/dev/null}"
}

hpc_fork() {
    {
        # The folder may have been replaced since the worker entered it.
        cd -- "$hpc_workdir" || exit
        export HPC_SLOT=$hpc_local/$hpc_slot HPC_JOB_ID=$hpc_number${hpc_has_index:+_$hpc_index} HPC_ATTEMPT=$hpc_attempt \
            ${hpc_is_array:+"HPC_ARRAY_INDEX=$hpc_index"} "${hpc_variables[@]}" "${hpc_own_variables[@]}"
        set -- ${hpc_shell_options:+/usr/bin/env "${hpc_shell_options[@]}"} "${hpc_command[@]}" "${hpc_args[@]}"
        [[ $# != 3 || $1 != bash || $2 != -c ]] || hpc_exec_if_plain "$3"
        exec -- "$@"
    } 9<&- &
}

# Starting bash costs as much as all the rest of a task. So, as in make, a line that is only a program and plain words
# goes without.
hpc_exec_if_plain() {
    [[ -z $BASH_ENV && $IFS = $' \t\n' && -n $hpc_shell_commands && $1 != *[^-A-Za-z0-9_+=/.,:@\ ]* ]] || return
    # shellcheck disable=SC2086
    set -- $1
    [[ $1 != *=* && $hpc_shell_commands != *$'\n'"$1"$'\n'* ]] && type -P -- "$1" >/dev/null && exec -- "$@"
}

hpc_create_folders_and_start() {
    for hpc_file in "$hpc_stdout" ${hpc_stderr:+"$hpc_stderr"}; do command -p mkdir -p -- "${hpc_file%/*}"; done
    hpc_start_task && return
    hpc_code=1 hpc_verdict=log
    return 1
}

# hpc_end_processes GROUP: ends what a task has left behind, before the next one gets its GPUs.
hpc_end_processes() {
    hpc_file=$hpc_local/${hpc_number}_$hpc_position.$1 hpc_searched_at=$SECONDS
    if [ -e "$hpc_file" ]; then
        while hpc_signal_task 0 "$1"; do command -p sleep 0.1; done
        read -r hpc_verdict <"$hpc_file"
    elif ((hpc_code > 128)) || hpc_signal_task 0 "$1"; then
        # A `tee` gets a moment to finish, and a signal that is ending the whole worker gets here too.
        command -p sleep 0.3
        hpc_signal_task KILL "$1"
    fi
}

# A task with no limit is expected to take as long as the longest so far. A new worker starts one in any case.
hpc_note_longest() {
    hpc_longest=$((SECONDS - hpc_since))
    ((hpc_end_time == 0)) || hpc_last_start=$((hpc_end_time - hpc_epoch - hpc_grace - (hpc_limit ? hpc_limit : hpc_longest)))
}

hpc_main
