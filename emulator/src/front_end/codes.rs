//! oned's error codes.

pub const AUTHENTICATION: u16 = 0x100;
pub const AUTHORIZATION: u16 = 0x200;
pub const NO_EXISTS: u16 = 0x400;
pub const ACTION: u16 = 0x800;
pub const INTERNAL: u16 = 0x2000;
pub const ALLOCATE: u16 = 0x4000;
