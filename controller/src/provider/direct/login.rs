//! Logs in to a cloud with the first credential that it takes.

use std::path::Path;
use std::rc::Rc;

use oneburst_appliance::clock;
use oneburst_cluster::SlurmKind;
use oneburst_opennebula::direct::CloudAccess;
use oneburst_opennebula::{Account, Authority, Error, credentials};

use super::connection::{Connection, Login};
use super::state::State;
use crate::config::CONFIG_DIR;

const NO_TOKEN: &str = "oned does not take the controller's token, which was revoked or has expired";

impl State {
    /// Says why not, as a clause.
    pub async fn log_in(&self, cloud: &Connection) -> Result<Rc<Login>, String> {
        let brief = |error: Error| error.in_brief();
        cloud.has_no_credential.set(false);
        for (access, secret) in self.credentials_for(cloud).map_err(brief)? {
            if let Some((login, account)) = self.try_credential(access, secret).await.map_err(brief)? {
                let login = Rc::new(self.follow_new_endpoint(cloud, login, &account).await?);
                cloud.login.replace(Some(Rc::clone(&login)));
                cloud.hurry_account.notify_one();
                return Ok(login);
            }
        }
        cloud.login.take();
        cloud.has_no_credential.set(true);
        let command =
            if self.settings.borrow().config.slurm_kind() == SlurmKind::Attached { "attach" } else { "deploy" };
        Err(format!("{NO_TOKEN}; run `oneburst {command}` again to install another"))
    }

    /// `None` if oned refuses the credential, or has done so before.
    pub async fn try_credential(&self, access: CloudAccess, secret: String) -> Result<Option<(Login, Account)>, Error> {
        if !self.refusals.borrow().may_try(&access, &secret, clock::wall()) {
            return Ok(None);
        }
        let client = Login::client(&access, &secret)?;
        match client.account().await {
            Ok(account) => {
                self.refusals.borrow_mut().note_accepted(&access, &secret);
                Ok(Some((Login { client, access, secret, user: account.id, roster: Rc::default() }, account)))
            }
            Err(Error::Unauthenticated(_)) => {
                self.refusals.borrow_mut().note_refused(&access, &secret, clock::wall());
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }

    /// Stops every task from using a `login` that oned has just refused.
    pub fn drop_refused_login(&self, cloud: &Connection, login: &Login) {
        self.refusals.borrow_mut().note_refused(&login.access, &login.secret, clock::wall());
        cloud.login.borrow_mut().take_if(|present| present.secret == login.secret);
    }

    /// The ways to log in, in the order in which to try them: the controller's own token, the one in its context, the
    /// cloud's `auth` file, and its token for the same account under another cloud's name.
    fn credentials_for(&self, cloud: &Connection) -> Result<Vec<(CloudAccess, String)>, Error> {
        let settings = self.settings.borrow();
        let tokens = self.tokens.borrow();
        let own = tokens.all().get(&cloud.name);
        let deployed = settings.deployment.clouds.get(&cloud.name);
        let known = deployed.or(own.map(|own| &own.access));
        let table = settings.config.clouds.get(&cloud.name).cloned().unwrap_or_default();
        let Some(endpoint) = table.endpoint.or_else(|| Some(known?.endpoint.clone())) else { return Ok(Vec::new()) };
        let in_the_site_folder = |path: &Path| Path::new(CONFIG_DIR).join(path);
        let authority = table.ca.map(|path| Authority::read(&in_the_site_folder(&path))).transpose()?;
        let authority = authority.as_ref().map(Authority::to_pem).or_else(|| known?.authority.clone());

        let mut all = Vec::new();
        all.extend(deployed.map(|access| access.user.clone()).zip(settings.given_tokens.get(&cloud.name).cloned()));
        match table.auth.map(|path| credentials(&in_the_site_folder(&path))).transpose() {
            Ok(from_file) => all.extend(from_file),
            // The file may be gone once the controller has a token.
            Err(_) if own.is_some() => {}
            Err(error) => return Err(error),
        }
        for (name, other) in tokens.all() {
            let is_same_user = known.is_some_and(|known| known.user == other.access.user);
            if *name != cloud.name && other.access.endpoint == endpoint && is_same_user {
                all.push((other.access.user.clone(), other.token.clone()));
            }
        }
        if let Some(own) = own {
            // A new endpoint may be another oned, which is shown the old one's token only as a last resort.
            let place = if own.access.endpoint == endpoint { 0 } else { all.len() };
            all.insert(place, (own.access.user.clone(), own.token.clone()));
        }
        let access =
            |user| CloudAccess { endpoint: endpoint.clone(), user, authority: authority.clone(), network: None };
        Ok(all.into_iter().map(|(user, secret)| (access(user), secret)).collect())
    }
}
