//! Keeps the controller's token in a cloud alive, reads the account's quotas, and gives the token up in the end.

use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::{PoolName, VmState};
use oneburst_opennebula::direct::names::{self, Maker};
use oneburst_opennebula::direct::{Catalogue, Recipe, Register};
use oneburst_opennebula::{Account, Error};
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Login};
use super::state::State;
use super::tokens::Credential;

/// Two calls, which with the listings stay under one a second.
const READ_INTERVAL: Duration = Duration::from_secs(15);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

impl State {
    /// Never returns. A failure needs no report here, since the listings fail alike.
    pub async fn follow_account(&self, cloud: &Connection) {
        loop {
            timeout(READ_INTERVAL - SHORTEST_PAUSE, cloud.hurry_account.notified()).await.ok();
            if let Ok(login) = cloud.login()
                && let Ok(account) = self.read_quotas(cloud, &login).await
            {
                let trouble = self.keep_a_token(cloud, &login, &account).await.err();
                cloud.token_trouble.replace(trouble.map(|cause| {
                    format!(
                        "the controller cannot replace its token for cloud {}, which may expire: {cause}",
                        cloud.name
                    )
                }));
                self.learn_costs(cloud, &login).await;
            }
            sleep(SHORTEST_PAUSE).await;
        }
    }

    pub async fn read_quotas(&self, cloud: &Connection, login: &Login) -> Result<Account, Error> {
        let pools: Vec<_> = cloud.costs.borrow().keys().cloned().collect();
        let allowances =
            || pools.iter().map(|pool| cloud.allowance(pool).map(|allowance| allowance.vms)).collect::<Vec<_>>();
        let (account, of_the_group) = tokio::try_join!(login.client.account(), login.client.group_quotas())?;
        let earlier = allowances();
        cloud.quotas.replace(vec![account.quotas.clone(), of_the_group]);
        self.news.set(self.news.get() || allowances() != earlier);
        Ok(account)
    }

    /// A pool whose settings are wrong has no cost, and its next request says what is wrong.
    async fn learn_costs(&self, cloud: &Connection, login: &Login) -> Option<()> {
        let lacking: Vec<_> = {
            let (settings, costs) = (self.settings.borrow(), cloud.costs.borrow());
            let choices = |pool: &PoolName| Some((pool.clone(), settings.choices(pool, &cloud.name)?));
            settings.config.pools.keys().filter(|pool| !costs.contains_key(pool)).filter_map(choices).collect()
        };
        lacking.first()?;
        let catalogue = Catalogue::read(&login.client, login.user).await.ok()?;
        for (pool, choices) in lacking {
            let cost = Recipe::new(&login.client, &catalogue, &choices).await.map(|recipe| recipe.cost);
            cloud.costs.borrow_mut().entry(pool).or_insert(cost.unwrap_or_default());
        }
        self.news.set(true);
        Some(())
    }

    /// Makes a token if the controller has none of its own or that is ageing. Otherwise it revokes those that are spent,
    /// which no call has used since the last time.
    async fn keep_a_token(&self, cloud: &Connection, login: &Login, account: &Account) -> Result<(), String> {
        let own = self.tokens.borrow().all().get(&cloud.name).filter(|own| own.token == login.secret).cloned();
        let given = self.settings.borrow().given_tokens.get(&cloud.name).cloned();
        let me = self.settings.borrow().own_id;
        let is_spent = |token: &&String| {
            **token != login.secret
                && !self.is_token_of_another(cloud, token)
                && (names::is_controllers_to_revoke(self.cluster, me, token)
                    || (own.is_some() && given.as_ref() == Some(token)))
        };
        for token in account.tokens.iter().map(|token| &token.value).filter(is_spent) {
            login.client.revoke_token(account, token).await.map_err(|error| error.in_brief())?;
            // The context keeps it, so it would be tried if the controller's own were refused.
            if given.as_ref() == Some(token) {
                self.refusals.borrow_mut().note_revoked(token);
            }
        }
        match own {
            // A controller that has taken over replaces its predecessor's token.
            Some(own)
                if names::controller_in(self.cluster, &own.token) == me
                    && !own.needs_a_successor(account, clock::wall()) =>
            {
                let moved = (own.access != login.access).then(|| Credential { access: login.access.clone(), ..own });
                moved.map_or(Ok(()), |moved| self.store(cloud, moved))
            }
            _ => self.make_a_token(cloud, login, account).await,
        }
    }

    /// Whether the token is in use for another cloud. Zones of a federation share their accounts' tokens, and so do the
    /// old and the new name of a table that was renamed.
    fn is_token_of_another(&self, cloud: &Connection, token: &str) -> bool {
        let settings = self.settings.borrow();
        let tokens = self.tokens.borrow();
        let uses_it = |other: &Rc<Connection>| {
            tokens.all().get(&other.name).is_some_and(|own| own.token == token)
                || settings.given_tokens.get(&other.name).is_some_and(|given| given == token)
                || other.newest_token.borrow().as_deref() == Some(token)
                || other.login().is_ok_and(|login| login.secret == token)
        };
        self.clouds.borrow().values().filter(|other| other.name != cloud.name).any(uses_it)
    }

    async fn make_a_token(&self, cloud: &Connection, login: &Login, account: &Account) -> Result<(), String> {
        let me = self.settings.borrow().own_id;
        let (token, access) = (names::controllers_token(self.cluster, me), login.access.clone());
        cloud.newest_token.replace(Some(token.clone()));
        login.client.make_token(account, &token, None).await.map_err(|error| error.in_brief())?;
        // The cloud's endpoint may have changed meanwhile, and then this token is for the wrong oned.
        if !cloud.login().is_ok_and(|present| present.secret == login.secret) {
            return login.client.revoke_token(account, &token).await.map_err(|error| error.in_brief());
        }
        self.store(cloud, Credential { access: access.clone(), token: token.clone(), made_at: clock::wall() })?;
        let client = Login::client(&access, &token).map_err(|error| error.in_brief())?;
        let roster = Rc::clone(&login.roster);
        cloud.login.replace(Some(Rc::new(Login { client, access, secret: token, user: login.user, roster })));
        cloud.hurry_account.notify_one();
        tracing::info!("made a new token for cloud {}", cloud.name);
        Ok(())
    }

    fn store(&self, cloud: &Connection, credential: Credential) -> Result<(), String> {
        self.tokens.borrow_mut().set(&cloud.name, Some(credential)).map_err(|error| error.to_string())
    }

    /// Ends any VM of the cluster that the cloud still has, and takes the register and the tokens away.
    pub async fn leave(&self, cloud: &Connection) -> Result<(), String> {
        let (login, deployment) = (self.log_in(cloud).await?, self.settings.borrow().deployment.clone());
        let clear =
            async {
                let mut vms = self.workers_in(cloud, &login).await?;
                vms.retain(|vm| vm.state != VmState::ShuttingDown);
                for vm in &vms {
                    login.client.terminate_hard(vm.id).await?;
                }
                let register = Register::find(&login.client, login.user, &deployment.name).await?;
                if let Some(register) = register.filter(|register| register.deployment.cluster == self.cluster) {
                    login.client.delete_vm_template(register.template).await?;
                }
                let account = login.client.account().await?;
                let is_spent = |token: &&String| {
                    Maker::Deploy.has_made(self.cluster, token)
                        && **token != login.secret
                        && !self.is_token_of_another(cloud, token)
                };
                for token in account.tokens.iter().map(|token| &token.value).filter(is_spent) {
                    login.client.revoke_token(&account, token).await?;
                }
                Ok::<_, Error>(vms.iter().any(|vm| {
                    self.ledger.borrow().vms.values().any(|entry| entry.id == Some(vm.id) && !entry.counts())
                }))
            };
        let has_abandoned = clear.await.map_err(|error| error.in_brief())?;
        if !self.log_out(cloud, &login).await {
            return Err("its tokens could not be revoked".to_owned());
        }
        if has_abandoned {
            return Err("a VM is on a lost host, where only the cloud's administrator can delete it".to_owned());
        }
        Ok(())
    }

    /// Revokes the token of a cloud that has been removed and has no VM left. Says whether that is done.
    pub async fn log_out(&self, cloud: &Connection, login: &Login) -> bool {
        let revoke = async {
            let account = login.client.account().await?;
            let is_own = |token: &&String| Maker::Controller.has_made(self.cluster, token) && **token != login.secret;
            let last = Some(&login.secret).filter(|secret| account.tokens.iter().any(|token| token.value == **secret));
            let last = last.filter(|secret| secret.starts_with(&names::prefix(self.cluster)));
            let own = account.tokens.iter().map(|token| &token.value).filter(is_own).chain(last);
            for token in own.filter(|token| !self.is_token_of_another(cloud, token)) {
                login.client.revoke_token(&account, token).await?;
            }
            Ok::<_, Error>(())
        };
        revoke.await.is_ok() && self.tokens.borrow_mut().set(&cloud.name, None).is_ok()
    }
}
