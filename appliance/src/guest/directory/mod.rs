//! A VM's use of the directory of users, through SSSD.

pub mod client;
mod dn;
mod source;
pub mod sssd;

pub use client::check;
pub use dn::Dn;
pub use source::{Login, Outside, Own, Rules, Schema, Source};
