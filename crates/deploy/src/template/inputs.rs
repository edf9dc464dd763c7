//! Service inputs, and the two ways in which a value can reach the controller.
//!
//! A value goes as an input wherever OneFlow keeps it intact, and is then taken out of the cluster file that the
//! context carries, so that it is in one place only. Any other value stays in that file, which base64 protects.

use std::collections::BTreeMap;

use oneburst_cluster::ClusterFile;

use super::Release;
use crate::Error;

/// OneSlurm's inputs: name, default and description.
const KNOWN: [(&str, &str, &str); 11] = [
    ("ONEAPP_LDAP_ENABLE", "NO", "Keep the cluster's users in an LDAP directory on the controller"),
    ("ONEAPP_LDAP_DOMAIN", "slurm.local", "LDAP domain, or a base DN such as dc=example,dc=org"),
    ("ONEAPP_LDAP_ADMIN_USER", "admin", "Administrator of the controller's directory, as a name or a DN"),
    ("ONEAPP_LDAP_ADMIN_PASSWORD", "", "Password of that administrator. Without one, only root can manage users"),
    ("ONEAPP_LDAP_URL", "", "URL of an external LDAP directory, used unless the controller keeps its own"),
    ("ONEAPP_LDAP_BIND_USER", "", "User that reads the external directory, as a name or a DN"),
    ("ONEAPP_LDAP_BIND_PASSWORD", "", "Password of the user that reads the external directory"),
    ("ONEAPP_SLURM_NFS_HOME", "", "NFS export to mount at /home on every VM, as host:/export"),
    ("ONEAPP_SLURM_NFS_SCRATCH", "", "NFS export to mount at /scratch on every VM, as host:/export"),
    ("ONEAPP_SLURM_INFINIBAND_ENABLE", "NO", "Set up InfiniBand for MPI jobs"),
    ("ONEAPP_SLURM_IPOIB_SUBNET", "", "Subnet for IP over InfiniBand: a /8, /16 or /24 such as 10.20.0.0/16"),
];

/// OneFlow copies an input to the top of the VM's template as well as into its context, where these mean something.
const TAKEN: &str = "CONTEXT CPU CPU_MODEL DISK MEMORY NAME NETWORK NIC NIC_DEFAULT ONEBURST_CLUSTER_FILE ONEBURST_ROLE \
    GRAPHICS ONEGATE_ENDPOINT OS PCI REPORT_READY ROLE_NAME SERVICE_ID SET_HOSTNAME STATE_DISKS \
    STATE_DISKS_IN_USE TOKEN VCPU VMID";

/// Whether the templates are for files, which hold no secret, or go straight to OneFlow.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Secrets {
    LeftOut,
    Included,
}

/// A service's inputs. They hold passwords, and so have no `Debug`.
#[derive(Clone)]
pub struct Inputs {
    /// A value for every input, as OneFlow demands. An empty one means unset.
    pub values: BTreeMap<String, String>,
    /// The rest of the cluster file, as the context carries it.
    pub encoded_file: String,
    /// The names of those that the file sets.
    pub given: Vec<String>,
    /// The secret inputs that the file sets, with their values.
    pub secrets: BTreeMap<String, String>,
}

impl Inputs {
    pub fn split(file: &ClusterFile, release: Release, secrets: Secrets) -> Result<Self, Error> {
        let mut values = BTreeMap::from(KNOWN.map(|(name, default, _)| (name.to_owned(), default.to_owned())));
        let mut kept = toml::Table::new();
        for (name, value) in &file.config.inputs {
            check_name(name)?;
            let mut as_input = "";
            if is_secret(name) && secrets == Secrets::LeftOut {
                // Whoever instantiates the template is asked for it.
            } else if survives(value, release, secrets) {
                as_input = value;
            } else if name.starts_with("ONEAPP_") {
                kept.insert(name.clone(), value.as_str().into());
            } else {
                let problem = "has a value that OneFlow would change, for a `${`, a backslash, a quote or the like; \
                               encode it, as START_SCRIPT_BASE64 does";
                return Err(Error::Input { name: name.clone(), problem });
            }
            values.insert(name.clone(), as_input.to_owned());
        }
        let secrets = file.config.inputs.iter().filter(|(name, value)| is_secret(name) && !value.is_empty());
        let secrets = secrets.map(|(name, value)| (name.clone(), value.clone())).collect();
        let given = file.config.inputs.keys().cloned().collect();
        Ok(Self { values, encoded_file: with_inputs(file, kept)?.context_variable().1, given, secrets })
    }

    /// Each input in the notation of Sunstone's forms: `O|type|description|options|default`.
    pub fn definitions(&self, with_defaults: bool) -> BTreeMap<&str, String> {
        let definition = |name: &str, value: &str| {
            let known = KNOWN.iter().find(|(known, ..)| *known == name);
            let description = known.map_or(name, |(.., description)| description);
            let default = if with_defaults { value } else { known.map_or("", |(_, default, _)| default) };
            match name {
                _ if is_secret(name) => format!("O|password|{description}| |"),
                _ if name.ends_with("_ENABLE") && ["YES", "NO"].contains(&default) => {
                    format!("O|boolean|{description}| |{default}")
                }
                _ => format!("O|text|{description}| |{default}"),
            }
        };
        self.values.iter().map(|(name, value)| (name.as_str(), definition(name, value))).collect()
    }
}

fn check_name(name: &str) -> Result<(), Error> {
    let problem = if name.starts_with(|c: char| c.is_ascii_digit()) {
        "starts with a digit, which a context variable cannot; rename it"
    } else if TAKEN.split_whitespace().any(|taken| taken == name) || name.ends_with("READY") {
        "would overwrite a part of the VM template, or pass for a VM's READY; rename it"
    } else {
        return Ok(());
    };
    Err(Error::Input { name: name.to_owned(), problem })
}

fn is_secret(name: &str) -> bool {
    ["PASS", "SECRET", "TOKEN", "KEY"].iter().any(|word| name.contains(word)) && !name.contains("PUBLIC")
}

fn survives(value: &str, release: Release, secrets: Secrets) -> bool {
    // OneFlow deletes `${…}`. oned trims a value, cannot end one in a backslash, and refuses the end of a CDATA.
    let anywhere = !value.contains("${") && !value.contains("]]>") && !value.ends_with('\\') && value == value.trim();
    // 6.10 pastes values into the role's text unescaped, with Ruby's `gsub`, one input after the other.
    let in_this_release = release == Release::Seven || !value.contains(['"', '\\', '$']);
    // In a file the value is a default, the last field of the input's definition.
    let as_default = secrets == Secrets::Included || !value.contains(['|', '\n']);
    anywhere && in_this_release && as_default && !value.contains(|c: char| c.is_control() && c != '\n')
}

/// The file with other inputs. It loses its comments too, where an old password may linger.
fn with_inputs(file: &ClusterFile, inputs: toml::Table) -> Result<ClusterFile, Error> {
    let mut table: toml::Table = file.text().parse().expect("a cluster file is TOML");
    table.remove("inputs");
    if !inputs.is_empty() {
        table.insert("inputs".to_owned(), inputs.into());
    }
    // In the order of the alphabet, so that the same settings always give the same text.
    Ok(ClusterFile::parse(&sorted(table).to_string())?)
}

fn sorted(table: toml::Table) -> toml::Table {
    let inner = |value| if let toml::Value::Table(table) = value { sorted(table).into() } else { value };
    table.into_iter().map(|(key, value)| (key, inner(value))).collect::<BTreeMap<_, _>>().into_iter().collect()
}
