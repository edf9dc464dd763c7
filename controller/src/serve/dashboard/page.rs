//! The page. Its template escapes every value, so a job's name stays text.

use std::sync::LazyLock;

use minijinja::{Environment, HtmlEscape, UndefinedBehavior, Value, context};
use oneburst_model::{Time, roughly};
use oneburst_planner::WorkerSummary;

use super::chart::Chart;
use super::selection::Selection;
use super::wording;

/// Beyond this many the page grows heavy, and the JSON has them all.
const MAX_NODES: usize = 2000;
const MAX_TROUBLED: usize = 20;

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.add_filter("clock", |at: u64| wording::clock(Time(at)));
    templates.add_filter("message", message);
    templates
        .add_filter("in_a_url", |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>());
    templates.add_filter("tenths", |hours: f64| format!("{hours:.1}"));
    templates.add_filter("hundredths", |cost: f64| format!("{cost:.2}"));
    templates.add_filter("before", |at: u64, now: u64| roughly(Time(now).since(Time(at))));
    templates.add_template("page.html", include_str!("assets/page.html")).expect("a test renders it");
    templates
});

/// A message is written for a terminal. On the page its backticks become code, and its times are spelt for people.
fn message(text: &str) -> Value {
    let mut html = String::new();
    let parts = text.split('`').count();
    for (index, part) in text.split('`').enumerate() {
        html += &if index % 2 == 1 && index + 1 < parts {
            format!("<code>{}</code>", HtmlEscape(part))
        } else {
            HtmlEscape(&wording::with_plain_times(part)).to_string()
        };
    }
    Value::from_safe_string(html)
}

pub fn render(selection: &Selection) -> Result<String, minijinja::Error> {
    let view = selection.view;
    let now = view.now_ms;
    let report = &view.status.report;
    let row = |node: &&WorkerSummary| context! { node, vm => wording::vm(node), state => wording::state(node) };
    let share = MAX_NODES / report.summary.pools.len().max(1);
    let pools = report.summary.pools.iter().zip(&view.history).map(|(pool, day)| {
        let nodes: Vec<_> = selection.nodes.iter().filter(|node| node.pool == pool.name).take(share).map(row).collect();
        let troubles = pool.troubles(now);
        let notes = pool.notes();
        let chart = Chart::of(&day.samples, now);
        context! { pool, nodes, troubles, notes, chart, busy_hours => day.busy_vm_hours, idle_hours => day.idle_vm_hours }
    });
    let bookings = report.summary.bookings.iter().map(|booking| context! { booking, outlook => booking.outlook(now) });
    let troubled = selection.nodes.iter().filter(|node| node.remark.is_some());
    TEMPLATES.get_template("page.html")?.render(context! {
        status => Value::from_serialize(&view.status),
        verdict => view.status.verdict(),
        now,
        has_a_service => report.has_a_service(),
        pools => pools.collect::<Vec<_>>(),
        bookings => bookings.collect::<Vec<_>>(),
        all_troubled => troubled.clone().count(),
        troubled => troubled.take(MAX_TROUBLED).map(row).collect::<Vec<_>>(),
        private => view.status.report.private,
        search => selection.search,
        jobs_are_known => view.jobs_are_known,
        jobs => selection.jobs.iter().map(|job| context! { job, key => job.key.0 }).collect::<Vec<_>>(),
        jobs_page => selection.jobs_page,
        events => selection.events,
        events_page => selection.events_page,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_has_code_and_plain_times_and_stays_text() {
        let shown = message("Deferred until 2027-01-02T03:04:05Z, see `why <b>` or <i>`").to_string();
        assert_eq!(shown, "Deferred until 2027-01-02 at 03:04:05 UTC, see <code>why &lt;b&gt;</code> or &lt;i&gt;");
    }
}
