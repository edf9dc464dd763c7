//! The oneburst worker agent.
