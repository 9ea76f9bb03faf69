# shellcheck shell=bash disable=SC2154
# LSF's part of the job script.

# bkill starts with INT. USR2 is sent at the time limit, and at any other time is the user's.
hpc_is_ending() {
    [ "$1" = INT ] || { [ "$1" = USR2 ] && ((hpc_limit == 0 || SECONDS + 2 >= hpc_limit)); }
}
