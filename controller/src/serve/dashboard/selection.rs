//! The part of the jobs, events and nodes that one request asks for, by search and by page.

use oneburst_planner::WorkerSummary;
use serde::{Deserialize, Serialize};

use super::search::Search;
use super::view::{View, WaitingJob};
use crate::store::events::Event;

const JOBS_TO_A_PAGE: usize = 200;
const EVENTS_TO_A_PAGE: usize = 50;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Query {
    /// What to search for.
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
        let search = Search::new(&query.q);
        let jobs = view.jobs.iter().filter(|job| search.finds_job(job));
        let events = view.events.iter().filter(|event| search.finds_event(event));
        let nodes = view.nodes.iter().filter(|node| search.finds_node(node));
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
