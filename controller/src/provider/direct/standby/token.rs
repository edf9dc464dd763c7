//! The token with which a standby asks the witness. It is the standby's own, so that it outlasts the primary's.

use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::Time;
use oneburst_model::encoding::{decode, encode};
use oneburst_opennebula::direct::names::Maker;
use oneburst_opennebula::direct::{Deployment, TOKENS_VARIABLE, Tokens};
use oneburst_opennebula::{Error, Token, VmRecord};

use super::pass::Pass;

/// A token that expires is replaced this long before. A new context reaches a VM within seconds.
const MARGIN: Duration = Duration::from_secs(45);

fn tokens_of(standby: &VmRecord) -> Tokens {
    standby.context_variable(TOKENS_VARIABLE).and_then(decode).unwrap_or_default()
}

impl Pass<'_> {
    /// As the standby's context is to have it.
    pub(super) async fn new_token(&self, deployment: &Deployment) -> Result<String, Error> {
        let token = Maker::Standby.new_token(deployment.cluster);
        self.login.client.make_token(&self.account, &token, None).await?;
        Ok(encode(&Tokens::from([(deployment.home.clone(), token)])))
    }

    pub(super) fn needs_a_token(&self, standby: &VmRecord) -> bool {
        let given = tokens_of(standby);
        let lasts = |token: &Token| token.expires.is_none_or(|at| Time::from_secs(at).since(clock::wall()) > MARGIN);
        !self.account.tokens.iter().any(|token| given.values().any(|value| *value == token.value) && lasts(token))
    }

    /// Revokes the tokens of former standbys, and those that were made for a request that failed.
    pub(super) async fn revoke_spent_tokens(&self, kept: &[&VmRecord]) -> Result<(), Error> {
        let kept: Vec<_> = kept.iter().flat_map(|standby| tokens_of(standby).into_values()).collect();
        let is_spent = |token: &&String| {
            Maker::Standby.has_made(self.state.cluster, token) && !kept.contains(token) && **token != self.login.secret
        };
        for token in self.account.tokens.iter().map(|token| &token.value).filter(is_spent) {
            self.login.client.revoke_token(&self.account, token).await?;
        }
        Ok(())
    }
}
