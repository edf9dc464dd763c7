//! The steps that go through OneGate. They run in the background, since one can take minutes to be answered.

use std::cell::RefCell;
use std::rc::Rc;

use oneburst_appliance::record::{self, sentence};
use oneburst_cluster::PoolName;
use oneburst_onegate::{Action as VmAction, Client, Error, ServiceState};
use tokio::sync::Semaphore;

use crate::observe::CloudWatch;
use crate::plan::Action;
use crate::snapshot::{Answer, Outcome};
use crate::time::Time;

const AT_ONCE: usize = 8;

pub struct CloudHands {
    gate: Client,
    watch: Rc<CloudWatch>,
    turns: Semaphore,
    /// The number of the latest scale, and what became of it.
    scale: RefCell<(u64, Option<Answer>)>,
}

impl CloudHands {
    pub fn new(gate: Client, watch: Rc<CloudWatch>) -> Rc<Self> {
        Rc::new(Self { gate, watch, turns: Semaphore::new(AT_ONCE), scale: RefCell::default() })
    }

    pub fn answer(&self) -> Option<Answer> {
        self.scale.borrow().1.clone()
    }

    /// Does nothing for an action that is not the cloud's.
    pub fn start(self: &Rc<Self>, action: &Action) {
        let hands = Rc::clone(self);
        let (vm, vm_action) = match *action {
            Action::Grow { ref pool, from, to } => {
                let number = self.scale.borrow().0 + 1;
                self.scale.replace((number, Some(Answer { at: Time::now(), outcome: Outcome::Awaited })));
                tokio::task::spawn_local(hands.grow(number, pool.clone(), from, to));
                return;
            }
            Action::MarkReady { vm } => (vm, None),
            Action::Terminate { vm, hard: false } => (vm, Some(VmAction::Terminate)),
            Action::Terminate { vm, hard: true } => (vm, Some(VmAction::TerminateHard)),
            Action::PowerOff { vm } => (vm, Some(VmAction::Poweroff)),
            Action::PowerOn { vm } => (vm, Some(VmAction::Resume)),
            _ => return,
        };
        tokio::task::spawn_local(async move {
            let _turn = hands.turns.acquire().await;
            let outcome = match vm_action {
                Some(vm_action) => hands.gate.act(vm, vm_action).await,
                None => hands.gate.publish(vm, &[(record::READY, sentence("YES"))]).await,
            };
            match outcome {
                Err(error) if !error.is_gone() => tracing::warn!("{error}"),
                _ => hands.watch.hurry(),
            }
        });
    }

    async fn grow(self: Rc<Self>, number: u64, pool: PoolName, from: u32, to: u32) {
        let outcome = if self.still_lists(&pool, from, to).await {
            match self.gate.scale(pool.as_str(), to).await.inspect_err(|error| tracing::warn!("{error}")) {
                Ok(()) => Outcome::Accepted,
                Err(error @ Error::Refused { .. }) => Outcome::Refused(error.to_string()),
                Err(_) => Outcome::Unknown,
            }
        } else {
            tracing::info!("the request for pool {pool} was not sent: the service has changed, or cannot be read");
            Outcome::NotSent
        };
        // The answer to an earlier scale may come after the next one was sent.
        if self.scale.borrow().0 == number {
            self.scale.replace((number, Some(Answer { at: Time::now(), outcome })));
        }
        self.watch.hurry();
    }

    /// A scale names a total. After someone else's it could be a smaller one, and OneFlow would end the oldest VMs.
    async fn still_lists(&self, pool: &PoolName, from: u32, to: u32) -> bool {
        let Ok(service) = self.gate.service().await else { return false };
        let unchanged = |role: &oneburst_onegate::Role| {
            role.members.len() + role.unreadable == from as usize && role.cardinality < to
        };
        service.state == ServiceState::Running && service.role(pool.as_str()).is_some_and(unchanged)
    }
}
