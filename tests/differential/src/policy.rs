//! Draws a cluster's accounts and QOS with their limits, and who may run in each of its partitions.

use fastrand::Rng;

use crate::cluster::pick;

/// `parent` has the first two below it.
pub const ACCOUNTS: [&str; 4] = ["acc1", "acc2", "acc3", "acc4"];
pub const QOS: [&str; 5] = ["q1", "q2", "q3", "q4", "q5"];
const PARENT: &str = "parent";

/// A setting, and its values.
type Choice = (&'static str, &'static [&'static str]);

const AMOUNTS: &[&str] =
    &["cpu=2", "cpu=4", "cpu=8", "node=1", "node=2", "mem=1000", "mem=4000", "gres/gpu=1", "billing=4"];
/// No drawn job comes to just one of these, so the seconds that earlier jobs have run decide nothing.
const TRES_MINUTES: &[&str] = &["cpu=0", "cpu=45", "cpu=135", "node=35"];

const GROUP_LIMITS: [Choice; 5] = [
    ("GrpJobs", &["0", "1", "2"]),
    ("GrpTRES", AMOUNTS),
    ("GrpTRESRunMins", TRES_MINUTES),
    ("GrpTRESMins", TRES_MINUTES),
    ("GrpWall", &["0", "35"]),
];
const JOB_LIMITS: [Choice; 4] = [
    ("MaxWall", &["15", "30"]),
    ("MaxTRESPerJob", AMOUNTS),
    ("MaxTRESPerNode", &["cpu=2", "cpu=4", "mem=1000", "gres/gpu=1"]),
    ("MaxTRESMinsPerJob", TRES_MINUTES),
];
const USER_LIMITS: [Choice; 1] = [("MaxJobs", &["1", "2"])];
const QOS_SETTINGS: [Choice; 10] = [
    ("MaxJobsPerUser", &["0", "1", "2"]),
    ("MaxJobsPerAccount", &["1", "2"]),
    ("MaxTRESPerUser", AMOUNTS),
    ("MaxTRESPerAccount", AMOUNTS),
    ("MaxTRESRunMinsPerUser", TRES_MINUTES),
    ("MaxTRESRunMinsPerAccount", TRES_MINUTES),
    ("MinTRESPerJob", &["cpu=2", "node=2", "gres/gpu=1"]),
    ("Flags", &["OverPartQOS", "PartitionTimeLimit", "PartitionMaxNodes", "PartitionMinNodes"]),
    ("LimitFactor", &["2"]),
    ("UsageFactor", &["2"]),
];

/// What a partition can have without accounting.
const ACCESS: [Choice; 5] = [
    ("AllowGroups", &["root", "researcher"]),
    ("AllocNodes", &["elsewhere", "controller,slurm-one-controller"]),
    ("RootOnly", &["YES"]),
    ("DisableRootJobs", &["YES"]),
    ("ReqResv", &["YES"]),
];
const ACCESS_BY_ACCOUNTING: [Choice; 7] = [
    ("AllowAccounts", &[PARENT, "acc1,acc3"]),
    ("DenyAccounts", &[PARENT, "acc4"]),
    ("AllowQos", &["normal,q1", "q2,q3"]),
    ("DenyQos", &["normal", "q1,q4"]),
    ("QoS", &QOS),
    ("QoS", &QOS),
    ("TRESBillingWeights", &["CPU=2", "CPU=1,Mem=1G"]),
];

pub struct Policy {
    /// The value of `AccountingStorageEnforce`. `None` for a cluster without accounting.
    pub enforcement: Option<&'static str>,
    /// The settings of each QOS, account, user's association and partition, by its kind and its name.
    settings: Vec<(Holder, String, String)>,
}

#[derive(Clone, Copy, PartialEq)]
enum Holder {
    Qos,
    Account,
    /// The associations of the users in the account of that name.
    Users,
    Partition,
}

/// Up to `most` different settings, with spaces between them.
fn settings(rng: &mut Rng, choices: &[&[Choice]], most: usize) -> String {
    let count = rng.usize(..=most);
    let mut chosen = rng.choose_multiple(choices.concat(), count);
    chosen.dedup_by_key(|(key, _)| *key);
    chosen.into_iter().map(|(key, values)| format!("{key}={}", pick(rng, values))).collect::<Vec<_>>().join(" ")
}

impl Policy {
    pub fn draw(has_accounting: bool, partitions: &[&str], rng: &mut Rng) -> Self {
        let mut drawn = Vec::new();
        for name in partitions {
            let rules = if has_accounting && rng.u8(..4) > 0 { &ACCESS_BY_ACCOUNTING[..] } else { &ACCESS[..] };
            drawn.push((Holder::Partition, name.to_string(), settings(rng, &[rules], 1)));
        }
        if has_accounting {
            for name in QOS {
                let limits = settings(rng, &[&GROUP_LIMITS, &JOB_LIMITS, &QOS_SETTINGS], 3);
                drawn.push((Holder::Qos, name.to_owned(), limits));
            }
            for name in ACCOUNTS.into_iter().chain([PARENT]) {
                drawn.push((Holder::Account, name.to_owned(), settings(rng, &[&GROUP_LIMITS, &JOB_LIMITS], 1)));
            }
            for name in ACCOUNTS {
                let limits = settings(rng, &[&GROUP_LIMITS, &JOB_LIMITS, &USER_LIMITS], 1);
                drawn.push((Holder::Users, name.to_owned(), limits));
            }
        }
        drawn.retain(|(_, _, settings)| !settings.is_empty());
        Self { enforcement: has_accounting.then(|| pick(rng, &["limits", "safe"])), settings: drawn }
    }

    /// The shell commands that put it in force, until Slurm is next reconfigured.
    pub fn script(&self) -> String {
        let mut commands = Vec::new();
        if self.enforcement.is_some() {
            let (qos, accounts) = (QOS.join(","), ACCOUNTS.join(","));
            commands.extend([
                format!("sacctmgr -i add qos {qos}"),
                format!("sacctmgr -i add account {PARENT},free,{}", ACCOUNTS[2..].join(",")),
                format!("sacctmgr -i add account {} parent={PARENT}", ACCOUNTS[..2].join(",")),
                format!(
                    "sacctmgr -i add user researcher,root account=free,{accounts} qos=normal,{qos} defaultqos=normal"
                ),
                "sacctmgr -i modify user researcher,root set defaultaccount=free || true".to_owned(),
            ]);
        }
        commands.extend(self.settings.iter().map(|(holder, name, settings)| match holder {
            Holder::Qos => format!("sacctmgr -i modify qos {name} set {settings}"),
            Holder::Account => format!("sacctmgr -i modify account {name} set {settings}"),
            Holder::Users => format!("sacctmgr -i modify user where account={name} set {settings}"),
            Holder::Partition => format!("scontrol update partitionname={name} {settings}"),
        }));
        commands.join("\n")
    }

    /// What bears on a job with these options.
    pub fn describe(&self, options: &str) -> String {
        let named = |holder: Holder, name: &str| {
            let is_below_it = name == PARENT && ACCOUNTS[..2].iter().any(|account| options.contains(account));
            let mut partitions = self.settings.iter().filter(|it| it.0 == Holder::Partition && options.contains(&it.1));
            let is_a_partitions = holder == Holder::Qos && partitions.any(|it| it.2 == format!("QoS={name}"));
            options.contains(name) || is_below_it || is_a_partitions
        };
        let own = self.settings.iter().filter(|(holder, name, _)| named(*holder, name));
        let describe = |(holder, name, settings): &(Holder, String, String)| {
            format!("{}{name}: {settings}", if *holder == Holder::Users { "user in " } else { "" })
        };
        own.map(describe).chain(self.enforcement.map(str::to_owned)).collect::<Vec<_>>().join("; ")
    }
}
