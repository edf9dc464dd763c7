//! Which clusters get data disks.
