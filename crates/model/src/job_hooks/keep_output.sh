# shellcheck shell=bash
# Slurm truncates a requeued job's output when the job starts again. So the earlier run's is first copied to FILE.runN,
# and FILE goes on being where the job's last run writes. This runs in the Prolog, whoever has requeued the job.

# Prints the files that this job's script will write on this node. For the id of an array, scontrol shows every task.
output_files() {
    timeout 10 scontrol show job "$SLURM_JOB_ID" | awk -v job="JobId=$SLURM_JOB_ID" -v node="$SLURMD_NODENAME" '
        /^JobId=/ { is_this_job = ($1 == job) }
        is_this_job && /^ +BatchHost=/ { runs_here = ($1 == "BatchHost=" node) }
        is_this_job && runs_here && sub(/^ +Std(Out|Err)=/, "") && !seen[$0]++ { print }' |
        # Before Slurm 25.05, scontrol leaves these patterns to the node.
        sed -E "s/%[0-9]*N/$SLURMD_NODENAME/g; s/%[0-9]*J/$SLURM_JOB_ID/g; s/%[0-9]*s/batch/g; s/%[nt]/0/g"
}

# Runs as the job's user. $1 is a file, and $2 the number of the run that has written it.
keep_file() {
    local kept=$1.run$2 earlier=$1.run$(($2 - 1))
    [[ -f $1 && -s $1 ]] || return 0
    # A copy suits a job with --open-mode=append too. A file that is too large to copy in time is moved instead.
    if timeout 8 cp --preserve=mode,timestamps --no-target-directory --remove-destination -- "$1" "$kept.partial"; then
        mv --backup=numbered --no-target-directory -- "$kept.partial" "$kept"
    else
        rm -f -- "$kept.partial"
        mv --backup=numbered --no-target-directory -- "$(realpath -- "$1")" "$kept"
    fi
    # A job that appends would otherwise leave a longer copy of the same text for every run.
    if [[ -f $earlier ]] && timeout 8 cmp --quiet --bytes="$(stat --format=%s -- "$earlier")" -- "$earlier" "$kept"; then
        rm -f -- "$earlier"
    fi
}

keep_earlier_output() {
    local file groups=--init-groups
    ((${SLURM_JOB_RESTART_COUNT:-0} > 0)) || return 0
    # A site's VM may have no directory of users.
    timeout 10 getent passwd "$SLURM_JOB_UID" >/dev/null || groups=--clear-groups
    output_files | while IFS= read -r file; do
        timeout --kill-after=2 20 setpriv --reuid="$SLURM_JOB_UID" --regid="$SLURM_JOB_GID" "$groups" \
            env -i "PATH=$PATH" bash -c "umask 077; $(declare -f keep_file); keep_file \"\$@\"" oneburst \
            "$file" "$SLURM_JOB_RESTART_COUNT" </dev/null
    done
}
