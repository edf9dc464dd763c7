//! A worker that has nothing to do starts no process, asks neither Slurm nor OneGate, and sends only heartbeats.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};

use crate::fixed;

/// Twelve seconds' worth, which is twice the longest of the agent's timers.
const HEARTBEATS: u64 = 24;
/// A WebSocket ping or pong with its eight bytes, in one TLS record.
const HEARTBEAT_BYTES: u64 = 36;

/// Counters of one worker. They are read by a process that is no child of its agent.
#[derive(Debug)]
struct Counters {
    /// The page faults of the agent's children that have ended. Every process has some.
    child_faults: u64,
    segments_sent: u64,
    bytes_sent: u64,
    onegate_requests: usize,
}

fn counters(lab: &Lab, vm: u32) -> Counters {
    let stat = lab.on(vm, "cat /proc/$(pgrep -f '^[a-z/]*oneburst-worker run')/stat");
    let connections = lab.on(vm, "ss -HOtni state established dport = :6815");
    assert_eq!(connections.lines().count(), 1, "{connections}");
    let counter = |name: &str| {
        connections.split_whitespace().find_map(|field| field.strip_prefix(name)).map_or(0, |n| n.parse().unwrap())
    };
    Counters {
        child_faults: stat.split(' ').nth(10).unwrap().parse().unwrap(),
        segments_sent: counter("data_segs_out:") - counter("retrans:0/"),
        bytes_sent: counter("bytes_sent:") - counter("bytes_retrans:"),
        onegate_requests: lab.requests().iter().filter(|request| request["vm"] == vm).count(),
    }
}

#[test]
fn a_worker_with_a_job_a_gpu_sssd_and_a_firewall_forks_nothing_and_sends_only_heartbeats() {
    let lab = Lab::up(&(fixed(1) + "gpus = 1\n[inputs]\nONEAPP_LDAP_ENABLE = \"YES\"\n"));
    let job = lab.submit("");
    let vm = lab.vm_of(&job.wait_for_start(1)).id;
    wait_for_words("joined as", || lab.log(vm));
    lab.on(vm, "pgrep -x sssd; nft list table inet oneburst");

    // The job's start is still to be reported, at the agent's next look at its processes.
    let started = counters(&lab, vm).segments_sent;
    wait_until("the job to be reported", || counters(&lab, vm).segments_sent > started + 6);

    let before = counters(&lab, vm);
    let after = wait_for("the heartbeats", || {
        Some(counters(&lab, vm)).filter(|now| now.segments_sent >= before.segments_sent + HEARTBEATS)
    });
    assert!(before.child_faults > 0, "the join has started processes, so the counter must show them");
    assert_eq!(after.child_faults, before.child_faults, "the agent has started a process");
    assert_eq!(after.onegate_requests, before.onegate_requests);
    assert_eq!(after.bytes_sent - before.bytes_sent, (after.segments_sent - before.segments_sent) * HEARTBEAT_BYTES);
    job.completes(1);
}
