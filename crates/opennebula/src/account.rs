//! The user's own account: its login tokens and its quotas.

use serde_json::Value as Json;

use crate::oned::CALLER;
use crate::quota::Quotas;
use crate::xml::{each, number, text};
use crate::{Cloud, Error, Server};

const NEVER: i32 = -1;
const ALL_GROUPS: i32 = -1;

pub struct Account {
    pub id: u32,
    pub tokens: Vec<Token>,
    pub quotas: Quotas,
    /// The group to which the caller's own token is limited, as oned numbers it. A new token must be limited alike.
    scope: i32,
}

/// Whoever has a token has the whole account, so it has no `Debug`.
pub struct Token {
    pub value: String,
    /// In Unix time, by oned's clock.
    pub expires: Option<u64>,
}

impl Token {
    /// oned keeps a token that has expired until its user next makes one.
    pub fn is_live(&self) -> bool {
        self.expires.is_none_or(|at| std::time::UNIX_EPOCH.elapsed().is_ok_and(|now| now.as_secs() < at))
    }
}

impl Cloud {
    pub async fn account(&self) -> Result<Account, Error> {
        let user = self.tree("show your account", "one.user.info", CALLER).await?;
        let token =
            |it: &Json| Some(Token { value: text(&it["TOKEN"])?.to_owned(), expires: number(&it["EXPIRATION_TIME"]) });
        let own =
            each(&user["LOGIN_TOKEN"]).iter().find(|it| text(&it["TOKEN"]).is_some_and(|it| self.logs_in_with(it)));
        Ok(Account {
            id: number(&user["ID"]).ok_or_else(|| self.garbled(Server::Oned, "your account has no id"))?,
            tokens: each(&user["LOGIN_TOKEN"]).iter().filter_map(token).collect(),
            quotas: Quotas::read("the account", &user, &user["DEFAULT_USER_QUOTAS"]),
            scope: own.and_then(|token| number(&token["EGID"])).unwrap_or(ALL_GROUPS),
        })
    }

    /// The quotas of the group that new VMs belong to. A user who may not read them has none that are known.
    pub async fn group_quotas(&self) -> Result<Quotas, Error> {
        match self.tree("show your group", "one.group.info", CALLER).await {
            Ok(group) => Ok(Quotas::read("the account's group", &group, &group["DEFAULT_GROUP_QUOTAS"])),
            Err(Error::Refused { .. }) => Ok(Quotas::default()),
            Err(error) => Err(error),
        }
    }

    /// How many more MiB of images the quotas of the user and their group allow in a datastore. `None` for no limit.
    pub async fn quota_left_in(&self, datastore: u32) -> Result<Option<u64>, Error> {
        let quotas = [self.account().await?.quotas, self.group_quotas().await?];
        Ok(quotas.iter().filter_map(|quotas| quotas.mib_left_in(datastore)).min())
    }

    /// Makes `value` a token for that many seconds, or for as long as the cloud allows.
    pub async fn make_token(&self, account: &Account, value: &str, seconds: Option<u16>) -> Result<(), Error> {
        self.login("make a token", value, seconds.map_or(NEVER, i32::from), account.scope).await
    }

    pub async fn revoke_token(&self, account: &Account, value: &str) -> Result<(), Error> {
        self.login("revoke a token", value, 0, account.scope).await
    }

    async fn login(&self, action: &'static str, token: &str, seconds: i32, scope: i32) -> Result<(), Error> {
        // With no token named, oned would revoke every one that the user has.
        assert!(!token.is_empty(), "tokens are made and revoked by value only");
        match self.command(action, "one.user.login", (self.user_name(), token, seconds, scope)).await {
            Err(Error::Refused { reason, .. }) if seconds == 0 && reason.contains("Could not find token") => Ok(()),
            Err(Error::Refused { reason, .. }) => {
                Err(self.refused(Server::Oned, action, &reason.replace(token, "(hidden)")))
            }
            outcome => outcome,
        }
    }
}
