//! The settings in force that decide what a job takes from a node, and how soon it is tried.

use std::time::Duration;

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
    /// The limits of associations and QOS hold jobs back.
    pub enforces_limits: bool,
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
            enforces_limits: false,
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
        Self {
            selection: Selection::parse(&selection).unwrap_or(Self::default().selection),
            enforces_limits: value("AccountingStorageEnforce").contains("limits"),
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
                      SelectTypeParameters    = CR_SOCKET,CR_LLN\nPrologFlags = Alloc,Contain\n";
        let backfill_interval = Duration::from_secs(9);
        let expected = Scheduling {
            selection: Selection { unit: Unit::Socket, counts_memory: false },
            enforces_limits: true,
            backfill_interval,
            contains_jobs: true,
            reclaims_licences: false,
        };
        assert_eq!(Scheduling::parse(config), expected);
        assert!(!Scheduling::parse("PrologFlags = Alloc").contains_jobs);
        assert!(!Scheduling::parse("AccountingStorageEnforce = associations,qos").enforces_limits);
    }
}
