//! Logs in to a cloud, keeps the controller's token there alive, and reads the account's quotas.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_direct::names::{self, Maker};
use oneburst_direct::{Catalogue, CloudAccess, Recipe, Register};
use oneburst_model::{PoolName, VmState};
use oneburst_opennebula::{Account, Authority, Error, credentials};
use tokio::time::{sleep, timeout};

use super::connection::{Connection, Login};
use super::state::State;
use super::tokens::Credential;
use crate::config::SITE_DIR;

const CALL_LIMIT: Duration = Duration::from_secs(20);
/// Two calls, which with the listings stay under one a second.
const READ_EVERY: Duration = Duration::from_secs(15);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

const NO_TOKEN: &str = "oned does not take the controller's token, which was revoked or has expired";

impl State {
    /// The ways to log in: the controller's own token, the one in its context, and the cloud's `auth` file.
    fn credentials_for(&self, cloud: &Connection) -> Result<Vec<(CloudAccess, String)>, Error> {
        let (settings, tokens) = (self.settings.borrow(), self.tokens.borrow());
        let (own, deployed) = (tokens.all().get(&cloud.name), settings.deployment.clouds.get(&cloud.name));
        let table = settings.config.clouds.get(&cloud.name).cloned().unwrap_or_default();
        let in_the_site_folder = |path: &Path| Path::new(SITE_DIR).join(path);
        let authority = table.ca.map(|path| Authority::read(&in_the_site_folder(&path))).transpose()?;
        let known = deployed.or(own.map(|own| &own.access));
        let access = |user: &str| {
            let endpoint = table.endpoint.clone().or_else(|| Some(known?.endpoint.clone()))?;
            let authority = authority.as_ref().map(Authority::to_pem).or_else(|| known?.authority.clone());
            Some(CloudAccess { endpoint, user: user.to_owned(), authority, network: None })
        };
        let own = own.map(|own| (own.access.user.clone(), own.token.clone()));
        let given = deployed.map(|it| it.user.clone()).zip(settings.given_tokens.get(&cloud.name).cloned());
        // The file may be gone once the controller has a token.
        let from_file = table.auth.map(|path| credentials(&in_the_site_folder(&path))).transpose();
        let from_file = from_file.or_else(|error| if own.is_some() { Ok(None) } else { Err(error) })?;
        let all = [own, given, from_file].into_iter().flatten();
        Ok(all.filter_map(|(user, secret)| Some((access(&user)?, secret))).collect())
    }

    /// Says why not, as a clause.
    pub async fn log_in(&self, cloud: &Connection) -> Result<Rc<Login>, String> {
        for (access, secret) in self.credentials_for(cloud).map_err(|error| error.in_brief())? {
            let client = access.log_in(&secret).map_err(|error| error.in_brief())?.with_limit(CALL_LIMIT);
            match client.account().await {
                Ok(Account { id, .. }) => {
                    let login = Rc::new(Login { client, access, secret, user: id });
                    cloud.login.replace(Some(Rc::clone(&login)));
                    cloud.hurry_account.notify_one();
                    return Ok(login);
                }
                Err(Error::Unauthenticated(_)) => {}
                Err(error) => return Err(error.in_brief()),
            }
        }
        cloud.login.take();
        let command = if self.settings.borrow().config.attach.is_some() { "attach" } else { "deploy" };
        Err(format!("{NO_TOKEN}; run `oneburst {command}` again to install another"))
    }

    /// Never returns. A failure needs no report here, since the listings fail alike.
    pub async fn follow_account(&self, cloud: &Connection) {
        loop {
            timeout(READ_EVERY - SHORTEST_PAUSE, cloud.hurry_account.notified()).await.ok();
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
        let allowances = || pools.iter().map(|pool| cloud.allowance(pool).map(|it| it.vms)).collect::<Vec<_>>();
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
        let is_spent = |token: &&String| {
            **token != login.secret
                && (Maker::Controller.has_made(self.cluster, token) || (own.is_some() && given.as_ref() == Some(token)))
        };
        for token in account.tokens.iter().map(|token| &token.value).filter(is_spent) {
            login.client.revoke_token(account, token).await.map_err(|error| error.in_brief())?;
        }
        match own {
            Some(own) if !own.needs_a_successor(account, clock::wall()) => {
                let moved = (own.access != login.access).then(|| Credential { access: login.access.clone(), ..own });
                moved.map_or(Ok(()), |moved| self.store(cloud, moved))
            }
            _ => self.make_a_token(cloud, login, account).await,
        }
    }

    async fn make_a_token(&self, cloud: &Connection, login: &Login, account: &Account) -> Result<(), String> {
        let (token, access) = (Maker::Controller.new_token(self.cluster), login.access.clone());
        login.client.make_token(account, &token, None).await.map_err(|error| error.in_brief())?;
        self.store(cloud, Credential { access: access.clone(), token: token.clone(), made_at: clock::wall() })?;
        let client = access.log_in(&token).map_err(|error| error.in_brief())?.with_limit(CALL_LIMIT);
        cloud.login.replace(Some(Rc::new(Login { client, access, secret: token, user: login.user })));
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
        let clear = async {
            let mut vms = login.client.own_vms().await?;
            vms.retain(|vm| names::parse_worker(self.cluster, &vm.name).is_some() && vm.state != VmState::ShuttingDown);
            for vm in &vms {
                login.client.terminate_hard(vm.id).await?;
            }
            let register = Register::find(&login.client, login.user, &deployment.name).await?;
            if let Some(register) = register.filter(|it| it.deployment.cluster == self.cluster) {
                login.client.delete_vm_template(register.template).await?;
            }
            let account = login.client.account().await?;
            let is_spent = |token: &&String| Maker::Deploy.has_made(self.cluster, token) && **token != login.secret;
            for token in account.tokens.iter().map(|token| &token.value).filter(is_spent) {
                login.client.revoke_token(&account, token).await?;
            }
            Ok::<_, Error>(
                vms.iter().any(|vm| self.ledger.borrow().vms.values().any(|it| it.id == Some(vm.id) && !it.counts())),
            )
        };
        let has_abandoned = clear.await.map_err(|error| error.in_brief())?;
        match self.log_out(cloud, &login).await {
            false => Err("its tokens could not be revoked".to_owned()),
            true if has_abandoned => {
                Err("a VM is on a lost host, where only the cloud's administrator can delete it".to_owned())
            }
            true => Ok(()),
        }
    }

    /// Revokes the token of a cloud that has been removed and has no VM left. Says whether that is done.
    pub async fn log_out(&self, cloud: &Connection, login: &Login) -> bool {
        let revoke = async {
            let account = login.client.account().await?;
            let is_own = |token: &&String| Maker::Controller.has_made(self.cluster, token) && **token != login.secret;
            let last = Some(&login.secret).filter(|secret| account.tokens.iter().any(|token| token.value == **secret));
            let last = last.filter(|secret| secret.starts_with(&names::prefix(self.cluster)));
            for token in account.tokens.iter().map(|token| &token.value).filter(is_own).chain(last) {
                login.client.revoke_token(&account, token).await?;
            }
            Ok::<_, Error>(())
        };
        revoke.await.is_ok() && self.tokens.borrow_mut().set(&cloud.name, None).is_ok()
    }
}
