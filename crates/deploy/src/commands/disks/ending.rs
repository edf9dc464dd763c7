//! Ends a controller without discarding what its disks hold.
//!
//! A VM can fail at any moment on its way down, and a terminate that arrives then is a delete. So the guest is powered
//! off first, which is refused in a failure, and the terminate is sent only to a VM that is off and so stays as it is.

use std::time::Duration;

use oneburst_model::{VmId, printable};
use oneburst_opennebula::direct::data_disks::DataDisks;
use oneburst_opennebula::{Error as CloudError, ImageState, Phase, VmDisks, VmRecord};
use tokio::time::Instant;

use crate::commands::progress::Progress;
use crate::commands::watch::describe;
use crate::{Console, Error};

/// A controller's database may take this long to shut down.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(180);
/// oned answers a request before it changes the VM's state, so the same one is not sent again for this long.
const TIME_TO_BEGIN: Duration = Duration::from_secs(10);

/// Fails if the VM holds the cluster's disks and only the cloud's administrator can get them back.
pub fn check_can_be_ended(vm: &VmDisks) -> Result<(), Error> {
    let host = printable(vm.host.as_deref().unwrap_or("unknown"));
    let cause = vm.error.as_ref().map(|error| format!("\noned says: {}", printable(error))).unwrap_or_default();
    match vm.phase {
        _ if vm.disks.is_empty() => Ok(()),
        Phase::Failed if vm.are_on_the_host() => Err(Error::OnlyCopyInFailedVm { vm: vm.vm, host, cause }),
        Phase::Failed => Err(Error::DisksInFailedVm { vm: vm.vm, cause }),
        Phase::Lost if vm.are_on_the_host() => Err(Error::OnlyCopyOnLostHost { vm: vm.vm, host }),
        Phase::Lost => Err(Error::ControllerLost(vm.vm)),
        _ => Ok(()),
    }
}

pub struct Ending<'a> {
    disks: DataDisks<'a>,
    vm: VmId,
    /// How long the guest may take to shut down. `None` pulls the plug.
    grace: Option<Duration>,
    /// False if the user has asked for the data to be deleted.
    keeps_data: bool,
    progress: Progress,
    asked_to_power_off: Option<Instant>,
    last_request: Option<(&'static str, Instant)>,
    /// Whether it was last seen in a state before its first boot.
    has_never_run: bool,
}

impl<'a> Ending<'a> {
    pub fn new(disks: DataDisks<'a>, vm: VmId, limit: Duration) -> Self {
        Self {
            disks,
            vm,
            grace: Some(SHUTDOWN_GRACE.min(limit)),
            keeps_data: true,
            progress: Progress::new(limit + SHUTDOWN_GRACE),
            asked_to_power_off: None,
            last_request: None,
            has_never_run: false,
        }
    }

    /// As `destroy` is told to.
    pub fn for_destroy(self, is_hard: bool, keeps_data: bool) -> Self {
        Self { grace: if is_hard { None } else { self.grace }, keeps_data, ..self }
    }

    /// Returns once the guest no longer runs.
    pub async fn power_off(&mut self, console: &mut Console<'_>) -> Result<(), Error> {
        let is_down = |phase| !matches!(phase, Phase::Running | Phase::PoweringOff | Phase::Copying | Phase::Changing);
        self.step_until(is_down, console).await
    }

    /// Returns once the VM is gone, and its disks are in their images.
    pub async fn finish(mut self, console: &mut Console<'_>) -> Result<(), Error> {
        self.step_until(|phase| phase == Phase::Done, console).await?;
        if self.has_never_run {
            // oned puts the images of any VM that has failed in ERROR, but this one has not written to them.
            for image in self.disks.images().await?.into_iter().flatten() {
                if image.state == ImageState::Error {
                    self.disks.cloud.enable_image(image.id).await?;
                }
            }
        }
        Ok(())
    }

    async fn step_until(&mut self, is_goal: impl Fn(Phase) -> bool, console: &mut Console<'_>) -> Result<(), Error> {
        loop {
            let lines = match self.step(&is_goal).await {
                Ok(None) => return Ok(()),
                Ok(Some(lines)) => lines,
                Err(Error::Cloud(error @ CloudError::Unreachable { .. })) => vec![error.in_brief()],
                Err(error) => return Err(error),
            };
            self.progress.wait(lines, console).await.map_err(Error::ControllerNotEnded)?;
        }
    }

    /// What is waited for, in words. `None` at the goal.
    async fn step(&mut self, is_goal: impl Fn(Phase) -> bool) -> Result<Option<Vec<String>>, Error> {
        let record = self.disks.cloud.vm_record(self.vm).await?;
        let vm = record.disks();
        self.progress.note_copying(&vm);
        if self.keeps_data {
            check_can_be_ended(&vm)?;
        }
        if is_goal(vm.phase) {
            return Ok(None);
        }
        let mut lines = vec![format!("ending the controller: {}", describe(&record.vm))];
        if let Some(action) = self.next_action(vm.phase) {
            match self.send(action, &record).await {
                // It has just passed into a state that takes no such request.
                Err(CloudError::Refused { reason, .. }) => {
                    self.last_request = None;
                    lines.push(reason);
                }
                outcome => outcome?,
            }
        }
        Ok(Some(lines))
    }

    fn next_action(&mut self, phase: Phase) -> Option<&'static str> {
        let waited = self.asked_to_power_off.map_or(Duration::ZERO, |at| at.elapsed());
        let is_overdue = self.grace.is_none_or(|grace| waited > grace);
        let action = match phase {
            Phase::Running | Phase::PoweringOff if is_overdue => "poweroff-hard",
            Phase::Running => "poweroff",
            Phase::PoweringOff => {
                self.asked_to_power_off.get_or_insert_with(Instant::now);
                return None;
            }
            Phase::Off | Phase::Unplaced | Phase::NeverBooted => "terminate",
            // These two are reached only if the data is to be deleted.
            Phase::Failed | Phase::Lost => "terminate-hard",
            Phase::Copying | Phase::Changing | Phase::Done => return None,
        };
        self.has_never_run = matches!(phase, Phase::Unplaced | Phase::NeverBooted);
        if phase == Phase::Running {
            self.asked_to_power_off.get_or_insert_with(Instant::now);
        }
        let is_under_way = self.last_request.is_some_and(|(last, at)| last == action && at.elapsed() < TIME_TO_BEGIN);
        (!is_under_way).then_some(action)
    }

    async fn send(&mut self, action: &'static str, record: &VmRecord) -> Result<(), CloudError> {
        if record.vm.ready {
            self.disks.note_controller(self.vm).await?;
        }
        self.last_request = Some((action, Instant::now()));
        self.disks.cloud.act_on_vm(self.vm, action).await
    }
}
