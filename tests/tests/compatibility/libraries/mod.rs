//! Uses every released function, field, variant and trait of the three libraries, at its released path and type.
//! Nothing here runs: a change that would break a user's program fails to compile.
#![allow(dead_code, reason = "it is only compiled")]
#![allow(clippy::implied_bounds_in_impls, clippy::redundant_static_lifetimes, reason = "every type is spelt out")]

mod cluster;
mod onegate;
mod slurm;

fn any<T>() -> T {
    unreachable!("nothing here runs")
}
