//! The part of the jobs, events and nodes that one request asks for, by search and by page.

use oneburst_planner::WorkerSummary;
use serde::{Deserialize, Serialize};

use super::view::{View, WaitingJob};
use crate::store::events::Event;

const JOBS_TO_A_PAGE: usize = 200;
const EVENTS_TO_A_PAGE: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Query {
    /// Words that must all be in a row, in any letter case.
    q: String,
    /// Pages count from 1.
    jobs: usize,
    events: usize,
}

#[derive(Serialize)]
pub struct Selection<'a> {
    #[serde(flatten)]
    pub view: &'a View,
    pub search: &'a str,
    pub nodes: Vec<&'a WorkerSummary>,
    pub jobs: Vec<&'a WaitingJob>,
    pub jobs_page: Page,
    pub events: Vec<&'a Event>,
    pub events_page: Page,
}

#[derive(Clone, Copy, Serialize)]
pub struct Page {
    number: usize,
    pages: usize,
    /// How many rows match, on all pages.
    total: usize,
    /// How many of those are on earlier pages.
    before: usize,
}

impl<'a> Selection<'a> {
    pub fn of(view: &'a View, query: &'a Query) -> Self {
        let words: Vec<_> = query.q.split_whitespace().map(str::to_lowercase).collect();
        let matches =
            |texts: &[&str]| words.iter().all(|word| texts.iter().any(|text| text.to_lowercase().contains(word)));
        let jobs = view.jobs.iter().filter(|job| matches(&[&job.label.id, &job.label.name, &job.label.user, &job.why]));
        let events = view
            .events
            .iter()
            .filter(|event| matches(&[&event.what, event.reason(), event.cause.as_deref().unwrap_or("")]));
        let nodes = view.nodes.iter().filter(|node| {
            let name = node.node.as_ref().map_or("", |name| name.as_str());
            let place = node.place.as_ref().map(|place| format!("{} {}", place.id.unwrap_or_default(), place.cloud));
            matches(&[
                name,
                &place.unwrap_or_else(|| node.vm.to_string()),
                node.pool.as_str(),
                node.remark.as_deref().unwrap_or(""),
            ])
        });
        let (jobs, jobs_page) = page_of(jobs.collect(), query.jobs, JOBS_TO_A_PAGE);
        let (events, events_page) = page_of(events.collect(), query.events, EVENTS_TO_A_PAGE);
        Self { view, search: query.q.trim(), nodes: nodes.collect(), jobs, jobs_page, events, events_page }
    }
}

/// A page past the end, as of a queue that has shrunk, is the last one.
fn page_of<T>(rows: Vec<T>, asked: usize, size: usize) -> (Vec<T>, Page) {
    let pages = rows.len().div_ceil(size).max(1);
    let number = asked.clamp(1, pages);
    let page = Page { number, pages, total: rows.len(), before: (number - 1) * size };
    (rows.into_iter().skip(page.before).take(size).collect(), page)
}
