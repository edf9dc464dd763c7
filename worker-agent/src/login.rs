//! A login node: it has the users, the mounts and Slurm's commands, but no slurmd.

use std::net::SocketAddrV4;
use std::time::Duration;

use oneburst_appliance::{ThisVm, munge, process};
use oneburst_services::login::copy_public_files;
use oneburst_services::worker::prepare;

use crate::discover::Cluster;
use crate::join::{NAMES_LIMIT, install, name_choices, take_name};
use crate::names::Names;
use crate::obstacle::Obstacle;

const COPY_EVERY: Duration = Duration::from_secs(1);

fn feed(cluster: &Cluster) -> SocketAddrV4 {
    SocketAddrV4::new(cluster.controller, oneburst_services::FEED_PORT)
}

/// Returns once people can work here. It is safe to call again while they do.
pub async fn set_up(vm: &ThisVm, cluster: &Cluster, names: &mut Names) -> Result<(), Obstacle> {
    let [name, _] = name_choices(vm, &cluster.tag);
    take_name(cluster, &name)?;
    cluster.key.install().await?;
    if !munge::shares_key(&cluster.proof).await? {
        return Err(Obstacle::WrongKey);
    }
    names.follow(cluster.controller, None, cluster.tag.vm, &name, cluster.serves_names);
    // The controller's firewall must have let this VM in before it asks the directory.
    names.wait(NAMES_LIMIT).await;
    names.obstacle().map_or(Ok(()), Err)?;
    prepare(cluster.place(), &cluster.site).await?;
    copy_public_files(feed(cluster)).await?;
    match &cluster.pool.software {
        Some(software) => install(software).await,
        None => Ok(()),
    }
}

/// Keeps the copies of the controller's files current for that many seconds, or until that fails.
pub async fn follow(cluster: &Cluster, seconds: usize) -> Result<(), Obstacle> {
    for _ in 0..seconds {
        process::report_alive("a login node");
        tokio::time::sleep(COPY_EVERY).await;
        munge::keep_running().await?;
        copy_public_files(feed(cluster)).await?;
    }
    Ok(())
}
