//! The words that all of oneburst shares. Nothing here does I/O or reads a clock, but for `program`, a feature
//! that the planner does without.

pub mod channel;
pub mod cloud;
mod cpu_bind;
pub mod encoding;
mod id;
pub mod job_hooks;
mod mark;
mod names;
pub mod persistent_state;
mod pool_role;
mod problem;
#[cfg(feature = "program")]
pub mod program;
pub mod record;
pub mod rollout;
pub mod site_slurm;
pub mod software;
pub mod standby;
mod subpool;
mod tag;
mod text;
mod time;
mod vm_state;
pub mod worker;

pub use cpu_bind::CpuBind;
pub use id::{ServiceId, VmId};
pub use mark::Mark;
pub use names::{
    CONTROLLER_HOST, CONTROLLER_ROLE, CloudName, Feature, NameError, PoolName, check_user_name, host_name,
    is_partition_name, is_plain_name, node_features,
};
pub use pool_role::PoolRole;
pub use problem::{Problem, Subject};
pub use subpool::Subpool;
pub use tag::NodeTag;
pub use text::{count, printable, roughly};
pub use time::{Moment, Now, Time};
pub use vm_state::VmState;
