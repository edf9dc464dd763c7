//! Where a pool's VMs come from, and what they are like there.

use oneburst_model::{CloudName, PoolName, Subpool};

use crate::clouds::VmSettings;
use crate::{Config, Pool, ProviderKind};

/// Each is read every second or so, and gives every pool that uses it a set of placeholders.
const MOST_CLOUDS: usize = 16;

impl Pool {
    /// What the pool's VMs are made from, wherever a cloud has no settings of its own.
    pub fn vms(&self) -> VmSettings {
        let (template, image) = (self.template.clone(), self.image.clone());
        VmSettings { cpus: self.cpus, memory: self.memory, gpus: Some(self.gpus), template, image }
    }

    pub fn vms_in(&self, cloud: &CloudName) -> VmSettings {
        let (own, usual) = (self.in_cloud.get(cloud).cloned().unwrap_or_default(), self.vms());
        VmSettings {
            cpus: own.cpus.or(usual.cpus),
            memory: own.memory.or(usual.memory),
            gpus: own.gpus.or(usual.gpus),
            template: own.template.or(usual.template),
            image: own.image.or(usual.image),
        }
    }

    fn names_a_template(&self) -> bool {
        self.template.is_some() || self.in_cloud.values().any(|there| there.template.is_some())
    }

    /// The pool in each of its clouds, the preferred one first. With OneFlow there is one, of no cloud.
    pub fn subpools(&self, name: &PoolName) -> Vec<Subpool> {
        let in_clouds = self.clouds.iter().map(|cloud| Subpool { pool: name.clone(), cloud: Some(cloud.clone()) });
        in_clouds.chain(self.clouds.is_empty().then(|| name.clone().into())).collect()
    }

    /// Under which name a subpool's shape is learned. Clouds share one unless their VMs can differ.
    pub fn shape_of(&self, subpool: &Subpool) -> Subpool {
        let can_differ = |cloud: &&CloudName| {
            let VmSettings { cpus, memory, gpus, template, .. } = self.vms_in(cloud);
            let is_like_the_pool = (cpus, memory, gpus) == (self.cpus, self.memory, Some(0)) && template.is_none();
            self.clouds.len() > 1 && !is_like_the_pool
        };
        Subpool { pool: subpool.pool.clone(), cloud: subpool.cloud.as_ref().filter(can_differ).cloned() }
    }

    /// What the names of a subpool's placeholders begin with. Bookings name those of the preferred cloud.
    pub fn placeholder_prefix(&self, subpool: &Subpool) -> String {
        let later = subpool.cloud.as_ref().filter(|cloud| self.clouds.first() != Some(cloud));
        subpool.pool.placeholder_prefix() + &later.map(|cloud| format!("{cloud}-")).unwrap_or_default()
    }
}

impl Config {
    /// Fills in what a pool leaves to the clouds.
    pub(crate) fn complete_pools(&mut self) {
        for pool in self.pools.values_mut().filter(|_| !self.clouds.is_empty()) {
            pool.max = pool.max.or(Some(pool.highest_min()));
            if pool.clouds.is_empty() {
                pool.clouds = self.clouds.iter().map(|(name, _)| name.clone()).collect();
            }
        }
    }

    pub(crate) fn check_clouds(&self) -> Result<(), String> {
        if self.clouds.0.len() > MOST_CLOUDS {
            return Err(format!("there are {} clouds, and {MOST_CLOUDS} is the most", self.clouds.0.len()));
        }
        for (index, (cloud, _)) in self.clouds.iter().enumerate() {
            let is_same = |word: &str| word.eq_ignore_ascii_case(cloud.as_str());
            let has_it = |(name, pool): &(&PoolName, &Pool)| {
                is_same(name.as_str()) || pool.features.iter().any(|feature| is_same(feature.as_str()))
            };
            if let Some((pool, _)) = self.pools.iter().find(has_it) {
                return Err(format!("`clouds.{cloud}`: pool {pool} has that as its name or as a feature; rename one"));
            } else if self.clouds.iter().take(index).any(|(earlier, _)| is_same(earlier.as_str())) {
                return Err(format!("`clouds.{cloud}` is there twice, in different letter case"));
            }
        }
        Ok(())
    }

    pub(crate) fn check_clouds_of(&self, pool: &Pool) -> Result<(), String> {
        let mut named = pool.clouds.iter().chain(pool.in_cloud.keys());
        let is_repeated = |(index, cloud): &(usize, &CloudName)| pool.clouds[..*index].contains(cloud);
        if let Some(cloud) = named.find(|cloud| self.clouds.get(cloud).is_none()) {
            Err(format!("it names the cloud {cloud}, and there is no [clouds.{cloud}]"))
        } else if let Some((_, cloud)) = pool.clouds.iter().enumerate().find(is_repeated) {
            Err(format!("`clouds` has {cloud} twice"))
        } else if pool.in_cloud.values().any(|own| own.cpus == Some(0)) {
            Err("cpus must be at least 1".to_owned())
        } else if pool.parked > 0 && self.provider() == ProviderKind::OneFlow {
            Err("`parked` needs a [clouds.NAME]: OneFlow stops scaling while a VM is suspended or powered off"
                .to_owned())
        } else if let Some(max) = pool.max.filter(|max| pool.parked > *max) {
            Err(format!("parked ({}) is above max ({max}), which parked VMs count against", pool.parked))
        } else if pool.image.is_some() && self.provider() == ProviderKind::OneFlow {
            Err("`image` needs a [clouds.NAME]; with OneFlow, give the pool a `template`".to_owned())
        } else if pool.scratch.is_some() && (self.provider() == ProviderKind::OneFlow || pool.names_a_template()) {
            Err("`scratch` needs a [clouds.NAME] and no `template`; for more room in /tmp, give the VMs a larger disk"
                .to_owned())
        } else if pool.scratch.is_some_and(|size| size.mib() < 1024) {
            Err("`scratch` must be at least 1GiB".to_owned())
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{ClusterFile, Size};

    #[test]
    fn a_scratch_disk_is_sized_as_people_type_it_and_refused_where_no_vm_would_get_it() {
        for typed in ["200G", " 200 GiB ", "200gb"] {
            let file = ClusterFile::parse(&format!("[clouds.a]\r\n[pools.b]\r\nscratch = '{typed}'\r\n")).unwrap();
            assert_eq!(file.config.pool("b").unwrap().scratch, Some(Size::from_mib(200 << 10)), "{typed}");
        }
        for (file, cause) in [
            ("pools.b.scratch = '9G'", "needs a [clouds.NAME]"),
            ("pools.b = { scratch = '9G', in.a.template = 'x' }\n[clouds.a]", "no `template`"),
            ("pools.b.scratch = '200M'\n[clouds.a]", "at least 1GiB"),
        ] {
            assert!(ClusterFile::parse(file).err().unwrap().to_string().contains(cause), "{file}");
        }
    }
}
