//! `oneburst events`.

use std::path::Path;

use super::Format;
use crate::store::{self, events};

pub fn list(most: usize, format: Format) -> anyhow::Result<()> {
    let dir = Path::new(store::DIR);
    anyhow::ensure!(dir.exists(), "there is no {}: this is not the controller VM", dir.display());
    anyhow::ensure!(
        !events::are_closed(dir),
        "only root can see the events, since Slurm's PrivateData is set; `oneburst why JOB` says why a job of yours waits"
    );
    let events = events::latest(dir, most);
    format.print(&events, || {
        if events.is_empty() {
            "No decisions yet.".to_owned()
        } else {
            events.iter().map(|event| format!("{event}\n")).collect()
        }
    })
}
