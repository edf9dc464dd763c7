//! Holds jobs to the limits of their associations and QOS, as Slurm will once they have nodes.
//!
//! Slurm's own reason for a job cannot be used for that. It shows most limits only while a node is free, for one of the
//! job's partitions, and not at all for the jobs that those ahead of them are about to push over a limit.
//! `make test-differential` holds these rules to real Slurm.

use std::collections::{HashMap, HashSet};

use oneburst_slurm::{Job, JobLimit, JobState, Limit, Measure, Resources, Scope};

use super::fit::Fit;
use super::node_group::{Pick, Place};
use super::supply::Supply;
use super::wait::Refusal;
use crate::snapshot::Queue;
use crate::view::View;

/// Slurm stops counting a job when it ends, and frees its nodes only after the epilog. For up to this many seconds the
/// job is counted on, or the next one would get a new VM in place of those nodes.
const LONGEST_EPILOG: u64 = 60;

/// What one run of a job would be charged, in one partition and under one QOS.
pub(super) struct Claim<'a> {
    fit: Fit<'a>,
    resources: Resources,
    nodes: u64,
    /// Its nodes, where they are known.
    places: Vec<Place>,
    /// Whether it has been packed. Otherwise it may get more than `resources` and `nodes`.
    is_exact: bool,
}

impl<'a> Claim<'a> {
    /// The least that the job gets on any nodes.
    pub fn at_least(fit: Fit<'a>) -> Self {
        let (request, asked) = (fit.request, &fit.request.gpus);
        let by_node = asked.per_node.saturating_mul(request.min_nodes);
        let gpus = by_node.max(asked.per_task.saturating_mul(request.tasks)).max(asked.per_job);
        let resources = Resources { cpus: request.tasks.saturating_mul(request.cpus_per_task), memory_mib: 0, gpus };
        Self { fit, resources, nodes: request.min_nodes.into(), places: Vec::new(), is_exact: false }
    }

    /// `are_present` says that the picks are of today's supply, whose nodes other jobs may have too.
    pub fn of_picks(fit: Fit<'a>, picks: &[Pick], are_present: bool) -> Self {
        // The nodes that a job names are not packed.
        if !fit.request.required_nodes.is_empty() {
            return Self::at_least(fit);
        }
        Self {
            fit,
            resources: picks.iter().fold(Resources::default(), |sum, pick| sum.plus(pick.charge)),
            nodes: picks.len() as u64,
            places: if are_present { picks.iter().map(|pick| (pick.group, pick.place)).collect() } else { Vec::new() },
            is_exact: true,
        }
    }

    fn limits(&self, queue: &'a Queue) -> Vec<JobLimit<'a>> {
        queue.accounting_limits.of_job(&self.fit.request.owner, self.fit.qos, self.fit.partition)
    }

    fn tres(&self, name: &str, queue: &Queue) -> u64 {
        let request = self.fit.request;
        let is_its_gpu = |kind: &str| request.gpus.kind.as_ref().is_some_and(|own| own.as_str() == kind);
        match name {
            "cpu" => self.resources.cpus.into(),
            "mem" => self.resources.memory_mib,
            "node" => self.nodes,
            "gres/gpu" => self.resources.gpus.into(),
            "billing" => self.billing(queue),
            _ if name.strip_prefix("gres/gpu:").is_some_and(is_its_gpu) => self.resources.gpus.into(),
            _ if request.any_licence => 0,
            _ => {
                let named = request.licences.iter().filter(|(own, _)| name.strip_prefix("license/") == Some(own));
                named.map(|(_, count)| u64::from(*count)).sum()
            }
        }
    }

    /// The sum by the partition's `TRESBillingWeights`, or without any the number of CPUs.
    fn billing(&self, queue: &Queue) -> u64 {
        let weights = self.fit.partition.billing_weights();
        if weights.is_empty() {
            return self.resources.cpus.into();
        }
        let (mut largest, mut sum) = (0.0_f64, 0.0);
        for (name, weight) in weights.iter().filter(|(name, _)| name != "billing") {
            let price = self.tres(name, queue) as f64 * weight;
            if queue.scheduling.bills_largest_tres && !name.starts_with("license/") {
                largest = largest.max(price);
            } else {
                sum += price;
            }
        }
        (largest + sum) as u64
    }

    /// How much of a limit the job takes, with its minutes multiplied by `factor`.
    fn amount(&self, limit: &Limit, factor: f64, queue: &Queue) -> u64 {
        let request = self.fit.request;
        let scaled = |minutes: u64| (minutes as f64 * factor) as u64;
        let tres = || self.tres(&limit.tres, queue);
        match limit.measure {
            Measure::Jobs => 1,
            // Slurm gives a job that has no time limit one that these allow.
            Measure::Minutes | Measure::SpentMinutes => scaled(request.minutes.unwrap_or(1)),
            Measure::Tres if limit.scope == Scope::Node && !self.is_exact => 0,
            Measure::Tres if limit.scope == Scope::Node => tres() / self.nodes.max(1),
            Measure::Tres | Measure::LeastTres => tres(),
            // Backfill starts a job with as little as its `--time-min`. One with no time limit exceeds any of these.
            Measure::TresMinutes | Measure::SpentTresMinutes => {
                tres().saturating_mul(scaled(request.least_minutes().unwrap_or(u32::MAX.into())))
            }
        }
    }

    /// What Slurm compares with a limit.
    fn asked(&self, limit: &Limit, queue: &Queue) -> u64 {
        let options = self.fit.qos_options;
        self.amount(limit, if options.checks_with_usage_factor { options.usage_factor } else { 1.0 }, queue)
    }

    /// Whether the job is outside the limit whatever other jobs do.
    fn is_outside(&self, JobLimit { limit, amount, .. }: &JobLimit, queue: &Queue) -> bool {
        match limit.measure {
            Measure::LeastTres => self.is_exact && self.asked(limit, queue) < *amount,
            Measure::SpentMinutes | Measure::SpentTresMinutes if !queue.scheduling.starts_only_safe_jobs => false,
            _ => self.asked(limit, queue) > *amount,
        }
    }

    /// How many nodes it has beyond those that are `counted` already.
    fn further_nodes(&self, counted: &HashSet<Place>) -> u64 {
        if self.fit.is_exclusive() {
            self.nodes
        } else {
            self.places.iter().filter(|place| !counted.contains(place)).count() as u64
        }
    }
}

/// Gives the fit the most nodes that its limits allow, or names a limit that the job can never meet.
pub(super) fn within_limits<'a>(queue: &'a Queue, fit: Fit<'a>) -> Result<Fit<'a>, Refusal> {
    if !queue.scheduling.enforces_limits {
        return Ok(fit);
    }
    let claim = Claim::at_least(fit);
    let mut limits = claim.limits(queue);
    limits.retain(|limit| limit.is_in_force);
    if let Some(limit) = limits.iter().find(|limit| claim.is_outside(limit, queue)) {
        return Err(Refusal::OutsideLimit(limit.in_words().into()));
    }
    let on_nodes = limits.iter().filter(|it| counts_nodes(it.limit) && it.limit.scope != Scope::Node);
    Ok(fit.on_at_most(on_nodes.filter_map(|limit| limit.amount.try_into().ok()).min()))
}

/// Such a limit counts a node once, however many of its jobs are there.
fn counts_nodes(limit: &Limit) -> bool {
    limit.measure == Measure::Tres && limit.tres == "node"
}

/// What the jobs that have been packed so far add to the usage that Slurm has counted.
pub(super) struct Usage<'a> {
    queue: &'a Queue,
    has_limits: bool,
    /// By the limit's address, and the account or user that it is counted for.
    tallies: HashMap<(*const Limit, String), Tally>,
}

#[derive(Default)]
struct Tally {
    added: u64,
    /// For a limit on nodes: those that running and packed jobs have.
    places: HashSet<Place>,
}

impl<'a> Usage<'a> {
    pub fn new(view: &View<'a>, supply: &Supply) -> Self {
        let (queue, now) = (view.queue, view.wall.secs());
        let has_limits = queue.scheduling.enforces_limits && queue.accounting_limits.all().next().is_some();
        let mut usage = Self { queue, has_limits, tallies: HashMap::new() };
        if !has_limits {
            return usage;
        }
        let claim_of = |job: &'a Job| {
            let partition = queue.partitions.iter().find(|it| job.request.partitions.contains(&it.name))?;
            let fit = Fit::new(&job.request, partition, &queue.scheduling);
            Some(Claim::at_least(fit.under(&job.request.owner.qos, queue)))
        };
        let has_just_ended = |job: &&Job| {
            job.state == JobState::Passing && job.ends.is_some_and(|end| (end..end + LONGEST_EPILOG).contains(&now))
        };
        for claim in queue.jobs.iter().filter(has_just_ended).filter_map(claim_of) {
            usage.admit(&[claim]);
        }
        if queue.accounting_limits.all().any(counts_nodes) {
            let places: HashMap<_, _> = supply.places_by_node().collect();
            for job in queue.jobs.iter().filter(|job| job.state == JobState::Running) {
                let limits = claim_of(job).map(|claim| claim.limits(queue)).unwrap_or_default();
                for limit in limits.iter().filter(|it| counts_nodes(it.limit)) {
                    let own = job.nodes.iter().filter_map(|node| places.get(node.as_str()).copied());
                    usage.tallies.entry(key_of(limit)).or_default().places.extend(own);
                }
            }
        }
        usage
    }

    pub fn has_limits(&self) -> bool {
        self.has_limits
    }

    /// The first limit that keeps one of these from starting now.
    pub fn refusal(&self, claims: &[Claim<'a>]) -> Option<Refusal> {
        claims.iter().find_map(|claim| {
            claim.limits(self.queue).iter().filter(|limit| limit.is_in_force).find_map(|limit| {
                if claim.is_outside(limit, self.queue) {
                    Some(Refusal::OutsideLimit(limit.in_words().into()))
                } else {
                    self.is_used_up(limit, claim).then(|| Refusal::LimitUsedUp(limit.in_words().into()))
                }
            })
        })
    }

    fn is_used_up(&self, job_limit: &JobLimit, claim: &Claim) -> bool {
        let JobLimit { limit, amount, used, .. } = *job_limit;
        let none = Tally::default();
        let tally = self.tallies.get(&key_of(job_limit)).unwrap_or(&none);
        let asked =
            if counts_nodes(limit) { claim.further_nodes(&tally.places) } else { claim.asked(limit, self.queue) };
        let would_exceed = |besides: u64| used.saturating_add(besides).saturating_add(asked) > amount;
        let is_safe = self.queue.scheduling.starts_only_safe_jobs;
        match limit.measure {
            _ if matches!(limit.scope, Scope::Job | Scope::Node) => false,
            Measure::SpentMinutes => used >= amount || (is_safe && would_exceed(0)),
            _ if asked == 0 => false,
            // A QOS whose jobs are charged nothing is not held to the minutes of others.
            Measure::TresMinutes | Measure::SpentTresMinutes if claim.fit.qos_options.usage_factor == 0.0 => false,
            Measure::SpentTresMinutes => {
                used >= amount || (is_safe && would_exceed(limit.committed.saturating_add(tally.added)))
            }
            _ => would_exceed(tally.added),
        }
    }

    pub fn admit(&mut self, claims: &[Claim<'a>]) {
        for claim in claims {
            for job_limit in claim.limits(self.queue) {
                let tally = self.tallies.entry(key_of(&job_limit)).or_default();
                let amount = if counts_nodes(job_limit.limit) {
                    let further = claim.further_nodes(&tally.places);
                    tally.places.extend(&claim.places);
                    further
                } else {
                    claim.amount(job_limit.limit, claim.fit.qos_options.usage_factor, self.queue)
                };
                tally.added = tally.added.saturating_add(amount);
            }
        }
    }
}

fn key_of(job_limit: &JobLimit) -> (*const Limit, String) {
    (std::ptr::from_ref(job_limit.limit), job_limit.subject.clone())
}
