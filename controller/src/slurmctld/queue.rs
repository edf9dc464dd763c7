//! Reads Slurm for the planner.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use oneburst_appliance::clock;
use oneburst_model::{Moment, PoolName};
use oneburst_planner::Queue;
use oneburst_slurm::{JobState, Partition, QueueReader, QueueTracker, Result, Scheduling, Slurm, Unit};

use super::SlurmctldState;
use super::accounting::AccountingReader;
use super::groups::Groups;
use super::site_queue::SiteQueue;
use crate::config::slurm_files::{STATE_DIR, SlurmFiles};

const SETTINGS_MAX_AGE: Duration = Duration::from_secs(10);

pub struct QueueObserver {
    slurm: Slurm,
    reader: QueueReader,
    pub tracker: QueueTracker,
    partitions: Vec<Partition>,
    scheduling: Scheduling,
    /// When the partitions and the scheduling were read.
    settings_read_at: Moment,
    /// Whether a pool's cores have several threads.
    has_threads: bool,
    groups: Groups,
    accounting: AccountingReader,
    preemptible: BTreeMap<String, String>,
    state_dir: PathBuf,
    /// The stamps of the jobs' scripts and of the state, when the last reading began.
    stamps: [Option<Duration>; 2],
    /// The files that `has_threads` and `preemptible` were taken from.
    followed_files: SlurmFiles,
    /// Set on a site's own Slurm.
    site: Option<SiteQueue>,
}

impl QueueObserver {
    pub fn new(slurmctld: &SlurmctldState) -> Self {
        let mut observer = Self::for_slurm(slurmctld.slurm.clone(), STATE_DIR);
        observer.follow(slurmctld);
        observer
    }

    /// `state_dir` is slurmctld's `StateSaveLocation`.
    pub fn for_slurm(slurm: Slurm, state_dir: impl Into<PathBuf>) -> Self {
        Self {
            slurm,
            reader: QueueReader::default(),
            tracker: QueueTracker::default(),
            partitions: Vec::new(),
            scheduling: Scheduling::default(),
            settings_read_at: Moment::default(),
            has_threads: false,
            groups: Groups::default(),
            accounting: AccountingReader::default(),
            preemptible: BTreeMap::new(),
            state_dir: state_dir.into(),
            stamps: [None; 2],
            followed_files: SlurmFiles::default(),
            site: None,
        }
    }

    /// Takes up what has changed about slurmctld. It is cheap when nothing has.
    pub fn follow(&mut self, slurmctld: &SlurmctldState) {
        self.slurm.clone_from(&slurmctld.slurm);
        if let Some(state_dir) = &slurmctld.state_dir {
            self.state_dir.clone_from(state_dir);
        }
        if let Some(files) = &slurmctld.served_files {
            self.follow_files(files);
        } else {
            self.follow_site(slurmctld.pools.clone().unwrap_or_default());
        }
    }

    /// `pools` are those that a site's own Slurm is configured with.
    pub fn follow_site(&mut self, pools: BTreeSet<PoolName>) {
        self.site.get_or_insert_default().pools = pools;
        // The site's nodes may have threads.
        self.has_threads = true;
    }

    /// `files` are those that a managed slurmctld runs with.
    pub fn follow_files(&mut self, files: &SlurmFiles) {
        if self.followed_files != *files {
            self.followed_files.clone_from(files);
            self.has_threads = files.shapes().values().any(|learned| learned.shape.threads_per_core > 1);
            self.tracker.forget();
            self.preemptible = files.preempt_modes();
            self.settings_read_at = Moment::default();
        }
    }

    /// On a site's own Slurm, the partitions that VMs join.
    pub fn partitions_with_vms(&self) -> Option<&BTreeSet<String>> {
        Some(&self.site.as_ref()?.with_vms)
    }

    pub fn preemptible(&self) -> &BTreeMap<String, String> {
        &self.preemptible
    }

    pub async fn read(&mut self) -> Result<Queue> {
        self.stamps = [self.scripts_stamp(), stamp_of(&self.state_dir)];
        let read_at = clock::steady();
        let rounds_up = |partition: &Partition| partition.exclusive || partition.selection.is_some();
        let rounds_cpus_up =
            self.has_threads || self.scheduling.selection.unit == Unit::Socket || self.partitions.iter().any(rounds_up);
        self.reader.expect_rounding(rounds_cpus_up);
        // In this order: a job that started before its node was drained is then sure to be seen.
        let Queue { nodes, site_nodes, jobs, reservations, partitions, .. } = match &mut self.site {
            Some(site) => site.read(&self.slurm, &mut self.reader).await?,
            None => Queue {
                nodes: self.slurm.nodes().await?,
                jobs: self.reader.complete(&self.slurm, self.tracker.read(&self.slurm).await?, |_| true).await?,
                reservations: self.slurm.reservations().await?,
                ..Queue::default()
            },
        };
        if self.site.is_some() {
            self.partitions = partitions;
        }

        let pending = || jobs.iter().filter(|job| job.state == JobState::Pending).map(|job| &job.request);
        let is_new = |name: &String| self.partitions.iter().all(|partition| partition.name != *name);
        let is_unread = self.settings_read_at == Moment::default();
        let are_old = read_at.since(self.settings_read_at) > SETTINGS_MAX_AGE;
        if is_unread || pending().any(|request| are_old || request.partitions.iter().any(is_new)) {
            (self.partitions, self.scheduling) = tokio::try_join!(self.slurm.partitions(), self.slurm.scheduling())?;
            self.settings_read_at = read_at;
        } else if !self.preemptible.is_empty() {
            // The planner switches their `PreemptMode`, and a reconfigure switches it back.
            self.partitions = self.slurm.partitions().await?;
        }
        let wants_licences = pending().any(|request| !request.licences.is_empty());
        let licences = if wants_licences { self.slurm.licences().await? } else { Vec::new() };
        // After the jobs: one that has started meanwhile then counts twice, where the other order would boot a VM for it.
        let waiting: Vec<_> = pending().map(|request| &**request).collect();
        let accounting_limits = self.accounting.read(&self.slurm, &waiting, &self.partitions, &self.scheduling).await?;
        let restricted: Vec<_> = self
            .partitions
            .iter()
            .filter(|partition| !partition.access.groups.is_empty())
            .map(|partition| &partition.name)
            .collect();
        let to_admit = pending().filter(|request| request.partitions.iter().any(|name| restricted.contains(&name)));
        let groups = self.groups.of(&to_admit.map(|request| request.owner.uid).collect()).await;
        let partitions = self.partitions.clone();
        let scheduling = self.scheduling.clone();
        Ok(Queue {
            read_at,
            nodes,
            site_nodes,
            jobs,
            reservations,
            partitions,
            licences,
            scheduling,
            groups,
            accounting_limits,
        })
    }

    /// A hint, for the cost of a few system calls, that a batch job has come or gone.
    pub fn may_have_new_jobs(&self) -> bool {
        self.scripts_stamp() != self.stamps[0]
    }

    /// The same for any change, which slurmctld saves within seconds.
    pub fn may_have_changed(&self) -> bool {
        stamp_of(&self.state_dir) != self.stamps[1] || self.may_have_new_jobs()
    }

    /// slurmctld stores a job's script in one of ten folders as it accepts it. The sum of their times changes with any of
    /// them, also after the clock has been set back.
    fn scripts_stamp(&self) -> Option<Duration> {
        let stamps = (0..10).filter_map(|digit| stamp_of(&self.state_dir.join(format!("hash.{digit}"))));
        stamps.reduce(Duration::saturating_add)
    }
}

fn stamp_of(folder: &Path) -> Option<Duration> {
    folder.metadata().ok()?.modified().ok()?.duration_since(UNIX_EPOCH).ok()
}
