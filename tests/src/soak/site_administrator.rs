//! What a site's administrator does for the site's own nodes after slurmctld has crashed, and oneburst must not.

use crate::Lab;

/// The lines between which slurmctld's log shows the administrator's work.
pub const BEGINS: &str = "the site's administrator begins";
pub const ENDS: &str = "the site's administrator ends";

/// A job that slurmctld has launched twice drains its node, and is held. One whose launch was lost seems to run on until
/// the node registers, which a reconfigure has it do. That also sets slurmctld's timers back, so it is not done idly.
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
        squeue -h -t running -o '%M %N' | grep -vE '^0:[01]' | grep -q ' site' && scontrol reconfigure"#
    );
    lab.attempt(&["exec", "controller", "--", "timeout", "60", "sh", "-c", &script]);
}
