//! End-to-end scenarios and benchmarks on the lab.
