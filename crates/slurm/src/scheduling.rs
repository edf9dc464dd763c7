//! The settings in force that decide what a job takes from a node, and how soon it is tried.

use std::time::Duration;

use crate::Memory;

const USUAL_BACKFILL: Duration = Duration::from_secs(30);

/// What `SelectTypeParameters` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selection {
    pub unit: Unit,
    /// A node's memory is shared out among its jobs. Otherwise it only has to be large enough for each.
    pub counts_memory: bool,
}

/// What a job's CPUs are rounded up to. Even by the CPU, two jobs never share a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Cpu,
    Core,
    Socket,
}

impl Selection {
    /// `None` if it names no unit.
    pub(crate) fn parse(parameters: &str) -> Option<Self> {
        let parameters = parameters.to_ascii_lowercase();
        let units = [("cr_cpu", Unit::Cpu), ("cr_socket", Unit::Socket), ("cr_core", Unit::Core)];
        let (_, unit) = units.into_iter().find(|(name, _)| parameters.contains(name))?;
        Some(Self { unit, counts_memory: parameters.contains("_memory") })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scheduling {
    pub selection: Selection,
    /// What a job that names no memory gets in a partition that has no default of its own.
    pub default_memory: Memory,
    /// Every job has an association, so partitions admit jobs by their accounts.
    pub enforces_associations: bool,
    /// The limits of associations and QOS hold jobs back.
    pub enforces_limits: bool,
    /// `AccountingStorageEnforce=safe`: a job starts only if it can reach its time limit within the minutes left.
    pub starts_only_safe_jobs: bool,
    /// `PriorityFlags=MAX_TRES`: of a node's resources, only the dearest counts towards a job's `billing`.
    pub bills_largest_tres: bool,
    /// Nodes are picked by `topology/tree`, which `CR_LLN` overrides. It gives a job with `--switches` only nodes that
    /// are on a switch.
    pub has_switches: bool,
    /// The uid of `SlurmUser`, whom partitions admit like root.
    pub slurm_uid: u32,
    pub backfill_interval: Duration,
    /// `PrologFlags` has `Contain`, so every job has a step on each of its nodes from its prolog on.
    pub contains_jobs: bool,
    /// `PreemptParameters` has `reclaim_licenses`, so a job may be preempted for its licences.
    pub reclaims_licences: bool,
}

impl Default for Scheduling {
    /// What oneburst configures.
    fn default() -> Self {
        Self {
            selection: Selection { unit: Unit::Core, counts_memory: true },
            default_memory: Memory::WholeNode,
            enforces_associations: false,
            enforces_limits: false,
            starts_only_safe_jobs: false,
            bills_largest_tres: false,
            has_switches: false,
            slurm_uid: 0,
            backfill_interval: Duration::from_secs(5),
            contains_jobs: true,
            reclaims_licences: false,
        }
    }
}

impl Scheduling {
    /// Reads the output of `scontrol show config`.
    pub fn parse(config: &str) -> Self {
        let value = |key: &str| {
            let mut settings = config.lines().filter_map(|line| line.split_once('='));
            settings.find(|(known, _)| known.trim() == key).map_or("", |(_, value)| value.trim()).to_ascii_lowercase()
        };
        let (selection, scheduler) = (value("SelectTypeParameters"), value("SchedulerParameters"));
        let interval = scheduler.split(',').find_map(|option| option.strip_prefix("bf_interval=")?.parse::<u32>().ok());
        let mib = |key: &str| value(key).parse().ok().filter(|mib| *mib > 0);
        let default_memory = mib("DefMemPerCPU").map(Memory::PerCpu).or(mib("DefMemPerNode").map(Memory::PerNode));
        let enforced = value("AccountingStorageEnforce");
        // As in `slurm(64030)`.
        let slurm_uid = value("SlurmUser").split(['(', ')']).nth(1).and_then(|uid| uid.parse().ok());
        Self {
            selection: Selection::parse(&selection).unwrap_or(Self::default().selection),
            default_memory: default_memory.unwrap_or(Memory::WholeNode),
            enforces_associations: enforced.contains("associations"),
            enforces_limits: enforced.contains("limits"),
            starts_only_safe_jobs: enforced.contains("safe"),
            bills_largest_tres: value("PriorityFlags").contains("max_tres"),
            has_switches: value("TopologyPlugin").ends_with("tree") && !selection.contains("cr_lln"),
            slurm_uid: slurm_uid.unwrap_or(0),
            backfill_interval: interval.map_or(USUAL_BACKFILL, |seconds| Duration::from_secs(seconds.into())),
            contains_jobs: oneburst_model::job_hooks::contains_jobs(&value("PrologFlags")),
            reclaims_licences: value("PreemptParameters").contains("reclaim_licenses"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_is_read_from_what_slurmctld_prints() {
        let config = "AccountingStorageEnforce = associations,limits,qos\nSchedulerParameters     = defer,bf_interval=9\n\
                      SelectTypeParameters    = CR_SOCKET,CR_PACK_NODES\nPrologFlags = Alloc,Contain\n\
                      SlurmUser = slurm(990)\nTopologyPlugin = topology/tree\nPriorityFlags = MAX_TRES\nDefMemPerCPU = 500\n";
        let backfill_interval = Duration::from_secs(9);
        let expected = Scheduling {
            selection: Selection { unit: Unit::Socket, counts_memory: false },
            default_memory: Memory::PerCpu(500),
            enforces_associations: true,
            enforces_limits: true,
            starts_only_safe_jobs: false,
            bills_largest_tres: true,
            has_switches: true,
            slurm_uid: 990,
            backfill_interval,
            contains_jobs: true,
            reclaims_licences: false,
        };
        assert_eq!(Scheduling::parse(config), expected);
        assert!(!Scheduling::parse(&config.replace("CR_PACK_NODES", "CR_LLN")).has_switches);
        assert!(!Scheduling::parse("PrologFlags = Alloc").contains_jobs);
        assert!(!Scheduling::parse("AccountingStorageEnforce = associations,qos").enforces_limits);
    }
}
