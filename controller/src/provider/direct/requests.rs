//! Sends the planner's requests to a cloud.

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_appliance::clock;
use oneburst_model::persistent_state::HOST_KEY_VARIABLE;
use oneburst_model::{CloudName, PoolName, VmId, VmState, channel};
use oneburst_opennebula::Error;
use oneburst_opennebula::direct::{Catalogue, Recipe, names};
use oneburst_planner::Outcome;
use serde_json::json;
use tokio::time::sleep;

use super::connection::{Connection, Login};
use super::ledger::{Entry, Fate};
use super::state::State;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl State {
    /// The VMs are in the ledger, and so count against `max`, before anything is awaited.
    pub async fn grow(&self, pool: &PoolName, cloud: &CloudName, from: u32, to: u32) -> Outcome {
        let Some(cloud) = self.cloud(cloud).filter(|_| self.ledger.borrow().count(pool) <= from) else {
            return Outcome::Skipped("the pool has changed since the plan was made".to_owned());
        };
        let recorded = self.ledger.borrow_mut().record(pool, &cloud.name, to - from);
        let numbers = match recorded {
            Ok(numbers) => numbers,
            Err(error) => return Outcome::Failed(format!("the request could not be recorded: {error}")),
        };
        self.news.set(true);
        let outcome = self.make_vms(pool, &cloud, &numbers).await.unwrap_or_else(Outcome::Failed);

        let mut ledger = self.ledger.borrow_mut();
        let is_unsent = |number: &VmId| ledger.vms.get(number).is_some_and(|entry| entry.sent_at.is_none());
        let unsent: Vec<_> = numbers.into_iter().filter(is_unsent).collect();
        ledger.strike_out(&unsent);
        drop(ledger);
        self.save_ledger();
        self.news.set(true);
        cloud.hurry_account.notify_one();
        outcome
    }

    async fn make_vms(&self, pool: &PoolName, cloud: &Connection, numbers: &[VmId]) -> Result<Outcome, String> {
        let Some(choices) = self.settings.borrow().choices(pool, &cloud.name) else {
            return Ok(Outcome::Skipped("the pool no longer uses that cloud".to_owned()));
        };
        let login = cloud.login()?;
        // Names are looked up each time, so that an image or a template can be replaced under its name.
        let recipe =
            async { Recipe::new(&login.client, &Catalogue::read(&login.client, login.user).await?, &choices).await };
        let recipe = recipe.await.map_err(|error| error.in_brief())?;
        cloud.costs.borrow_mut().insert(pool.clone(), recipe.cost.clone());

        let quota_turn = cloud.quota_turn.lock().await;
        self.read_quotas(cloud, &*cloud.login()?).await.map_err(|error| error.in_brief())?;
        let allowance = cloud.allowance(pool);
        let quota_turn = allowance.is_some().then_some(quota_turn);
        // The next plan knows this quota, and may find a cloud with room for the whole of a job.
        if let Some(less) = allowance.filter(|allowance| (allowance.vms as usize) < numbers.len()) {
            return Ok(Outcome::Skipped(less.cause));
        }
        let failure = RefCell::new(None);
        let make = async |number: &VmId| {
            let _turn = cloud.request_turns.acquire().await;
            if failure.borrow().is_none() {
                let made = async { self.make_vm(pool, cloud, &*cloud.login()?, &recipe, *number).await }.await;
                failure.replace_with(|earlier| earlier.take().or(made.err()));
            }
        };
        join_all(numbers.iter().map(make)).await;
        // So that the next plan knows what is left, and turns to the next cloud at once.
        if quota_turn.is_some() {
            self.read_quotas(cloud, &*cloud.login()?).await.ok();
        }
        failure.into_inner().map_or(Ok(Outcome::Done), Err)
    }

    async fn make_vm(
        &self,
        pool: &PoolName,
        cloud: &Connection,
        login: &Login,
        recipe: &Recipe,
        number: VmId,
    ) -> Result<(), String> {
        let (authority, address) =
            self.authority.as_ref().zip(self.address.get()).ok_or("the controller has no address yet")?;
        if self.ledger.borrow().vms.get(&number).is_none_or(|entry| entry.cloud != cloud.name) {
            return Err("the cloud's endpoint has changed since the plan was made".to_owned());
        }
        let mut variables = vec![
            ("SET_HOSTNAME", pool.node_name(number)),
            (channel::ADDRESS, address.to_string()),
            (channel::AUTHORITY, authority.certificate()),
            (channel::TOKEN, authority.join_token(number)),
            (channel::VM, number.to_string()),
            (channel::CLOUD, cloud.name.to_string()),
        ];
        let settings = self.settings.borrow().clone();
        if settings.config.is_login(pool.as_str()) {
            variables.extend(settings.host_key.map(|seed| (HOST_KEY_VARIABLE, seed)));
        }
        if let Some(attach) = settings.config.attach.filter(|attach| attach.port != channel::PORT) {
            variables.push((channel::OTHER_PORT, attach.port.to_string()));
        }
        self.ledger
            .borrow_mut()
            .vms
            .entry(number)
            .and_modify(|entry| (entry.sent_at, entry.controller) = (Some(clock::steady()), Some(address)));
        let listed_id = || self.ledger.borrow().vms.get(&number)?.id;
        // If the answer is lost, a listing tells just as well.
        let is_listed = async {
            loop {
                sleep(POLL_INTERVAL).await;
                if let Some(id) = listed_id() {
                    return Ok(id);
                }
            }
        };
        let name = names::worker(self.cluster, pool, number);
        let answer = tokio::select! {
            answer = recipe.make(&login.client, &name, pool.as_str(), variables) => answer,
            listed = is_listed => listed,
        };
        let mut ledger = self.ledger.borrow_mut();
        let Some(entry) = ledger.vms.get_mut(&number) else { return Ok(()) };
        entry.asked_at = Some(clock::steady());
        match answer {
            _ if entry.id.is_some() => {}
            Ok(id) => entry.id = Some(id),
            Err(error) if error.may_have_taken_effect() => return Err(error.in_brief()),
            Err(error) => {
                ledger.strike_out(&[number]);
                return Err(error.in_brief().replace(&authority.join_token(number), "(hidden)"));
            }
        }
        Ok(())
    }

    /// The ledger is saved first, since a parked VM that it has forgotten would be taken for a broken one.
    pub fn set_parked(&self, number: VmId, is_parked: bool) -> Outcome {
        let set =
            |to| self.ledger.borrow_mut().vms.get_mut(&number).map(|entry| std::mem::replace(&mut entry.is_parked, to));
        let Some(before) = set(is_parked) else { return Outcome::Done };
        let saved = self.ledger.borrow().save();
        if let Err(error) = saved {
            set(before);
            return Outcome::Failed(format!("it could not be recorded: {error}"));
        }
        self.news.set(true);
        Outcome::Done
    }

    pub async fn wake(&self, number: VmId) -> Outcome {
        let state = self.ledger.borrow().vms.get(&number).and_then(|entry| Some(entry.seen.as_ref()?.state));
        match self.set_parked(number, false) {
            Outcome::Done if state != Some(VmState::Running) => self.act(number, "resume").await,
            outcome => outcome,
        }
    }

    pub async fn discard(&self, cloud: &CloudName, id: VmId) -> Outcome {
        match self.cloud(cloud).and_then(|cloud| cloud.login().ok()) {
            Some(login) => outcome_of(login.client.terminate_hard(id).await),
            None => Outcome::Skipped("the controller is not logged in to its cloud".to_owned()),
        }
    }

    /// Puts the controller's present address in a VM's context, and the name that it was made with in its attributes.
    pub async fn update_record(&self, number: VmId) -> Outcome {
        let found = self.ledger.borrow().vms.get(&number).and_then(|entry| {
            let cloud = self.cloud(&entry.cloud)?;
            Some((entry.id?, self.new_address_for(entry), cloud.login().ok()?, cloud))
        });
        let Some((id, new_address, login, cloud)) = found else {
            return Outcome::Skipped("its cloud does not show it now".to_owned());
        };
        let unmarked = cloud.unmarked.borrow().get(&id).cloned();
        let update = async {
            if let Some(address) = new_address {
                login.client.merge_context(id, &json!({ channel::ADDRESS: address })).await?;
                self.ledger.borrow_mut().vms.entry(number).and_modify(|entry| entry.controller = Some(address));
                self.save_ledger();
            }
            if let Some(vm) = unmarked {
                login.roster.mark(&login.client, &vm).await?;
                cloud.unmarked.borrow_mut().remove(&id);
            }
            Ok(())
        };
        outcome_of(update.await)
    }

    /// The controller's address, if the VM's context has another.
    pub fn new_address_for(&self, entry: &Entry) -> Option<Ipv4Addr> {
        self.address.get().filter(|address| entry.controller.is_some_and(|in_context| in_context != *address))
    }

    /// `action` is as `onevm` names it.
    pub async fn act(&self, number: VmId, action: &str) -> Outcome {
        let found = self.ledger.borrow().vms.get(&number).map(|entry| {
            (entry.cloud.clone(), entry.id, entry.seen.as_ref().is_some_and(|seen| seen.state == VmState::Lost))
        });
        // What was wanted of a VM that has gone no longer matters.
        let Some((cloud, id, is_lost)) = found else { return Outcome::Done };
        let Some((id, login)) = id.zip(self.cloud(&cloud).and_then(|cloud| cloud.login().ok())) else {
            return Outcome::Skipped("its cloud has not shown it yet".to_owned());
        };
        let note = |fate: Fate, asked_at| {
            self.ledger
                .borrow_mut()
                .vms
                .entry(number)
                .and_modify(|entry| (entry.fate, entry.asked_at) = (fate, asked_at));
            self.save_ledger();
        };
        // Recorded first, since a terminate that fails on a lost host makes oned show the VM as running.
        let may_be_abandoned = is_lost && action.starts_with("terminate");
        if may_be_abandoned {
            note(Fate::EndingOnLostHost, None);
        }
        let outcome = outcome_of(login.client.act_on_vm(id, action).await);
        let is_undecided = || self.ledger.borrow().vms.get(&number).is_some_and(|entry| entry.counts());
        if may_be_abandoned && is_undecided() {
            let fate = if let Outcome::Failed(_) = outcome { Fate::Ordinary } else { Fate::EndingOnLostHost };
            note(fate, Some(clock::steady()));
        }
        outcome
    }
}

fn outcome_of(answer: Result<(), Error>) -> Outcome {
    match answer {
        Ok(()) => Outcome::Done,
        Err(error) if error.may_have_taken_effect() => Outcome::Unknown(error.in_brief()),
        Err(error) => Outcome::Failed(error.in_brief()),
    }
}
