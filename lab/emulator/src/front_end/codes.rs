//! oned's error codes.

use super::{Account, Rejection};

pub const AUTHENTICATION: u16 = 0x100;
pub const AUTHORIZATION: u16 = 0x200;
pub const NO_EXISTS: u16 = 0x400;
pub const ACTION: u16 = 0x800;
pub const XML_RPC_API: u16 = 0x1000;
pub const INTERNAL: u16 = 0x2000;
pub const ALLOCATE: u16 = 0x4000;

pub fn not_authorized(caller: &Account, operation: &str) -> Rejection {
    Rejection::new(AUTHORIZATION, format!("User [{}] : Not authorized to perform {operation}.", caller.id))
}
