#!/bin/bash -p
# Written by oneburst, and run as the last Epilog. After a user's last job on this VM, it ends that user's processes and
# deletes their temporary files, so that neither passes to the next user.
#
# Where each job has its own /tmp and adopts its SSH sessions, Slurm has done that already and this finds nothing.
# It always succeeds, since a failure would drain the node.

slurm_bin=''

export PATH=${slurm_bin:+$slurm_bin:}/usr/local/bin:/usr/bin:/bin LC_ALL=C
uid=$SLURM_JOB_UID

# Passes its arguments to `find`, for the user's files in each temporary folder that is this VM's own.
find_files() {
    local folder
    for folder in /tmp /var/tmp /dev/shm; do
        case $(stat --file-system --format=%T "$folder") in
            ext2/ext3 | xfs | btrfs | f2fs | zfs | tmpfs | overlayfs)
                find "$folder" -xdev -mindepth 1 -uid "$uid" "$@"
                ;;
        esac
    done
}

# Daemons' accounts and root keep their processes and files.
is_system_account() {
    ((uid == 0)) || [[ $(getent --service=files passwd "$uid") =~ /(nologin|false)$ ]]
}

# Also true if slurmctld does not say, which shows in that it does not list this job. A job that is ending counts for as
# long as it has steps here.
has_another_job() {
    local jobs job owner state is_listed=''
    # With --user, squeue would list nothing and succeed whenever it cannot look the user up.
    jobs=$(timeout 10 squeue --noheader --all --nodelist="$SLURMD_NODENAME" --format='%A %U %t') || return 0
    while read -r job owner state; do
        if [[ $job == "$SLURM_JOB_ID" ]]; then
            is_listed=yes
        elif [[ $owner == "$uid" ]]; then
            [[ $state == CG ]] || return 0
            ! pgrep --uid 0 --full "^slurmstepd: \[$job\." >/dev/null || return 0
        fi
    done <<<"$jobs"
    [[ ! $is_listed ]]
}

rm -f "/run/oneburst-job-checks/$SLURM_JOB_ID".*
if ! is_system_account && { pgrep --uid "$uid" >/dev/null || [[ $(find_files -print -quit) ]]; } && ! has_another_job; then
    pkill -KILL --uid "$uid"
    find_files -delete
fi
exit 0
