//! The service inputs that oneburst reads.

use crate::{Config, nearest};

const KNOWN: [&str; 16] = [
    "ONEAPP_LDAP_ENABLE",
    "ONEAPP_LDAP_DOMAIN",
    "ONEAPP_LDAP_ADMIN_USER",
    "ONEAPP_LDAP_ADMIN_PASSWORD",
    "ONEAPP_LDAP_URL",
    "ONEAPP_LDAP_BIND_USER",
    "ONEAPP_LDAP_BIND_PASSWORD",
    "ONEAPP_LDAP_CA",
    "ONEAPP_LDAP_STARTTLS",
    "ONEAPP_LDAP_SCHEMA",
    "ONEAPP_LDAP_ID_MAPPING",
    "ONEAPP_LDAP_ALLOW_GROUPS",
    "ONEAPP_SLURM_NFS_HOME",
    "ONEAPP_SLURM_NFS_SCRATCH",
    "ONEAPP_SLURM_INFINIBAND_ENABLE",
    "ONEAPP_SLURM_IPOIB_SUBNET",
];
const MOST_TYPOS: usize = 3;

impl Config {
    /// A warning for each input that looks meant for oneburst, which does not read it. Others may be for a site's own
    /// scripts.
    pub fn ignored_inputs(&self) -> Vec<String> {
        let warning = |name: &String| {
            let in_full = if name.starts_with("ONEAPP_") { name.clone() } else { format!("ONEAPP_{name}") };
            let near = Some(nearest(&in_full, &KNOWN)).filter(|it| strsim::osa_distance(it, &in_full) <= MOST_TYPOS);
            let hint = match near {
                Some(near) => format!("; the nearest is {near}"),
                None if in_full != *name => return None,
                None if name.contains("ACCOUNTING") => "; `accounting = true` switches accounting on".to_owned(),
                None => String::new(),
            };
            Some(format!("the input {name} is ignored, since oneburst has none of that name{hint}"))
        };
        let is_unknown =
            |(name, value): &(&String, &String)| !KNOWN.contains(&name.as_str()) && !value.trim().is_empty();
        self.inputs.iter().filter(is_unknown).filter_map(|(name, _)| warning(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    fn warned(name: &str) -> String {
        ClusterFile::parse(&format!("inputs.{name} = 'yes'")).unwrap().config.ignored_inputs().concat()
    }

    #[test]
    fn an_input_that_is_not_read_is_named_with_what_would_work() {
        assert!(warned("ONEAPP_SLURM_ACCOUNTING_ENABLE").ends_with("`accounting = true` switches accounting on"));
        assert!(warned("ONEAPP_LDAP_ENABLED").ends_with("the nearest is ONEAPP_LDAP_ENABLE"));
        assert!(warned("ldap_enable").ends_with("the nearest is ONEAPP_LDAP_ENABLE"));
        assert!(warned("ONEAPP_COLOUR").ends_with("none of that name"));
        assert_eq!([warned("ONEAPP_LDAP_ENABLE"), warned("START_SCRIPT")], ["", ""]);
    }
}
