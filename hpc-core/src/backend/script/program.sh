# shellcheck shell=bash disable=SC2154,SC2034,SC2016
# The process that becomes the program. It names each stage to the batch shell, which so knows where a start failed.

hpc_start_program() {
    exec {hpc_stage_fd}>&1 <&"$hpc_stdin_fd" >&"$hpc_stdout_fd" 2>&"$hpc_stderr_fd"
    exec {hpc_stdin_fd}<&- {hpc_stdout_fd}>&- {hpc_stderr_fd}>&-
    hpc_keep_shell_options
    PATH=$hpc_jobs_path
    [ -z "$hpc_fetches_environment" ] || hpc_fetch_environment
    hpc_own_path=''
    if [ -n "$hpc_is_login" ]; then
        hpc_continue_in_new_shell -l
    elif ((${#hpc_modules[@]} + ${#hpc_setup[@]} > 0)); then
        hpc_continue_in_new_shell
    fi
    hpc_set_up_and_run
}

hpc_enter_stage() { echo "stage $*" >&"$hpc_stage_fd"; }

# This shell ignores the caller's options, and the program must still be given them.
hpc_keep_shell_options() {
    local entry
    hpc_shell_options=()
    export -n SHELLOPTS BASHOPTS
    [ -r "/proc/$$/environ" ] || return 0
    while IFS='' read -r -d '' entry; do
        case ${entry%%=*} in
            SHELLOPTS | BASHOPTS | POSIXLY_CORRECT | BASH_COMPAT | FUNCNEST) hpc_shell_options+=("$entry") ;;
        esac
    done <"/proc/$$/environ"
}

# For a job that starts with no environment: takes what the user's own shell exports after a login.
hpc_fetch_environment() {
    local exports
    USER=$(command -p id -un)
    SHELL=$(command -p getent passwd "$USER")
    SHELL=${SHELL##*:}
    [[ -x $SHELL && $SHELL = *sh ]] || SHELL=$BASH
    export HOME=~ PATH USER LOGNAME=$USER SHELL
    [ -z "$hpc_is_login" ] || return 0
    # Login files print what they like, so the exports come between two NUL bytes.
    { read -r -d '' && IFS='' read -r -d '' exports; } < <(
        export HPC_PRINT='unset HPC_PRINT; printf "\0"; export -pf; set -o posix; export -p; printf "\0"'
        exec -l "$SHELL" -c "exec $BASH -c "'"$HPC_PRINT"' </dev/null 2>/dev/null {hpc_stage_fd}>&-
    ) && eval "$exports" 2>/dev/null
}

# Modules and set-up lines need the caller's functions and start-up files, so they get an ordinary shell.
hpc_continue_in_new_shell() {
    hpc_enter_stage login
    exec 9< <(
        echo '{ set +aeuxvC +o posix; } 2>/dev/null; exec 9<&-'
        declare -f
        declare -p "${!hpc_@}"
        echo hpc_prepare_new_shell
    )
    exec "$BASH" "$@" -c '. /dev/fd/9' bash
}

hpc_prepare_new_shell() {
    if ((${#hpc_modules[@]} > 0)) && ! type module >/dev/null 2>&1 && ! shopt -q login_shell; then
        hpc_own_path=$PATH
        hpc_continue_in_new_shell -l
    fi
    [ -z "$hpc_own_path" ] || hpc_restore_path
    hpc_set_up_and_run
}

# A login that was only made to get `module` must not displace the caller's programs.
hpc_restore_path() {
    local folder folders
    IFS=: read -r -a folders <<<"$PATH"
    for folder in "${folders[@]}"; do
        [[ :$hpc_own_path: = *:"$folder":* ]] || hpc_own_path+=:$folder
    done
    PATH=$hpc_own_path
}

# One function, so that what a set-up line declares is still in scope when the program starts.
hpc_set_up_and_run() {
    hpc_enter_stage workdir
    builtin cd -- "$hpc_workdir" || exit
    for hpc_name in "${hpc_variables[@]}"; do
        hpc_carrier=HPC_ENV_$hpc_name
        [ -n "${!hpc_carrier+set}" ] || { hpc_enter_stage variable "$hpc_name" && exit 1; }
        export "$hpc_name=${!hpc_carrier}"
        unset "$hpc_carrier"
    done
    ((${#hpc_env[@]} == 0)) || export "${hpc_env[@]}"
    for hpc_step in "${!hpc_modules[@]}"; do
        hpc_enter_stage module "$hpc_step"
        module load "${hpc_modules[hpc_step]}" || exit
    done
    for hpc_step in "${!hpc_setup[@]}"; do
        hpc_enter_stage setup "$hpc_step"
        eval "${hpc_setup[hpc_step]}" || exit
    done
    { set +aeux; } 2>/dev/null
    [[ -z $hpc_task_name || -z $hpc_folder ]] || hpc_confine_commands
    [ -z "$hpc_attempts" ] || hpc_begin_attempt
    hpc_before_program
    [[ -z $hpc_ranks || -n $hpc_starts_tasks ]] || hpc_open_rank_streams
    [ -z "$hpc_image" ] || hpc_set_up_container
    [ -z "$hpc_starts_tasks" ] || hpc_start_tasks
    ((${#hpc_shell_options[@]} == 0)) || hpc_command=(/usr/bin/env "${hpc_shell_options[@]}" "${hpc_command[@]}")
    hpc_enter_stage program
    exec {hpc_stage_fd}>&-
    exec -- "${hpc_command[@]}"
}
