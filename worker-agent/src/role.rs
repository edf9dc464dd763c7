//! Which of the two agents a VM runs. Every role boots the same image.

use std::path::Path;
use std::time::Duration;

use anyhow::Context as _;
use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::files::{self, PUBLIC};
use oneburst_appliance::{ATTACHED_DIR, ContextSource, ThisVm};
use oneburst_cluster::{NO_ROLE, ROLE_VARIABLE, has_attach_table};
use oneburst_model::{CONTROLLER_ROLE, VmId, channel};
use oneburst_onegate::Context;

/// Debian's own Munge and Slurm units stand back while this file exists.
const RECORD: &str = "/var/lib/oneburst/role";
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Controller,
    Worker,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Controller => "controller",
            Self::Worker => "worker",
        }
    }

    fn named(oneflow_role: &str) -> Self {
        if oneflow_role.trim().eq_ignore_ascii_case(CONTROLLER_ROLE) { Self::Controller } else { Self::Worker }
    }

    fn in_context(context: &Context) -> Option<Self> {
        [ROLE_VARIABLE, "ROLE_NAME"].into_iter().find_map(|key| context.get(key)).map(Self::named)
    }

    fn record(self, vm: VmId) -> String {
        format!("{vm} {}\n", self.as_str())
    }

    /// Another VM's record came with a disk that was saved as an image, and says nothing about this one.
    fn recorded(text: &str, vm: VmId) -> Option<Self> {
        [Self::Controller, Self::Worker].into_iter().find(|role| role.record(vm) == text)
    }
}

/// Whether the context says that this VM is to run neither agent. The templates of release 0.1 say the same of a pool
/// that is named `none`, and set `ROLE_NAME` to that too.
pub fn has_opted_out(context: &Context) -> bool {
    let is_none = |key| context.get(key).is_some_and(|role| role.trim().eq_ignore_ascii_case(NO_ROLE));
    is_none(ROLE_VARIABLE) && !is_none("ROLE_NAME")
}

/// A site's head node may be a VM of a OneFlow service. A role would make its own Slurm and Munge stand back.
fn is_a_head_node() -> bool {
    let is_to_attach = std::fs::read_to_string("/etc/oneburst/config.toml").is_ok_and(|text| has_attach_table(&text));
    is_to_attach || Path::new(ATTACHED_DIR).exists()
}

/// `None` for a VM that has opted out. OneGate is asked at the first boot at most, so a controller can reboot while
/// it is down.
pub async fn find(source: &ContextSource) -> anyhow::Result<Option<Role>> {
    let context = source.context()?;
    if has_opted_out(&context) || is_a_head_node() {
        return Ok(None);
    }
    // With the direct provider no VM has a token for OneGate, and only workers have a number.
    let vm = source.open();
    let number = context.get(channel::VM).and_then(|number| number.trim().parse().ok());
    let id = number.or(vm.as_ref().ok().map(|vm| vm.gate.vm_id())).unwrap_or(channel::CONTROLLER);
    let path = Path::new(RECORD);
    let recorded = || Role::recorded(&std::fs::read_to_string(path).ok()?, id);
    let role = match Role::in_context(&context).or_else(recorded) {
        Some(role) => role,
        None => ask_onegate(&vm?).await?,
    };
    let dir = path.parent().expect("it is in a folder");
    std::fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
    files::write(path, role.record(id), PUBLIC)?;
    Ok(Some(role))
}

async fn ask_onegate(vm: &ThisVm) -> anyhow::Result<Role> {
    let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
    let mut logged = None;
    loop {
        match vm.gate.vm(vm.gate.vm_id()).await {
            Ok(own) => {
                return own.attribute("ROLE_NAME").map(Role::named).context(
                    "this VM has no role: start it in a OneFlow service, or set ONEBURST_ROLE in its CONTEXT",
                );
            }
            Err(error) => {
                let message = format!("waiting for OneGate to tell this VM's role: {error}");
                if logged.as_ref() != Some(&message) {
                    tracing::warn!("{message}");
                    logged = Some(message);
                }
            }
        }
        backoff.wait().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(context: &str) -> Option<Role> {
        Role::in_context(&Context::parse(context).unwrap())
    }

    #[test]
    fn every_role_but_the_controller_is_a_worker() {
        assert_eq!(role("ROLE_NAME='Controller'"), Some(Role::Controller));
        assert_eq!(role("ROLE_NAME='gpu'"), Some(Role::Worker));
        assert_eq!(role("ROLE_NAME='controller_2'"), Some(Role::Worker));
    }

    #[test]
    fn our_own_variable_wins_unless_it_is_empty() {
        assert_eq!(role("ONEBURST_ROLE='worker'\nROLE_NAME='controller'"), Some(Role::Worker));
        assert_eq!(role("ONEBURST_ROLE=''\nROLE_NAME='controller'"), Some(Role::Controller));
        assert_eq!(role("ONEBURST_ROLE=''"), None);
    }

    #[test]
    fn a_vm_opts_out_with_none_unless_that_is_the_name_of_its_pool() {
        let opts_out = |context| has_opted_out(&Context::parse(context).unwrap());
        assert!(opts_out("ONEBURST_ROLE='none'") && opts_out("ONEBURST_ROLE=' None '\nROLE_NAME='login'"));
        assert!(!opts_out("ONEBURST_ROLE='none'\nROLE_NAME='none'") && !opts_out("ROLE_NAME='none'"));
    }

    #[test]
    fn a_copy_of_the_controllers_disk_does_not_make_a_controller() {
        let record = Role::Controller.record(VmId(7));
        assert_eq!(Role::recorded(&record, VmId(7)), Some(Role::Controller));
        assert_eq!(Role::recorded(&record, VmId(77)), None);
    }
}
