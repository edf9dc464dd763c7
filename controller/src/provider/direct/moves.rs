//! Keeps hold of a cloud's VMs when its table gets another endpoint or another name.
//!
//! oned has no id of its own, so a cloud is known by the cluster's VMs that it lists. Whatever the configuration stops
//! pointing at becomes a removed cloud: its VMs go as their jobs end, and then its token is revoked.

use oneburst_cluster::SlurmKind;
use oneburst_model::CloudName;
use oneburst_opennebula::direct::names;
use oneburst_opennebula::{Account, Vm};

use super::connection::{Connection, Login};
use super::state::State;
use super::tokens::Credential;

/// The most characters in a cloud's name.
const LONGEST_NAME: usize = 20;

impl State {
    /// Checks a `new` login against the account in which the cloud's VMs were made, and returns the login to use.
    pub async fn follow_new_endpoint(
        &self,
        cloud: &Connection,
        new: Login,
        account: &Account,
    ) -> Result<Login, String> {
        cloud.endpoint_trouble.take();
        let old = self.tokens.borrow().all().get(&cloud.name).cloned();
        let Some(old) = old.filter(|old| !old.access.is_same_account(&new.access)) else { return Ok(new) };
        let members = new.roster.members(&new.client, self.cluster, |_, _| None).await;
        let listed: Vec<_> = members.map_err(|error| error.in_brief())?.into_iter().map(|member| member.vm).collect();
        if self.runs_the_controller(cloud) {
            if listed.iter().any(|vm| vm.name == names::controller(self.cluster)) {
                return Ok(new);
            }
            return self.stay_at_home(cloud, old, &new).await;
        }
        // Zones of a federation share their tokens, so a token is proof enough only where there is no VM to lose.
        let knows_the_token = account.tokens.iter().any(|token| token.value == old.token);
        let has_no_vms = !self.ledger.borrow().has_vms_in(&cloud.name);
        if !(listed.iter().any(|vm| self.is_recorded_in(cloud, vm)) || (has_no_vms && knows_the_token)) {
            self.split_off(cloud, old)?;
        }
        Ok(new)
    }

    /// Lets each removed cloud that cannot be read use the login of `cloud`, which lists VMs of theirs. That is a table
    /// whose name has changed, along with its address or after its token was revoked.
    pub fn lend_login(&self, cloud: &Connection, owners: &[CloudName]) {
        for owner in owners.iter().filter_map(|name| self.cloud(name)) {
            if self.is_removed(&owner) && owner.error.borrow().is_some() {
                owner.login.replace(cloud.login().ok());
                owner.hurry_account.notify_one();
            }
        }
    }

    fn runs_the_controller(&self, cloud: &Connection) -> bool {
        let settings = self.settings.borrow();
        settings.config.slurm_kind() == SlurmKind::Managed && settings.deployment.home == cloud.name
    }

    fn is_recorded_in(&self, cloud: &Connection, vm: &Vm) -> bool {
        let Some((_, number)) = names::parse_worker(self.cluster, &vm.name) else { return false };
        self.ledger.borrow().vms.get(&number).is_some_and(|entry| entry.cloud == cloud.name && entry.id == Some(vm.id))
    }

    /// The controller cannot leave the cloud that it runs in.
    async fn stay_at_home(&self, cloud: &Connection, old: Credential, new: &Login) -> Result<Login, String> {
        let trouble = format!(
            "the controller's VM is not at {}, the new `endpoint` of cloud {}; set that back to {}",
            new.access.endpoint, cloud.name, old.access.endpoint
        );
        let (login, _) = self.try_credential(old.access, old.token).await.ok().flatten().ok_or(&trouble)?;
        cloud.endpoint_trouble.replace(Some(trouble));
        Ok(login)
    }

    /// Gives the cloud's `old` account and its VMs a name of their own, which the configuration does not have.
    fn split_off(&self, cloud: &Connection, old: Credential) -> Result<(), String> {
        if self.is_read_only() {
            return Err("its `endpoint` is another oned now, which the agent has yet to take up".to_owned());
        }
        let name = self.name_for_old(&cloud.name, &old);
        let endpoint = old.access.endpoint.clone();
        // In this order, so that an agent that is killed in between does the same again.
        self.tokens.borrow_mut().set(&name, Some(old)).map_err(|error| error.to_string())?;
        self.ledger.borrow_mut().rename_cloud(&cloud.name, &name);
        self.follow_settings();
        self.has_new_clouds.notify_one();
        self.ledger.borrow().save().map_err(|error| error.to_string())?;
        self.tokens.borrow_mut().set(&cloud.name, None).map_err(|error| error.to_string())?;
        cloud.quotas.take();
        cloud.costs.take();
        tracing::info!(
            "cloud {} is another oned now; the one at {endpoint} is called {name} until its last VM has gone",
            cloud.name
        );
        Ok(())
    }

    fn name_for_old(&self, cloud: &CloudName, old: &Credential) -> CloudName {
        let candidate = |attempt: u32| {
            let whole = if attempt == 1 { format!("old-{cloud}") } else { format!("old{attempt}-{cloud}") };
            let short: String = whole.chars().take(LONGEST_NAME).collect();
            short.trim_end_matches(['-', '_']).parse::<CloudName>().ok()
        };
        let is_free = |name: &CloudName| {
            let has_that_token = self.tokens.borrow().all().get(name).is_some_and(|known| known.token == old.token);
            has_that_token || self.cloud(name).is_none()
        };
        (1..).filter_map(candidate).find(is_free).expect("only so many names are taken")
    }
}
