//! Changes a running controller's settings through its context, which only the account can write.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_cluster::{CLUSTER_FILE_VARIABLE, Change, changes_between};
use oneburst_model::rollout::{CHANGE_VARIABLE, Rollout};
use oneburst_model::{VmId, printable};
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::{Cloud, Error as CloudError, VmRecord, listed};
use serde_json::{Value as Json, json};

use super::progress::Progress;
use super::verdict::rollout_of;
use super::watch::describe;
use crate::cli::Deploy;
use crate::{Console, Error};

fn decode_file(encoded: &str) -> String {
    String::from_utf8_lossy(&URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default()).into_owned()
}

/// The text of the cluster file in the controller's context.
pub fn file_of(controller: &VmRecord) -> String {
    decode_file(controller.context_variable(CLUSTER_FILE_VARIABLE).unwrap_or_default())
}

/// The keys that differ between the controller's cluster file and `new`, which is encoded as in a context.
pub fn changes(controller: &VmRecord, new: &str) -> Vec<Change> {
    changes_between(&file_of(controller), &decode_file(new))
}

/// A line for each of those.
pub fn differences(controller: &VmRecord, new: &str) -> Vec<String> {
    let local_keys = rollout_of(controller).unwrap_or_default().local_keys;
    let remark =
        |key: &String| if local_keys.contains(key) { " (the controller's own file overrides this)" } else { "" };
    changes(controller, new).into_iter().map(|change| format!("{change}{}", remark(&change.key))).collect()
}

/// A line for each part of a change that the controller has taken and that has no effect.
pub fn without_effect(rollout: &Rollout, changes: &[Change], has_a_new_ssh_key: bool) -> Vec<String> {
    let overridden = rollout.overridden_keys.as_ref().unwrap_or(&rollout.local_keys);
    let advice = "take it out of /etc/oneburst/config.toml there, and run `oneburst config apply`";
    let mut lines: Vec<_> = changes
        .iter()
        .filter(|change| overridden.contains(&change.key))
        .map(|change| format!("the controller's own file overrides {}: {advice}", change.key))
        .collect();
    if has_a_new_ssh_key && !rollout.has_replaced_root_keys {
        lines.push(
            "the controller has not replaced root's SSH key, so the old one still opens the VMs that run; see its log, \
             or upgrade it if it is of an earlier release"
                .to_owned(),
        );
    }
    lines
}

/// Shows the changes, and says whether to make them.
pub fn is_agreed(changes: &[String], options: &Deploy, console: &mut Console<'_>) -> bool {
    console.say(format!("These settings differ from the running cluster's{}", listed(changes)));
    let is_agreed = !options.dry_run && (options.yes || console.confirm("Change the cluster?"));
    if !is_agreed {
        console.say("They were not changed.");
    }
    is_agreed
}

/// Sets `variables`, and waits for the controller's verdict. If it refuses them, those named `settings` are put back.
pub async fn roll_out(
    cloud: &Cloud,
    controller: &VmRecord,
    mut variables: Json,
    settings: &[&str],
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<Rollout, Error> {
    let (id, mut progress) = (controller.vm.id, Progress::new(options.timeout));
    variables[CHANGE_VARIABLE] = json!(random_text());
    set_context(cloud, id, &variables, &mut progress, console).await?;
    let rollout = loop {
        let line = match cloud.vm_record(id).await {
            Ok(record) => match rollout_of(&record).filter(|rollout| variables[CHANGE_VARIABLE] == rollout.change) {
                Some(rollout) => break rollout,
                None => {
                    progress.note_copying(&record.disks());
                    format!("waiting for the controller to take the change ({})", describe(&record.vm))
                }
            },
            Err(error @ CloudError::Unreachable { .. }) => error.in_brief(),
            Err(error) => return Err(error.into()),
        };
        progress.wait(vec![line], console).await.map_err(Error::ChangeUnfinished)?;
    };
    let Some(refusal) = rollout.refusal.as_ref().filter(|_| !settings.is_empty()) else { return Ok(rollout) };
    let mut earlier: Json =
        settings.iter().map(|name| (*name, controller.context_variable(name).unwrap_or_default())).collect();
    earlier[CHANGE_VARIABLE] = json!(random_text());
    set_context(cloud, id, &earlier, &mut progress, console).await?;
    Err(Error::ChangeRefused(printable(refusal)))
}

/// oned takes no context while the VM is booting or being copied, or is being given another.
pub async fn set_context(
    cloud: &Cloud,
    id: VmId,
    variables: &Json,
    progress: &mut Progress,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    loop {
        match cloud.merge_context(id, variables).await {
            Err(CloudError::Refused { reason, .. }) if reason.contains("state") => {
                progress.note_copying(&cloud.vm_record(id).await?.disks());
                progress.wait(vec![reason], console).await.map_err(Error::ChangeUnfinished)?
            }
            outcome => return Ok(outcome?),
        }
    }
}
