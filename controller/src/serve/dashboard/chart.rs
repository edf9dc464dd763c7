//! Turns a pool's day into the shapes of an SVG chart.

use oneburst_model::Time;
use serde::Serialize;

use super::history::MINUTE_MS;
use super::view::Sample;

/// The chart's size in its own coordinates, which the page stretches.
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 100.0;
/// The shortest that covers all there is to show.
const SPANS_IN_MINUTES: [u64; 7] = [10, 20, 60, 120, 240, 720, 1440];

#[derive(Serialize)]
pub struct Chart {
    /// The number of VMs at its upper edge.
    top: u64,
    /// The times at its left edge and in its middle.
    times: [Time; 2],
    vms: String,
    busy: String,
    demand: String,
}

impl Chart {
    pub fn of(samples: &[Sample], now: Time) -> Self {
        let age = samples.first().map_or(0, |first| now.0.saturating_sub(first.at_ms));
        let mut spans = SPANS_IN_MINUTES.map(|minutes| minutes * MINUTE_MS).into_iter();
        let span = spans.find(|span| *span >= age).unwrap_or(1440 * MINUTE_MS);
        let peak = samples.iter().map(|sample| sample.vms.max(sample.demand)).fold(1.0, f64::max);
        let top = round_up(peak);
        let x = |at: u64| WIDTH - WIDTH * (now.0.saturating_sub(at) as f64 / span as f64).min(1.0);
        let path = |value: fn(&Sample) -> f64, is_filled: bool| {
            let y = |sample| HEIGHT - HEIGHT * value(sample) / top as f64;
            let mut path = String::new();
            // Minutes that were not watched stay blank.
            for run in samples.chunk_by(|earlier, later| earlier.at_ms + MINUTE_MS == later.at_ms) {
                path += &format!("M{:.1} {:.1}", x(run[0].at_ms), if is_filled { HEIGHT } else { y(&run[0]) });
                for level in run.chunk_by(|earlier, later| value(earlier) == value(later)) {
                    path += &format!("V{:.1}H{:.1}", y(&level[0]), x(level[level.len() - 1].at_ms + MINUTE_MS));
                }
                path += &if is_filled { format!("V{HEIGHT}Z") } else { String::new() };
            }
            path
        };
        Self {
            top,
            times: [span, span / 2].map(|age| Time(now.0.saturating_sub(age))),
            vms: path(|sample| sample.vms, true),
            busy: path(|sample| sample.busy, true),
            demand: path(|sample| sample.demand, false),
        }
    }
}

/// To an even number with one or two figures that count, so that its half reads well too.
fn round_up(peak: f64) -> u64 {
    let peak = peak.ceil() as u64;
    peak.next_multiple_of(2 * 10_u64.pow(peak.ilog10().saturating_sub(1)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn level_minutes_make_one_step_and_a_missing_one_a_gap() {
        let sample = |minute, vms| Sample { at_ms: minute * MINUTE_MS, vms, busy: 0.0, demand: vms };
        let chart = Chart::of(&[sample(0, 4.0), sample(1, 4.0), sample(2, 1.0), sample(9, 2.0)], Time(10 * MINUTE_MS));
        assert_eq!(chart.demand, "M0.0 0.0V0.0H200.0V75.0H300.0M900.0 50.0V50.0H1000.0");
        assert_eq!((chart.top, round_up(987.0)), (4, 1000));
    }
}
