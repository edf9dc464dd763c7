//! Spreads the VMs' names and the firewall's members to the controller and to every VM, one revision at a time.

use std::sync::Arc;
use std::time::Duration;

use oneburst_model::VmId;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Shared, Task};

/// How long a revision waits for a VM that may be dead. A live one answers in milliseconds, and reconnects in two
/// seconds.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// Every revision costs each VM a write, so in a large cluster more joins share one.
const PAUSE_FOR_EACH_VM: Duration = Duration::from_millis(4);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// Never returns.
pub(super) async fn run(shared: &Shared) {
    loop {
        shared.revision_due.notified().await;
        let pause = spread_revision(shared).await;
        save_roster(shared).await;
        // Once every VM has its name, no further join could share the next revision.
        timeout(pause, shared.wait_until(|table| table.have_all_connected())).await.ok();
    }
}

/// A failure is reported, and tried again with the next revision.
pub(super) async fn save_roster(shared: &Shared) {
    let mut saved = shared.saved_roster.lock().await;
    let roster = shared.table().roster().cloned();
    if let Some(changed) = roster.filter(|roster| saved.as_ref() != Some(roster)) {
        let store = Arc::clone(&shared.roster_store);
        // On another thread, so that a slow disk delays no heartbeat.
        let saving = spawn_blocking(move || store.save(&changed).map(|()| changed));
        let outcome = saving.await.expect("saving does not panic");
        shared.set_problem(Task::SaveRoster, outcome.as_ref().err().map(ToString::to_string));
        *saved = outcome.ok();
    }
}

/// Returns when every VM has the table as it is now, with the time to let pass before the next revision.
async fn spread_revision(shared: &Shared) -> Duration {
    // Locked first, so that no VM is let in between the draft and its use, and then shut out again.
    let mut firewall = shared.firewall.lock().await;
    let draft = shared.table().draft_revision();
    let admitted = match &draft {
        Some(draft) => firewall.set_members(&draft.members.keys().copied().collect()),
        // Nobody is shut out while the table is incomplete, but those who are known must reach the NFS server.
        None => firewall.add_members(&shared.table().addresses(None)),
    };
    drop(firewall);
    shared.set_problem(Task::AdmitMembers, admitted.err().map(|error| error.to_string()));
    let Some(draft) = draft else { return Duration::ZERO };

    // Also when nothing has changed, so that lines which another program has taken out come back. A full disk on the
    // controller is reported, and keeps no worker from its jobs.
    let hosts_file = Arc::clone(&shared.hosts_file.borrow());
    let written = hosts_file.write(&draft.hosts).await;
    shared.set_problem(Task::WriteHosts, written.err().map(|error| format!("{error:#}")));

    let pause = (PAUSE_FOR_EACH_VM * draft.hosts.len() as u32).min(LONGEST_PAUSE);
    if !shared.change(|table, _| table.begin_revision(draft)) {
        return Duration::ZERO;
    }
    timeout(ACKNOWLEDGEMENT_TIMEOUT, shared.wait_until(|table| table.awaited().next().is_none())).await.ok();
    let late: Vec<_> = shared.change(|table, _| table.finish_revision()).iter().map(VmId::to_string).collect();
    if !late.is_empty() {
        tracing::warn!(
            "these VMs have not taken the latest names of nodes, and are not waited for: {}",
            late.join(", ")
        );
    }
    pause
}
