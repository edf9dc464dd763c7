//! The commands for a cluster file with `[clouds.NAME]`.
//!
//! The cluster's register is made first and deleted last. Its id is in the name of every VM and token, so a command that
//! is cut off leaves nothing that the next cannot find.

mod controller;
mod deploy;
mod destroy;
pub mod enrolment;
mod plan;
mod site;
mod stop;
mod upgrade;

pub use self::deploy::deploy;
pub use self::destroy::destroy;
pub use self::stop::{start, stop};
pub use self::upgrade::upgrade;
