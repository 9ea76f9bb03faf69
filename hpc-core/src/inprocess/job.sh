# shellcheck shell=bash
# The local backend's part of the job script. Descriptor 3 leads to the process that started the job.

hpc_report_failure() { printf '\0%s\0%s' "$1" "$2" >&3; }

hpc_before_program() { exec 3>&-; }
