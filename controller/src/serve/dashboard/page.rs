//! The page. Its template escapes every value, so a job's name stays text.

use std::sync::LazyLock;

use minijinja::{Environment, HtmlEscape, UndefinedBehavior, Value, context};
use oneburst_model::{Time, roughly};

use super::chart::Chart;
use super::selection::Selection;

/// Beyond this many the page grows heavy, and the JSON has them all.
const MAX_NODES: usize = 2000;
const MAX_TROUBLED: usize = 20;

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_trim_blocks(true);
    templates.set_lstrip_blocks(true);
    templates.add_filter("clock", |at: u64| Time(at).to_string().replace(['T', 'Z'], " "));
    templates.add_filter("message", message);
    templates
        .add_filter("in_a_url", |text: &str| url::form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>());
    templates.add_filter("tenths", |hours: f64| format!("{hours:.1}"));
    templates.add_template("page.html", include_str!("assets/page.html")).expect("a test renders it");
    templates
});

/// A message is written for a terminal. On the page its backticks become code, and its times are spelt for people.
fn message(text: &str) -> Value {
    let word = |word: &str| {
        let time = word.trim_matches(|c: char| !c.is_ascii_alphanumeric());
        match humantime::parse_rfc3339(time) {
            Ok(_) => word.replace(time, &time.replace('T', " at ").replace('Z', " UTC")),
            Err(_) => word.to_owned(),
        }
    };
    let mut html = String::new();
    let parts = text.split('`').count();
    for (index, part) in text.split('`').enumerate() {
        html += &if index % 2 == 1 && index + 1 < parts {
            format!("<code>{}</code>", HtmlEscape(part))
        } else {
            HtmlEscape(&part.split(' ').map(word).collect::<Vec<_>>().join(" ")).to_string()
        };
    }
    Value::from_safe_string(html)
}

pub fn render(selection: &Selection) -> Result<String, minijinja::Error> {
    let view = selection.view;
    let now = view.now_ms;
    let report = &view.status.report;
    let age = |at: Option<Time>| at.map_or("never".to_owned(), |at| format!("{} ago", roughly(now.since(at))));
    let share = MAX_NODES / report.summary.pools.len().max(1);
    let pools = report.summary.pools.iter().zip(&view.history).map(|(pool, day)| {
        let nodes: Vec<_> = selection.nodes.iter().filter(|node| node.pool == pool.name).take(share).collect();
        let remarks = pool.remarks(now);
        let chart = Chart::of(&day.samples, now);
        context! { pool, nodes, remarks, chart, busy_hours => day.busy_vm_hours, idle_hours => day.idle_vm_hours }
    });
    let bookings = report.summary.bookings.iter().map(|booking| context! { booking, outlook => booking.outlook(now) });
    let troubled = selection.nodes.iter().filter(|node| node.remark.is_some());
    TEMPLATES.get_template("page.html")?.render(context! {
        status => Value::from_serialize(&view.status),
        verdict => view.status.verdict(),
        onegate_age => age(report.onegate.read_at_ms),
        slurm_age => age(report.slurm.read_at_ms),
        pools => pools.collect::<Vec<_>>(),
        bookings => bookings.collect::<Vec<_>>(),
        all_troubled => troubled.clone().count(),
        troubled => troubled.take(MAX_TROUBLED).collect::<Vec<_>>(),
        private => view.status.report.private,
        search => selection.search,
        jobs_are_known => view.jobs_are_known,
        jobs => selection.jobs,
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
