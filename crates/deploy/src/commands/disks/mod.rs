//! A cluster's data disks, from their making to their deletion.
//!
//! A stock datastore copies a persistent image to the VM's host, and back only when the VM ends cleanly. Meanwhile the
//! host has the only current data, and oned discards that if a VM which has failed is terminated. So a controller with
//! disks is ended only by [`Ending`], and is given disks only by a [`DiskPlan`].

mod ending;
mod placement;
mod plan;
mod restore;
mod staleness;
mod upkeep;

pub use ending::{Ending, check_can_be_ended};
pub use placement::{Placement, datastore_for_the_image};
pub use plan::DiskPlan;
pub use staleness::{check_are_current, doubts_about};
pub use upkeep::{check_file_fits, delete_all, maintain};
