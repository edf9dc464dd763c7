//! Compares the partitions that slurmctld has with those of its files. A reconfigure would undo any difference.

use std::collections::BTreeSet;

use oneburst_slurm::{LiveConfig, hostlist};

use super::site_conf::{Line, SiteConf};

const FLAGS: [&str; 5] = ["Hidden", "LLN", "PowerDownOnIdle", "ReqResv", "RootOnly"];
/// Keys that slurmctld prints as a file gives them, each with what it prints for none.
const PLAIN: [(&str, &str); 18] = [
    ("AllocNodes", "all"),
    ("AllowAccounts", "all"),
    ("AllowGroups", "all"),
    ("AllowQos", "all"),
    ("Alternate", ""),
    ("DefMemPerCPU", ""),
    ("DefMemPerNode", ""),
    ("DenyAccounts", ""),
    ("DenyQos", ""),
    ("GraceTime", ""),
    ("MaxCPUsPerNode", ""),
    ("MaxCPUsPerSocket", ""),
    ("MaxMemPerCPU", ""),
    ("MaxMemPerNode", ""),
    ("MaxNodes", ""),
    ("MinNodes", ""),
    ("QOS", ""),
    ("TRESBillingWeights", ""),
];

pub struct Comparison<'a> {
    pub site: &'a SiteConf,
    /// The text of oneburst's file as slurmctld read it.
    pub own_text: &'a str,
    pub config: &'a LiveConfig,
    /// Whether a node is a VM or a placeholder, and so in a partition by way of a NodeSet.
    pub is_own_node: &'a dyn Fn(&str) -> bool,
    /// The partitions that `detach` has closed to new jobs.
    pub closed: &'a [String],
}

impl Comparison<'_> {
    /// Each as a clause.
    pub fn differences(&self, live: &[LiveConfig]) -> Vec<String> {
        let written = self.site.partitions_with(self.own_text);
        let default = written.iter().rfind(|line| is_yes(line.get("Default"))).map(Line::name);
        let of_a_live_one = |live: &LiveConfig| {
            let name = live.get("PartitionName")?;
            let Some(line) = written.iter().find(|line| line.name() == name) else {
                return Some(format!("partition {name} was made with scontrol, and is in no file"));
            };
            let is_default = (is_yes(live.get("Default")) != (default == Some(name))).then_some("Default");
            let key = is_default.or_else(|| self.differing_key(line, live))?;
            Some(format!("partition {name} has another {key} than its line in {}", line.file.display()))
        };
        let is_gone = |line: &&Line| live.iter().all(|live| live.get("PartitionName") != Some(line.name()));
        let gone = written.iter().filter(is_gone).map(|line| format!("partition {} is only in the files", line.name()));
        live.iter().filter_map(of_a_live_one).chain(gone).collect()
    }

    fn differing_key(&self, line: &Line, live: &LiveConfig) -> Option<&'static str> {
        let written = |key: &str| line.get(key).filter(|value| !value.is_empty());
        let or_the_clusters = |key| written(key).or(self.config.get(key));
        let priority = |key| written(key).or(written("Priority")).unwrap_or("1") == live.get(key).unwrap_or("1");
        let state =
            if self.closed.iter().any(|name| name == line.name()) { live.get("State") } else { written("State") };
        let job_defaults = ["DefCpuPerGPU", "DefMemPerGPU"].map(|key| Some(format!("{key}={}", written(key)?)));
        let job_defaults = job_defaults.into_iter().flatten().collect::<Vec<_>>().join(",");
        let preempt_mode = |mode| &items(mode, "") - &items(Some("gang,off"), "");
        let others = [
            ("State", items(state, "up") == items(live.get("State"), "up")),
            ("Nodes", self.has_the_same_nodes(line, live)),
            ("MaxTime", minutes(written("MaxTime")) == minutes(live.get("MaxTime"))),
            ("DefaultTime", minutes(written("DefaultTime")) == minutes(live.get("DefaultTime"))),
            ("OverTimeLimit", items(written("OverTimeLimit"), "none") == items(live.get("OverTimeLimit"), "none")),
            ("PriorityJobFactor", priority("PriorityJobFactor")),
            ("PriorityTier", priority("PriorityTier")),
            ("PreemptMode", preempt_mode(or_the_clusters("PreemptMode")) == preempt_mode(live.get("PreemptMode"))),
            ("DisableRootJobs", is_yes(or_the_clusters("DisableRootJobs")) == is_yes(live.get("DisableRootJobs"))),
            ("OverSubscribe", sharing(|key| line.get(key)) == sharing(|key| live.get(key))),
            ("JobDefaults", items(Some(&job_defaults), "") == items(live.get("JobDefaults"), "")),
            ("CpuBind", written("CpuBind").is_some() || live.get("CpuBind").is_none()),
        ];
        let plain = PLAIN.map(|(key, unset)| (key, items(written(key), unset) == items(live.get(key), unset)));
        // slurmctld prints this one only under power saving.
        let is_unprinted = |key: &str| key == "PowerDownOnIdle" && live.get(key).is_none();
        let flags = FLAGS.map(|key| (key, is_yes(written(key)) == is_yes(live.get(key)) || is_unprinted(key)));
        others.into_iter().chain(plain).chain(flags).find(|(_, is_same)| !is_same).map(|(key, _)| key)
    }

    fn has_the_same_nodes(&self, line: &Line, live: &LiveConfig) -> bool {
        let mut found: BTreeSet<_> =
            hostlist::expand(live.get("Nodes").unwrap_or_default()).into_iter().flatten().collect();
        found.retain(|node| !(self.is_own_node)(node));
        let sets = self.site.records("NodeSet");
        let all = self.site.node_names();
        let live_sets = items(live.get("NodeSets"), "");
        let mut expected = BTreeSet::new();
        let mut may_have_more = false;
        for name in line.hosts("Nodes") {
            match sets.iter().find(|set| set.name() == name) {
                None if all.contains(&name) => expected.extend([name]),
                None if (self.is_own_node)(&name) => {}
                set if live_sets.contains(&name.to_lowercase())
                    || set.is_some_and(|set| set.get("Nodes").is_some()) =>
                {
                    expected.extend(set.iter().flat_map(|set| set.hosts("Nodes")));
                    may_have_more |=
                        name.eq_ignore_ascii_case("ALL") || set.is_some_and(|set| set.get("Feature").is_some());
                }
                _ => return false,
            }
        }
        if may_have_more { found.is_superset(&expected) } else { found == expected }
    }
}

fn is_yes(value: Option<&str>) -> bool {
    value.is_some_and(|value| ["yes", "true", "up", "1"].iter().any(|yes| value.eq_ignore_ascii_case(yes)))
}

/// The items of a value in lower case, less those that only say "not set".
fn items(value: Option<&str>, unset: &str) -> BTreeSet<String> {
    let items = value.unwrap_or_default().split(',').map(|item| item.trim().to_lowercase());
    items.filter(|item| !["", "0", "unlimited", "infinite", "-1", unset].contains(&item.as_str())).collect()
}

/// Reads each of Slurm's ways to write a time limit. `None` stands for no limit.
fn minutes(time: Option<&str>) -> Option<u64> {
    let (days, clock) = time?.split_once('-').map_or((None, time?), |(days, clock)| (Some(days), clock));
    let fields: Vec<u64> = clock.split(':').map(|field| field.parse().ok()).collect::<Option<_>>()?;
    let units: &[u64] = if days.is_some() || fields.len() == 3 { &[3600, 60, 1] } else { &[60, 1] };
    let seconds =
        fields.iter().zip(units).fold(0_u64, |sum, (field, unit)| sum.saturating_add(field.saturating_mul(*unit)));
    Some(
        days.map_or(Some(0), |days| days.parse::<u64>().ok())?
            .saturating_mul(1440)
            .saturating_add(seconds.div_ceil(60)),
    )
}

/// How jobs share nodes. 26.05 prints in `Exclusive` what earlier releases spread over three keys.
fn sharing<'a>(get: impl Fn(&str) -> Option<&'a str>) -> BTreeSet<String> {
    let over = get("OverSubscribe").or(get("Shared")).unwrap_or("no").to_lowercase();
    let over = match over.as_str() {
        "exclusive" => "node".to_owned(),
        "yes" | "force" => over + ":4",
        _ => over,
    };
    let flags = [("ExclusiveUser", "user"), ("ExclusiveTopo", "topo")].into_iter().filter(|(key, _)| is_yes(get(key)));
    let all = flags.map(|(_, name)| name.to_owned()).chain([over]).chain(items(get("Exclusive"), ""));
    all.filter(|item| !["no", "none"].contains(&item.as_str())).collect()
}

#[cfg(test)]
mod tests {
    use super::super::site_conf::tests::read;
    use super::*;

    const LIVE: &str = "PartitionName=p AllowGroups=b,a AllowAccounts=ALL Default=YES QoS=N/A DefaultTime=NONE \
                        MaxNodes=UNLIMITED MaxTime=1-12:00:00 MinNodes=0 NodeSets=cloud Nodes=n[1-2],cloud-7 \
                        PriorityJobFactor=1 PriorityTier=2 OverSubscribe=FORCE:4 PreemptMode=OFF State=UP \
                        JobDefaults=(null) DefMemPerNode=UNLIMITED";

    fn differences(live: &[&str]) -> String {
        let text = "NodeName=n[1-3]\nPartitionName=DEFAULT MaxTime=1-12\n\
                    PartitionName=p Nodes=n[1-2],cloud default=yes AllowGroups=a,b PriorityTier=2 OverSubscribe=force";
        let site = read(&[("slurm.conf", text)]).1.unwrap();
        let config = LiveConfig::default();
        let is_own_node = &|node: &str| node.starts_with("cloud-");
        let comparison = Comparison { site: &site, own_text: "", config: &config, is_own_node, closed: &[] };
        comparison.differences(&live.iter().map(|line| LiveConfig::of_partition(line)).collect::<Vec<_>>()).concat()
    }

    #[test]
    fn another_spelling_is_no_difference_and_each_change_by_scontrol_is() {
        assert_eq!(differences(&[LIVE]), "");
        for (from, to, key) in [
            ("State=UP", "State=DOWN", "State"),
            ("n[1-2]", "n[1-3]", "Nodes"),
            ("NodeSets=cloud ", "", "Nodes"),
            ("1-12:00", "1-12:01", "MaxTime"),
            ("b,a", "a", "AllowGroups"),
            ("MinNodes=0", "MinNodes=2", "MinNodes"),
            ("FORCE:4", "NO", "OverSubscribe"),
            ("Default=YES", "Default=NO", "Default"),
        ] {
            assert!(differences(&[&LIVE.replace(from, to)]).contains(&format!("another {key} ")), "{to}");
        }
        assert!(differences(&[LIVE, "PartitionName=q"]).contains("q was made with scontrol"));
        assert!(differences(&[]).contains("only in the files"));
    }

    #[test]
    fn each_way_to_write_a_time_is_read() {
        let times = ["90", "89:30", "1:30:00", "0-1:30", "0-1:30:00"];
        assert_eq!(times.map(|time| minutes(Some(time))), [Some(90); 5]);
        assert_eq!((minutes(Some("2-0")), minutes(Some("INFINITE"))), (Some(2880), None));
    }
}
