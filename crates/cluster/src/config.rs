//! The validated configuration of a cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::software::{Package, Software};
use oneburst_model::{CloudName, CpuBind, Feature, PoolName, PoolRole, Time};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::clouds::{Clouds, VmSettings};
use crate::values::{self, Size, Text};
use crate::{
    Attach, Budget, Controller, Dashboard, Firewall, FirstUser, Login, Mail, Mount, ParkBy, Schedule, Script,
    SoftwareSettings, State, Zone, budget,
};

#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "values::text")]
    pub name: String,
    #[serde(deserialize_with = "values::flag")]
    pub accounting: bool,
    /// Whether an urgent job waits for new VMs, where a pool has room for them, instead of preempting another.
    #[serde(deserialize_with = "values::flag")]
    pub grow_before_preempting: bool,
    /// With any, the controller makes its VMs through oned, and not through OneFlow.
    pub clouds: Clouds,
    pub pools: BTreeMap<PoolName, Pool>,
    /// Service inputs. Some are passwords, which is why `Config` has no `Debug` of its own making.
    #[serde(deserialize_with = "inputs")]
    pub inputs: BTreeMap<String, String>,
    pub slurm: SlurmSettings,
    pub partitions: BTreeMap<String, Partition>,
    pub dashboard: Dashboard,
    /// Without it a new cluster has a firewall all the same, and one that was made before there were any has none.
    pub firewall: Option<Firewall>,
    pub mounts: Vec<Mount>,
    /// With it, Slurm is the site's own, and oneburst only adds VMs to it.
    pub attach: Option<Attach>,
    pub budget: Budget,
    pub time_zone: Zone,
    pub controller: Controller,
    /// The files that `setup` keys name, by those names.
    pub scripts: BTreeMap<String, Script>,
    pub mail: Option<Mail>,
    pub state: Option<State>,
    /// A finished configuration also has it as a pool.
    pub login: Option<Login>,
    pub first_user: Option<FirstUser>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            name: "one".to_owned(),
            accounting: false,
            grow_before_preempting: true,
            clouds: Clouds::default(),
            pools: BTreeMap::new(),
            inputs: BTreeMap::new(),
            slurm: SlurmSettings::default(),
            partitions: BTreeMap::new(),
            dashboard: Dashboard::default(),
            firewall: None,
            mounts: Vec::new(),
            attach: None,
            budget: Budget::default(),
            time_zone: Zone::default(),
            controller: Controller::default(),
            scripts: BTreeMap::new(),
            mail: None,
            state: None,
            login: None,
            first_user: None,
        }
    }
}

impl std::fmt::Debug for Config {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Config")
            .field("name", &self.name)
            .field("accounting", &self.accounting)
            .field("grow_before_preempting", &self.grow_before_preempting)
            .field("clouds", &self.clouds)
            .field("pools", &self.pools)
            .field("inputs", &self.inputs.keys())
            .field("slurm", &self.slurm)
            .field("partitions", &self.partitions)
            .field("dashboard", &self.dashboard.listen)
            .field("firewall", &self.firewall)
            .field("mounts", &self.mounts)
            .field("attach", &self.attach)
            .field("budget", &self.budget)
            .field("time_zone", &self.time_zone)
            .field("controller", &self.controller)
            .field("state", &self.state)
            .field("login", &self.login)
            .field("first_user", &self.first_user)
            .field("scripts", &self.scripts.keys())
            .field("mail", &self.mail.as_ref().map(|mail| &mail.relay))
            .finish()
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pool {
    #[serde(deserialize_with = "values::count")]
    pub min: u32,
    /// A pool without one is scaled by hand. With clouds, it is the highest `min` unless set.
    #[serde(deserialize_with = "values::some_count")]
    pub max: Option<u32>,
    #[serde(deserialize_with = "values::duration")]
    pub idle_timeout: Duration,
    #[serde(deserialize_with = "values::duration")]
    pub boot_timeout: Duration,
    /// How long nothing may reach a worker before it counts as lost.
    #[serde(deserialize_with = "values::duration")]
    pub silence_timeout: Duration,
    /// How many idle VMs are parked instead of terminated.
    #[serde(deserialize_with = "values::count")]
    pub parked: u32,
    #[serde(deserialize_with = "values::parsed")]
    pub park_by: ParkBy,
    /// How long a job that a site's own nodes could also run waits for those, before it gets VMs of this pool.
    #[serde(deserialize_with = "values::duration")]
    pub burst_after: Duration,
    #[serde(deserialize_with = "values::some_count")]
    pub cpus: Option<u32>,
    pub memory: Option<Size>,
    #[serde(deserialize_with = "values::count")]
    pub gpus: u32,
    /// The size of a disk of each VM's own, for its jobs' temporary folders.
    pub scratch: Option<Size>,
    #[serde(deserialize_with = "values::list")]
    pub features: Vec<Feature>,
    #[serde(deserialize_with = "values::some_parsed")]
    pub cpu_bind: Option<CpuBind>,
    /// An existing VM template, by name or id.
    #[serde(deserialize_with = "values::some_text")]
    pub template: Option<String>,
    /// The image, by name or id, where it is not the cloud's own.
    #[serde(deserialize_with = "values::some_text")]
    pub image: Option<String>,
    /// In order of preference. Empty only with OneFlow.
    #[serde(deserialize_with = "values::list")]
    pub clouds: Vec<CloudName>,
    #[serde(rename = "in")]
    pub in_cloud: BTreeMap<CloudName, VmSettings>,
    /// What an hour of one VM costs.
    #[serde(deserialize_with = "budget::amount")]
    pub price: f64,
    /// What an hour of one parked VM costs.
    #[serde(deserialize_with = "budget::amount")]
    pub parked_price: f64,
    pub schedule: Vec<Schedule>,
    #[serde(deserialize_with = "values::list")]
    pub packages: Vec<Package>,
    #[serde(deserialize_with = "values::some_text")]
    pub setup: Option<String>,
    #[serde(deserialize_with = "values::duration")]
    pub setup_timeout: Duration,
    /// No file sets it: only the pool that stands for `[login]` has another role than compute.
    #[serde(skip)]
    pub role: PoolRole,
    /// Takes the pool of an earlier layer away. It is never set in a finished configuration.
    #[serde(deserialize_with = "values::flag")]
    pub remove: bool,
}

impl Pool {
    pub(crate) const KEYS: [&str; 23] = [
        "min",
        "max",
        "idle_timeout",
        "boot_timeout",
        "silence_timeout",
        "parked",
        "park_by",
        "burst_after",
        "cpus",
        "memory",
        "gpus",
        "scratch",
        "features",
        "cpu_bind",
        "template",
        "image",
        "clouds",
        "price",
        "parked_price",
        "packages",
        "setup",
        "setup_timeout",
        "remove",
    ];

    /// The pool's `min`, or the highest of its schedules that hold at any time from `now` to `lead_time` later.
    pub fn min_at(&self, now: Time, lead_time: Duration, zone: &Zone) -> u32 {
        self.schedule.iter().filter(|it| it.holds(now, lead_time, zone)).map(|it| it.min).fold(self.min, u32::max)
    }

    pub(crate) fn highest_min(&self) -> u32 {
        self.schedule.iter().map(|it| it.min).fold(self.min, u32::max)
    }

    pub fn software(&self) -> SoftwareSettings {
        SoftwareSettings {
            packages: self.packages.clone(),
            setup: self.setup.clone(),
            setup_timeout: self.setup_timeout,
        }
    }

    /// How long a VM may take to boot, install its software and join.
    pub fn time_to_join(&self) -> Duration {
        let installs = !self.packages.is_empty() || self.setup.is_some();
        self.boot_timeout + if installs { self.setup_timeout } else { Duration::ZERO }
    }

    /// How many nodes Slurm has of the pool at its `max`: the workers, and as many placeholders for each cloud.
    pub fn most_nodes(&self) -> u64 {
        u64::from(self.largest_size()) * (1 + self.clouds.len().max(1) as u64)
    }

    /// The most VMs that it has. Without a `max` it stays at its `min`.
    pub fn largest_size(&self) -> u32 {
        self.max.unwrap_or(self.min)
    }
}

impl Default for Pool {
    fn default() -> Self {
        Self {
            min: 0,
            max: None,
            idle_timeout: Duration::from_secs(5 * 60),
            boot_timeout: Duration::from_secs(10 * 60),
            silence_timeout: Duration::from_secs(10),
            parked: 0,
            park_by: ParkBy::default(),
            burst_after: Duration::ZERO,
            cpus: None,
            memory: None,
            gpus: 0,
            scratch: None,
            features: Vec::new(),
            cpu_bind: None,
            template: None,
            image: None,
            clouds: Vec::new(),
            in_cloud: BTreeMap::new(),
            price: 1.0,
            parked_price: 0.0,
            schedule: Vec::new(),
            packages: Vec::new(),
            setup: None,
            setup_timeout: SoftwareSettings::default().setup_timeout,
            role: PoolRole::Compute,
            remove: false,
        }
    }
}

/// slurm.conf settings. Each key is one word and each value one line, so none can smuggle in another setting.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlurmSettings(BTreeMap<String, String>);

impl SlurmSettings {
    /// Keys match in any letter case, as they do in Slurm.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }
}

impl<'de> Deserialize<'de> for SlurmSettings {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut settings = Self::default();
        for (key, Text(value)) in BTreeMap::<String, Text>::deserialize(input)? {
            let value = value.trim();
            if key.is_empty() || !key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
                return Err(D::Error::custom(format!("{key:?} is not a slurm.conf keyword")));
            } else if settings.get(&key).is_some() {
                return Err(D::Error::custom(format!("{key} is set twice, in different letter case")));
            } else if value.chars().any(|c| c.is_control() || c == '"' || c == '\\') {
                return Err(D::Error::custom(format!(
                    "the value of {key} holds a line break, a quote or a backslash, which slurm.conf cannot carry"
                )));
            }
            settings.0.insert(key, value.to_owned());
        }
        Ok(settings)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Partition {
    /// None means every pool, or for a pool's own partition that pool.
    #[serde(default, deserialize_with = "values::list")]
    pub pools: Vec<PoolName>,
    #[serde(flatten)]
    pub settings: SlurmSettings,
}

fn inputs<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let typed = BTreeMap::<String, Text>::deserialize(input)?;
    Ok(typed.into_iter().map(|(key, Text(value))| (key.to_ascii_uppercase(), value)).collect())
}

impl Config {
    /// The settings of the pool that a OneFlow role stands for. Context variables lose a name's letter case.
    pub fn pool(&self, role: &str) -> Option<&Pool> {
        self.pools.iter().find(|(name, _)| name.as_str().eq_ignore_ascii_case(role)).map(|(_, pool)| pool)
    }

    /// The pools whose VMs are nodes.
    pub fn worker_pools(&self) -> impl Iterator<Item = (&PoolName, &Pool)> {
        self.pools.iter().filter(|(_, pool)| pool.role == PoolRole::Compute)
    }

    pub fn is_login(&self, role: &str) -> bool {
        self.pool(role).is_some_and(|pool| pool.role == PoolRole::Login)
    }

    pub(crate) fn add_login_pool(&mut self) -> Result<(), String> {
        let Some(Login { count, cpus, memory, packages, setup, setup_timeout }) = self.login.clone() else {
            return Ok(());
        };
        if self.pool(crate::LOGIN_ROLE).is_some() {
            return Err("[login] and a pool called login cannot go together: rename the pool".to_owned());
        }
        let clouds = self.clouds.iter().take(1).map(|(name, _)| name.clone()).collect();
        let size = Pool { min: count, max: Some(count), cpus, memory, clouds, ..Pool::default() };
        let pool = Pool { packages, setup, setup_timeout, price: 0.0, role: PoolRole::Login, ..size };
        self.pools.insert(crate::LOGIN_ROLE.parse().expect("it can name a pool"), pool);
        Ok(())
    }

    /// The text of a file that a `setup` key names, with the line ends that a shell takes.
    pub fn script(&self, name: &str) -> Option<String> {
        let (_, script) = self.scripts.iter().find(|(known, _)| known.eq_ignore_ascii_case(name))?;
        Some(script.text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    }

    /// What a VM with those settings is to install.
    pub fn software(&self, settings: &SoftwareSettings) -> Option<Software> {
        let script = settings.setup.as_deref().and_then(|name| self.script(name));
        let software =
            Software { packages: settings.packages.clone(), script, seconds: settings.setup_timeout.as_secs() };
        (!software.packages.is_empty() || software.script.is_some()).then_some(software)
    }

    /// What `[partitions.DEFAULT]` sets for every partition, as `PartitionName=DEFAULT` does in slurm.conf.
    pub fn partition_defaults(&self) -> Option<&Partition> {
        self.partitions.iter().find(|(name, _)| name.eq_ignore_ascii_case("default")).map(|(_, defaults)| defaults)
    }
}
