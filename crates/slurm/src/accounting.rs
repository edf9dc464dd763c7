//! The limits of associations and QOS on running jobs, from slurmctld's own copy of them.

use std::collections::{BTreeMap, BTreeSet};

use crate::Owner;

/// What running jobs have, or the most that they may have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amounts {
    pub jobs: u64,
    pub nodes: u64,
    pub cpus: u64,
    pub gpus: u64,
    pub memory_mib: u64,
}

impl Amounts {
    pub const UNLIMITED: Self =
        Self { jobs: u64::MAX, nodes: u64::MAX, cpus: u64::MAX, gpus: u64::MAX, memory_mib: u64::MAX };

    /// `None` if there is too little of something.
    pub fn less(self, taken: Self) -> Option<Self> {
        Some(Self {
            jobs: self.jobs.checked_sub(taken.jobs)?,
            nodes: self.nodes.checked_sub(taken.nodes)?,
            cpus: self.cpus.checked_sub(taken.cpus)?,
            gpus: self.gpus.checked_sub(taken.gpus)?,
            memory_mib: self.memory_mib.checked_sub(taken.memory_mib)?,
        })
    }

    fn of_resource(&mut self, name: &str) -> Option<&mut u64> {
        match name {
            "node" => Some(&mut self.nodes),
            "cpu" => Some(&mut self.cpus),
            "mem" => Some(&mut self.memory_mib),
            _ => name.starts_with("gres/gpu").then_some(&mut self.gpus),
        }
    }
}

/// The jobs that a limit holds for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Each user, by account and uid.
    Users(BTreeSet<(String, u32)>),
    Qos(String),
}

/// The limits of one association or QOS. Those for each user or account count as if all shared them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountingLimit {
    pub scope: Scope,
    pub together: Amounts,
    pub each_job: Amounts,
    pub max_minutes: Option<u64>,
    /// It also has a limit of another kind, such as on CPU minutes.
    pub has_others: bool,
}

pub type AccountingLimits = Vec<AccountingLimit>;

impl AccountingLimit {
    /// `partition_qos` are the QOS of the job's partitions.
    pub fn holds_for(&self, owner: &Owner, partition_qos: &[&str]) -> bool {
        match &self.scope {
            Scope::Users(users) => users.contains(&(owner.account.clone(), owner.uid)),
            Scope::Qos(name) => owner.qos.split(',').any(|qos| qos == name) || partition_qos.contains(&name.as_str()),
        }
    }

    /// Reads the output of `scontrol show assoc_mgr flags=assoc,qos`, and leaves out what has no limit.
    pub fn parse_all(text: &str) -> Vec<Self> {
        let mut records: Vec<Vec<(&str, &str)>> = Vec::new();
        for (key, value) in text.split_whitespace().filter_map(|word| word.split_once('=')) {
            match records.last_mut() {
                Some(record) if !["ClusterName", "QOS"].contains(&key) => record.push((key, value)),
                _ => records.push(vec![(key, value)]),
            }
        }
        let users: BTreeMap<_, _> =
            records.iter().filter_map(|it| Some((field(it, "Lineage")?, user_of(it)?))).collect();
        let limit = |record: &Vec<(&str, &str)>| {
            let mut limit = Self::of_record(record)?;
            if let Some(lineage) = field(record, "Lineage") {
                let below = users.range(lineage..).take_while(|(other, _)| other.starts_with(lineage));
                limit.scope = Scope::Users(below.map(|(_, user)| user.clone()).collect());
            }
            Some(limit)
        };
        records.iter().filter_map(limit).collect()
    }

    fn of_record(record: &[(&str, &str)]) -> Option<Self> {
        let none = Self {
            scope: Scope::Qos(before_usage(field(record, "QOS").unwrap_or_default()).to_owned()),
            together: Amounts::UNLIMITED,
            each_job: Amounts::UNLIMITED,
            max_minutes: None,
            has_others: false,
        };
        let mut limit = none.clone();
        // An account's `Max` limits are only what its users inherit, and show again in their own records.
        let is_account = field(record, "UserName") == Some("");
        let holds =
            |key: &str| key.starts_with("Grp") || (!is_account && (key.starts_with("Max") || key == "MinTRESPJ"));
        let is_for_waiting_jobs = |key: &str| key.contains("Accrue") || key.contains("Submit");
        for (key, value) in record.iter().filter(|(key, _)| holds(key) && !is_for_waiting_jobs(key)) {
            for item in value.split(',') {
                let (resource, amount) = item.split_once('=').unwrap_or(("", item));
                before_usage(amount).parse().into_iter().for_each(|amount| limit.tighten(key, resource, amount));
            }
        }
        (limit != none).then_some(limit)
    }

    fn tighten(&mut self, key: &str, resource: &str, amount: u64) {
        let known = match key {
            "GrpJobs" | "MaxJobs" | "MaxJobsPU" | "MaxJobsPA" => Some(&mut self.together.jobs),
            "GrpTRES" | "MaxTRESPU" | "MaxTRESPA" => self.together.of_resource(resource),
            "MaxTRESPJ" | "MaxTRESPN" => self.each_job.of_resource(resource),
            "MaxWallPJ" => Some(self.max_minutes.get_or_insert(amount)),
            _ => None,
        };
        match known {
            Some(known) => *known = amount.min(*known),
            None => self.has_others = true,
        }
    }
}

fn field<'a>(record: &[(&str, &'a str)], key: &str) -> Option<&'a str> {
    record.iter().find(|(known, _)| *known == key).map(|(_, value)| *value)
}

/// From `UserName=ada(10001)`.
fn user_of(record: &[(&str, &str)]) -> Option<(String, u32)> {
    let (_, uid) = field(record, "UserName")?.strip_suffix(')')?.rsplit_once('(')?;
    Some((field(record, "Account")?.to_owned(), uid.parse().ok()?))
}

/// The `4` of `4(0)`.
fn before_usage(value: &str) -> &str {
    value.split('(').next().unwrap_or_default()
}
