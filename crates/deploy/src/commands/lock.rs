//! Lets one workstation command at a time change a cluster.
//!
//! The lock is a VM template, since oned refuses a user a second of a name. Its holder keeps rewriting a counter in it.
//! A lock whose counter stands still was left by a command that was killed, and is taken over.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use oneburst_model::printable;
use oneburst_opennebula::direct::data_disks::name_of;
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::xml::text;
use oneburst_opennebula::{Cloud, Error as CloudError};
use serde_json::{Value as Json, json};
use tokio::time::{Instant, sleep};

use super::holdings::Holdings;
use super::progress::Progress;
use crate::{Console, Error};

const RENEW_EVERY: Duration = Duration::from_secs(5);
const RETRY_EVERY: Duration = Duration::from_secs(1);
/// A lock that has not been renewed for this long is abandoned.
const LEASE: Duration = Duration::from_secs(30);
const COMMAND: &str = "COMMAND";
const HOLDER: &str = "HOLDER";
const RENEWALS: &str = "RENEWALS";

pub struct Lock<'a> {
    cloud: &'a Cloud,
    template: u32,
    /// How long oned may be out of reach.
    limit: Duration,
    holder_file: HolderFile,
}

impl<'a> Lock<'a> {
    /// Waits for any other command to end, for `limit` at most.
    pub async fn take(
        holdings: Holdings<'a>,
        command: &str,
        limit: Duration,
        console: &mut Console<'_>,
    ) -> Result<Self, Error> {
        let (cloud, name, holder_file) = (holdings.cloud, name_of(holdings.cluster, "lock"), HolderFile::new());
        let attributes = json!({
            "NAME": name, COMMAND: command, HOLDER: holder_file.id, RENEWALS: "0",
            "DESCRIPTION": "Not for VMs. It exists while a oneburst command changes the cluster.",
        });
        let attributes = render(attributes.as_object().into_iter().flatten());
        let mut progress = Progress::new(limit);
        let mut last_seen: Option<(Json, Instant)> = None;
        loop {
            match cloud.create_vm_template(attributes.clone()).await {
                Ok(template) if holdings.template(&name).await?.is_some_and(|first| first.id < template) => {
                    cloud.delete_vm_template(template).await?;
                }
                Ok(template) => return Ok(Self { cloud, template, limit, holder_file }),
                Err(error) if error.is_name_taken() => {}
                Err(error) => return Err(error.into()),
            }
            let mut lines = Vec::new();
            // The lock may have just been given up.
            if let Some(lock) = holdings.template(&name).await? {
                let other = lock.attributes();
                let unchanged_since = match &last_seen {
                    Some((earlier, since)) if earlier == other => *since,
                    _ => Instant::now(),
                };
                let holder = text(&other[HOLDER]).filter(|id| id.chars().all(|c| c.is_ascii_hexdigit()));
                let holder = holder.unwrap_or_default();
                if unchanged_since.elapsed() > LEASE || HolderFile::has_ended(holder) {
                    // Of several commands that find it abandoned, one deletes it, and one makes the next.
                    match cloud.delete_vm_template(lock.id).await {
                        Err(CloudError::Refused { .. }) => {}
                        outcome => outcome?,
                    }
                    if holdings.template(&name).await?.is_none_or(|next| next.id != lock.id) {
                        HolderFile::remove(holder);
                        continue;
                    }
                }
                let other_command = printable(text(&other[COMMAND]).unwrap_or_default());
                lines.push(format!("waiting for `oneburst {other_command}`, which is changing the cluster"));
                last_seen = Some((other.clone(), unchanged_since));
            }
            if let Err(timeout) = progress.wait(lines, console).await {
                HolderFile::remove(&holder_file.id);
                return Err(Error::Locked(timeout.limit));
            }
        }
    }

    /// Runs `work`, and gives the lock up. `work` stands still while the lock is being renewed, so it sends nothing
    /// after a pause in which another command may have taken over.
    pub async fn hold_during<T>(self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let mut work = Box::pin(work);
        let mut renewals = 0;
        let outcome = loop {
            tokio::select! {
                biased;
                () = sleep(RENEW_EVERY) => renewals += 1,
                outcome = &mut work => break outcome,
            }
            self.renew(renewals).await?;
        };
        // If this fails, the next command finds the lock abandoned.
        if self.cloud.delete_vm_template(self.template).await.is_ok() {
            HolderFile::remove(&self.holder_file.id);
        }
        outcome
    }

    async fn renew(&self, renewals: u64) -> Result<(), Error> {
        let began = Instant::now();
        loop {
            let counter = render([(RENEWALS, &json!(renewals.to_string()))]);
            match self.cloud.merge_into_vm_template(self.template, counter).await {
                Err(CloudError::Unreachable { .. }) if began.elapsed() < self.limit => sleep(RETRY_EVERY).await,
                Err(CloudError::Refused { .. }) => return Err(Error::LockLost),
                outcome => return Ok(outcome?),
            }
        }
    }
}

/// A file that the holder keeps locked, and the kernel unlocks when the holder ends. By it a command on the same machine
/// knows at once that a lock is abandoned, and need not wait the lease out.
struct HolderFile {
    id: String,
    _locked_file: Option<File>,
}

impl HolderFile {
    fn new() -> Self {
        let id = random_text();
        let file = File::options().write(true).create_new(true).mode(0o600).open(Self::path(&id));
        let locked_file = file.ok().filter(|file| file.try_lock().is_ok());
        Self { id, _locked_file: locked_file }
    }

    fn path(id: &str) -> PathBuf {
        std::env::temp_dir().join(format!("oneburst-{id}.lock"))
    }

    fn has_ended(id: &str) -> bool {
        File::open(Self::path(id)).is_ok_and(|file| file.try_lock().is_ok())
    }

    fn remove(id: &str) {
        std::fs::remove_file(Self::path(id)).ok();
    }
}
