//! Names that end up in slurm.conf and on command lines, checked once.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::VmId;

/// The OneFlow role that runs the controller.
pub const CONTROLLER_ROLE: &str = "controller";
/// The controller's host name, on every VM.
pub const CONTROLLER_HOST: &str = "slurm-one-controller";
/// The feature that every worker has.
const COMMON_FEATURE: &str = "one";

#[derive(Debug, thiserror::Error)]
#[error("{name:?} cannot name a {what}: {rule}")]
pub struct NameError {
    name: String,
    what: &'static str,
    rule: &'static str,
}

fn is_word(text: &str, longest: usize, also: &str) -> bool {
    text.len() <= longest
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
}

/// Whether `text` can stand as a cluster's name.
pub fn is_plain_name(text: &str) -> bool {
    is_word(text, 40, "_-")
}

/// For a user, a group or an account. Slurm's commands take `all` to mean every user.
pub fn check_user_name(text: &str) -> Result<(), &'static str> {
    let fits = text.len() <= 32
        && text.starts_with(|c: char| c.is_ascii_lowercase() || c == '_')
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "._-".contains(c));
    if fits && text != "all" {
        Ok(())
    } else {
        Err("use up to 32 of a-z, 0-9, `.`, `_` and `-`, starting with a letter, and not `all`")
    }
}

pub fn is_partition_name(text: &str) -> bool {
    is_word(text, 64, "_-.")
}

macro_rules! name_type {
    ($(#[$doc:meta])* $name:ident, $what:literal, $check:expr) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = NameError;

            fn from_str(text: &str) -> Result<Self, NameError> {
                let name = text.trim();
                match $check(name) {
                    Ok(()) => Ok(Self(name.to_owned())),
                    Err(rule) => Err(NameError { name: name.chars().take(80).collect(), what: $what, rule }),
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = NameError;

            fn try_from(text: String) -> Result<Self, NameError> {
                text.parse()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

name_type!(
    /// A pool of workers. It is also the name of a OneFlow role, a Slurm partition and a node feature.
    PoolName,
    "pool",
    |name: &str| {
        if [CONTROLLER_ROLE, "all", "one", "default"].iter().any(|taken| name.eq_ignore_ascii_case(taken)) {
            Err("`controller`, `all`, `one` and `default` are taken")
        } else if is_word(name, 40, "_") {
            Ok(())
        } else {
            Err("use up to 40 letters, digits and inner underscores, as for a OneFlow role")
        }
    }
);

name_type!(
    /// A node feature, which jobs ask for with `--constraint`.
    Feature,
    "feature",
    |name: &str| {
        if is_word(name, 64, "_-.") { Ok(()) } else { Err("use up to 64 letters, digits and inner `_`, `-` or `.`") }
    }
);

name_type!(
    /// An OpenNebula that the controller talks to itself. It is also a feature of the nodes there.
    CloudName,
    "cloud",
    |name: &str| {
        if name.eq_ignore_ascii_case(COMMON_FEATURE) {
            Err("`one` is a feature of every node")
        } else if is_word(name, 20, "_-") {
            Ok(())
        } else {
            Err("use up to 20 letters, digits and inner `_` or `-`")
        }
    }
);

impl PoolName {
    /// The name of the pool's NodeSet in slurm.conf.
    pub fn node_set(&self) -> String {
        format!("pool.{self}")
    }

    /// On a site's own Slurm: the NodeSet that has the pool's VMs and none of its placeholders, and the feature that
    /// makes it. The NodeSet that has both is named as the pool is.
    pub fn vm_set(&self) -> String {
        format!("{self}.vms")
    }

    /// Whether `node` is a name that the direct provider gives to a VM or a placeholder of this pool.
    pub fn names_node(&self, node: &str) -> bool {
        let number = node.rsplit_once('-').and_then(|(_, number)| number.parse().ok());
        number.is_some_and(|number| self.node_name(VmId(number)) == node) || self.placeholder_number(node).is_some()
    }

    /// What the names of the pool's placeholder nodes begin with.
    pub fn placeholder_prefix(&self) -> String {
        format!("{self}-spare-")
    }

    /// The name of one of the pool's placeholder nodes, which are numbered from 1 to its `max`.
    pub fn placeholder(&self, number: u32) -> String {
        format!("{}{number}", self.placeholder_prefix())
    }

    /// The name of the node of the pool's VM with this id, unless its context asks for another.
    pub fn node_name(&self, vm: VmId) -> String {
        host_name(&format!("{self}-{vm}")).expect("a pool's name and a number make a host name")
    }

    /// The number in a node's name, if that is the name of a placeholder of this pool, in any of its clouds.
    pub fn placeholder_number(&self, node: &str) -> Option<u32> {
        node.strip_prefix(self.as_str())?.strip_prefix("-spare-")?.rsplit('-').next()?.parse().ok()
    }
}

/// The features of a pool's nodes and of its placeholders.
pub fn node_features(pool: &PoolName, own: &[Feature]) -> Vec<String> {
    let mut features = vec![COMMON_FEATURE.to_owned(), pool.to_string()];
    for feature in own.iter().map(Feature::to_string) {
        if !features.contains(&feature) {
            features.push(feature);
        }
    }
    features
}

/// The host name that one-context makes of a VM's name, without any domain: `worker_0_(service_233)` gives
/// `worker-0--service-233`. `None` if nothing usable is left.
pub fn host_name(asked: &str) -> Option<String> {
    let first_label = asked.trim().split('.').next()?;
    let dashed: String = first_label.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let name = dashed.trim_matches('-');
    (1..=63).contains(&name.len()).then(|| name.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vm_name_is_filtered_as_one_context_filters_it() {
        assert_eq!(host_name("worker_0_(service_233)").as_deref(), Some("worker-0--service-233"));
        assert_eq!(host_name(" n1.example.org\r").as_deref(), Some("n1"));
        assert_eq!(host_name("a b\nNodeName=x").as_deref(), Some("a-b-NodeName-x"));
        assert_eq!(host_name("()"), None);
        assert_eq!(host_name(&"x".repeat(64)), None);
    }

    #[test]
    fn a_pool_knows_the_names_of_its_nodes_from_a_sites() {
        let pool: PoolName = "gpu_2".parse().unwrap();
        assert!(["gpu-2-7", "gpu_2-spare-1", "gpu_2-spare-far-3"].iter().all(|node| pool.names_node(node)));
        assert!(!["gpu-2", "gpu-2-07", "gpu-2-a", "xgpu-2-7"].iter().any(|node| pool.names_node(node)));
    }

    #[test]
    fn a_pool_cannot_take_a_name_that_slurm_or_oneburst_needs() {
        for name in ["all", "Controller", "one", "a b", "a,b", "gpu-big", ""] {
            assert!(name.parse::<PoolName>().is_err(), "{name}");
        }
        assert_eq!(" gpu_2 ".parse::<PoolName>().unwrap().as_str(), "gpu_2");
    }
}
