//! Watches the cluster take up a setup: first the services and slurmctld, and then one worker.
//!
//! slurmd restarts to take a configuration, and goes on as it was if that fails. So the time at which it started tells
//! whether it has taken one.

use std::collections::BTreeMap;
use std::task::Poll;
use std::time::Duration;

use oneburst_appliance::LOG_DIR;
use oneburst_model::{Moment, Now};
use oneburst_slurm::{Node, NodeName};

use crate::config::slurm_files::SlurmFiles;

/// The first start of a database is slow.
const SERVICES_TIMEOUT: Duration = Duration::from_secs(200);
const WORKER_TIMEOUT: Duration = Duration::from_secs(30);
/// A worker that can take a configuration has done so by then. One that leaves sooner says nothing against it.
const USUAL_WORKER_TIME: Duration = Duration::from_secs(5);
/// How long the slurmds take to restart after a reconfigure.
const SLURMD_RESTART_TIME: Duration = Duration::from_secs(1);

/// What one turn of the loop has seen of Slurm.
pub struct SlurmProgress<'a> {
    pub now: Now,
    /// The nodes, read after `last_attempt` ended, or why they could not be read.
    pub nodes: Result<&'a [Node], &'a str>,
    /// The files that slurmctld serves. `None` on a site's own Slurm, which takes a change when that is safe.
    pub served_files: Option<&'a SlurmFiles>,
    pub status: oneburst_planner::Slurmctld,
    /// What came of the last attempt to have slurmctld run with the wanted setup. `None` until one has ended.
    pub last_attempt: Option<&'a Result<(), String>>,
    /// Whether an attempt is under way.
    pub is_busy: bool,
}

impl SlurmProgress<'_> {
    /// The workers that are there to stay.
    fn workers(&self) -> impl Iterator<Item = &Node> {
        self.nodes.into_iter().flatten().filter(|node| node.tag().is_some() && node.mark().is_none())
    }

    /// Whether a slurmd that restarts from now on can only have done so for a switch that begins now.
    pub fn is_settled(&self) -> bool {
        if self.served_files.is_none() || self.workers().all(|node| node.state.down) {
            return true;
        }
        // A slurmctld that has just started has heard from no worker, and slurmd's start is in whole seconds.
        !self.is_busy
            && self.now.steady.since(self.status.loaded_at) > SLURMD_RESTART_TIME
            && self.workers().any(answers)
            && self.workers().all(|node| node.slurmd_started != self.now.wall.secs())
    }
}

fn answers(node: &Node) -> bool {
    node.slurmd_started > 0 && !(node.state.down || node.state.silent || node.state.invalid)
}

/// The worker that was seen to take Slurm's new files, if any had to, or why the switch has failed.
pub type SwitchResult = Result<Option<NodeName>, String>;

pub struct Switch {
    /// The workers that answered when the switch began, each with the start of its slurmd.
    witnesses: BTreeMap<NodeName, u64>,
    files_before: Option<SlurmFiles>,
    phase: Phase,
    phase_began_at: Moment,
}

enum Phase {
    /// The services start, and slurmctld is given its files.
    AwaitingSlurmctld,
    /// slurmctld has taken its files. `recovered_at` changes if it ends and has to be started again.
    AwaitingWorker { recovered_at: Option<Moment> },
}

impl Switch {
    pub fn begin(slurm: &SlurmProgress) -> Self {
        let answering = slurm.workers().filter(|node| answers(node));
        Self {
            witnesses: answering.map(|node| (node.name.clone(), node.slurmd_started)).collect(),
            files_before: slurm.served_files.cloned(),
            phase: Phase::AwaitingSlurmctld,
            phase_began_at: slurm.now.steady,
        }
    }

    /// Whether the next step waits for a reading of Slurm, of which nothing else gives notice.
    pub fn awaits_a_reading(&self) -> bool {
        matches!(self.phase, Phase::AwaitingWorker { .. })
    }

    pub fn step(&mut self, slurm: &SlurmProgress) -> Poll<SwitchResult> {
        let waited = slurm.now.steady.since(self.phase_began_at);
        match self.phase {
            Phase::AwaitingSlurmctld => self.check_slurmctld(slurm, waited),
            Phase::AwaitingWorker { recovered_at } if recovered_at != slurm.status.recovered_at => {
                Poll::Ready(Err(format!("slurmctld has ended; see {LOG_DIR}/slurmctld.log")))
            }
            Phase::AwaitingWorker { .. } => self.check_workers(slurm, waited),
        }
    }

    fn check_slurmctld(&mut self, slurm: &SlurmProgress, waited: Duration) -> Poll<SwitchResult> {
        let Some(attempt) = slurm.last_attempt else {
            if waited > SERVICES_TIMEOUT && !slurm.is_busy {
                return Poll::Ready(Err("the directory or the database did not start".to_owned()));
            }
            return Poll::Pending;
        };
        if let Err(error) = attempt {
            return Poll::Ready(Err(error.clone()));
        }
        if slurm.served_files.is_none() {
            return Poll::Ready(Ok(None));
        }
        self.phase = Phase::AwaitingWorker { recovered_at: slurm.status.recovered_at };
        self.phase_began_at = slurm.now.steady;
        self.check_workers(slurm, Duration::ZERO)
    }

    fn check_workers(&self, slurm: &SlurmProgress, waited: Duration) -> Poll<SwitchResult> {
        let nodes = match slurm.nodes {
            Ok(nodes) => nodes,
            // The reading may have met another reconfigure.
            Err(_) if slurm.is_busy && waited < WORKER_TIMEOUT => return Poll::Pending,
            Err(error) => return Poll::Ready(Err(format!("slurmctld does not answer: {error}"))),
        };
        if slurm.served_files == self.files_before.as_ref() {
            return Poll::Ready(Ok(None));
        }
        let has_restarted =
            |node: &&Node| self.witnesses.get(&node.name).is_some_and(|started| *started != node.slurmd_started);
        if let Some(node) = nodes.iter().filter(|node| answers(node)).find(has_restarted) {
            return Poll::Ready(Ok(Some(node.name.clone())));
        }
        let remaining = slurm.workers().find(|node| self.witnesses.contains_key(&node.name));
        match remaining {
            None if waited < USUAL_WORKER_TIME => Poll::Ready(Ok(None)),
            None => Poll::Ready(Err(format!("no worker took it in the {} s before the last left", waited.as_secs()))),
            Some(Node { name, .. }) if waited > WORKER_TIMEOUT => Poll::Ready(Err(format!(
                "no worker took it within {} s; see {LOG_DIR}/slurmd.log on {name}",
                WORKER_TIMEOUT.as_secs()
            ))),
            Some(_) => Poll::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use oneburst_model::Time;
    use oneburst_slurm::Shape;

    use super::*;

    /// A cluster whose switch began at second 100, with one worker.
    struct Cluster {
        switch: Option<Switch>,
        nodes: Vec<Node>,
        files: SlurmFiles,
        attempt: Option<Result<(), String>>,
        recovered_at: Option<Moment>,
    }

    impl Cluster {
        fn switching() -> Self {
            let shape = Shape {
                sockets: 1,
                cores_per_socket: 1,
                threads_per_core: 1,
                memory_mib: 1,
                gpus: Default::default(),
                tmp_disk_mib: 0,
            };
            let node = oneburst_simulation::slurm::node("worker-1", "oneburst/9/1/worker".to_owned(), shape, 0);
            let mut cluster = Self {
                switch: None,
                nodes: vec![Node { slurmd_started: 50, ..node }],
                files: SlurmFiles::default(),
                attempt: None,
                recovered_at: None,
            };
            cluster.switch = Some(Switch::begin(&cluster.progress(100)));
            cluster
        }

        /// The same once slurmctld has taken the new files, at second 101.
        fn awaiting_its_worker() -> Self {
            let mut cluster = Self::switching();
            cluster.attempt = Some(Ok(()));
            cluster.files.0.insert("slurm.conf".to_owned(), "new".to_owned());
            assert_eq!(cluster.step(101), Poll::Pending);
            cluster
        }

        fn progress(&self, second: u64) -> SlurmProgress<'_> {
            SlurmProgress {
                now: Now { wall: Time::from_secs(second), steady: Moment(second * 1000) },
                nodes: Ok(&self.nodes),
                served_files: Some(&self.files),
                status: oneburst_planner::Slurmctld {
                    recovered_at: self.recovered_at,
                    loaded_at: Moment(0),
                    batch_start_timeout: Duration::ZERO,
                },
                last_attempt: self.attempt.as_ref(),
                is_busy: false,
            }
        }

        fn step(&mut self, second: u64) -> Poll<SwitchResult> {
            let mut switch = self.switch.take().unwrap();
            let result = switch.step(&self.progress(second));
            self.switch = Some(switch);
            result
        }

        #[track_caller]
        fn fails(&mut self, second: u64, cause: &str) {
            let result = self.step(second);
            assert!(matches!(&result, Poll::Ready(Err(error)) if error.contains(cause)), "{result:?}");
        }
    }

    #[test]
    fn a_switch_fails_if_the_services_never_let_slurmctld_be_configured() {
        let mut cluster = Cluster::switching();
        assert_eq!(cluster.step(300), Poll::Pending);
        cluster.fails(301, "did not start");
    }

    #[test]
    fn a_switch_succeeds_when_a_slurmd_restarts_and_fails_when_none_does() {
        let mut cluster = Cluster::awaiting_its_worker();
        assert_eq!(cluster.step(131), Poll::Pending);
        cluster.fails(132, "no worker took it within 30 s");
        cluster.nodes[0].slurmd_started = 102;
        assert_eq!(cluster.step(132), Poll::Ready(Ok("worker-1".parse().ok())));
    }

    #[test]
    fn a_worker_that_has_not_taken_the_files_does_not_pass_them_by_leaving() {
        let mut cluster = Cluster::awaiting_its_worker();
        cluster.nodes.clear();
        assert_eq!(cluster.step(102), Poll::Ready(Ok(None)), "it may have had no time");
        cluster.fails(120, "no worker took it");
    }

    #[test]
    fn files_that_end_slurmctld_fail_though_it_is_started_again() {
        let mut cluster = Cluster::awaiting_its_worker();
        cluster.recovered_at = Some(Moment(102_000));
        cluster.nodes[0].slurmd_started = 102;
        cluster.fails(103, "slurmctld has ended");
    }
}
