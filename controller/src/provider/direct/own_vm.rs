//! What the controller keeps in its own cloud for the workstation's commands: its VM's attributes, which only the
//! account can write, and the clouds that it uses, in the cluster's register.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::CloudName;
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::{ANSWER, Answer};
use oneburst_onegate::Context;
use oneburst_opennebula::Error;
use oneburst_opennebula::direct::{CloudAccess, Register, Roster, names};
use oneburst_opennebula::template_text::render;
use serde_json::{Map, Value as Json};
use tokio::time::sleep;

use super::refusals::Refusals;
use super::state::{ProviderConfig, State};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RETRY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct OwnVm {
    attributes: RefCell<Map<String, Json>>,
}

impl OwnVm {
    pub fn set(&self, key: &str, value: &str) {
        self.attributes.borrow_mut().insert(key.to_owned(), value.into());
    }

    /// Never returns. It calls oned only when something has changed.
    pub async fn run(&self, state: &State) {
        let (mut attributes, mut clouds) = (Map::new(), BTreeMap::new());
        loop {
            let outcomes =
                [self.write_attributes(state, &mut attributes).await, write_clouds(state, &mut clouds).await];
            sleep(if outcomes.contains(&Some(false)) { RETRY } else { POLL_INTERVAL }).await;
        }
    }

    /// `None` if nothing was sent, and otherwise whether it is `written`.
    async fn write_attributes(&self, state: &State, written: &mut Map<String, Json>) -> Option<bool> {
        let wanted = Some(self.attributes.borrow().clone()).filter(|wanted| wanted != written)?;
        let home = state.home()?;
        let (login, vm) = (home.login().ok()?, home.controller_vm.get()?);
        Some(login.client.merge_attributes(vm, render(&wanted)).await.map(|()| *written = wanted).is_ok())
    }
}

async fn write_clouds(state: &State, written: &mut BTreeMap<CloudName, CloudAccess>) -> Option<bool> {
    let in_use = state.tokens.borrow().all().iter().map(|(name, it)| (name.clone(), it.access.clone())).collect();
    let in_use = Some(in_use).filter(|in_use| in_use != written)?;
    let (login, cluster) = (state.home()?.login().ok()?, state.settings.borrow().deployment.name.clone());
    let write = async {
        match Register::find(&login.client, login.user, &cluster).await? {
            Some(register) if register.deployment.cluster == state.cluster && register.clouds_in_use != in_use => {
                register.set_clouds_in_use(&login.client, &in_use).await
            }
            _ => Ok(()),
        }
    };
    Some(write.await.map(|()| *written = in_use).is_ok())
}

/// Tells the workstation why the agent cannot start, with the token in the context, since it may have no other. The pause
/// keeps an agent that is started over and over from loading oned.
pub async fn refuse_to_start(context: &Context, why: &str) {
    let tell = async {
        let ProviderConfig { deployment, given_tokens, own_id, .. } =
            ProviderConfig::new(&Default::default(), context).ok()?;
        let access = deployment.clouds.get(&deployment.home)?;
        let token = given_tokens.get(&deployment.home)?;
        let mut refusals = Refusals::load();
        if !refusals.may_try(access, token, clock::wall()) {
            return None;
        }
        let client = access.log_in(token).ok()?;
        let members = Roster::default().members(&client, deployment.cluster, |_, _| None).await;
        if let Err(Error::Unauthenticated(_)) = members {
            refusals.note_refused(access, token, clock::wall());
        }
        let first = members.ok()?.into_iter().find(|member| member.vm.name == names::controller(deployment.cluster))?;
        let answer = Json::from(encode(&Answer::Refused(why.to_owned())));
        client.merge_attributes(own_id.unwrap_or(first.vm.id), render([(ANSWER, &answer)])).await.ok()
    };
    tell.await;
    sleep(RETRY).await;
}
