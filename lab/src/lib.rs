//! A whole oneburst cluster on one machine.
