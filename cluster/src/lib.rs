//! The cluster file and its layers.
