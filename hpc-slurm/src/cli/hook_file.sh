# shellcheck shell=bash
# Prints the name of the file that bash is to read first. bash runs this as it expands BASH_ENV.

{
    if [ -n "${SLURM_JOB_ID-}" ] && command -p grep -qz '/slurm_script$' /proc/$$/cmdline; then
        for hpc_folder in "${TMPDIR:-/tmp}" /tmp /var/tmp /dev/shm; do
            hpc_file=$(command -p mktemp "$hpc_folder/hpc.XXXXXXXX") && printf %s "$HPC_HOOK_START" >>"$hpc_file" && echo "$hpc_file" && exit
        done
        kill -56 $$
    fi
    # Any other bash, such as a site's wrapper around sbatch, reads what it always did.
    printf %s "${HPC_HOOK_BASH_ENV-}"
} 2>/dev/null
