//! What both oneburst agents do to their VM.
