#!/bin/bash -p
# Written by oneburst. It fails a job whose results would be lost with this VM, and keeps a requeued job's output.
#
# Slurm runs it twice. As a Prolog it knows the job's folder and output files, but could fail the job only by draining
# the node, so it leaves its findings in files. As the TaskProlog it fails each task that a finding applies to, and
# otherwise runs the site's own TaskProlog. With -p, bash reads none of the user's startup files.

site_task_prolog=''
slurm_bin=''

# JOB.always, JOB.if-in-tmp and JOB.if-not-chosen each hold a cause. The epilog removes them.
findings=/run/oneburst-job-checks

# Whether a file at this path, which need not exist, would be on a disk or in the memory of this VM alone.
is_local() {
    local path mount
    path=$(realpath --canonicalize-missing -- "$1")
    [[ ! -c $path ]] || return 1
    until [[ -e ${path:-/} ]]; do
        path=${path%/*}
    done
    mount=$(findmnt --noheadings --raw --output=FSTYPE,TARGET --target="${path:-/}")
    # Of several mounts in one place, the last hides the others.
    case ${mount##*$'\n'} in
        ext[234]\ * | xfs\ * | btrfs\ * | f2fs\ * | zfs\ *) ;;
        *\ / | *\ /tmp | *\ /var/tmp | *\ /dev | *\ /dev/shm | *\ /run) ;;
        *) return 1 ;;
    esac
}

# Root may not be allowed to look into a shared folder, which is no sign that it is missing.
is_missing() {
    [[ ! -d $1 && $(stat --dereference -- "$1" 2>&1) == *'No such file or directory' ]]
}

# For the id of an array, squeue lists each of its tasks.
runs_batch_script() {
    timeout 10 squeue --noheader --all --jobs="$SLURM_JOB_ID" --Format='JobID: ,BatchFlag: ,BatchHost:' |
        grep --quiet --line-regexp --fixed-strings "$SLURM_JOB_ID 1 $SLURMD_NODENAME"
}

record() {
    install -d -m 711 "$findings"
    printf '%s\n' "${2//[[:cntrl:]]/ }" | install -m 400 -o "$SLURM_JOB_UID" /dev/stdin "$findings/$SLURM_JOB_ID.$1"
}

# For a job whose output may not be there to tell the cause. `oneburst why`, `scontrol show job` and `sacct` show it.
tell_slurm() {
    timeout 10 scontrol update "JobId=$SLURM_JOB_ID" "AdminComment=oneburst: ${1:0:900}"
}

# keep_output.sh

check_job() {
    local folder=$SLURM_JOB_WORK_DIR output=${SLURM_JOB_STDOUT:-slurm-$SLURM_JOB_ID.out} file cause
    rm -f "$findings/$SLURM_JOB_ID".*
    [[ $output == /* ]] || output=$folder/$output

    # Slurm makes the folders above an output file, and otherwise starts the job in /tmp.
    if is_missing "$folder"; then
        cause="the job's folder $folder does not exist on $SLURMD_NODENAME. Submit it from a shared folder, such as \
one in /home, or name one with --chdir"
        record if-in-tmp "$cause"
        if { [[ $output != "$folder"/* ]] || is_local "$folder"; } && runs_batch_script; then
            record always "$cause"
            tell_slurm "$cause"
            return
        fi
    fi

    for file in "$output" ${SLURM_JOB_STDERR:+"$SLURM_JOB_STDERR"}; do
        [[ $file == /* ]] || file=$folder/$file
        if [[ $file != /dev/null ]] && is_local "$file"; then
            runs_batch_script || return
            cause="the job's output $file would be on the own disk of $SLURMD_NODENAME, and be lost with that VM. \
Submit it from a shared folder, such as one in /home, or use --output=/dev/null"
            record always "$cause"
            tell_slurm "$cause"
            return
        fi
    done

    if [[ $output != /dev/null && $output != "$folder"/* ]] && is_local "$folder" && runs_batch_script; then
        record if-not-chosen "what the job writes in its folder $folder would be on the own disk of \
$SLURMD_NODENAME, and be lost with that VM. Submit it from a shared folder, such as one in /home, and name any other \
with --chdir"
    fi
}

fail_task_for() {
    local cause
    if [[ -e $findings/$SLURM_JOB_ID.$1 ]]; then
        read -r cause <"$findings/$SLURM_JOB_ID.$1"
        echo "print oneburst: $cause"
        exit 1
    fi
}

if [[ $SLURM_SCRIPT_CONTEXT != prolog_task ]]; then
    export PATH=${slurm_bin:+$slurm_bin:}/usr/local/bin:/usr/bin:/bin LC_ALL=C
    keep_earlier_output
    check_job
    exit 0
fi

fail_task_for always
if [[ $PWD == /tmp ]]; then
    fail_task_for if-in-tmp
elif [[ -z ${SLURM_STEP_ID-} && $PWD == "${SLURM_SUBMIT_DIR-}" ]]; then
    fail_task_for if-not-chosen
fi
[[ -z $site_task_prolog ]] || exec "$site_task_prolog"
