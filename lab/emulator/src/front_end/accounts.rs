//! oned's users: how they log in, their tokens, and their records.

use std::time::UNIX_EPOCH;

use serde_json::{Value as Json, json};

use super::codes::{XML_RPC_API, not_authorized};
use super::quota::Holder;
use super::{Account, FrontEnd, Rejection};
use crate::lock;

const MOST_TOKENS: usize = 10;

pub struct Token {
    value: String,
    /// In Unix time.
    expires: Option<u64>,
}

pub fn unix_time() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs())
}

impl Token {
    fn is_live(&self) -> bool {
        self.expires.is_none_or(|at| unix_time() < at)
    }
}

impl FrontEnd {
    /// The account of a `name:password` or a `name:token`.
    pub(super) fn authenticate(&self, credentials: &str) -> Option<Account> {
        let (name, secret) = credentials.split_once(':')?;
        let account = self.inventory.accounts.iter().find(|account| account.name == name)?;
        let is_a_token = || {
            lock(&self.tokens)
                .get(&account.id)
                .into_iter()
                .flatten()
                .any(|token| token.value == secret && token.is_live())
        };
        (account.password == secret || is_a_token()).then(|| account.clone())
    }

    /// Makes a token for that many `seconds`, for ever with -1, and revokes it with 0.
    pub(super) fn log_in(&self, caller: &Account, value: &str, seconds: i32) -> Result<String, Rejection> {
        let mut by_user = lock(&self.tokens);
        let tokens = by_user.entry(caller.id).or_default();
        let is_known = tokens.iter().any(|token| token.value == value);
        let random = || std::iter::repeat_with(|| fastrand::digit(16)).take(64).collect();
        match seconds {
            0 if value.is_empty() => tokens.clear(),
            0 if is_known => tokens.retain(|token| token.value != value),
            0 => return Err(Rejection::new(XML_RPC_API, format!("Could not find token: {value}"))),
            // It is not renewed.
            _ if is_known => {}
            _ => {
                tokens.retain(Token::is_live);
                if tokens.len() >= MOST_TOKENS {
                    return Err(Rejection::new(XML_RPC_API, "Max number of tokens limit reached."));
                }
                let value = if value.is_empty() { random() } else { value.to_owned() };
                tokens.push(Token {
                    value: value.clone(),
                    expires: u64::try_from(seconds).ok().map(|lifetime| unix_time() + lifetime),
                });
                return Ok(value);
            }
        }
        Ok(value.to_owned())
    }

    /// `id` is -1 for the caller's own.
    pub(super) fn user_record(&self, caller: &Account, id: i32) -> Result<Json, Rejection> {
        let named = self.inventory.accounts.iter().find(|account| account.id as i32 == id && caller.manages(account));
        let user = named
            .or((id == -1).then_some(caller))
            .ok_or_else(|| not_authorized(caller, &format!("USE USER [{id}]")))?;
        let mut record = self.quotas_of(Holder::User(user.id));
        let token = |token: &Token| json!({ "TOKEN": token.value, "EXPIRATION_TIME": token.expires.map_or(-1, |at| at as i64), "EGID": -1 });
        record["LOGIN_TOKEN"] = lock(&self.tokens).get(&user.id).into_iter().flatten().map(token).collect();
        record["TEMPLATE"] = user.ssh_key.iter().map(|key| ("SSH_PUBLIC_KEY", key.as_str())).collect();
        (record["ID"], record["GID"], record["NAME"]) = (json!(user.id), json!(user.group().0), json!(user.name));
        Ok(record)
    }

    pub(super) fn group_record(&self, caller: &Account) -> Json {
        let (id, name) = caller.group();
        let mut record = self.quotas_of(Holder::Group(id));
        (record["ID"], record["NAME"]) = (json!(id), json!(name));
        record
    }
}
