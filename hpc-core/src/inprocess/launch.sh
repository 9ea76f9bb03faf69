# shellcheck shell=bash disable=SC2154
# Starts a local job. Standard input brings a job script of $1 bytes, and stays open while the parent process lives.

# A process that was started with `&` or nohup ignores some signals, and a shell can never catch those again.
if [[ $0 = hpc && -n $(trap -p) ]] && env --default-signal true 2>/dev/null; then
    exec env --default-signal "$BASH" -pc "$BASH_EXECUTION_STRING" hpc-job "$1"
fi
hpc_text=$(head -c "$1")
[ -n "$hpc_text" ] || exit 1
exec 3>&2 4<&0 </dev/null
(
    trap '' {1..64}
    until read -r -u 4 || [ $? -le 128 ]; do :; done
    kill -s CONT 0
    kill -s TERM 0
    sleep 5
    kill -s KILL 0
) 2>/dev/null 3>&- &
exec 4<&-
eval "$hpc_text"
