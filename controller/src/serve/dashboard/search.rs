//! Finds rows by what the page shows of them.

use oneburst_planner::WorkerSummary;

use super::view::WaitingJob;
use super::wording;
use crate::store::events::Event;

/// With the number that follows it, each of these words names one thing.
const NUMBERED: [&str; 2] = ["vm", "job"];

/// Terms that must all be in a row, in any letter case.
pub struct Search(Vec<Term>);

enum Term {
    /// Any part of a word.
    Text(String),
    /// `vm 3`, which `vm 31` does not match.
    Numbered { noun: String, id: String },
}

impl Search {
    pub fn new(typed: &str) -> Self {
        let mut words = typed.split_whitespace().map(str::to_lowercase).peekable();
        let mut terms = Vec::new();
        while let Some(word) = words.next() {
            let is_its_id = |next: &String| NUMBERED.contains(&word.as_str()) && next.starts_with(char::is_numeric);
            terms.push(match words.next_if(is_its_id) {
                Some(id) => Term::Numbered { noun: word, id },
                None => Term::Text(word),
            });
        }
        Self(terms)
    }

    /// A row of an array is also found by each of its tasks.
    pub fn finds_job(&self, job: &WaitingJob) -> bool {
        let label = &job.label;
        let row = || format!("job {} {} {} {}", label.id, label.name, label.user, wording::with_plain_times(&job.why));
        self.finds(row, |id| label.has_task(id))
    }

    pub fn finds_node(&self, worker: &WorkerSummary) -> bool {
        let name = worker.node.as_ref().map_or("", |name| name.as_str());
        let remark = worker.remark.as_deref().unwrap_or_default();
        let row = || {
            format!("node {name} vm {} pool {} {} {remark}", wording::vm(worker), worker.pool, wording::state(worker))
        };
        self.finds(row, |_| false)
    }

    pub fn finds_event(&self, event: &Event) -> bool {
        let row = || {
            let failure = event.outcome.as_ref().zip(event.cause.as_ref());
            let failure = failure.map(|(outcome, cause)| format!("({outcome}: {cause})")).unwrap_or_default();
            wording::with_plain_times(&format!(
                "{} {} {} {failure}",
                wording::clock(event.at_ms),
                event.what,
                event.reason()
            ))
        };
        self.finds(row, |_| false)
    }

    fn finds(&self, row: impl FnOnce() -> String, has_task: impl Fn(&str) -> bool) -> bool {
        if self.0.is_empty() {
            return true;
        }
        let row = row().to_lowercase();
        self.0.iter().all(|term| match term {
            Term::Text(text) => row.contains(text) || has_task(text),
            Term::Numbered { noun, id } => {
                let name = format!("{noun} {id}");
                let is_whole = |(at, _): (usize, &str)| !row[at + name.len()..].starts_with(char::is_numeric);
                row.match_indices(&name).any(is_whole) || (noun == "job" && has_task(id))
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use oneburst_slurm::{JobId, JobLabel};

    use super::*;

    #[test]
    fn a_job_is_found_by_its_id_by_its_tasks_and_by_its_reason_as_the_page_spells_it() {
        let label = JobLabel { id: "310_[5-40]".to_owned(), user: "ada".to_owned(), name: "Sweep".to_owned() };
        let why = "Deferred until 2099-01-02T03:04:05Z, on VM 31.".into();
        let job = WaitingJob { key: JobId(310), label, why };
        for typed in ["", "310_17", "Job 310_17", "job 310", "sweep ADA", "at 03:04:05 UTC", "vm 31"] {
            assert!(Search::new(typed).finds_job(&job), "{typed}");
        }
        for typed in ["310_41", "job 31", "VM 3", "sweep bob"] {
            assert!(!Search::new(typed).finds_job(&job), "{typed}");
        }
    }
}
