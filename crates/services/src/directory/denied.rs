//! Lists a directory's accounts that have expired, are disabled or are locked.
//!
//! Each VM's SSSD refuses their logins by itself. The list is for the controller to refuse their jobs too, which they
//! could still submit from a login that is open.

use std::collections::BTreeSet;
use std::time::Duration;

use ldap3::adapters::{Adapter, EntriesOnly, PagedResults};
use ldap3::{LdapError, Scope, SearchEntry};
use oneburst_appliance::clock;
use oneburst_appliance::guest::directory::{Schema, Source, client};
use oneburst_appliance::guest::local_users::day_of;
use oneburst_appliance::guest::system;
use oneburst_model::Time;

use super::people::LOCKED_GROUP;
use crate::{Error, Result};

const PAGE_SIZE: i32 = 500;
const LIMIT: Duration = Duration::from_secs(120);
const ATTRIBUTES: [&str; 4] = ["uid", "shadowExpire", "memberUid", "sAMAccountName"];
/// Windows counts tenths of a microsecond since 1601.
const SECONDS_FROM_1601_TO_1970: u64 = 11_644_473_600;

/// A server that limits the size of its answers gives some of them only.
pub async fn accounts(source: &Source) -> Result<BTreeSet<String>> {
    let now = clock::wall();
    let mut ldap = client::enter(source).await?;
    let search = async {
        let adapters: Vec<Box<dyn Adapter<_, _>>> =
            vec![Box::new(EntriesOnly::new()), Box::new(PagedResults::new(PAGE_SIZE))];
        let filter = filter(source.rules.schema, now);
        let mut entries =
            ldap.streaming_search_with(adapters, source.base.as_str(), Scope::Subtree, &filter, ATTRIBUTES).await?;
        let mut names = BTreeSet::new();
        while let Some(entry) = entries.next().await? {
            names.extend(denied_by(&SearchEntry::construct(entry), source.rules.schema, now));
        }
        Ok::<_, LdapError>(names)
    };
    let doing = "list the directory's expired accounts";
    let names = system::within(doing, LIMIT, search).await?.map_err(Error::failed(doing))?;
    ldap.with_timeout(client::LIMIT).unbind().await.ok();
    Ok(names)
}

fn filter(schema: Schema, now: Time) -> String {
    if schema == Schema::ActiveDirectory {
        let windows_time = (now.secs() + SECONDS_FROM_1601_TO_1970) * 10_000_000;
        let expired = format!("(&(accountExpires>=1)(accountExpires<={windows_time}))");
        return format!("(&(objectClass=user)(|{expired}(userAccountControl:1.2.840.113556.1.4.803:=2)))");
    }
    // Not every server can compare `shadowExpire` with a number.
    format!("(|(&(objectClass=posixAccount)(shadowExpire=*))(&(objectClass=posixGroup)(cn={LOCKED_GROUP})))")
}

/// The names that an entry which has passed the filter shuts out.
fn denied_by(entry: &SearchEntry, schema: Schema, now: Time) -> Vec<String> {
    let values = |wanted: &str| {
        let found = entry.attrs.iter().find(|(attribute, _)| attribute.eq_ignore_ascii_case(wanted));
        found.map(|(_, values)| values.clone()).unwrap_or_default()
    };
    if schema == Schema::ActiveDirectory {
        return values("sAMAccountName").iter().map(|name| name.to_lowercase()).collect();
    }
    // As for SSSD, 0 and -1 mean never.
    let has_expired =
        values("shadowExpire").iter().any(|day| day.parse().is_ok_and(|day| (1..=day_of(now)).contains(&day)));
    if has_expired { values("uid") } else { values("memberUid") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(pairs: &[(&str, &str)]) -> SearchEntry {
        let attrs = pairs.iter().map(|(attribute, value)| (attribute.to_string(), vec![value.to_string()])).collect();
        SearchEntry { dn: String::new(), attrs, bin_attrs: Default::default() }
    }

    #[test]
    fn an_account_is_denied_from_its_day_of_expiry_on() {
        let day_100 = Time::from_secs(100 * 86_400 + 5);
        for (expiry, is_denied) in [("99", true), ("100", true), ("101", false), ("0", false), ("-1", false)] {
            let names = denied_by(&entry(&[("uid", "ada"), ("shadowexpire", expiry)]), Schema::Rfc2307, day_100);
            assert_eq!(names == ["ada"], is_denied, "{expiry}");
        }
        assert_eq!(denied_by(&entry(&[("memberUid", "bo")]), Schema::Rfc2307, day_100), ["bo"]);
        assert_eq!(denied_by(&entry(&[("sAMAccountName", "Cy")]), Schema::ActiveDirectory, day_100), ["cy"]);
        assert!(filter(Schema::ActiveDirectory, Time(0)).contains("(accountExpires<=116444736000000000)"));
    }
}
