//! What a site's administrator does for the site's own nodes after slurmctld has crashed, and oneburst must not.

use crate::Lab;

/// The lines between which slurmctld's log shows the administrator's work.
pub const BEGINS: &str = "the site's administrator begins";
pub const ENDS: &str = "the site's administrator ends";

/// slurmctld finds a launch that was lost only when the node registers, which a reconfigure has it do. A job that it has
/// launched twice drains the node, and is held.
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
        sleep 0.2
        echo "{ENDS}" >>$log
        scontrol reconfigure"#
    );
    lab.attempt(&["exec", "controller", "--", "timeout", "60", "sh", "-c", &script]);
}
