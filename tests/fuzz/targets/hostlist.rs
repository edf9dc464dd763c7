//! A list of nodes is refused, or expands to plain names within the stated limits.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(names) = oneburst_slurm::hostlist::expand(&String::from_utf8_lossy(bytes)) {
        assert!(names.len() <= 65_536);
        assert!(names.iter().all(|name| (1..=255).contains(&name.len()) && !name.contains(['[', ']'])));
    }
});
