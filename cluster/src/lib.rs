//! The cluster file: one TOML file that describes a cluster, and the layers that the controller puts on top of it.

mod config;
mod dashboard;
mod error;
mod layers;
mod names;
mod values;

pub use config::{Config, Partition, Pool, Settings};
pub use dashboard::Dashboard;
pub use error::{ConfigError, nearest};
pub use layers::{
    CLUSTER_FILE_VARIABLE, ClusterFile, MAX_FILE_BYTES, ROLE_VARIABLE, is_layer_variable, read_if_present,
};
pub use names::{CONTROLLER_ROLE, Feature, NameError, PoolName, host_name};
pub use values::{CpuBind, Size};
