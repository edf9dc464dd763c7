//! The steps from a booted VM to one whose slurmd has started, or that people can log in to.
//!
//! Users and mounts, the hosts and the firewall are set up meanwhile by their own tasks. A step that has to wait for one
//! of those returns, and is taken again when that has news.

use std::time::Duration;

use oneburst_appliance::files::{self, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::{LOCAL_GRES_FILE, process, software};
use oneburst_model::job_hooks::PRIVATE_TMP_FOLDER;
use oneburst_model::site_slurm::CONF_DIR;
use oneburst_model::software::Software;

use super::running::Node;
use super::state::State;
use crate::hardware::Hardware;
use crate::membership::Membership;
use crate::obstacle::Obstacle;
use crate::shared::{Assigned, Progress, Shared};
use crate::{diagnosis, folders, guest, key, network, site_slurm, ssh_access};

/// How often systemd's watchdog hears from the agent during a long installation.
const WATCHDOG_INTERVAL: Duration = Duration::from_secs(10);

pub async fn prepare_compute_node(
    assigned: &Assigned,
    measured: &mut Option<Hardware>,
    shared: &Shared,
) -> Result<Option<State>, Obstacle> {
    let settings = &assigned.settings;
    ssh_access::restrict()?;
    if settings.pool.is_closed {
        return Err(Obstacle::PoolClosed);
    }
    let (key, hardware) = tokio::join!(key::install(assigned), measure(measured.take()));
    let hardware = measured.insert(hardware?);
    key?;
    shared.controller_clock.get().map(|clock| clock.check_skew()).transpose()?;
    if !has_users_and_mounts(shared)? {
        return Ok(None);
    }
    if let Some(site) = &settings.site_slurm {
        site_slurm::install(site).await?;
    }
    // Software needs the room, and the size of /tmp is about to be measured.
    guest::await_disks().await;
    if let Some(disk) = &shared.scratch_disk {
        crate::scratch::mount(disk).await?;
    }
    if let Some(software) = settings.pool.software.as_ref().filter(|wanted| !software::is_installed(wanted)) {
        install(software).await?;
        // Minutes may have passed, and the software may be a GPU's driver.
        return Ok(Some(State::Preparing { hardware: None }));
    }
    if let Err(error) = hardware.check_for_gpus_without_a_driver() {
        *measured = None;
        return Err(error.into());
    }
    if !shared.orders.borrow().must_register {
        return Ok(None);
    }

    diagnosis::check_slurmctld_port(assigned).await?;
    network::set_own_names(assigned)?;
    folders::make(&settings.slurmd_paths, &assigned.name)?;
    if Membership::load().is_none() {
        folders::forget_earlier_jobs(&settings.slurmd_paths, &assigned.name)?;
    }
    // The agent has a /tmp of its own, which stays on the boot disk.
    let on_scratch = shared.scratch_disk.as_ref().map(|_| PRIVATE_TMP_FOLDER);
    let hardware = hardware.clone().with_tmp_disk(settings.slurmd_paths.tmp_fs.as_deref().or(on_scratch));
    files::make_dir(CONF_DIR, PUBLIC_DIR)?;
    files::write(LOCAL_GRES_FILE, hardware.gres_conf(), PUBLIC)?;
    let node = Node::start(Membership::new(assigned, &hardware), assigned, shared).await?;
    Ok(Some(State::Running(node)))
}

pub async fn prepare_login_node(assigned: &Assigned, shared: &Shared) -> Result<Option<State>, Obstacle> {
    // munged looks this VM's address up as it starts, and Slurm names a job's submitting host by that.
    network::set_own_names(assigned)?;
    key::install(assigned).await?;
    if !has_users_and_mounts(shared)? || shared.status.borrow().network != Progress::Done {
        return Ok(None);
    }
    if let Some(software) = &assigned.settings.pool.software {
        install(software).await?;
    }
    tracing::info!("serving logins as {}", assigned.name);
    Ok(Some(State::ServingLogins))
}

/// Measures on another thread, since a GPU's driver can take longer than the heartbeat may pause.
async fn measure(known: Option<Hardware>) -> Result<Hardware, Obstacle> {
    match known {
        Some(hardware) => Ok(hardware),
        None => Ok(tokio::task::spawn_blocking(Hardware::measure).await.expect("measuring does not panic")?),
    }
}

fn has_users_and_mounts(shared: &Shared) -> Result<bool, Obstacle> {
    match &shared.status.borrow().users_and_mounts {
        Progress::Pending => Ok(false),
        Progress::Failed(error) => Err(Obstacle::UsersAndMounts(error.clone())),
        Progress::Done => Ok(true),
    }
}

async fn install(software: &Software) -> Result<(), Obstacle> {
    let feed_the_watchdog = async {
        loop {
            process::report_alive("installing software");
            tokio::time::sleep(WATCHDOG_INTERVAL).await;
        }
    };
    let earlier_mounts = software::transient_mounts();
    tokio::select! {
        installed = software::install(software) => installed?,
        never = feed_the_watchdog => never,
    }
    if !software::transient_mounts().is_subset(&earlier_mounts) {
        software::repeat_setup_after_a_boot()?;
    }
    Ok(())
}
