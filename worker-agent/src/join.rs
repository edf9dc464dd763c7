//! The steps from a booted VM to a node that takes jobs. Each is safe to take again.

use std::collections::BTreeSet;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::daemon::Daemon;
use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::{LOCAL_GRES_FILE, ThisVm, host, munge, process, software};
use oneburst_model::software::Software;
use oneburst_model::{CONTROLLER_HOST, CpuBind, Mark, NodeTag, Subpool, VmState, host_name};
use oneburst_services::worker::prepare;
use oneburst_slurm::{Node, NodeChange, NodeName, Version};
use tokio::time::Instant;

use crate::discover::{Cluster, connect_to_slurmctld};
use crate::hardware::Hardware;
use crate::leave::{Jobs, evict};
use crate::membership::{Membership, slurm};
use crate::names::Names;
use crate::obstacle::Obstacle;
use crate::strays::jobs_with_steps;
use crate::{folders, guest, site_slurm, ssh_access};

const REGISTRATION_LIMIT: Duration = Duration::from_secs(30);
/// The controller waits half as long for a VM that does not answer.
pub const NAMES_LIMIT: Duration = Duration::from_secs(10);

/// Joins, or mends what has changed since `earlier` in this boot. Running jobs are left alone.
pub async fn join(
    vm: &ThisVm,
    cluster: &Cluster,
    earlier: Option<&Membership>,
    names: &mut Names,
) -> Result<Membership, Obstacle> {
    if earlier.is_none() && cluster.pool.is_closed {
        return Err(Obstacle::Closed);
    }
    let hardware = match Hardware::measure() {
        Ok(hardware) => hardware,
        Err(fault) => {
            if let Some(member) = earlier.filter(|member| member.tag == cluster.tag) {
                keep_in_touch(cluster, member).await?;
            }
            return Err(fault.into());
        }
    };
    let choices = earlier
        .map_or_else(|| name_choices(vm, &cluster.tag), |member| [member.node.clone(), spare_name(&cluster.tag)]);
    take_name(cluster, &choices[0])?;
    ssh_access::restrict()?;
    let has_new_key = install_key(cluster).await?;
    if !munge::shares_key(&cluster.proof).await? {
        return Err(Obstacle::WrongKey);
    }
    check_port(cluster).await?;

    let place = cluster.place();
    if let Some(site) = &cluster.site_slurm {
        site_slurm::learn_names(site)?;
        prepare(place, &cluster.site).await?;
        site_slurm::install(site).await?;
        // Whether sessions can be adopted depends on which Slurm that has found.
        ssh_access::restrict()?;
    }
    let placeholders = cluster.tag.pool.placeholder_prefix();
    let is_newcomer = earlier.is_none() && names.claim_as_newcomer(cluster, &choices[0]).await;
    let become_a_node = async {
        let (node, old) =
            if is_newcomer { (choices[0].clone(), None) } else { free_name(vm, cluster, choices).await? };
        take_name(cluster, &node)?;
        names.follow(cluster.controller, cluster.feed_port(), cluster.tag.vm, &node, cluster.serves_names);
        if cluster.site_slurm.is_none() {
            prepare(place, &cluster.site).await?;
        }
        Ok::<_, Obstacle>((node, old))
    };
    let has_booking = async { if is_newcomer { Ok(false) } else { slurm().has_booking_on(&placeholders).await } };
    let (prepared, has_booking) = tokio::join!(become_a_node, has_booking);
    let (node, old) = prepared?;
    // Software needs the room, and the size of /tmp is about to be measured.
    guest::await_disks().await;
    // A VM that has been a node since it booted may have jobs, and so keeps the software that it has.
    if let Some(software) = cluster.pool.software.as_ref().filter(|it| earlier.is_none() && !software::is_installed(it))
    {
        install(software).await?;
        // Minutes may have passed, and the software may be a GPU's driver.
        return Err(Obstacle::Installed);
    }
    // A VM that is a node already may have jobs, and must be able to join again.
    if earlier.is_none() {
        hardware.check_for_gpus_without_a_driver()?;
    }
    folders::make(&cluster.slurmd_paths, &node)?;
    let hardware = hardware.with_tmp_disk(cluster.slurmd_paths.tmp_fs.as_deref());
    let subpool = Subpool { pool: cluster.tag.pool.clone(), cloud: cluster.cloud.clone() };
    let mut features = subpool.features(&cluster.pool.features);
    features.extend(cluster.site_slurm.as_ref().map(|_| subpool.pool.vm_set()));
    let member = Membership {
        slurmd_log: cluster.slurmd_paths.on(node.as_str()).log_file,
        node,
        tag: cluster.tag.clone(),
        controller: cluster.controller,
        features,
        revision: cluster.revision.clone(),
        feed_port: cluster.feed_port(),
        cloud_rank: cluster.pool.clouds.iter().position(|it| Some(it) == cluster.cloud.as_ref()).unwrap_or(0) as u32,
        cpu_bind: cluster.pool.cpu_bind,
        awaits_booking: has_booking?,
        awaits_names: cluster.serves_names,
        peers: cluster.vms.len(),
        whole_gpus: Some(hardware.devices.iter().map(|gpu| &gpu.file).collect::<BTreeSet<_>>().len() as u32),
        shape: hardware.shape.clone(),
    };
    let is_ours = |old: &Node| old.tag().as_ref() == Some(&member.tag);
    let (keeps_slurmd, must_release) = match old {
        Some(old) if is_ours(&old) && earlier.is_some() && old.mark() != Some(Mark::Left) => {
            let same_controller =
                earlier.is_some_and(|it| (it.controller, &it.revision) == (member.controller, &member.revision));
            // Slurm ends the jobs that finished under the old key only when the node registers again.
            (same_controller && !has_new_key && !old.state.down && !old.is_abandoned(), is_releasable(&old))
        }
        // Slurm has asked for this boot, and gives the node the state that it was told to when slurmd registers.
        Some(old) if is_ours(&old) && old.state.rebooting && old.shape == member.shape => (false, false),
        // A record from before this boot may hold jobs that have no process any more, and other hardware.
        Some(old) => {
            evict(&old, is_ours(&old), Jobs::Gone).await?;
            (false, !(is_ours(&old) && old.set_by_administrator()))
        }
        None => (false, !member.awaits_booking),
    };
    // A live slurmd neither registers again nor looks the controller up again.
    if !keeps_slurmd {
        member.slurmd().stop().await?;
    }
    member.save()?;
    // The controller opens a booked node as soon as it has registered, so the names must be in place before.
    if member.awaits_booking {
        names.wait(NAMES_LIMIT).await;
        names.obstacle().map_or(Ok(()), Err)?;
    }
    let began = Instant::now();
    if !member.slurmd().is_running() {
        files::make_dir("/etc/slurm", PUBLIC_DIR)?;
        files::write(LOCAL_GRES_FILE, hardware.gres_conf(), PUBLIC)?;
        member.slurmd().start().await?;
    }
    let start_time = began.elapsed();
    if must_release {
        names.wait(NAMES_LIMIT).await;
    }
    // With names still to come, or steps from an earlier record still here, the agent releases the node later.
    if must_release && names.obstacle().is_none() && (earlier.is_none() || jobs_with_steps().is_empty()) {
        if is_newcomer {
            have_released(&member, names).await?;
        } else {
            // slurmd registers a moment after it has started, and a busy VM takes longer over both.
            release_after(&member, start_time / 3).await?;
        }
    }
    Ok(member)
}

/// Says whether the key is a new one. A site's key also opens its own nodes, and a cloud may keep a VM's disk.
async fn install_key(cluster: &Cluster) -> oneburst_appliance::Result<bool> {
    if cluster.site_slurm.is_some() { cluster.key.install_in_memory().await } else { cluster.key.install().await }
}

pub async fn install(software: &Software) -> Result<(), Obstacle> {
    let stay_alive = async {
        loop {
            process::report_alive("installing software");
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
    };
    tokio::select! { installed = software::install(software) => Ok(installed?), never = stay_alive => never }
}

/// A VM whose GPUs have failed cannot join again. The jobs that it has must still reach the controller, whatever its key
/// and address are by now.
async fn keep_in_touch(cluster: &Cluster, member: &Membership) -> Result<(), Obstacle> {
    take_name(cluster, &member.node)?;
    let moved = Membership { controller: cluster.controller, revision: cluster.revision.clone(), ..member.clone() };
    if install_key(cluster).await? || moved != *member {
        if let Some(site) = &cluster.site_slurm {
            site_slurm::install(site).await?;
        }
        moved.save()?;
        member.slurmd().stop().await?;
        member.slurmd().start().await?;
    }
    Ok(())
}

/// Whether a drain is the worker's own to undo.
pub fn is_releasable(node: &Node) -> bool {
    matches!(node.mark(), Some(Mark::Joining | Mark::Left))
}

/// The name that the context asks for, and the one to fall back on.
pub fn name_choices(vm: &ThisVm, tag: &NodeTag) -> [NodeName; 2] {
    let asked = vm.context.get("SET_HOSTNAME").and_then(host_name).filter(|name| name != CONTROLLER_HOST);
    [asked.and_then(|name| name.parse().ok()).unwrap_or_else(|| spare_name(tag)), spare_name(tag)]
}

fn spare_name(tag: &NodeTag) -> NodeName {
    tag.pool.node_name(tag.vm).parse().expect("a host name can name a node")
}

pub fn take_name(cluster: &Cluster, name: &NodeName) -> Result<(), Obstacle> {
    host::set_name(name.as_str())?;
    Ok(host::set_addresses(&[(cluster.controller, cluster.head()), (cluster.own_address, name.as_str())])?)
}

pub async fn check_port(cluster: &Cluster) -> Result<(), Obstacle> {
    let connected = connect_to_slurmctld(cluster.slurmctld()).await;
    connected.map(drop).map_err(|cause| Obstacle::PortClosed { address: cluster.slurmctld(), cause })
}

/// The first name that no other living machine has, with the record that Slurm holds under it.
async fn free_name(vm: &ThisVm, cluster: &Cluster, names: [NodeName; 2]) -> Result<(NodeName, Option<Node>), Obstacle> {
    for name in &names {
        let old = match slurm().unexpected_node(name).await {
            Ok(old) => old,
            Err(error) => return Err(explain_refusal(cluster, error).await),
        };
        let free = match old.as_ref().map(Node::tag) {
            None => true,
            Some(Some(tag)) if tag.service == cluster.tag.service => {
                tag.vm == cluster.tag.vm || has_ended(vm, &tag).await?
            }
            Some(_) => false,
        };
        if free {
            return Ok((name.clone(), old));
        }
    }
    let [asked, spare] = names;
    Err(Obstacle::NameTaken(asked, spare))
}

async fn has_ended(vm: &ThisVm, other: &NodeTag) -> Result<bool, Obstacle> {
    match vm.gate.vm(other.vm).await {
        Err(error) if error.is_gone() => Ok(true),
        other => Ok(other?.state == VmState::Done),
    }
}

/// The key has been proven by now, so a refused credential is from a newer Slurm, or its time is wrong.
pub async fn explain_refusal(cluster: &Cluster, error: oneburst_slurm::Error) -> Obstacle {
    let refusals = ["authentication error", "Expired credential", "Rewound credential", "out of sync clocks"];
    if !refusals.iter().any(|words| error.says(words)) {
        return error.into();
    }
    match own_release(Some(cluster)).await {
        Ok(own) if own > cluster.slurm_release => Obstacle::NewerSlurm { own, controllers: cluster.slurm_release },
        _ => Obstacle::ClockSkew,
    }
}

/// The release of this VM's Slurm. Without a site's slurm.conf here, `squeue -V` would ask slurmctld, which may refuse.
pub async fn own_release(cluster: Option<&Cluster>) -> oneburst_slurm::Result<Version> {
    match cluster.and_then(|cluster| cluster.site_slurm.as_ref()) {
        Some(_) => slurm().client_version().await,
        None => Version::installed("slurmd").await,
    }
}

/// One update sets the binding and ends the drain. Unlike a registration, it also makes Slurm schedule at once.
pub async fn release(member: &Membership) -> Result<(), Obstacle> {
    release_after(member, Duration::ZERO).await
}

/// If the controller does not answer it may have opened the node all the same, and the node may have a job by now.
async fn have_released(member: &Membership, names: &Names) -> Result<(), Obstacle> {
    if names.have_node_opened().await || slurm().node(&member.node).await?.is_some_and(|node| !is_releasable(&node)) {
        return Ok(());
    }
    release(member).await
}

async fn release_after(member: &Membership, first_pause: Duration) -> Result<(), Obstacle> {
    let deadline = Instant::now() + REGISTRATION_LIMIT;
    let mut backoff = Backoff::new(first_pause.max(Duration::from_millis(25)), Duration::from_secs(1));
    loop {
        backoff.wait().await;
        let open = NodeChange::Open { cpu_bind: member.cpu_bind.map(CpuBind::as_str) };
        match slurm().change(&[&member.node], open).await {
            Err(error) if error.says("Invalid node name") => {
                let slurmd = member.slurmd();
                if Instant::now() > deadline || !slurmd.is_running() {
                    return Err(Obstacle::NotRegistered(why_unregistered(&slurmd).await));
                }
            }
            released => return Ok(released?),
        }
    }
}

async fn why_unregistered(slurmd: &Daemon) -> String {
    match slurmd.last_complaint() {
        Some(complaint) => complaint,
        None if slurmd.is_running() => {
            "it runs and has logged no error, as when the cluster has reached MaxNodeCount".to_owned()
        }
        None => slurmd.complaint_in_the_foreground().await.unwrap_or_else(|| "it has ended with no error".to_owned()),
    }
}
