# shellcheck shell=bash
# Runs sbatch, and has it give the job the variables that match $0, less the token.

# They are read as this shell was given them, since it changes some, such as SHELLOPTS.
hpc_kept=()
while IFS='' read -r -d '' hpc_entry; do
    [[ $hpc_entry = SLURM_JWT=* || ! $hpc_entry =~ $0 ]] || hpc_kept+=("$hpc_entry")
done </proc/$$/environ
export -n SHELLOPTS BASHOPTS
exec 3< <(printf '%s\0' "${hpc_kept[@]}")
exec "$1" "--export-file=/proc/$$/fd/3" "${@:2}"
