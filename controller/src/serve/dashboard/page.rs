//! The page. Its template escapes every value, so a job's name stays text.

use std::sync::LazyLock;

use minijinja::{Environment, UndefinedBehavior, Value, context};
use oneburst_model::{Time, roughly};

use super::chart::Chart;
use super::view::View;

/// Beyond this many the page grows heavy, and the JSON has them all.
const MOST_NODES: usize = 2000;
const MOST_TROUBLED: usize = 20;

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.add_filter("clock", |at: u64| Time(at).to_string().replace(['T', 'Z'], " "));
    templates.add_filter("tenths", |hours: f64| format!("{hours:.1}"));
    templates.add_template("page.html", include_str!("assets/page.html")).expect("a test renders it");
    templates
});

pub fn render(view: &View) -> Result<String, minijinja::Error> {
    let (now, report) = (view.now_ms, &view.status.report);
    let age = |at: Option<Time>| at.map_or("never".to_owned(), |at| format!("{} ago", roughly(now.since(at))));
    let share = MOST_NODES / report.summary.pools.len().max(1);
    let pools = report.summary.pools.iter().zip(&view.history).map(|(pool, day)| {
        let nodes: Vec<_> = view.nodes.iter().filter(|node| node.pool == pool.name).take(share).collect();
        let (remarks, chart) = (pool.remarks(now), Chart::of(&day.samples, now));
        context! { pool, nodes, remarks, chart, busy_hours => day.busy_vm_hours, idle_hours => day.idle_vm_hours }
    });
    let bookings = report.summary.bookings.iter().map(|booking| context! { booking, outlook => booking.outlook(now) });
    let troubled: Vec<_> = view.nodes.iter().filter(|node| node.remark.is_some()).take(MOST_TROUBLED).collect();
    TEMPLATES.get_template("page.html")?.render(context! {
        status => Value::from_serialize(&view.status),
        verdict => view.status.verdict(),
        onegate_age => age(report.onegate.read_at_ms),
        slurm_age => age(report.slurm.read_at_ms),
        pools => pools.collect::<Vec<_>>(),
        bookings => bookings.collect::<Vec<_>>(),
        troubled,
        private => view.private,
        jobs => view.jobs,
        events => view.events,
    })
}
