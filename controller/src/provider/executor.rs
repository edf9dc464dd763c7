//! Sends a plan's requests to the provider in the background, since one can take minutes to be answered.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::{CloudName, Moment};
use oneburst_planner::{Action, Outcome, Step, StepResult};
use tokio::sync::{Semaphore, oneshot};

use super::{Provider, Request};

const VM_ACTIONS_AT_ONCE: usize = 8;
/// An action that has waited its turn is sent only if a plan this recent stood behind it.
const OLDEST_REVIEW: Duration = Duration::from_secs(10);

pub struct Executor<P> {
    provider: Rc<P>,
    /// Each cloud has its own, so that one which is slow holds up no other.
    turns: RefCell<BTreeMap<Option<CloudName>, Rc<Semaphore>>>,
    /// The actions under way, by serial number.
    under_way: RefCell<BTreeMap<u64, UnderWay>>,
    last_serial: Cell<u64>,
    reviewed_at: Cell<Moment>,
    results: RefCell<Vec<StepResult>>,
}

struct UnderWay {
    action: Action,
    /// Dropping it withdraws an action that still waits its turn.
    permission: Option<oneshot::Sender<()>>,
}

impl<P: Provider> Executor<P> {
    pub fn new(provider: Rc<P>) -> Rc<Self> {
        Rc::new(Self {
            provider,
            turns: RefCell::default(),
            under_way: RefCell::default(),
            last_serial: Cell::new(0),
            reviewed_at: Cell::default(),
            results: RefCell::default(),
        })
    }

    pub fn under_way(&self) -> Vec<Action> {
        self.under_way.borrow().values().map(|entry| entry.action.clone()).collect()
    }

    /// The results since the last call.
    pub fn take_results(&self) -> Vec<StepResult> {
        self.results.take()
    }

    /// Takes a new plan's word on the actions under way: all stand but the `withdrawn`.
    pub fn review(&self, withdrawn: &[Action]) {
        self.reviewed_at.set(clock::steady());
        let withdrawn: HashSet<_> = withdrawn.iter().collect();
        for entry in self.under_way.borrow_mut().values_mut().filter(|entry| withdrawn.contains(&entry.action)) {
            entry.permission = None;
        }
    }

    /// Sends `request`, which carries out `step`, when its turn comes. It must be called in a `LocalSet`.
    pub fn start(self: &Rc<Self>, step: &Step, request: Request, planned_at: Moment) {
        let (action, cloud) = (step.action.clone(), step.place.as_ref().map(|place| place.cloud.clone()));
        let turns = Rc::clone(
            self.turns.borrow_mut().entry(cloud).or_insert_with(|| Semaphore::new(VM_ACTIONS_AT_ONCE).into()),
        );
        let serial = self.last_serial.get() + 1;
        self.last_serial.set(serial);
        let (permission, withdrawal) = oneshot::channel();
        self.under_way.borrow_mut().insert(serial, UnderWay { action: action.clone(), permission: Some(permission) });
        let executor = Rc::clone(self);
        tokio::task::spawn_local(async move {
            let outcome = executor.send_in_turn(&request, &turns, withdrawal).await;
            executor.under_way.borrow_mut().remove(&serial);
            executor.results.borrow_mut().push(StepResult { action, outcome, planned_at, ended_at: clock::steady() });
            executor.provider.hurry();
        });
    }

    async fn send_in_turn(&self, request: &Request, turns: &Semaphore, withdrawal: oneshot::Receiver<()>) -> Outcome {
        // The planner already keeps to the provider's limit on these, and jobs wait for them.
        if let Request::Grow { .. } = request {
            return self.provider.send(request).await;
        }
        let has_to_wait = turns.available_permits() == 0;
        let _turn = tokio::select! {
            biased;
            _ = withdrawal => return Outcome::Skipped("its reason went while it waited its turn".to_owned()),
            turn = turns.acquire() => turn,
        };
        if has_to_wait && clock::steady().since(self.reviewed_at.get()) > OLDEST_REVIEW {
            return Outcome::Skipped("no recent plan had confirmed it when its turn came".to_owned());
        }
        self.provider.send(request).await
    }
}
