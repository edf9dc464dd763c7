//! The primary's work in the cloud for `[controller] standby`: it keeps one standby, and clears former controllers away.
//!
//! Which VM may serve is for the keeper of the mirror and the witness to say. This only makes and ends VMs, disks and
//! tokens, and ends no VM that could still claim an epoch.

mod making;
mod pass;
mod token;

use std::cell::RefCell;
use std::net::Ipv4Addr;
use std::time::Duration;

use oneburst_model::VmId;
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::DISKS_VARIABLE;
use oneburst_model::rollout::CHANGE_VARIABLE;
use oneburst_model::standby::{ANSWER, OWN_ID_VARIABLE, Standby, StandbyAnswer};
use oneburst_onegate::Context;
use oneburst_opennebula::{Cloud, Error};
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::pass::{History, Pass};
use super::own_vm::OwnVm;
use super::state::State;
use crate::config::Setup;
use crate::standby::files::KeeperStatus;
use crate::standby::{Link, check_is_installed, own_id};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const INTERVAL_WHILE_CHANGING: Duration = Duration::from_secs(2);
const INTERVAL_AT_REST: Duration = Duration::from_secs(10);

#[derive(Clone, Default, PartialEq)]
pub struct StandbyView {
    /// `None` if the cluster is to have none, and has none.
    pub standby: Option<Standby>,
    pub address: Option<Ipv4Addr>,
    /// Former controllers that oned cannot end, each as a sentence.
    pub leftovers: Vec<String>,
}

pub struct StandbyUpkeep {
    context: RefCell<Context>,
    view: RefCell<StandbyView>,
}

impl StandbyUpkeep {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone().into(), view: RefCell::default() }
    }

    pub fn set_context(&self, context: &Context) {
        self.context.replace(context.clone());
    }

    pub fn view(&self, state: &State) -> StandbyView {
        let mut view = self.view.borrow().clone();
        // That needs no word from oned, which may be what is down.
        if view.standby.as_ref().is_some_and(Standby::is_ready)
            && KeeperStatus::load().is_none_or(|keeper| keeper.link != Link::InStep)
        {
            view.standby = Some(Standby::Missing { cause: "it has just been lost".to_owned() });
        }
        if state.settings.borrow().config.controller.standby {
            view.standby.get_or_insert_with(|| Standby::Starting { step: "the controller is starting".to_owned() });
        }
        view
    }

    /// Never returns. It calls oned only for a cluster that has, or is to have, mirrored disks.
    pub async fn run(&self, state: &State, own_vm: &OwnVm) {
        let (mut history, mut last) = (History::default(), None);
        loop {
            sleep(POLL_INTERVAL).await;
            let is_wanted = state.settings.borrow().config.controller.standby;
            if !is_wanted && own_id(&self.context.borrow()).is_none() {
                self.view.take();
                continue;
            }
            let context = self.context.borrow().clone();
            let facts = facts_of(state, &context, is_wanted);
            let is_at_rest = self.view.borrow().standby.as_ref().is_none_or(Standby::is_ready) && history.is_tidy();
            let interval = if is_at_rest { INTERVAL_AT_REST } else { INTERVAL_WHILE_CHANGING };
            if last.as_ref().is_some_and(|(at, known): &(Instant, _)| at.elapsed() < interval && *known == facts) {
                continue;
            }
            last = Some((Instant::now(), facts));
            let view = match keep(state, &context, &mut history).await {
                Ok(Some(view)) => view,
                Ok(None) => continue,
                Err(cause) => StandbyView { standby: Some(Standby::Missing { cause }), ..StandbyView::default() },
            };
            let change = context.get(CHANGE_VARIABLE).unwrap_or_default().to_owned();
            own_vm.set(ANSWER, &encode(&StandbyAnswer { change, standby: view.standby.clone() }));
            if self.view.replace(view.clone()) != view {
                state.news.set(true);
            }
        }
    }
}

/// All that is known without asking oned, and whose change calls for a pass at once.
fn facts_of(state: &State, context: &Context, is_wanted: bool) -> impl PartialEq + use<> {
    let home = state.home();
    let controllers = home.as_ref().map(|home| home.controllers.borrow().clone());
    let token = home.and_then(|home| Some(home.login().ok()?.secret.clone()));
    let keeper = KeeperStatus::load().map(|keeper| (keeper.peer, keeper.link, keeper.needs_a_lease()));
    (context.clone(), is_wanted, controllers, token, keeper, state.address.get())
}

/// `None` if nothing new is known. The error says, as a clause, why there can be no standby.
async fn keep(state: &State, context: &Context, history: &mut History) -> Result<Option<StandbyView>, String> {
    let Some(home) = state.home() else { return Ok(None) };
    let (Ok(login), Some(me)) = (home.login(), home.controller_vm.get()) else { return Ok(None) };
    let controllers = home.controllers.borrow().clone();
    let outcome = match KeeperStatus::load() {
        Some(keeper) => match login.client.account().await {
            Ok(account) => {
                Pass { state, login: &login, context, me, controllers, keeper, account, history }.run().await
            }
            Err(error) => Err(error),
        },
        // A new controller starts on the settings that its disks have, which its deployment may be about to replace.
        None if Setup::present(context).is_ok_and(|setup| !setup.config.controller.standby) => return Ok(None),
        // The agent reboots this VM once its context has changed.
        None => {
            check_is_installed().map_err(|error| error.to_string())?;
            context.get(DISKS_VARIABLE).ok_or("the controller has no data disks to mirror")?;
            let asked = ask_for_a_mirror(&login.client, me).await;
            let step = "the controller reboots once, to put its disks under a mirror; jobs run on".to_owned();
            asked.map(|()| StandbyView { standby: Some(Standby::Starting { step }), ..StandbyView::default() })
        }
    };
    match outcome {
        Ok(view) => Ok(Some(view)),
        Err(error) if pass::is_passing(&error) => {
            tracing::debug!("cannot see to the standby: {}", error.in_brief());
            Ok(None)
        }
        Err(error) => Err(error.in_brief()),
    }
}

/// Only once: each change swaps the VM's context disk, which the agent then cannot read.
async fn ask_for_a_mirror(cloud: &Cloud, me: VmId) -> Result<(), Error> {
    if cloud.vm_record(me).await?.context_variable(OWN_ID_VARIABLE).is_none() {
        cloud.merge_context(me, &json!({ OWN_ID_VARIABLE: me.to_string() })).await?;
    }
    Ok(())
}
