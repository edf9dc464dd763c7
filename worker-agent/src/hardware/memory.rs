//! Memory, from /proc/meminfo.

pub fn total_mib(meminfo: &str) -> Option<u64> {
    let total = meminfo.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? / 1024)
}

/// The memory that jobs may use: all but a reserve for the system of 5%, at least 128 MiB and at most 4 GiB.
///
/// It is rounded down to 16 MiB, since VMs of one template differ by a few pages.
pub fn for_jobs(total_mib: u64) -> u64 {
    let reserve = (total_mib / 20).clamp(128, 4096).min(total_mib / 2);
    ((total_mib - reserve) / 16 * 16).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_vm_up_to_a_limit() {
        assert_eq!(total_mib("MemTotal:        8388608 kB\nMemFree: 1 kB\n"), Some(8192));
        assert_eq!([200, 1024, 8192, 1 << 20].map(for_jobs), [96, 896, 7776, (1 << 20) - 4096]);
    }
}
