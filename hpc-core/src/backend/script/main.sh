# shellcheck shell=bash disable=SC2154,SC2034,SC2015
# The batch shell: it checks that the job can start, runs the program, and exits as the program did.
#
# settings.rs writes the hpc_* settings before these functions, and hpc_main is called last. They need bash 4.2.
#
#   batch shell        hpc_main            the process that the scheduler signals and waits for
#   |- sampler         hpc_start_sampler   in a GPU job, reads what it uses
#   `- waiter          hpc_run             waits for the program, and passes on its exit code
#      |- program      hpc_start_program   leads a process group, as under the scheduler's own command
#      |- watcher      hpc_watch_group     notes which signals went to the batch shell's whole group
#      `- relay        hpc_relay_signals   hands each signal to the program, unless that has it already

hpc_main() {
    unset SLURM_JWT
    # The job's PATH may lack the system's tools, or have others of their names.
    hpc_jobs_path=$PATH PATH=/usr/bin:/bin:$PATH
    printf -v hpc_started '%(%s)T' -1
    hpc_pass_fence || exit 1
    hpc_read_earlier_attempt
    hpc_name_node
    [ -z "$hpc_tells_attempt" ] || hpc_tell_attempt
    hpc_enter_workdir
    hpc_open_logs
    hpc_write_start_record
    [ -z "$hpc_ranks" ] || hpc_prepare_for_ranks
    hpc_run_program
    [ -z "$hpc_ranks" ] || hpc_find_failed_rank
    [ -z "$hpc_attempts" ] || hpc_end_attempt
    hpc_write_end_record
    hpc_exit
}

hpc_tell_attempt() {
    unset HPC_ATTEMPTS HPC_END_TIME
    export HPC_ATTEMPT=$hpc_attempt ${hpc_attempts:+"HPC_ATTEMPTS=$hpc_attempts" "HPC_BATCH_PID=$$" "HPC_NODE=$hpc_node"}
    ((hpc_limit == 0)) || export HPC_END_TIME=${hpc_end_time:-$((hpc_started + hpc_limit))}
}

# Returns once the program has ended, with its code in hpc_code.
hpc_run_program() {
    hpc_write_script
    exec {hpc_stdin_fd}<&0 {hpc_stdout_fd}>&1 {hpc_stderr_fd}>&2 2>/dev/null

    hpc_received='' hpc_to_waiter='' hpc_continued='' hpc_warned_at=''
    hpc_trap_all hpc_on_signal
    [[ -z $hpc_is_task || -z $hpc_warning_carrier ]] || trap 'hpc_on_signal "${hpc_warning:-USR1}"' "$hpc_warning_carrier"
    [ -z "$hpc_gpu_count" ] || hpc_check_gpus 2>&"$hpc_stderr_fd"
    hpc_sampler='' hpc_to_sampler=''
    [ -z "$hpc_samples" ] || hpc_start_sampler
    coproc hpc_waiter { hpc_run; }
    exec {hpc_from_waiter}<&"${hpc_waiter[0]}"
    local early=$hpc_received
    hpc_to_waiter=${hpc_waiter[1]}
    [ -z "$early" ] || echo "$early" >&"$hpc_to_waiter"

    hpc_await_program
    [ -z "$hpc_sampler" ] || kill -s KILL "$hpc_sampler"
    exec 2>&"$hpc_stderr_fd"
    hpc_check_set_up
}

hpc_on_signal() {
    hpc_received+=" $1"
    hpc_continued=''
    [ "$1" != CONT ] || hpc_continued=$SECONDS
    [ "$1" != "$hpc_warning" ] || hpc_warned_at=$SECONDS
    # A write that fails raises PIPE, and must not be tried again for that.
    local fd=$hpc_to_waiter
    [ "$1" != PIPE ] || hpc_to_waiter=''
    if [ -n "$fd" ] && echo "$1" >&"$fd"; then hpc_to_waiter=$fd; fi
    [[ $1 != TERM || -z $hpc_attempts ]] || hpc_on_term
}

# Whether the program has ended in answer to its warning. The same signal long before the limit may only have been a
# request to save. Schedulers warn up to a minute early, and end a job up to a minute late.
hpc_was_warned() {
    if [[ -n $hpc_warn_after && $SECONDS -ge $hpc_warn_after ]]; then return 0; fi
    [ -n "$hpc_warned_at" ] || return 1
    ((SECONDS - hpc_warned_at <= hpc_warning_seconds + 120 || (hpc_limit > 0 && SECONDS >= hpc_limit)))
}

# Reads a line into these variables. A trapped signal can interrupt `read`.
hpc_read() {
    until read -r "$@"; do [ $? -gt 128 ] || return 1; done
}

# bash loses a child's code if a trapped signal comes as `wait` collects it, so this shell ignores signals.
hpc_run() {
    local from_batch_shell relay
    hpc_trap_all :
    [ -z "$hpc_to_sampler" ] || exec {hpc_to_sampler}>&-
    exec {from_batch_shell}<&0
    exec < <(hpc_watch_group <&"$from_batch_shell") {from_batch_shell}<&-
    set -m
    hpc_start_program &
    hpc_pid=$!
    hpc_relay_signals >/dev/null &
    relay=$!
    set +m
    trap '' "${hpc_signals[@]}"
    wait "$hpc_pid"
    echo "exited $?"
    wait "$relay"
    echo "relayed $?"
}

# Sets hpc_code, the last stage that the start reached, and the signal with which the scheduler ended the job.
hpc_await_program() {
    local event value
    hpc_code=137 hpc_stage=program hpc_ending_signal=''
    while hpc_read -u "$hpc_from_waiter" event value; do
        case $event in
            stage) hpc_stage=$value ;;
            path) hpc_programs_path=$value ;;
            exited)
                hpc_code=$value
                hpc_await_late_term
                value=$hpc_to_waiter hpc_to_waiter=''
                exec {value}>&-
                ;;
            relayed)
                ((value == 0 || value > 64)) || hpc_ending_signal=$(kill -l "$value")
                return
                ;;
        esac
    done
}

# A job is ended by CONT and then TERM, process by process, so the program can be gone before TERM gets here.
hpc_await_late_term() {
    local try
    for ((try = 0; try < 10; try++)); do
        [[ -n $hpc_continued && $hpc_received != *TERM* ]] && ((SECONDS - hpc_continued <= 3)) || return 0
        sleep 0.1
    done
}

# Fails the job if the program never started, unless a signal or a set-up line's `exit 0` is the reason.
hpc_check_set_up() {
    local index=${hpc_stage#* }
    [[ -z $hpc_received || $hpc_code -le 128 ]] || return 0
    case $hpc_stage in
        login) hpc_fail environment "the shell's login files ended the job, or replaced the shell" ;;
        variable*) hpc_fail environment "the scheduler dropped the variable $index" ;;
        workdir) hpc_fail workdir "cannot enter the working directory $hpc_workdir" ;;
        log) hpc_fail log "cannot open the log of rank $RANK" ;;
        attempts*) hpc_fail environment "the job could not run again, since $index" ;;
        runtime) hpc_fail container_runtime "${hpc_runtime:-apptainer or singularity} is not installed on $hpc_node" ;;
        mount*) hpc_fail image "there is no ${hpc_mount_sources[index]} to mount on $hpc_node" ;;
        image) hpc_fail image "cannot read the image $hpc_image on $hpc_node" ;;
        module*) hpc_fail module "cannot load the module ${hpc_modules[index]}" ;;
        tasks) hpc_fail environment "the job script ended with code $hpc_code as it prepared to start the tasks" ;;
        setup*) ((hpc_code == 0)) || hpc_fail setup "set-up line $((index + 1)) failed with code $hpc_code" ;;
    esac
}

# hpc_fail KIND MESSAGE: ends a job whose program cannot start.
hpc_fail() {
    printf 'hpc: %s\n' "$2" >&2
    [ "$1" = setup ] || hpc_code=1
    hpc_write_end_record "failure=$1" "message=$2"
    hpc_report_failure "$@"
    exit "$hpc_code"
}

# Dying of the same signal lets the scheduler record a signal instead of 128 + N.
hpc_exit() {
    local signal
    if ((hpc_code > 128)) && [ -n "$hpc_received" ] && signal=$(kill -l "$hpc_code" 2>/dev/null); then
        if [[ "$hpc_received " = *" $signal "* ]]; then
            ulimit -c 0
            trap - "$signal"
            kill -s "$signal" $$
        fi
    fi
    exit "$hpc_code"
}

# A backend redefines those of these that its scheduler needs.

# Sets hpc_node to the scheduler's name for this node.
hpc_name_node() { hpc_node=$HOSTNAME; }

# hpc_report_failure KIND MESSAGE: tells the scheduler why the program did not start.
hpc_report_failure() { :; }

# Runs in the program's own process, just before it becomes the program.
hpc_before_program() { :; }

# hpc_is_ending SIGNAL: whether the scheduler is ending the job with it. hpc_follows_cont is set if CONT came first.
hpc_is_ending() { [[ $1 = TERM && -n $hpc_follows_cont ]]; }

# Adds to hpc_leftovers those processes of a job that is being ended which the scheduler would not find.
hpc_note_daemons() { :; }

# hpc_signal_tasks SIGNAL PID...: signals the tasks of these processes, which are named as hpc_task_launcher is.
hpc_signal_tasks() { :; }
