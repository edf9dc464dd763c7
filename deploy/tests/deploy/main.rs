//! All of the crate's tests, in one binary because each one more costs a link.

mod authority;
mod changing;
mod deploying;
mod destroying;
mod direct;
mod real_servers;
mod site;
mod templates;
