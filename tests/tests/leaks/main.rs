//! What outsiders can reach, and what one user can see of another.

mod firewall;
mod private_data;
