//! Finds a cluster's controller and login nodes, which are all in its first cloud.

use std::path::Path;
use std::time::Duration;

use oneburst_cluster::Config;
use oneburst_opennebula::direct::names::parse_worker;

use super::cloud_login::{self, CloudLogin};
use super::{Cluster, controller};
use crate::Error;
use crate::cli::Access;
use crate::commands::standing::Found;

pub async fn look_up(path: &Path, config: &Config, access: &Access) -> Result<(CloudLogin, Found), Error> {
    let others: Vec<_> = config.clouds.iter().skip(1).map(|(name, _)| name.clone()).collect();
    let (mut logins, register) = cloud_login::open_all(path, config, access, Some(&others)).await?;
    let mut found = Found::default();
    if let Some(register) = &register {
        let cluster = Cluster::new(&logins, register, Duration::ZERO);
        let vms = cluster.home.vms(cluster.id).await?;
        found.was_in_use = !vms.is_empty() || !register.clouds_in_use.is_empty();
        found.controller = controller::find(cluster).await?;
        let listed_standby = cluster.holdings().witness().current().await?.standby;
        found.standby = listed_standby.filter(|standby| vms.iter().any(|vm| vm.id == *standby));
        for vm in vms {
            if parse_worker(cluster.id, &vm.name).is_some_and(|(pool, _)| config.is_login(pool.as_str())) {
                found.login_nodes.push(cluster.home.client.vm_record(vm.id).await?);
            }
        }
    }
    Ok((logins.swap_remove(0), found))
}
