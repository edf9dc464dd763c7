//! Copies the data disks off the controller's host, where a datastore leaves the only current data there.
//!
//! With a backup datastore oned makes the copies, on a schedule. Without one, a controller that talks to oned saves the
//! disks as images. One in a OneFlow service can do neither itself, and only watches the schedule that `deploy` has set.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context as _, bail};
use oneburst_appliance::clock;
use oneburst_appliance::files::PUBLIC;
use oneburst_appliance::store::Store;
use oneburst_model::encoding::decode;
use oneburst_model::rollout::CHANGE_VARIABLE;
use oneburst_model::{Problem, Time, printable, roughly};
use oneburst_opennebula::direct::Deployment;
use oneburst_opennebula::direct::copies::{
    Copies, FIRST_COPY_AFTER, backup_datastore, backup_hours, saved_name, schedule_backups,
};
use oneburst_opennebula::direct::data_disks::{DataDisks, ROLES, TARGETS, longest_copy_time};
use oneburst_opennebula::{ImageState, Phase, VmDisks};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::Agent;
use super::observe::is_stopping;
use crate::provider::Provider;
use crate::store;
use crate::store::report::DataCopyAge;

const HOUR: Duration = Duration::from_secs(3600);
const POLL_INTERVAL_DURING_A_COPY: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);

/// What the agent's loop tells the task.
#[derive(Clone, PartialEq)]
struct Orders {
    every: Duration,
    /// The name that the cluster's images have. Only the direct provider needs it.
    cluster: Option<String>,
    /// While an upgrade is uncommitted or the cluster is being stopped, a copy would only be in the way.
    is_paused: bool,
    /// It differs with each change by `deploy`, which may have scheduled backups.
    change: String,
}

/// What is known of disks that are on the host.
#[derive(Clone, Debug, PartialEq)]
struct CopyStatus {
    /// When this VM was made, at which time the images were current.
    vm_created_at: Time,
    last_copy: Option<Time>,
    /// How often copies are made. `None` if nothing makes any.
    every: Option<Duration>,
    /// Why the latest attempt has failed.
    failure: Option<String>,
}

#[derive(Default)]
pub struct DataCopies {
    /// `None` until the task has been started.
    orders: Option<watch::Sender<Orders>>,
    /// `None` if the datastore itself has the data, or that is not known yet.
    status: Rc<RefCell<Option<CopyStatus>>>,
}

impl<P: Provider> Agent<P> {
    /// Has the data disks copied, and tells `status` how well the data is kept. Returns a warning for it.
    pub(super) fn keep_data_copies(&mut self) -> Option<String> {
        let context = self.context.current();
        let config = &self.configuration.accepted().config;
        if !self.mode.has_data_disks {
            return config.data_disks().map(|_| {
                "the cluster has no data disks, so all that the controller holds goes with its VM. \"Moving a cluster\" in \
                 state.md of the manual has the steps; for a throwaway cluster, set `keep = false` under [state]"
                    .to_owned()
            });
        }
        let orders = Orders {
            every: config.state.clone().unwrap_or_default().copy_every,
            cluster: context.get(Deployment::VARIABLE).and_then(decode).map(|deployment: Deployment| deployment.name),
            is_paused: self.is_upgrade_uncommitted() || is_stopping(context),
            change: context.get(CHANGE_VARIABLE).unwrap_or_default().to_owned(),
        };
        self.data_copies.order(&self.provider, orders);
        self.report.data_copy = self.data_copies.age();
        self.problems.extend(self.data_copies.problem(clock::wall()));
        self.data_copies.warning()
    }
}

impl DataCopies {
    /// Gives the task its orders, and starts it at the first call.
    fn order(&mut self, provider: &Rc<impl Provider>, new: Orders) {
        if let Some(orders) = &self.orders {
            orders.send_if_modified(|old| std::mem::replace(old, new.clone()) != new);
            return;
        }
        let (sender, receiver) = watch::channel(new);
        self.orders = Some(sender);
        tokio::task::spawn_local(run(Rc::clone(provider), receiver, Rc::clone(&self.status)));
    }

    fn age(&self) -> Option<DataCopyAge> {
        self.status.borrow().as_ref().map(|status| DataCopyAge { made_at_ms: status.last_copy })
    }

    fn problem(&self, now: Time) -> Option<Problem> {
        self.status.borrow().as_ref()?.problem(now).map(Problem::from_error)
    }

    /// Warns that no copies are made. It is no problem, since the administrator has agreed to it at `deploy`, or has
    /// started the service by hand.
    fn warning(&self) -> Option<String> {
        self.status.borrow().as_ref()?.every.is_none().then(|| {
            "the controller's host has the only current copy of /home, and no other is being made. Have the cloud's \
             administrator give your account a backup datastore, and run `oneburst deploy`"
                .to_owned()
        })
    }
}

impl CopyStatus {
    fn problem(&self, now: Time) -> Option<String> {
        let every = self.every?;
        let at_risk = now.since(self.last_copy.unwrap_or_default().max(self.vm_created_at));
        let at_stake = format!("all that was written in the last {} is on that host alone", roughly(at_risk));
        match &self.failure {
            Some(cause) => {
                Some(format!("the data cannot be copied off the controller's host, and {at_stake}: {cause}"))
            }
            None if at_risk > every + (every / 2).max(2 * HOUR) => Some(format!(
                "the copy of the data off the controller's host is overdue, and {at_stake}; see `onevm show` for its VM"
            )),
            None => None,
        }
    }
}

/// The task that keeps the copies. It never returns.
async fn run(
    provider: Rc<impl Provider>,
    mut orders: watch::Receiver<Orders>,
    status: Rc<RefCell<Option<CopyStatus>>>,
) {
    let mut retry = FIRST_RETRY;
    loop {
        let current = orders.borrow_and_update().clone();
        let pause = match copy_if_due(&*provider, &current, &status).await {
            Ok(pause) => {
                retry = FIRST_RETRY;
                pause
            }
            // `status` says already that the cloud does not answer, and the copy becomes overdue if that lasts.
            Err(error) => {
                tracing::debug!("cannot see to the copies of the data: {error:#}");
                retry = (2 * retry).min(HOUR);
                retry
            }
        };
        tokio::select! {
            () = sleep(pause.min(current.every).clamp(FIRST_RETRY, HOUR)) => {}
            Ok(()) = orders.changed() => {}
        }
    }
}

/// Notes how the data is kept, and saves the disks if that is due. Returns the time until it should be called again.
async fn copy_if_due(
    provider: &impl Provider,
    orders: &Orders,
    status: &RefCell<Option<CopyStatus>>,
) -> anyhow::Result<Duration> {
    let vm = VmDisks::read(&provider.own_record().await?);
    let Some(cluster) = &orders.cluster else {
        status.replace(vm.are_on_the_host().then(|| watch_backups(&vm, &LastBackup::path())));
        return Ok(if vm.phase == Phase::Copying { POLL_INTERVAL_DURING_A_COPY } else { HOUR });
    };
    let login = provider.home_login().context("the controller is not logged in")?;
    let disks = DataDisks { cloud: &login.client, user: login.user, cluster };
    disks.note_controller(vm.vm).await?;
    if !vm.are_on_the_host() {
        status.take();
        return Ok(HOUR);
    }

    let copies = Copies::list(disks).await?;
    let (vm_created_at, last_copy) = (Time::from_secs(vm.created_at), copies.newest().map(|copy| copy.made_at));
    let earlier = status.take().filter(|earlier| earlier.last_copy == last_copy);
    let failure = earlier.and_then(|earlier| earlier.failure);
    let mut new = CopyStatus { vm_created_at, last_copy, every: Some(orders.every), failure };
    status.replace(Some(new.clone()));
    if orders.is_paused || vm.phase != Phase::Running {
        return Ok(POLL_INTERVAL_DURING_A_COPY);
    }
    if let Err(error) = copies.prune(disks.cloud).await {
        tracing::warn!("cannot delete an outdated copy of the data: {}", error.in_brief());
    }

    let (mut every, mut leeway) = (orders.every, Duration::ZERO);
    if let Some(datastore) = backup_datastore(&disks.cloud.datastores().await?) {
        match schedule_backups(disks.cloud, &vm, datastore.id, every).await {
            // If a backup is an hour late, the disks are saved as if there were none.
            Ok(_) => (every, leeway) = (HOUR * backup_hours(every) as u32, HOUR),
            Err(error) => {
                tracing::warn!("cannot schedule backups, so the disks are saved instead: {}", error.in_brief())
            }
        }
    }
    let first = vm_created_at + FIRST_COPY_AFTER.min(every);
    let due = last_copy.map_or(first, |last| (last + every).max(first)) + leeway;
    if clock::wall() < due {
        return Ok(due.since(clock::wall()));
    }
    match save(disks, &vm).await {
        Ok(()) => {
            tracing::info!("copied the data off this VM's host");
            Ok(Duration::ZERO)
        }
        Err(error) => {
            new.failure = Some(printable(&format!("{error:#}")));
            status.replace(Some(new));
            Ok(HOUR)
        }
    }
}

/// Saves both data disks as images.
///
/// Each image is the disk at one instant, as after a power cut, which the file systems, the directory and the database
/// all survive. The state goes first, so that every job which it has as finished has its output in the copy of `/home`.
async fn save(disks: DataDisks<'_>, vm: &VmDisks) -> anyhow::Result<()> {
    let began = clock::wall();
    for (role, target) in ROLES.into_iter().zip(TARGETS) {
        let disk = vm.with_target(target).with_context(|| format!("the VM has no disk {target}"))?;
        let id = disks.cloud.save_disk_as(vm.vm, disk.id, &saved_name(disks, role, began)).await?;
        let (started, limit) = (Instant::now(), longest_copy_time(disk.size_mib));
        loop {
            sleep((started.elapsed() / 10).clamp(Duration::from_millis(200), POLL_INTERVAL_DURING_A_COPY)).await;
            // oned goes on with the copy while it is out of reach.
            let images = disks.cloud.own_images(disks.user).await.ok();
            match images.map(|all| all.iter().find(|image| image.id == id).map(|image| image.state)) {
                Some(Some(ImageState::Ready)) => break,
                Some(Some(ImageState::Error) | None) => {
                    let cause = disks.cloud.vm_record(vm.vm).await?.disks().error;
                    bail!("saving the {role} disk has failed: {}", cause.as_deref().unwrap_or("oned gives no reason"));
                }
                _ if started.elapsed() > limit => bail!("saving the {role} disk has not ended in {}", roughly(limit)),
                _ => {}
            }
        }
    }
    Ok(())
}

/// OneGate shows a backup's id and not its date, so the date is noted when the id first appears.
#[derive(Serialize, Deserialize)]
struct LastBackup {
    image: u32,
    made_at: Time,
}

impl LastBackup {
    fn path() -> PathBuf {
        Path::new(store::DIR).join("last-backup.json")
    }
}

fn watch_backups(vm: &VmDisks, note: &Path) -> CopyStatus {
    let note = Store::<LastBackup>::new(note, 1, PUBLIC);
    let mut last = note.load_or_set_aside().inspect_err(|error| tracing::warn!("{error}")).ok().flatten();
    let schedule = vm.backup_schedule.as_ref();
    // A backup that is under way has neither succeeded nor failed.
    let last_run =
        schedule.and_then(|schedule| schedule.last_run).filter(|_| vm.phase == Phase::Running).map(Time::from_secs);
    if let Some((image, made_at)) = vm.last_backup.zip(last_run)
        && last.as_ref().is_none_or(|last| last.image != image)
    {
        let new = last.insert(LastBackup { image, made_at });
        if let Err(error) = note.save(new) {
            tracing::warn!("{error}");
        }
    }
    let last_copy = last.map(|last| last.made_at);
    let failure = match schedule.and_then(|schedule| schedule.refusal.as_deref()) {
        Some(refusal) => Some(refusal),
        None if last_run > last_copy => Some(vm.error.as_deref().unwrap_or("the last backup has failed")),
        None => None,
    };
    CopyStatus {
        vm_created_at: Time::from_secs(vm.created_at),
        last_copy,
        every: schedule.map(|schedule| HOUR * schedule.every_hours.unwrap_or(24) as u32),
        failure: failure.map(printable),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const DAY: u64 = 24 * 3600;

    fn vm(lcm_state: &str, last_run: u64, backups: &[&str]) -> VmDisks {
        let action =
            json!({ "ID": "0", "ACTION": "backup", "REPEAT": "3", "DAYS": "24", "DONE": last_run.to_string() });
        VmDisks::read(&json!({
            "STATE": "3", "LCM_STATE": lcm_state, "STIME": "1", "TEMPLATE": { "SCHED_ACTION": action },
            "USER_TEMPLATE": { "ERROR": "BACKUP: no space" }, "BACKUPS": { "BACKUP_IDS": { "ID": backups } },
        }))
    }

    #[test]
    fn a_run_of_the_schedule_counts_as_a_copy_only_if_a_new_backup_has_come_of_it() {
        let folder = tempfile::tempdir().unwrap();
        let look = |vm: VmDisks| {
            let status = watch_backups(&vm, &folder.path().join("note"));
            (status.last_copy.map(Time::secs), status.failure)
        };
        assert_eq!(look(vm("3", 0, &[])), (None, None));
        assert_eq!(look(vm("3", DAY, &["7"])), (Some(DAY), None));
        assert_eq!(look(vm("69", 2 * DAY, &["7"])), (Some(DAY), None));
        assert_eq!(look(vm("3", 2 * DAY, &["7"])), (Some(DAY), Some("BACKUP: no space".to_owned())));
        assert_eq!(look(vm("3", 3 * DAY, &["7", "9"])), (Some(3 * DAY), None));
    }

    #[test]
    fn a_copy_is_overdue_half_a_day_late_counted_from_the_vms_start_if_that_is_later() {
        let is_overdue = |created: u64, copied: u64, now: u64| {
            let (vm_created_at, last_copy) = (Time::from_secs(created), Some(Time::from_secs(copied)));
            let status = CopyStatus { vm_created_at, last_copy, every: Some(24 * HOUR), failure: None };
            status.problem(Time::from_secs(now)).is_some()
        };
        assert!(!is_overdue(0, DAY, 2 * DAY + DAY / 2) && is_overdue(0, DAY, 2 * DAY + DAY / 2 + 1));
        assert!(!is_overdue(30 * DAY, DAY, 31 * DAY));
    }
}
