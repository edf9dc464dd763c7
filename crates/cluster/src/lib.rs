//! The cluster file: one TOML file that describes a cluster, and the layers that the controller puts on top of it.

mod attach;
mod budget;
mod checks;
mod clouds;
mod config;
mod controller;
mod dashboard;
mod data_disks;
mod difference;
mod error;
mod firewall;
mod first_user;
mod inputs;
mod kinds;
mod layers;
mod mail;
mod mount;
mod park_by;
mod persistent_state;
mod placing;
mod schedule;
mod secrets;
mod software;
mod ssh_keys;
mod values;
mod zone;

pub use attach::{Attach, has_attach_table};
pub use budget::Budget;
pub use clouds::{Cloud, Clouds, VmSettings};
pub use config::{Config, Partition, Pool, SlurmSettings};
pub use controller::Controller;
pub use dashboard::Dashboard;
pub use difference::{Change, changes_between, keys_set_in};
pub use error::{ConfigError, nearest};
pub use firewall::{Allowed, Firewall};
pub use first_user::FirstUser;
pub use kinds::{ProviderKind, SlurmKind};
pub use layers::{
    CLUSTER_FILE_VARIABLE, ClusterFile, MAX_FILE_BYTES, NO_ROLE, ROLE_VARIABLE, is_layer_variable, read_if_present,
};
pub use mail::Mail;
pub use mount::Mount;
pub use park_by::ParkBy;
pub use persistent_state::{LOGIN_ROLE, Login, State};
pub use schedule::{Schedule, WeeklyHours};
pub use secrets::{cleartext_warning, restrict_to_owner};
pub use software::{Script, SoftwareSettings, with_scripts};
pub use ssh_keys::{SshKey, key_of_seed};
pub use values::Size;
pub use zone::Zone;
