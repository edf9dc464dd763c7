//! The limits of associations and QOS on running jobs, from slurmctld's own copy of them.
//!
//! Limits on waiting jobs, such as `MaxSubmitJobs`, are left out: they keep no queued job from starting.

use std::collections::BTreeMap;

use crate::{Owner, Partition};

/// The jobs that a limit counts together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// All those of the QOS, or of the association and the ones below it.
    Group,
    Account,
    User,
    Job,
    /// One job, divided by its number of nodes.
    Node,
}

/// What a limit counts. A TRES is a resource that Slurm tracks, such as `cpu`, `node` or `gres/gpu`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Measure {
    Jobs,
    /// The time limit.
    Minutes,
    Tres,
    /// The same, but the limit is the least that a job must have.
    LeastTres,
    /// A TRES times the time limit.
    TresMinutes,
    /// The time that jobs have run, ended ones too.
    SpentMinutes,
    /// A TRES times that time.
    SpentTresMinutes,
}

/// Each limit by the key that scontrol prints, which sacctmgr takes too.
const KINDS: [(&str, Scope, Measure); 17] = [
    ("GrpJobs", Scope::Group, Measure::Jobs),
    ("GrpWall", Scope::Group, Measure::SpentMinutes),
    ("GrpTRES", Scope::Group, Measure::Tres),
    ("GrpTRESMins", Scope::Group, Measure::SpentTresMinutes),
    ("GrpTRESRunMins", Scope::Group, Measure::TresMinutes),
    ("MaxJobs", Scope::Group, Measure::Jobs),
    ("MaxJobsPA", Scope::Account, Measure::Jobs),
    ("MaxTRESPA", Scope::Account, Measure::Tres),
    ("MaxTRESRunMinsPA", Scope::Account, Measure::TresMinutes),
    ("MaxJobsPU", Scope::User, Measure::Jobs),
    ("MaxTRESPU", Scope::User, Measure::Tres),
    ("MaxTRESRunMinsPU", Scope::User, Measure::TresMinutes),
    ("MaxWallPJ", Scope::Job, Measure::Minutes),
    ("MaxTRESPJ", Scope::Job, Measure::Tres),
    ("MaxTRESMinsPJ", Scope::Job, Measure::TresMinutes),
    ("MinTRESPJ", Scope::Job, Measure::LeastTres),
    ("MaxTRESPN", Scope::Node, Measure::Tres),
];

/// One limit of one association or QOS, on one TRES.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limit {
    pub key: &'static str,
    pub scope: Scope,
    pub measure: Measure,
    /// Empty for a limit on jobs or on time.
    pub tres: String,
    /// Whose limit it is, in words.
    pub holder: String,
    /// For `SpentTresMinutes`: what running jobs will yet spend if they reach their time limits.
    pub committed: u64,
    amount: u64,
    /// By account or uid. A group's usage is under the empty name.
    used: BTreeMap<String, u64>,
}

impl Limit {
    /// Whether it takes the place of a limit that comes after it in Slurm's order.
    fn replaces(&self, later: &Self) -> bool {
        let is_on_own_jobs = later.key == "MaxJobs" && ["MaxJobsPA", "MaxJobsPU"].contains(&self.key);
        is_on_own_jobs || (self.key == later.key && self.tres == later.tres)
    }
}

/// A limit that a job counts against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobLimit<'a> {
    pub limit: &'a Limit,
    /// The account or uid that the job is counted under, where the limit is for each of them.
    pub subject: String,
    pub amount: u64,
    pub used: u64,
    /// False if a QOS replaces it for this job, which then only uses it up for others.
    pub is_in_force: bool,
}

/// The settings of a QOS that only the database tells.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QosOptions {
    /// `OverPartQOS`: its limits come before those of the partition's QOS.
    pub overrides_partition: bool,
    /// `PartitionTimeLimit`, `PartitionMinNodes` and `PartitionMaxNodes` free its jobs from those limits.
    pub waives_max_time: bool,
    pub waives_min_nodes: bool,
    pub waives_max_nodes: bool,
    /// Multiplies the minutes that its jobs are charged.
    pub usage_factor: f64,
    /// `UsageFactorSafe`: that factor also holds when a job is checked against a limit.
    pub checks_with_usage_factor: bool,
    /// Multiplies the `GrpTRES` and `MaxTRES` of associations.
    pub limit_factor: Option<f64>,
}

impl Default for QosOptions {
    fn default() -> Self {
        Self {
            overrides_partition: false,
            waives_max_time: false,
            waives_min_nodes: false,
            waives_max_nodes: false,
            usage_factor: 1.0,
            checks_with_usage_factor: false,
            limit_factor: None,
        }
    }
}

impl QosOptions {
    /// Reads rows of `Name|Flags|UsageFactor|LimitFactor`, as sacctmgr prints them.
    pub fn parse_all(rows: &str) -> BTreeMap<String, Self> {
        let read = |row: &str| {
            let columns: Vec<_> = row.split('|').collect();
            let [name, flags, usage_factor, limit_factor] = columns[..] else { return None };
            let has = |flag: &str| flags.split(',').any(|known| known == flag);
            let options = Self {
                overrides_partition: has("OverPartQOS"),
                waives_max_time: has("PartitionTimeLimit"),
                waives_min_nodes: has("PartitionMinNodes"),
                waives_max_nodes: has("PartitionMaxNodes"),
                usage_factor: usage_factor.parse().unwrap_or(1.0),
                checks_with_usage_factor: has("UsageFactorSafe"),
                limit_factor: limit_factor.parse().ok().filter(|factor| *factor > 0.0),
            };
            Some((name.to_owned(), options))
        };
        rows.lines().filter_map(read).collect()
    }
}

/// Associations and QOS, with their limits and what is in use.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct AccountingLimits {
    /// The accounts above each account, the nearest first.
    parents: BTreeMap<String, Vec<String>>,
    limits: BTreeMap<Holder, Vec<Limit>>,
    pub qos_options: BTreeMap<String, QosOptions>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Holder {
    Qos(String),
    Account(String),
    /// The partition is empty unless the association is for one alone.
    User {
        uid: u32,
        account: String,
        partition: String,
    },
}

impl AccountingLimits {
    /// Reads the output of `scontrol show assoc_mgr flags=assoc,qos`.
    pub fn parse(text: &str) -> Self {
        let mut all = Self::default();
        let mut holder = None;
        let mut subject = "";
        for line in text.lines().map(str::trim).filter(|line| !line.starts_with("Comment=")) {
            if line.starts_with("ClusterName=") || line.starts_with("QOS=") {
                holder = Holder::of_heading(line);
                all.limits.extend(holder.clone().map(|holder| (holder, Vec::new())));
            } else if !line.contains('=') {
                // In a QOS, such a line names the account or the user whose usage follows.
                subject = in_brackets(line).unwrap_or(line);
            }
            let Some(holder) = &holder else { continue };
            if let (Holder::Account(account), Some(lineage)) = (holder, field(line, "Lineage=")) {
                let names = lineage.rsplit('/').filter(|name| !name.is_empty()).chain(["root"]);
                all.parents.insert(account.clone(), names.skip(1).map(str::to_owned).collect());
            }
            if let Some(limits) = all.limits.get_mut(holder) {
                for (key, value) in line.split(' ').filter_map(|word| word.split_once('=')) {
                    read_limit(limits, holder, key, value, subject);
                }
            }
        }
        all
    }

    pub fn all(&self) -> impl Iterator<Item = &Limit> {
        self.limits.values().flatten()
    }

    /// The account itself, and then those above it.
    pub fn lineage<'a>(&'a self, account: &'a str) -> impl Iterator<Item = &'a str> {
        std::iter::once(account).chain(self.parents.get(account).into_iter().flatten().map(String::as_str))
    }

    pub fn options_of(&self, qos: &str) -> QosOptions {
        self.qos_options.get(qos).copied().unwrap_or_default()
    }

    /// The limits that a job counts against if it runs in `partition` under `qos`.
    ///
    /// The partition's QOS comes first, then the job's, then its association and the accounts above that. A limit that
    /// a QOS sets replaces the same limit further on, even a tighter one.
    pub fn of_job(&self, owner: &Owner, qos: &str, partition: &Partition) -> Vec<JobLimit<'_>> {
        let mut names: Vec<&str> = partition.qos.as_deref().into_iter().chain([qos]).collect();
        names.dedup();
        if self.options_of(qos).overrides_partition {
            names.reverse();
        }
        let for_the_job = |limit| JobLimit::new(limit, owner);
        let mut found: Vec<JobLimit> = Vec::new();
        let of_qos = names.iter().filter_map(|name| self.limits.get(&Holder::Qos((*name).to_owned())));
        for limit in of_qos.flatten() {
            let is_in_force = !found.iter().any(|earlier| earlier.limit.replaces(limit));
            found.push(JobLimit { is_in_force, ..for_the_job(limit) });
        }

        let from_qos = found.len();
        let factor = names.iter().find_map(|name| self.options_of(name).limit_factor);
        let user = |partition: &str| {
            let (account, partition) = (owner.account.clone(), partition.to_owned());
            self.limits.get(&Holder::User { uid: owner.uid, account, partition })
        };
        let accounts =
            self.lineage(&owner.account).filter_map(|name| self.limits.get(&Holder::Account(name.to_owned())));
        for limit in user(&partition.name).or_else(|| user("")).into_iter().chain(accounts).flatten() {
            let is_in_force = !found[..from_qos].iter().any(|earlier| earlier.limit.replaces(limit));
            let amount = match factor {
                Some(factor) if ["GrpTRES", "MaxTRESPJ"].contains(&limit.key) => (limit.amount as f64 * factor) as u64,
                _ => limit.amount,
            };
            found.push(JobLimit { amount, is_in_force, ..for_the_job(limit) });
        }
        found
    }
}

impl<'a> JobLimit<'a> {
    fn new(limit: &'a Limit, owner: &Owner) -> Self {
        let subject = match limit.scope {
            Scope::Account => owner.account.clone(),
            Scope::User => owner.uid.to_string(),
            Scope::Group | Scope::Job | Scope::Node => String::new(),
        };
        let used = limit.used.get(&subject).copied().unwrap_or(0);
        Self { limit, subject, amount: limit.amount, used, is_in_force: true }
    }

    /// As in `GrpTRES=cpu=10 of account physics`.
    pub fn in_words(&self) -> String {
        let Limit { key, tres, holder, .. } = self.limit;
        let separator = if tres.is_empty() { "" } else { "=" };
        format!("{key}={tres}{separator}{} of {holder}", self.amount)
    }
}

impl Holder {
    /// From `QOS=normal(1)`, or from `ClusterName=one Account=users UserName=ada(10001) Partition= …`.
    fn of_heading(line: &str) -> Option<Self> {
        if let Some(qos) = line.strip_prefix("QOS=") {
            return Some(Self::Qos(before_brackets(qos).to_owned()));
        }
        let account = field(line, "Account=")?.to_owned();
        Some(match field(line, "UserName=")? {
            "" => Self::Account(account),
            user => {
                let partition = field(line, "Partition=")?.to_owned();
                Self::User { uid: in_brackets(user)?.parse().ok()?, account, partition }
            }
        })
    }

    fn in_words(&self) -> String {
        match self {
            Self::Qos(name) => format!("QOS {name}"),
            Self::Account(name) => format!("account {name}"),
            Self::User { account, .. } => format!("its user in account {account}"),
        }
    }
}

/// Takes in a pair such as `MaxJobs=3(1)` or `GrpTRES=cpu=10(4),mem=N(0)`, where the usage is in brackets.
fn read_limit(limits: &mut Vec<Limit>, holder: &Holder, key: &str, value: &str, subject: &str) {
    let Some((key, scope, measure)) = KINDS.into_iter().find(|(known, ..)| *known == key) else { return };
    // An account's `Max` limits are only what its users inherit, and show again in their own records.
    if matches!(holder, Holder::Account(_)) && !key.starts_with("Grp") {
        return;
    }
    let subject = if matches!(scope, Scope::Account | Scope::User) { subject } else { "" };
    for item in value.split(',') {
        let (tres, amount) = item.rsplit_once('=').unwrap_or(("", item));
        let used = in_brackets(amount).and_then(|used| used.parse::<f64>().ok()).unwrap_or(0.0) as u64;
        let place_of = |limits: &[Limit], key: &str| limits.iter().position(|it| it.key == key && it.tres == tres);
        if let Some(place) = place_of(limits, "GrpTRESMins").filter(|_| key == "GrpTRESRunMins") {
            limits[place].committed = used;
        }
        let Ok(amount) = before_brackets(amount).parse() else { continue };
        let place = place_of(limits, key).unwrap_or_else(|| {
            let (tres, holder) = (tres.to_owned(), holder.in_words());
            limits.push(Limit { key, scope, measure, tres, holder, committed: 0, amount, used: BTreeMap::new() });
            limits.len() - 1
        });
        limits[place].used.insert(subject.to_owned(), used);
    }
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key))
}

/// The `4` of `4(0)`.
fn before_brackets(value: &str) -> &str {
    value.split('(').next().unwrap_or_default()
}

/// The `0` of `4(0)`.
fn in_brackets(value: &str) -> Option<&str> {
    Some(value.strip_suffix(')')?.rsplit_once('(')?.1)
}
