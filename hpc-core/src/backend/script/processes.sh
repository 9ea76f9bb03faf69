# shellcheck shell=bash disable=SC2154,SC2034,SC2015,SC2016
# What /proc says about the program's processes.

# Sets hpc_children, by parent, and hpc_members, the processes in the program's group.
hpc_list_processes() {
    local file line pid
    hpc_children=() hpc_members=()
    for file in /proc/[0-9]*/stat; do
        read -r line <"$file" || continue
        pid=${line%% *}
        # After the name, which may hold anything, come the state, the parent and the group.
        # shellcheck disable=SC2086
        set -- ${line##*) }
        [[ $1 != Z && $2 =~ ^[0-9]+$ ]] || continue
        hpc_children[$2]+=" $pid"
        [ "$3" != "$hpc_pid" ] || hpc_members+=("$pid")
    done
}

hpc_is_running() {
    local line
    if read -r line <"/proc/$1/stat"; then [[ ${line##*) } != Z* ]]; else kill -0 "$1"; fi
}

# Remembers processes while they can still be found through their parents.
hpc_note_descendants() {
    local child
    for child in ${hpc_children[$1]}; do
        hpc_leftovers+=("$child")
        hpc_note_descendants "$child"
    done
}

# hpc_find_handlers PID SIGNAL NUMBER: collects the topmost processes that handle it, and the launchers of tasks.
hpc_find_handlers() {
    local child
    if hpc_is_launcher "$1"; then
        hpc_launchers+=("$1")
    elif hpc_handles "$@"; then
        hpc_handlers+=("$1")
    else
        for child in ${hpc_children[$1]}; do hpc_find_handlers "$child" "$2" "$3"; done
    fi
}

# Sets `top` to the program's process. A container's runtime would hand it every signal, handled or not, and the
# runtime's other children serve its file systems.
hpc_find_top() {
    local child name
    top=$hpc_pid
    IFS='' read -r -d '' name <"/proc/$top/cmdline"
    [[ $name = *' runtime parent'* ]] || return 0
    for child in ${hpc_children[hpc_pid]}; do
        read -r name <"/proc/$child/comm"
        [[ $name = *fuse* ]] || top=$child
    done
}

hpc_is_launcher() {
    local program
    IFS='' read -r -d '' program <"/proc/$1/cmdline"
    [[ -n $hpc_task_launcher && ${program##*/} = "$hpc_task_launcher" ]]
}

# A launcher may fork a helper of the same name, which is no launcher of its own.
hpc_note_launcher() {
    local other
    for other in "${hpc_members[@]}"; do
        if [[ "${hpc_children[other]} " = *" $1 "* ]] && hpc_is_launcher "$other"; then return; fi
    done
    hpc_launchers+=("$1")
}

# A task's copy of this script is not counted, since it handles every signal.
hpc_is_shell() {
    local program text
    { IFS='' read -r -d '' program && read -r -d '' && read -r -d '' text; } <"/proc/$1/cmdline"
    [[ ${program##*/} =~ ^-?(ba|da|z|k|tc|c)?sh$ && $text != 'eval "${HPC_TASK_SCRIPT'* ]]
}

# hpc_handles PID SIGNAL NUMBER
hpc_handles() {
    local name value caught=0 blocked=0 ignored=0 waits_in=''
    while read -r name value; do
        case $name in
            SigCgt:) caught=$((16#$value)) ;;
            SigBlk:) blocked=$((16#$value)) ;;
            SigIgn:) ignored=$((16#$value)) ;;
        esac
    done <"/proc/$1/status"
    # A script that asked for this signal itself is taken at its word.
    if [[ $1 = "$top" && $3 = "$hpc_scripts_signal" ]] && (((caught | ignored) >> ($3 - 1) & 1)); then
        return 0
    elif ! hpc_is_shell "$1"; then
        read -r waits_in <"/proc/$1/wchan"
        (((caught | blocked) >> ($3 - 1) & 1)) || [[ $waits_in = *sigtimedwait* ]]
        return
    fi
    ((caught >> ($3 - 1) & 1)) || return 1
    # A shell catches INT with no trap, and bash catches all that would kill it, even SYS, once it has an EXIT trap.
    [[ $2 != INT ]] && ((!(caught >> 30 & 1))) || hpc_names_signal "$@"
}

# Whether a shell's command, its script or a file that they source names a signal outside its comments.
hpc_names_signal() {
    local pattern="^[[:space:]]*([^#[:space:]].*)?(\\b(SIG)?$2\\b|\\btrap .* ($3|(sig)?${2,,})\\b)"
    { hpc_print_script "$1" && hpc_print_sourced_files "$1" | grep -aw trap; } | grep -qaE "$pattern"
}

hpc_print_script() {
    tr '\0' '\n' <"/proc/$1/cmdline"
    [ ! -f "/proc/$1/fd/255" ] || cat "/proc/$1/fd/255"
    [ ! -f "/proc/$1/fd/10" ] || head -c 1000000 "/proc/$1/fd/10"
    echo
}

# Where a path starts with a variable, that is taken for the working directory or the home directory.
hpc_print_sourced_files() {
    local path file
    hpc_print_script "$1" | tr -d \"\' | sed -nE 's/\$\([^)]*\)/$/g; s/^(.*[;&|[:space:]])?(source|\.) +([^;&|[:space:]]+).*/\3/p' |
        while read -r path; do
            for file in "$path" "/proc/$1/cwd/${path#[$~]*/}" "$hpc_workdir/${path#[$~]*/}" "$HOME/${path#[$~]*/}"; do
                [ ! -f "$file" ] || { head -c 1000000 "$file" && echo; }
            done
        done
}
