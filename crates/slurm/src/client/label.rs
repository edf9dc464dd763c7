//! What people call a job. The planner has no use for it, so it is read only for those that are shown.

use std::collections::HashMap;

use serde::Serialize;

use super::Slurm;
use super::queue::column_end;
use crate::{JobId, Result};

/// Slurm allows 1,024 in a name.
const LONGEST: usize = 120;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct JobLabel {
    /// As squeue shows it: `42`, `42_[3-9]` or `42+1`.
    pub id: String,
    pub user: String,
    /// Whatever its owner typed.
    pub name: String,
}

impl Slurm {
    /// The labels of the waiting jobs that any user may see. This asks as `nobody`, so that Slurm decides, and takes
    /// root.
    pub async fn public_labels_of_waiting(&self) -> Result<HashMap<JobId, JobLabel>> {
        let selection = "--states=pending,requeue_hold,special_exit,resv_del_hold";
        let end = column_end();
        let format = format!("--Format=JobID:{end},JobArrayID:{end},UserName:{end},Name:{end}");
        let rows = self.as_nobody().run("squeue", ["--noheader", &format, selection]).await?;
        let text = |column: &str| column.chars().map(|c| if c.is_control() { ' ' } else { c }).take(LONGEST).collect();
        let columns: Vec<_> = rows.split(&end).collect();
        let labels = columns.as_chunks().0.iter().filter_map(|[key, id, user, name]| {
            Some((JobId(key.trim().parse().ok()?), JobLabel { id: text(id), user: text(user), name: text(name) }))
        });
        Ok(labels.collect())
    }
}
