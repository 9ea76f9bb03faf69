# shellcheck shell=bash
# Starts $0 copies of a program, and fails as the last one to fail does. The job script signals the copies itself.

for ((rank = 0; rank < $0; rank++)); do
    # bash would have a background command ignore these.
    (trap - INT QUIT && HPC_TASK_RANK=$rank exec "$@") &
    pids+=($!)
done
for pid in "${pids[@]}"; do wait "$pid" || code=$?; done
exit "${code:-0}"
