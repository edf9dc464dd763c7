//! The difference between two cluster files, key by key.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use toml::{Table, Value};

pub struct Change {
    /// Dotted, and in lower case.
    pub key: String,
    from: Option<String>,
    to: Option<String>,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [from, to] = [&self.from, &self.to].map(|value| value.as_deref().unwrap_or("unset"));
        let may_be_secret = ["inputs.", "scripts."].iter().any(|table| self.key.starts_with(table))
            || ["token", "pass"].iter().any(|word| self.key.contains(word));
        if may_be_secret { write!(f, "{} changes", self.key) } else { write!(f, "{}: {from} -> {to}", self.key) }
    }
}

/// Both texts are TOML.
pub fn changes_between(old: &str, new: &str) -> Vec<Change> {
    let (old, new) = (values_in(old), values_in(new));
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key)).collect();
    let change = |key: &String| Change { key: key.clone(), from: old.get(key).cloned(), to: new.get(key).cloned() };
    keys.into_iter().map(change).collect()
}

/// The keys that a layer sets, as [`Change`] names them.
pub fn keys_set_in(text: &str) -> Vec<String> {
    values_in(text).into_keys().collect()
}

fn values_in(text: &str) -> BTreeMap<String, String> {
    fn gather(prefix: &str, table: &Table, values: &mut BTreeMap<String, String>) {
        for (key, value) in table {
            let key = format!("{prefix}{}", key.to_lowercase());
            match value {
                Value::Table(inner) => {
                    // A pool, a cloud or a partition is there even if it has no key.
                    if key.matches('.').count() == 1 {
                        values.insert(key.clone(), "set".to_owned());
                    }
                    gather(&format!("{key}."), inner, values);
                }
                Value::String(text) => drop(values.insert(key, text.trim().escape_debug().to_string())),
                other => drop(values.insert(key, other.to_string())),
            }
        }
    }
    let table: Table = text.parse().unwrap_or_default();
    let mut values = BTreeMap::new();
    gather("", &table, &mut values);
    let clouds = table.get("clouds").and_then(Value::as_table).filter(|clouds| clouds.len() > 1);
    values.extend(clouds.map(|it| ("clouds".to_owned(), it.keys().map(String::as_str).collect::<Vec<_>>().join(", "))));
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_is_named_by_its_key_and_a_secret_is_not_shown() {
        let old = "pools.a = { max = 4, min = 1 }\ninputs.ONEAPP_X = 'one'\n[clouds.home]\n[clouds.far]";
        let new =
            "pools.a = { max = 5, min = '1' }\n[pools.b]\n[inputs]\noneapp_x = 'two'\n[clouds.far]\n[clouds.home]";
        let changes: Vec<_> = changes_between(old, new).iter().map(Change::to_string).collect();
        let expected = [
            "clouds: home, far -> far, home",
            "inputs.oneapp_x changes",
            "pools.a.max: 4 -> 5",
            "pools.b: unset -> set",
        ];
        assert_eq!(changes, expected);
    }
}
