//! The ways to park an idle VM.

use std::str::FromStr;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ParkBy {
    /// The host saves the VM's memory, so that it wakes without a boot. A VM with a GPU is powered off all the same.
    #[default]
    Suspend,
    PowerOff,
}

impl FromStr for ParkBy {
    type Err = String;

    fn from_str(typed: &str) -> Result<Self, String> {
        match typed.to_lowercase().replace([' ', '-', '_'], "").as_str() {
            "suspend" => Ok(Self::Suspend),
            "poweroff" => Ok(Self::PowerOff),
            _ => Err(format!("{typed:?} is no way to park a VM: use suspend or poweroff")),
        }
    }
}
