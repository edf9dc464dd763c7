//! Places the numbered badges of a plot, so that none hides another or a dot.

/// A place in a plot, as shares of its two axes.
pub type Point = (f64, f64);

/// Badges lie on a grid whose steps are a badge's width even on a phone. It has room for the most runs there can be.
const COLUMNS: u32 = 11;
const ROWS: u32 = 12;
/// A badge covers a dot that is nearer than this many steps.
const REACH: f64 = 0.65;

/// For each dot, the nearest free place.
pub fn place(dots: &[Point]) -> Vec<Point> {
    let steps = |(x, y): Point, (to_x, to_y): Point| ((x - to_x) * f64::from(COLUMNS), (y - to_y) * f64::from(ROWS));
    let mut free = Vec::new();
    for column in 0..=COLUMNS {
        for row in 0..=ROWS {
            let place = (f64::from(column) / f64::from(COLUMNS), f64::from(row) / f64::from(ROWS));
            let covers_a_dot = dots.iter().map(|dot| steps(*dot, place)).any(|(across, up)| across.hypot(up) < REACH);
            free.push((covers_a_dot, place));
        }
    }
    let nearest = |dot: &Point| {
        let rank = |index: &usize| {
            let (covers_a_dot, place) = free[*index];
            let (across, up) = steps(*dot, place);
            // On a wide screen a step across is the longer one.
            (covers_a_dot, ((2.0 * across).hypot(up) * 1000.0) as u64)
        };
        (0..free.len()).min_by_key(rank).map_or(*dot, |index| free.remove(index).1)
    };
    dots.iter().map(nearest).collect()
}
