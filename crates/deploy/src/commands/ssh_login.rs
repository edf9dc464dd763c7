//! An `ssh` command for a VM whose host key is known beforehand, so that no first answer has to be trusted.

use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::process::Command;

use oneburst_cluster::SshKey;
use oneburst_model::VmId;
use tempfile::NamedTempFile;

use crate::Error;

/// The command lacks only what to run. The file must outlive it.
pub struct SshLogin {
    pub command: Command,
    pub _known_hosts: NamedTempFile,
}

impl SshLogin {
    /// With no `host_key`, ssh goes by the user's own list. The user's other settings, such as a jump host, always hold.
    pub fn new(
        vm: VmId,
        address: IpAddr,
        host_key: Option<SshKey>,
        user: &str,
        identity: Option<&Path>,
        options: &[&str],
    ) -> Result<Self, Error> {
        let mut known_hosts = NamedTempFile::new().map_err(Error::Ssh)?;
        let mut command = Command::new("ssh");
        if let Some(key) = host_key {
            writeln!(known_hosts, "oneburst-vm-{vm} {key}").map_err(Error::Ssh)?;
            let file = format!("UserKnownHostsFile=\"{}\"", known_hosts.path().display());
            let checks = ["StrictHostKeyChecking=yes", "CheckHostIP=no", "UpdateHostKeys=no"];
            for option in [file.as_str(), &format!("HostKeyAlias=oneburst-vm-{vm}")].into_iter().chain(checks) {
                command.args(["-o", option]);
            }
        }
        command.args(options.iter().flat_map(|option| ["-o", option]));
        command.args(identity.iter().flat_map(|file| ["-i".as_ref(), file.as_os_str()]));
        command.args(["-l", user, "--", &address.to_string()]);
        Ok(Self { command, _known_hosts: known_hosts })
    }
}
