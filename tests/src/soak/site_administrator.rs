//! What a site's administrator does for the site's own nodes after slurmctld has crashed, and oneburst must not.

use crate::Lab;

/// The lines between which slurmctld's log shows the administrator's work.
pub const BEGINS: &str = "the site's administrator begins";
pub const ENDS: &str = "the site's administrator ends";

/// A job that slurmctld has launched twice drains its node, and is held. One whose launch or end was lost seems to run
/// on until the node registers, which a resume has it do. A reconfigure would not help: slurmctld misses no job that it has
/// only just loaded.
pub fn tidy_up(lab: &Lab) {
    let script = format!(
        r#"log=/var/log/oneburst/slurmctld.log
        echo "{BEGINS}" >>$log
        for node in $(sinfo -hN -p batch -o '%N %E' | grep -E '^site.*(Duplicate jobid|batch job complete)' | cut -d' ' -f1); do
            scontrol update nodename=$node state=resume
        done
        for job in $(squeue -hr -t pending -o '%i %r' | grep 'requeued held' | cut -d' ' -f1); do
            grep -E "(Allocate|Started) JobId=$job[ (]" $log | tail -n 1 | grep -qE '(=| on )site[][0-9,-]+( |$)' &&
                scontrol release $job
        done
        for nodes in $(squeue -h -t running -o '%M %N' | grep -vE '^0:[01]' | grep -o 'site.*' | sort -u); do
            scontrol update nodename=$nodes state=drain reason=check; scontrol update nodename=$nodes state=resume
        done
        sleep 0.2
        echo "{ENDS}" >>$log"#
    );
    lab.attempt(&["exec", "controller", "--", "timeout", "60", "sh", "-c", &script]);
}
