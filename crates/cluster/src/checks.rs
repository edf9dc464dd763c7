//! The rules of a cluster file that no single value can check.

use std::time::Duration;

use oneburst_model::{PoolName, is_partition_name, is_plain_name};

use crate::config::{Config, Partition, Pool};
use crate::kinds::ProviderKind;
use crate::mail::Mail;
use crate::persistent_state::State;
use crate::schedule::Schedule;
use crate::values::Size;

/// Slurm holds 65,536 nodes at most, and a pool at its `max` has a placeholder beside every worker.
const MAX_WORKERS: u64 = 30_000;
const MOST_LOGIN_NODES: u32 = 16;
const SMALLEST_DISK: Size = Size::from_mib(1024);

impl Config {
    pub(crate) fn check(&self) -> Result<(), String> {
        let plain = "use up to 40 letters, digits and inner `_` or `-`";
        if !is_plain_name(&self.name) {
            return Err(format!("`name`: {:?} cannot name a cluster: {plain}", self.name));
        }
        for (name, pool) in &self.pools {
            self.check_pool(name, pool).map_err(|problem| format!("`pools.{name}`: {problem}"))?;
        }
        self.dashboard.check()?;
        self.check_clouds()?;
        self.check_attach()?;
        self.check_standby()?;
        self.check_mounts()?;
        self.check_setup(self.controller.setup.as_ref()).map_err(|problem| format!("`controller`: {problem}"))?;
        self.check_state_and_login()?;
        self.mail.iter().try_for_each(Mail::check)?;
        let workers: u64 = self.pools.values().map(|pool| pool.most_nodes().div_ceil(2)).sum();
        if workers > MAX_WORKERS {
            return Err(format!("the pools add up to {workers} workers, and {MAX_WORKERS} is the most"));
        }
        if let Some(name) = self.partitions.keys().find(|name| !is_partition_name(name)) {
            return Err(format!(
                "{name:?} cannot name a partition: use up to 64 letters, digits and inner `_`, `-` or `.`"
            ));
        }
        if self.partition_defaults().is_some_and(|it| !it.pools.is_empty() || it.settings.get("Default").is_some()) {
            return Err(
                "`partitions.DEFAULT` holds for every partition, and so cannot set `pools` or `Default`".to_owned()
            );
        }
        let is_variable = |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        match self.inputs.keys().find(|key| !is_variable(key)) {
            Some(key) => Err(format!("`inputs`: {key:?} cannot name a context variable: use letters, digits and `_`")),
            None => Ok(()),
        }
    }

    fn check_pool(&self, name: &PoolName, pool: &Pool) -> Result<(), String> {
        let other_pool = |word: &str| self.pools.keys().find(|other| *other != name && other.as_str() == word);
        if let Some(max) = pool.max.filter(|max| *max < pool.min) {
            Err(format!("min ({}) is above max ({max})", pool.min))
        } else if pool.cpus == Some(0) {
            Err("cpus must be at least 1".to_owned())
        } else if pool.boot_timeout < Duration::from_secs(1) {
            Err("boot_timeout must be at least a second".to_owned())
        } else if pool.silence_timeout < Duration::from_secs(5) {
            Err("silence_timeout must be at least 5s, or a few lost packets would requeue jobs".to_owned())
        } else if let Some(other) = pool.features.iter().find_map(|feature| other_pool(feature.as_str())) {
            Err(format!("the feature `{other}` would put its nodes in the partition of pool {other}; rename one"))
        } else {
            pool.check_schedule()?;
            self.check_setup(pool.setup.as_ref())?;
            self.check_clouds_of(pool)
        }
    }

    fn check_attach(&self) -> Result<(), String> {
        let Some(attach) = &self.attach else { return Ok(()) };
        let problem = if self.provider() == ProviderKind::OneFlow {
            "it needs a cloud to get VMs from: add a table such as [clouds.home]".to_owned()
        } else if self.accounting {
            "the site's Slurm keeps its own accounts: take `accounting` out".to_owned()
        } else if let Some((key, _)) = self.slurm.iter().next() {
            format!("the site's slurm.conf is not oneburst's to change: move {key} from [slurm] to that file")
        } else if self.controller != Default::default()
            || self.mail.is_some()
            || self.state.is_some()
            || self.login.is_some()
        {
            "the head node is the site's own: take [controller], [login], [mail] and [state] out".to_owned()
        } else if let Some(path) = attach.copy.iter().find(|path| !path.is_absolute()) {
            format!("`copy` has {}, which is no full path", path.display())
        } else {
            return Ok(());
        };
        Err(format!("`attach`: {problem}"))
    }

    fn check_mounts(&self) -> Result<(), String> {
        for (index, mount) in self.mounts.iter().enumerate() {
            let is_repeated = self.mounts[..index].iter().any(|earlier| earlier.path == mount.path);
            if let Some(problem) = mount.problem().or(is_repeated.then_some("it is there twice")) {
                return Err(format!("the mount of {:?}: {problem}", mount.path));
            }
        }
        Ok(())
    }

    fn check_state_and_login(&self) -> Result<(), String> {
        let is_too_small = |state: &State| state.home.min(state.size) < SMALLEST_DISK;
        let has_login = |partition: &Partition| partition.pools.iter().any(|pool| self.is_login(pool.as_str()));
        if self.state.as_ref().is_some_and(is_too_small) {
            Err(format!("`state`: each disk needs at least {SMALLEST_DISK}"))
        } else if self.state.as_ref().is_some_and(|state| state.copy_every < Duration::from_secs(1)) {
            Err("`state.copy_every` must be at least a second".to_owned())
        } else if self.login.as_ref().is_some_and(|login| !(1..=MOST_LOGIN_NODES).contains(&login.count)) {
            Err(format!("`login.count` must be from 1 to {MOST_LOGIN_NODES}"))
        } else if self.partitions.values().any(has_login) {
            Err("a partition has the pool login, but login nodes take no jobs".to_owned())
        } else {
            Ok(())
        }
    }

    fn check_setup(&self, setup: Option<&String>) -> Result<(), String> {
        let Some(name) = setup else { return Ok(()) };
        match self.script(name) {
            None => Err(format!("`setup` names {name}, and there is no such file beside the file that sets it")),
            Some(text) if !text.starts_with("#!") => Err(format!("{name} must begin with a line such as #!/bin/sh")),
            Some(_) => Ok(()),
        }
    }
}

impl Pool {
    fn check_schedule(&self) -> Result<(), String> {
        match (self.schedule.iter().max_by_key(|it| it.min), self.max) {
            (Some(_), None) => Err("a schedule needs a max, or the pool is scaled by hand".to_owned()),
            (Some(Schedule { when, min, .. }), Some(max)) if *min > max => {
                Err(format!("the min for {when} ({min}) is above max ({max})"))
            }
            _ => Ok(()),
        }
    }
}
