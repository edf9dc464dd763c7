//! The page of `oneburst simulate --html`. It is one file, with no script, and its template escapes every value.

use std::time::Duration;

use minijinja::{Environment, UndefinedBehavior, Value, context};
use oneburst_model::{count, roughly};

use super::badges::{self, Point};
use super::report::{self, Report, Run};

/// The waits' plot ends here, since a few jobs wait far longer than all others.
const LAST_PERCENTILE: usize = 99;

pub fn render(report: &Report) -> Result<String, minijinja::Error> {
    // Each is numbered by its row in the table.
    let (numbers, runs): (Vec<usize>, Vec<&Run>) =
        (1..).zip(report.all_runs()).filter(|(_, run)| report.has_most_jobs(run)).unzip();
    let most = |figure: &dyn Fn(&Run) -> f64| runs.iter().map(|run| figure(run)).fold(1e-3, f64::max);
    let highest_cost = round_up(most(&|run| run.figures.cost));
    let longest_mean = round_up(most(&|run| run.figures.wait_seconds.mean));
    let longest_wait = round_up(most(&|run| run.figures.wait_seconds.percentiles[LAST_PERCENTILE]));
    let most_vms = round_up(most(&|run| run.figures.timeline.vms.iter().copied().fold(2.0, f64::max)));
    let span = most(&|run| run.figures.timeline.interval.as_secs_f64() * run.figures.timeline.vms.len() as f64);

    let dot = |run: &&Run| (run.figures.cost / highest_cost, run.figures.wait_seconds.mean / longest_mean);
    let curve = |run: &&Run| -> Vec<Point> {
        let waits = run.figures.wait_seconds.percentiles[..=LAST_PERCENTILE].iter();
        (0..).zip(waits).map(|(percent, wait)| (f64::from(percent) / 100.0, wait / longest_wait)).collect()
    };
    let curves: Vec<_> = runs.iter().map(curve).collect();
    let dots = with_badges(runs.iter().map(dot).collect());
    let curve_marks = with_badges((0..curves.len()).map(|index| clearest_point(&curves, index)).collect());

    let plots = runs.iter().enumerate().map(|(index, run)| {
        let timeline = &run.figures.timeline;
        let step = timeline.interval.as_secs_f64() / span;
        let area = |means: &[f64]| {
            let tops = (0..)
                .zip(means)
                .flat_map(|(at, mean)| [at, at + 1].map(|edge| (f64::from(edge) * step, mean / most_vms)));
            points([(0.0, 0.0)].into_iter().chain(tops).chain([(means.len() as f64 * step, 0.0)]))
        };
        context! {
            name => run.name,
            number => numbers[index],
            left_out => (run.left_out() > 0).then(|| count(run.left_out(), "job")),
            dot => dots[index],
            curve => points(curves[index].iter().copied()),
            curve_mark => curve_marks[index],
            vms => area(&timeline.vms),
            busy => area(&timeline.busy),
        }
    });
    let ticks = |top: f64, show: &dyn Fn(f64) -> String| [0.0, top / 2.0, top].map(show);
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::Strict);
    templates.set_trim_blocks(true);
    templates.add_template("page.html", include_str!("page.html"))?;
    templates.get_template("page.html")?.render(context! {
        headline => report.headline(),
        headings => report.headings(),
        rows => report.rows(),
        are_partial => report.all_runs().map(|run| run.left_out() > 0).collect::<Vec<_>>(),
        remarks => report.remarks(),
        plots => plots.collect::<Vec<Value>>(),
        bound => percentages((report.no_waste_cost / highest_cost, 0.0)).0,
        cost_name => if report.has_prices() { "cost" } else { "VM-hours" },
        cost_ticks => ticks(highest_cost, &report::amount),
        mean_ticks => ticks(longest_mean, &report::wait),
        wait_ticks => ticks(longest_wait, &report::wait),
        vm_ticks => ticks(most_vms, &|vms| vms.to_string()),
        time_ticks => ticks(span, &|seconds| roughly(Duration::from_secs_f64(seconds))),
        began => report.first_job_ms.to_string().replace('T', " ").replace('Z', " UTC"),
    })
}

fn with_badges(dots: Vec<Point>) -> Vec<Value> {
    let mark = |(dot, badge): (&Point, Point)| context! { at => percentages(*dot), badge => percentages(badge) };
    dots.iter().zip(badges::place(&dots)).map(mark).collect()
}

/// Where one of the curves is furthest from all the others.
fn clearest_point(curves: &[Vec<Point>], own: usize) -> Point {
    let clearance = |at: &usize| {
        let others = curves.iter().enumerate().filter(|(index, _)| *index != own);
        others.map(|(_, other)| (other[*at].1 - curves[own][*at].1).abs()).fold(1.0, f64::min)
    };
    let clearest = (0..=LAST_PERCENTILE).max_by(|one, other| clearance(one).total_cmp(&clearance(other)));
    curves[own][clearest.unwrap_or(LAST_PERCENTILE)]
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

/// From the left and from the top.
fn percentages((x, y): Point) -> (String, String) {
    (format!("{:.2}", x * 100.0), format!("{:.2}", (1.0 - y) * 100.0))
}

fn points(shares: impl Iterator<Item = Point>) -> String {
    shares.map(percentages).map(|(x, y)| format!("{x},{y}")).collect::<Vec<_>>().join(" ")
}
