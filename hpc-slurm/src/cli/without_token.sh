# shellcheck shell=bash
# Runs sbatch with its environment unchanged, and has it give the job the variables that match $0, less the token.

exec 3< <(grep -zv '^SLURM_JWT=' /proc/$$/environ | grep -zE "$0")
exec "$1" "--export-file=/proc/$$/fd/3" "${@:2}"
