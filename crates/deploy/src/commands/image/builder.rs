//! A VM that exists for one command. It gets a host key and a key for root that are used for nothing else.

use std::io::Write;
use std::net::IpAddr;
use std::process::Stdio;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_cluster::{NO_ROLE, ROLE_VARIABLE, key_of_seed};
use oneburst_model::{VmId, VmState, printable};
use oneburst_opennebula::direct::SSH_KEY_VARIABLE;
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::{Error as CloudError, listed};
use serde_json::json;
use ssh_key::{LineEnding, PrivateKey};
use tempfile::NamedTempFile;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;

use crate::cli::BuildImage;
use crate::commands::direct::CloudLogin;
use crate::commands::progress::Progress;
use crate::commands::ssh_login::SshLogin;
use crate::commands::watch::describe;
use crate::template::Vms;
use crate::{Console, Error};

/// Room for Debian, the raw disk and its qcow2 copy, with NVIDIA's driver too.
const DISK_MIB: u64 = 24 << 10;
const SSH_OPTIONS: [&str; 5] =
    ["BatchMode=yes", "IdentitiesOnly=yes", "ConnectTimeout=20", "ServerAliveInterval=30", "ServerAliveCountMax=10"];
/// How many of a failed command's last lines its error has.
const LINES_KEPT: usize = 15;

pub struct VmPlan<'a> {
    pub cloud: &'a CloudLogin,
    pub name: String,
    pub network: u32,
    pub options: &'a BuildImage,
}

pub struct TemporaryVm {
    id: VmId,
    address: IpAddr,
    host_key: PrivateKey,
    identity: NamedTempFile,
}

impl TemporaryVm {
    /// Returns once root can log in.
    pub async fn boot(
        plan: &VmPlan<'_>,
        image: u32,
        second_disk: Option<u32>,
        console: &mut Console<'_>,
    ) -> Result<Self, Error> {
        let [host_key, root_key] = [(); 2].map(|()| key_of_seed(&random_text()));
        let mut identity = NamedTempFile::new().map_err(Error::Ssh)?;
        identity.write_all(private_text(&root_key).as_bytes()).map_err(Error::Ssh)?;
        let client = &plan.cloud.client;
        let least_mib = client.images().await?.iter().find(|it| it.id == image).map_or(0, |it| it.size_mib);
        let boot_mib = least_mib.max(if second_disk.is_some() { DISK_MIB } else { 0 });
        let boot_disk = json!({ "IMAGE_ID": image, "SIZE": boot_mib, "DEV_PREFIX": "vd" });
        let second_disk = second_disk.map(|image| json!({ "IMAGE_ID": image, "DEV_PREFIX": "vd", "TARGET": "vdb" }));
        let id = client
            .allocate_vm(plan.template([boot_disk].into_iter().chain(second_disk).collect(), &host_key, &root_key)?)
            .await?;

        let mut progress = Progress::new(plan.options.timeout);
        let mut vm = Self { id, address: [0; 4].into(), host_key, identity };
        loop {
            let line = match client.vm(id).await {
                Ok(seen) if seen.state == VmState::Running => {
                    vm.address = seen
                        .address
                        .ok_or_else(|| Error::BuildFailed(format!("OpenNebula knows no address of VM {id}")))?;
                    let SshLogin { command, _known_hosts } = vm.login()?;
                    if Command::from(command)
                        .arg("true")
                        .stdin(Stdio::null())
                        .kill_on_drop(true)
                        .output()
                        .await
                        .map_err(Error::Ssh)?
                        .status
                        .success()
                    {
                        return Ok(vm);
                    }
                    format!("waiting for SSH to VM {id} at {}, which this machine must reach", vm.address)
                }
                Ok(seen) if matches!(seen.state, VmState::Pending | VmState::Booting | VmState::Other) => {
                    describe(&seen)
                }
                Ok(seen) => return Err(Error::BuildFailed(describe(&seen))),
                Err(error @ CloudError::Unreachable { .. }) => error.in_brief(),
                Err(error) => return Err(error.into()),
            };
            progress
                .wait(vec![line], console)
                .await
                .map_err(|timeout| Error::BuildFailed(format!("after {timeout}")))?;
        }
    }

    fn login(&self) -> Result<SshLogin, Error> {
        let key = public_text(&self.host_key).parse().ok();
        SshLogin::new(self.id, self.address, key, "root", Some(self.identity.path()), &SSH_OPTIONS)
    }

    /// Runs a shell line with that `input`, and shows what it prints. The caller limits the time.
    pub async fn run(&self, line: &str, input: Vec<u8>, console: &mut Console<'_>) -> Result<(), Error> {
        let SshLogin { command, _known_hosts } = self.login()?;
        let mut command = Command::from(command);
        command.arg(format!("exec 2>&1; {line}")).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut ssh = command.kill_on_drop(true).spawn().map_err(Error::Ssh)?;
        let (mut stdin, stdout) = ssh.stdin.take().zip(ssh.stdout.take()).expect("both are piped");
        // A command that ends before it has read all tells why by its output.
        let feed = async move { stdin.write_all(&input).await.ok() };
        let (progress, mut last_lines) = (Progress::new(Default::default()), Vec::new());
        let show = async {
            let mut lines = BufReader::new(stdout).split(b'\n');
            while let Ok(Some(line)) = lines.next_segment().await {
                let line = printable(&String::from_utf8_lossy(&line));
                if !is_chatter(&line) {
                    progress.say(&line, console);
                }
                last_lines.push(line);
                last_lines.drain(..last_lines.len().saturating_sub(LINES_KEPT));
            }
        };
        tokio::join!(feed, show);
        let ended = ssh.wait_with_output().await.map_err(Error::Ssh)?;
        last_lines.extend(String::from_utf8_lossy(&ended.stderr).lines().map(printable));
        if ended.status.success() {
            Ok(())
        } else {
            Err(Error::BuildFailed(format!("VM {} said{}", self.id, listed(last_lines))))
        }
    }
}

/// apt and dpkg have some lines for each of several hundred packages. One of those is progress enough.
fn is_chatter(line: &str) -> bool {
    let beginnings =
        ["Get:", "Selecting ", "Preparing ", "(Reading ", "Created symlink", "update-alternatives", "Creating "];
    line.is_empty() || beginnings.iter().any(|words| line.starts_with(words))
}

impl VmPlan<'_> {
    fn template(
        &self,
        disks: serde_json::Value,
        host_key: &PrivateKey,
        root_key: &PrivateKey,
    ) -> Result<String, Error> {
        let (usual, size) = (Vms::default().every.settle(None)?, Vms::default().controller(None));
        let install_host_key = format!(
            "#!/bin/sh -e\ncd /etc/ssh\numask 077\nrm -f ssh_host_ed25519_key*\necho '{}' >ssh_host_ed25519_key\n\
             systemctl --no-block try-restart ssh.service\n",
            private_text(host_key)
        );
        let attributes = json!({
            "NAME": self.name, "CPU": size.cpus, "VCPU": size.cpus, "MEMORY": size.memory_mib, "DISK": disks,
            "CPU_MODEL": { "MODEL": self.options.cpu_model.as_ref().unwrap_or(&usual.cpu_model) },
            "NIC": { "NETWORK_ID": self.network, "MODEL": "virtio" },
            "GRAPHICS": { "TYPE": "VNC", "LISTEN": "0.0.0.0", "RANDOM_PASSWD": "YES" },
            // For a command that is killed outright.
            "SCHED_ACTION": { "ACTION": "terminate-hard", "TIME": format!("+{}", self.options.timeout.as_secs()) },
            "CONTEXT": {
                "NETWORK": "YES", ROLE_VARIABLE: NO_ROLE, SSH_KEY_VARIABLE: public_text(root_key),
                "START_SCRIPT_BASE64": STANDARD.encode(install_host_key),
            },
        });
        Ok(render(attributes.as_object().into_iter().flatten()))
    }
}

fn private_text(key: &PrivateKey) -> String {
    key.to_openssh(LineEnding::LF).expect("an Ed25519 key can be written").to_string()
}

fn public_text(key: &PrivateKey) -> String {
    key.public_key().to_openssh().expect("an Ed25519 key can be written")
}
