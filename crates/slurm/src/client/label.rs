//! What people call a job. The planner has no use for it, so it is read only for those that are shown.

use std::collections::HashMap;

use serde::Serialize;

use super::Slurm;
use super::queue::column_end;
use crate::job::TaskRange;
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

impl JobLabel {
    /// Whether it stands for the task `42_7`, as `42_[1,5-9:2%3]` does.
    pub fn has_task(&self, task: &str) -> bool {
        let Some(((array, task), (own_array, ranges))) = task.split_once('_').zip(self.id.split_once('_')) else {
            return false;
        };
        let Ok(task) = task.parse::<u32>() else { return false };
        let holds =
            |TaskRange { first, last, step }| (first..=last).contains(&task) && (task - first).is_multiple_of(step);
        let ranges = ranges.trim_matches(['[', ']']).split('%').next().unwrap_or_default();
        array == own_array && ranges.split(',').filter_map(TaskRange::parse).any(holds)
    }
}

impl Slurm {
    /// The labels of the jobs that any user may see. This asks as `nobody`, so that Slurm decides, and takes root.
    ///
    /// Jobs in every state are listed, so that one which has just started or ended is not taken for a hidden one.
    pub async fn public_labels(&self) -> Result<HashMap<JobId, JobLabel>> {
        let end = column_end();
        let format = format!("--Format=JobID:{end},JobArrayID:{end},UserName:{end},Name:{end}");
        let rows = self.as_nobody().run("squeue", ["--noheader", &format, "--states=all"]).await?;
        let text = |column: &str| column.chars().map(|c| if c.is_control() { ' ' } else { c }).take(LONGEST).collect();
        let columns: Vec<_> = rows.split(&end).collect();
        let labels = columns.as_chunks().0.iter().filter_map(|[key, id, user, name]| {
            Some((JobId(key.trim().parse().ok()?), JobLabel { id: id.to_string(), user: text(user), name: text(name) }))
        });
        Ok(labels.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_of_an_array_has_the_tasks_of_its_ranges() {
        let label = JobLabel { id: "310_[2,15-21:2%4]".to_owned(), user: String::new(), name: String::new() };
        assert!(["310_2", "310_15", "310_17", "310_21"].iter().all(|task| label.has_task(task)));
        assert!(!["310_4", "310_16", "310_23", "31_17", "310", "310_"].iter().any(|task| label.has_task(task)));
    }
}
