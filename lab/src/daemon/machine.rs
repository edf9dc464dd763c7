//! The hypervisor: a task for each VM, which carries out OpenNebula's commands in order.

use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use oneburst_emulator::{HostCommand, HostEvent, VmSpec, Volume};
use oneburst_model::VmId;
use tokio::sync::{mpsc, oneshot};

use super::guest::Running;
use super::site_hosts::is_site_host;
use super::{Daemon, data_disks, unix_time};
use crate::files;
use crate::vm::Environment;

/// Slurm takes a node for rebooted only if its boot time, in whole seconds, is after the request.
const FIRMWARE_TIME: Duration = Duration::from_secs(2);

/// What the commands can know of a VM that OpenNebula has tried to boot.
pub struct Machine {
    steps: mpsc::UnboundedSender<Step>,
    pub started_ms: u64,
    pub pid: Option<u32>,
    pub environment: Environment,
    /// Its state disk, if it has one.
    pub state: Option<Volume>,
}

enum Step {
    Host(HostCommand),
    /// The guest has rebooted itself, of which OpenNebula sees nothing.
    Reboot,
    Lab(QueuedStep, oneshot::Sender<Result<()>>),
}

#[derive(Clone, Copy)]
pub enum QueuedStep {
    Crash,
    SetFrozen(bool),
    FollowFaults,
    /// For a site's host, which has no cloud to ask for it.
    Reboot {
        is_hard: bool,
    },
}

impl Machine {
    /// The answer comes when the step is done. None comes for a VM that has been terminated.
    pub fn send(&self, step: QueuedStep) -> oneshot::Receiver<Result<()>> {
        let (done, answer) = oneshot::channel();
        let _ = self.steps.send(Step::Lab(step, done));
        answer
    }
}

pub async fn dispatch(daemon: Arc<Daemon>, mut commands: mpsc::UnboundedReceiver<HostCommand>) {
    while let Some(command) = commands.recv().await {
        give(&daemon, command);
    }
}

pub fn give(daemon: &Arc<Daemon>, command: HostCommand) {
    let (HostCommand::Boot(VmSpec { id, .. })
    | HostCommand::Reconfigure(VmSpec { id, .. })
    | HostCommand::Shutdown(id)
    | HostCommand::Suspend(id)
    | HostCommand::Destroy(id)) = command;
    let mut machines = daemon.machines();
    let machine = machines.entry(id).or_insert_with(|| {
        let (steps, queue) = mpsc::unbounded_channel();
        tokio::spawn(Supervisor { daemon: daemon.clone(), id, running: None, spec: None }.supervise(queue));
        Machine {
            steps,
            started_ms: unix_time().as_millis() as u64,
            pid: None,
            environment: Environment::new(),
            state: None,
        }
    });
    // A terminated VM's task has ended, having reported all that there was to report.
    let _ = machine.steps.send(Step::Host(command));
}

struct Supervisor {
    daemon: Arc<Daemon>,
    id: VmId,
    running: Option<Running>,
    /// What it last booted with.
    spec: Option<VmSpec>,
}

impl Supervisor {
    async fn supervise(mut self, mut queue: mpsc::UnboundedReceiver<Step>) {
        loop {
            let step = match &mut self.running {
                Some(running) => tokio::select! {
                    step = queue.recv() => step,
                    reboots = running.ended() => Some(if reboots { Step::Reboot } else { Step::Host(HostCommand::Destroy(self.id)) }),
                },
                None => queue.recv().await,
            };
            match (step, &mut self.running) {
                (None, _) => return,
                (Some(Step::Host(HostCommand::Suspend(_))), Some(_)) => self.set_halted(true).await,
                (Some(Step::Host(HostCommand::Boot(_))), Some(running)) if running.is_halted => {
                    self.set_halted(false).await
                }
                (Some(Step::Host(HostCommand::Boot(spec))), _) => self.boot(spec).await,
                (Some(Step::Host(HostCommand::Reconfigure(spec))), _) => self.reconfigure(spec).await,
                (Some(Step::Reboot), _) => self.reboot().await,
                (Some(Step::Host(HostCommand::Shutdown(_))), Some(running)) => running.begin_shutdown().await,
                (Some(Step::Host(_)), _) => {
                    self.stop(HostEvent::Stopped).await;
                    let (cloud, id) = self.daemon.clouds.of(self.id);
                    if !is_site_host(self.id) && cloud.is_terminated(id) {
                        return self.discard_disk();
                    }
                }
                (Some(Step::Lab(step, done)), _) => drop(done.send(self.run(step).await)),
            }
        }
    }

    async fn run(&mut self, step: QueuedStep) -> Result<()> {
        match (step, &mut self.running) {
            (QueuedStep::Crash, _) => self.stop(HostEvent::Lost).await,
            (QueuedStep::SetFrozen(is_frozen), Some(running)) => running.set_frozen(is_frozen).await?,
            (QueuedStep::SetFrozen(_), None) => anyhow::bail!("VM {} is not running", self.id),
            (QueuedStep::FollowFaults, Some(running)) => running.follow_faults(&self.daemon).await?,
            (QueuedStep::FollowFaults, None) => {}
            (QueuedStep::Reboot { is_hard }, running) => {
                if let Some(running) = running.as_mut().filter(|_| !is_hard) {
                    running.begin_shutdown().await;
                    running.ended().await;
                }
                self.reboot().await;
            }
        }
        Ok(())
    }

    async fn set_halted(&mut self, is_halted: bool) {
        if let Some(running) = &mut self.running
            && let Err(error) = running.set_halted(is_halted).await
        {
            self.log_error(&error);
        }
        self.publish(if is_halted { HostEvent::Stopped } else { HostEvent::Running });
    }

    async fn reconfigure(&mut self, spec: VmSpec) {
        if let Some(running) = &mut self.running
            && let Err(error) = running.change_context(&self.daemon, &spec).await
        {
            self.log_error(&error.context(format!("VM {} cannot take its new context", self.id)));
        }
        self.spec = Some(spec);
    }

    async fn reboot(&mut self) {
        let (Some(ended), Some(spec)) = (self.running.take(), &self.spec) else { return };
        ended.destroy().await;
        tokio::time::sleep(FIRMWARE_TIME).await;
        self.running = Running::boot(&self.daemon, spec).await.inspect_err(|error| self.log_error(error)).ok();
        if self.running.is_some() { self.note_boot() } else { self.publish(HostEvent::Stopped) }
    }

    async fn boot(&mut self, spec: VmSpec) {
        self.spec = Some(spec.clone());
        match Running::boot(&self.daemon, &spec).await {
            Ok(running) => {
                self.running = Some(running);
                self.publish(HostEvent::Running);
                // With REPORT_READY, one-context reports it whatever the agent has done so far.
                let reports = spec.context.get("REPORT_READY").is_some_and(|value| value.eq_ignore_ascii_case("YES"));
                if reports || self.daemon.plan.boot_scripts.contains_key(&spec.role) {
                    let (cloud, id) = self.daemon.clouds.of(self.id);
                    // It fails only for a VM that never was.
                    let _ = cloud.set_attribute(id, "READY", "YES").await;
                }
            }
            Err(error) => {
                self.log_error(&error.context(format!("VM {} cannot boot", self.id)));
                self.publish(HostEvent::BootFailed);
            }
        }
    }

    async fn stop(&mut self, event: HostEvent) {
        if let Some(running) = self.running.take() {
            running.destroy().await;
        }
        self.publish(event);
    }

    fn publish(&self, event: HostEvent) {
        self.note_boot();
        if !is_site_host(self.id) {
            let (cloud, id) = self.daemon.clouds.of(self.id);
            cloud.report(id, event);
        }
    }

    /// Tells the commands how to enter the present boot, or that there is none.
    fn note_boot(&self) {
        if let Some(machine) = self.daemon.machines().get_mut(&self.id) {
            machine.state = self.spec.as_ref().and_then(data_disks::of).map(|[state, _]| state);
            machine.pid = self.running.as_ref().and_then(Running::pid);
            machine.environment = self.running.as_ref().map(|running| running.environment.clone()).unwrap_or_default();
        }
    }

    fn discard_disk(&self) {
        if let Err(error) = files::remove_tree(&self.daemon.disk(self.id).overlay()) {
            self.log_error(&error);
        }
    }

    /// Writes an error to the lab's log, and to the VM's, where whoever misses the VM will look.
    fn log_error(&self, error: &anyhow::Error) {
        eprintln!("{error:#}");
        if let Ok(mut log) = files::append(self.daemon.disk(self.id).agent_log()) {
            let _ = writeln!(log, "lab: {error:#}");
        }
    }
}
