//! What a plan tells people: the figures and problems of `status`, and the sentences of `why`.

mod advice;
mod explain;
mod problems;
mod summary;

pub use explain::Explanations;
pub(crate) use explain::explain;
pub(crate) use problems::problems;
pub use summary::{BookingSummary, PoolSummary, Summary, WorkerCondition, WorkerState, WorkerSummary};
pub(crate) use summary::{summarise, workers};
