//! How `oneburst deploy` learns what a running controller has made of a change.

use serde::{Deserialize, Serialize};

/// The context variable that tells one change from the next. Its value is random.
pub const CHANGE_VARIABLE: &str = "DEPLOYED_CHANGE";
/// The attribute of the controller's VM that holds a [`Rollout`], [encoded](crate::encoding).
pub const ATTRIBUTE: &str = "ONEBURST_ROLLOUT";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    /// The last change that the controller has judged.
    pub change: String,
    /// Why that is not in force.
    pub refusal: Option<String>,
    /// The keys that the controller's own file sets, and so overrides.
    pub local_keys: Vec<String>,
    /// Those of them to which it gives another value than the context does. Not every release tells.
    pub overridden_keys: Option<Vec<String>>,
    /// Whether root has the context's SSH keys in place of any earlier context's.
    pub has_replaced_root_keys: bool,
}
