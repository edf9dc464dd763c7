//! Changes a running controller's settings through its context, which only the account can write.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_cluster::{CLUSTER_FILE_VARIABLE, changes_between};
use oneburst_direct::names::random_text;
use oneburst_model::encoding::decode;
use oneburst_model::rollout::{ATTRIBUTE, CHANGE_VARIABLE, Rollout};
use oneburst_model::{VmId, printable};
use oneburst_opennebula::{Cloud, Error as CloudError, VmRecord, listed};
use serde_json::{Value as Json, json};

use super::watch::{Progress, describe};
use crate::cli::Deploy;
use crate::{Console, Error};

/// The controller's word on its context. One of the first release has none.
pub fn rollout_of(controller: &VmRecord) -> Option<Rollout> {
    decode(controller.attribute(ATTRIBUTE)?)
}

/// A line for each key that differs between the controller's cluster file and `new`, which is encoded alike.
pub fn differences(controller: &VmRecord, new: &str) -> Vec<String> {
    let text =
        |encoded: &str| String::from_utf8_lossy(&URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default()).into_owned();
    let old = controller.context_variable(CLUSTER_FILE_VARIABLE).unwrap_or_default();
    let local_keys = rollout_of(controller).unwrap_or_default().local_keys;
    let changes = changes_between(&text(old), &text(new)).into_iter();
    let remark =
        |key: &String| if local_keys.contains(key) { " (the controller's own file overrides this)" } else { "" };
    changes.map(|change| format!("{change}{}", remark(&change.key))).collect()
}

/// Shows the changes, and says whether to make them.
pub fn is_agreed(changes: &[String], options: &Deploy, console: &mut Console<'_>) -> bool {
    console.say(format!("These settings differ from the running cluster's{}", listed(changes)));
    let is_agreed = !options.dry_run && (options.yes || console.confirm("Change the cluster?"));
    if !is_agreed {
        console.say(
            "They were not changed. Pass --yes, or make the change on the controller with `oneburst config apply`.",
        );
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
) -> Result<(), Error> {
    let (id, mut progress) = (controller.vm.id, Progress::new(options.timeout));
    variables[CHANGE_VARIABLE] = json!(random_text());
    set_context(cloud, id, &variables, &mut progress, console).await?;
    let rollout = loop {
        let line = match cloud.vm_record(id).await {
            Ok(record) => match rollout_of(&record).filter(|rollout| variables[CHANGE_VARIABLE] == rollout.change) {
                Some(rollout) => break rollout,
                None => format!("waiting for the controller to take the change ({})", describe(&record.vm)),
            },
            Err(error @ CloudError::Unreachable { .. }) => error.in_brief(),
            Err(error) => return Err(error.into()),
        };
        wait(line, &mut progress, console).await?;
    };
    match rollout.refusal.filter(|_| !settings.is_empty()) {
        Some(refusal) => {
            let earlier = settings.iter().map(|name| (*name, controller.context_variable(name).unwrap_or_default()));
            set_context(cloud, id, &earlier.collect(), &mut progress, console).await?;
            Err(Error::ChangeRefused(printable(&refusal)))
        }
        None if rollout.local_keys.is_empty() || settings.is_empty() => Ok(()),
        None => {
            let keys = printable(&rollout.local_keys.join(", "));
            console.say(format!("The controller's own file, /etc/oneburst/config.toml, overrides these keys: {keys}."));
            Ok(())
        }
    }
}

/// oned takes no context while the VM is booting, or is being given another.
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
                wait(reason, progress, console).await?
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// Says what a change waits for, and pauses.
pub async fn wait(line: String, progress: &mut Progress, console: &mut Console<'_>) -> Result<(), Error> {
    progress.show(vec![line], console);
    progress.pause().await.map_err(|waited| Error::ChangeUnfinished { waited, reasons: listed(progress.last()) })
}
