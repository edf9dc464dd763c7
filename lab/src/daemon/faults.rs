//! Switches a fault on or off, in the clouds and the VMs that it is meant for.

use anyhow::{Context, Result, ensure};
use oneburst_emulator::FaultScope;
use oneburst_model::CONTROLLER_ROLE;

use super::machine::QueuedStep;
use super::oned::Oned;
use super::{Daemon, lock, volume};
use crate::fault::{Fault, GuestFault, ScopedFault};

impl Daemon {
    pub(super) async fn start_fault(&self, scoped: &ScopedFault) -> Result<()> {
        if let Some(role) = &scoped.role {
            self.role(role).await?;
        }
        for nth in self.clouds.chosen(scoped.cloud.as_deref())? {
            let role = scoped.role.clone();
            let room = scoped.room;
            match scoped.fault {
                Fault::Cloud(fault) => {
                    self.clouds.members[nth].cloud.start_fault(fault, FaultScope { role, room }).await?
                }
                Fault::Oned(fault) => self.oned(nth)?.start_fault(fault, scoped, self.oned(0)?).await?,
                Fault::Guest(fault) => {
                    ensure!(room == 0, "--room goes only with no-capacity, no-lease and no-quota");
                    ensure!(!self.plan.runs_qemu(), "that fault acts inside the lab's own VMs, and --qemu has none");
                    lock(&self.faults[nth]).start(fault, role)?;
                }
            }
        }
        Ok(())
    }

    pub(super) async fn end_fault(&self, fault: Fault, cloud: Option<&str>) -> Result<()> {
        for nth in self.clouds.chosen(cloud)? {
            match fault {
                Fault::Cloud(fault) => self.clouds.members[nth].cloud.end_fault(fault).await?,
                Fault::Oned(fault) => self.oned(nth)?.end_fault(fault).await?,
                Fault::Guest(fault) => lock(&self.faults[nth]).end(fault),
            }
        }
        if let Fault::Guest(_) = fault { self.spread_faults().await } else { Ok(()) }
    }

    fn oned(&self, nth: usize) -> Result<&Oned> {
        self.clouds.members[nth].oned.as_deref().context("that fault needs a cluster file with [clouds.NAME]")
    }

    pub(super) async fn spread_faults(&self) -> Result<()> {
        volume::set_full(&self.home(), lock(&self.faults[0]).affects(GuestFault::HomeFull, CONTROLLER_ROLE))?;
        let answers: Vec<_> =
            self.machines().iter().map(|(id, machine)| (*id, machine.send(QueuedStep::FollowFaults))).collect();
        for (id, answer) in answers {
            answer.await.unwrap_or(Ok(())).with_context(|| format!("VM {id} did not take the change"))?;
        }
        Ok(())
    }
}
