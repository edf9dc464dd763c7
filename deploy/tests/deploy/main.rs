//! All of the crate's tests, in one binary because each one more costs a link.

mod authority;
mod deploying;
mod destroying;
mod real_servers;
mod site;
mod templates;
