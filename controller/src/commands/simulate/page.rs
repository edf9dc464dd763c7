//! The page of `oneburst simulate --html`. It is one file, with no script, and its template escapes every value.

use std::time::Duration;

use minijinja::{Environment, UndefinedBehavior, Value, context};
use oneburst_model::roughly;

use super::report::{self, HEADINGS, Report, Run};

/// A plot's area, in its own units. The template puts the axes around it.
const WIDTH: f64 = 600.0;
const HEIGHT: f64 = 200.0;
const COLOURS: usize = 8;
/// The waits' plot ends here, since a few jobs wait far longer than all others.
const LAST_PERCENTILE: usize = 99;

pub fn render(report: &Report) -> Result<String, minijinja::Error> {
    let runs: Vec<&Run> = report.runs.iter().chain(&report.fixed).collect();
    let most = |figure: &dyn Fn(&Run) -> f64| runs.iter().map(|run| figure(run)).fold(1e-3, f64::max);
    let most_hours = round_up(most(&|run| run.figures.vm_hours));
    let longest_mean = round_up(most(&|run| run.figures.wait_seconds.mean));
    let longest_wait = round_up(most(&|run| run.figures.wait_seconds.percentiles[LAST_PERCENTILE]));
    let most_vms = round_up(most(&|run| run.figures.timeline.vms.iter().copied().fold(2.0, f64::max)));
    let span = most(&|run| run.figures.timeline.interval.as_secs_f64() * run.figures.timeline.vms.len() as f64);

    let plots = runs.iter().enumerate().map(|(index, Run { name, figures, .. })| {
        let waits = &figures.wait_seconds;
        let timeline = &figures.timeline;
        let curve =
            (0..=LAST_PERCENTILE).map(|percent| (percent as f64 / 100.0, waits.percentiles[percent] / longest_wait));
        let step = timeline.interval.as_secs_f64() / span;
        let area = |means: &[f64]| {
            let tops = (0..)
                .zip(means)
                .flat_map(|(at, mean)| [at, at + 1].map(|edge| (f64::from(edge) * step, mean / most_vms)));
            points([(0.0, 0.0)].into_iter().chain(tops).chain([(means.len() as f64 * step, 0.0)]))
        };
        let (x, y) = point((figures.vm_hours / most_hours, waits.mean / longest_mean));
        let curve = points(curve);
        let vms = area(&timeline.vms);
        let busy = area(&timeline.busy);
        context! { name, x, y, curve, vms, busy, number => index + 1, colour => index % COLOURS }
    });
    let ticks = |top: f64, show: &dyn Fn(f64) -> String| [0.0, top / 2.0, top].map(show);
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_trim_blocks(true);
    templates.add_template("page.html", include_str!("page.html"))?;
    templates.get_template("page.html")?.render(context! {
        headline => report.headline(),
        headings => HEADINGS,
        rows => report.rows(),
        remarks => report.remarks(),
        plots => plots.collect::<Vec<Value>>(),
        bound => point((report.no_waste_vm_hours / most_hours, 0.0)).0,
        hour_ticks => ticks(most_hours, &report::hours),
        mean_ticks => ticks(longest_mean, &report::wait),
        wait_ticks => ticks(longest_wait, &report::wait),
        vm_ticks => ticks(most_vms, &|vms| vms.to_string()),
        time_ticks => ticks(span, &|seconds| roughly(Duration::from_secs_f64(seconds))),
        began => report.first_job_ms.to_string().replace('T', " ").replace('Z', " UTC"),
    })
}

/// The next of 1, 2, 4, 6, 8, 10, 20 and so on, whose halves are round too.
fn round_up(number: f64) -> f64 {
    let power = 10_f64.powf(number.log10().floor());
    [1.0, 2.0, 4.0, 6.0, 8.0]
        .map(|digit| digit * power)
        .into_iter()
        .find(|round| *round >= number)
        .unwrap_or(10.0 * power)
}

/// From shares of the two axes.
fn point((x, y): (f64, f64)) -> (String, String) {
    (format!("{:.1}", x * WIDTH), format!("{:.1}", (1.0 - y) * HEIGHT))
}

fn points(shares: impl Iterator<Item = (f64, f64)>) -> String {
    shares.map(point).map(|(x, y)| format!("{x},{y}")).collect::<Vec<_>>().join(" ")
}
