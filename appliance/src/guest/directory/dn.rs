//! Distinguished names.

use std::fmt;

use ldap3::dn_escape;
use serde::{Deserialize, Serialize};

/// As it was typed, escapes and all. It is one line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Dn(String);

impl TryFrom<String> for Dn {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let dn = Self(text);
        let is_part = |(kind, value): &(&str, &str)| {
            !kind.is_empty() && !value.is_empty() && kind.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
        };
        // SSSD takes what follows a question mark for a scope and a filter.
        if dn.parts().iter().all(is_part) && !dn.0.contains(|c: char| c.is_control() || c == '?') {
            return Ok(dn);
        }
        Err(format!(r"is {:?}, which is no DN; within a name, write a comma as \, and a question mark as \3F", dn.0))
    }
}

impl Dn {
    /// Reads a base DN, given as a DN or as a domain such as `example.org`.
    pub fn base(text: &str) -> Result<Self, String> {
        if text.contains('=') {
            return text.to_owned().try_into();
        }
        let labels: Vec<_> = text.trim_end_matches('.').split('.').collect();
        if !labels.iter().all(|label| is_label(label)) {
            return Err(format!("is {text:?}: give a domain such as example.org, or a base DN"));
        }
        Ok(Self(labels.iter().map(|label| format!("dc={label}")).collect::<Vec<_>>().join(",")))
    }

    /// Reads a user's DN, given as a DN or as the name of an entry just below this one.
    pub fn user(&self, text: &str) -> Result<Self, String> {
        if text.contains('=') { text.to_owned() } else { self.child("cn", text).0 }.try_into()
    }

    pub fn child(&self, kind: &str, name: &str) -> Self {
        Self(format!("{kind}={},{self}", dn_escape(name)))
    }

    /// The attribute that names the entry, in lower case.
    pub fn kind(&self) -> String {
        self.parts()[0].0.to_ascii_lowercase()
    }

    pub fn is_under(&self, base: &Self) -> bool {
        self.folded().ends_with(&base.folded())
    }

    pub fn is_same(&self, other: &Self) -> bool {
        self.folded() == other.folded()
    }

    /// The domain that means the same, if there is one. Otherwise the DN.
    pub fn as_domain(&self) -> String {
        let parts = self.parts();
        let labels = parts.iter().map(|(kind, it)| (kind.eq_ignore_ascii_case("dc") && is_label(it)).then_some(*it));
        labels.collect::<Option<Vec<_>>>().map_or_else(|| self.0.clone(), |labels| labels.join("."))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    fn folded(&self) -> Vec<String> {
        self.parts().iter().map(|(kind, value)| format!("{kind}={value}").to_lowercase()).collect()
    }

    fn parts(&self) -> Vec<(&str, &str)> {
        let mut escaped = false;
        let parts = self.0.split(move |c| {
            let separates = c == ',' && !escaped;
            escaped = c == '\\' && !escaped;
            separates
        });
        parts.map(|part| part.split_once('=').unwrap_or_default()).map(|(kind, it)| (kind.trim(), it.trim())).collect()
    }
}

fn is_label(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
}

impl fmt::Display for Dn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_domain_and_its_dn_are_the_same() {
        let (domain, dn) = (Dn::base("example.org.").unwrap(), Dn::base("DC=Example, dc=org").unwrap());
        assert_eq!((domain.as_str(), dn.as_domain().as_str()), ("dc=example,dc=org", "Example.org"));
        assert!(domain.is_same(&dn) && domain.user("admin").unwrap().is_under(&dn));
    }

    #[test]
    fn a_comma_in_a_name_stays_in_the_name() {
        let base = Dn::base(r"o=Fish\, Chips, c=GB").unwrap();
        assert_eq!((base.parts().len(), base.kind().as_str()), (2, "o"));
        assert_eq!(base.user("a,b").unwrap().parts().len(), 3);
    }

    #[test]
    fn what_could_pass_for_another_setting_is_refused() {
        for bad in ["o=Fish, Chips", "dc=a\nrootpw x", "dc=a?sub?(x=y)", "a..b", "a b", "dc=,dc=b"] {
            assert!(Dn::base(bad).is_err(), "{bad}");
        }
    }
}
