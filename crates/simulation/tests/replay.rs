//! Job histories replayed under the real planner. They also show when it boots a VM, and when it waits for a node.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use oneburst_cluster::ClusterFile;
use oneburst_model::Time;
use oneburst_simulation::replay::{self, Delays, Figures, Hardware};
use oneburst_simulation::trace::TraceJob;

const DELAYS: Delays = Delays { boot: Duration::from_secs(60), wake: Duration::from_secs(10) };
/// A Monday's midnight in UTC.
const START: u64 = 1_767_571_200;
/// By then the planner has seen a boot, and its VM has gone.
const LATER: u64 = 1000;

/// Counts the bytes that each thread allocates. A plan allocates for each job and each VM that it is shown, so they
/// measure a replay's work, and do so alike on any machine.
struct Counting;

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn job(arrives: u64, seconds: u64, cpus: u32) -> TraceJob {
    let (arrives, run_time) = (Time::from_secs(START + arrives), Duration::from_secs(seconds));
    TraceJob { arrives, run_time, cpus, ..TraceJob::default() }
}

fn limited(minutes: u64, job: TraceJob) -> TraceJob {
    TraceJob { limit: Some(Duration::from_secs(minutes * 60)), ..job }
}

fn array(arrives: u64, seconds: u64, tasks: usize) -> Vec<TraceJob> {
    vec![TraceJob { array: Some(1), ..job(arrives, seconds, 1) }; tasks]
}

/// On the elastic cluster, and on the fixed one.
fn replay(pool: &str, jobs: &[TraceJob]) -> (Figures, Figures) {
    let config = ClusterFile::parse(&format!("[clouds.home]\n[pools.w]\n{pool}")).unwrap().config;
    let hardware = Hardware::new(&config, 2).unwrap();
    (
        replay::on_elastic_cluster(&config, &hardware, jobs, DELAYS, drop),
        replay::on_fixed_cluster(&hardware, jobs, drop),
    )
}

/// The boots for `jobs` in a pool that has that `min`, once the planner knows its boot time.
fn boots(min: u32, jobs: Vec<TraceJob>) -> u64 {
    let jobs = [vec![job(0, 1, 2 * min + 2)], jobs].concat();
    let (figures, _) = replay(&format!("min = {min}\nmax = 64"), &jobs);
    assert_eq!(figures.jobs, jobs.len());
    figures.boots - 1
}

fn longest_wait(figures: &Figures) -> f64 {
    figures.wait_seconds.percentiles[100]
}

#[test]
fn one_job_costs_a_boot_its_own_time_and_the_idle_timeout() {
    let (elastic, fixed) = replay("max = 4", &[job(0, 3600, 3)]);
    assert_eq!((elastic.jobs, elastic.boots, fixed.boots), (1, 2, 0));
    assert!((60.0..62.0).contains(&elastic.wait_seconds.mean) && fixed.wait_seconds.mean == 1.0, "{elastic:?}");
    assert!((0.0..5.0).contains(&(elastic.vm_hours * 3600.0 / 2.0 - (60.0 + 3600.0 + 300.0))), "{}", elastic.vm_hours);
    assert!((elastic.idle_share - 0.092).abs() < 0.001 && (fixed.idle_share - 0.5).abs() < 0.001);
    assert_eq!((fixed.vm_hours.round(), fixed.least_vm_hours), (4.0, 1.5));
}

#[test]
fn a_job_that_no_pool_could_run_is_named_and_holds_up_no_other() {
    let too_wide = TraceJob { line: 8, nodes: Some(1), ..job(0, 9, 3) };
    let (elastic, fixed) = replay("max = 2", &[TraceJob { line: 7, ..job(0, 9, 5) }, too_wide, job(1, 9, 4)]);
    assert_eq!([(elastic.jobs, elastic.too_large), (fixed.jobs, fixed.too_large)], [(1, vec![7, 8]), (1, vec![7, 8])]);
}

#[test]
fn a_job_after_weeks_of_quiet_runs_as_any_other() {
    let (figures, _) = replay("max = 1", &[job(0, 9, 1), job(40 * 86400, 9, 1)]);
    assert_eq!((figures.jobs, figures.boots, figures.too_large), (2, 2, vec![]));
}

#[test]
fn backfill_starts_only_what_does_not_delay_the_first_job_in_line() {
    let first_two = [limited(10, job(0, 600, 2)), limited(10, job(5, 600, 4))];
    let third_waits = |minutes| {
        let (_, fixed) = replay("max = 2", &[&first_two[..], &[limited(minutes, job(10, 60, 2))]].concat());
        longest_wait(&fixed) > 1000.0
    };
    assert_eq!((third_waits(5), third_waits(20)), (false, true));
}

#[test]
fn a_schedule_has_its_vms_there_before_the_morning() {
    let pool = "max = 4\nschedule = [{ when = 'Mon-Fri 08:00-18:00', min = 2 }]";
    let (figures, _) = replay(pool, &[job(0, 1, 1), job(8 * 3600, 1, 4), job(20 * 3600, 1, 1)]);
    assert_eq!((figures.boots, figures.wait_seconds.percentiles[0]), (4, 1.0));
    assert!((20.0..21.0).contains(&figures.vm_hours), "{}", figures.vm_hours);
}

#[test]
fn parked_vms_are_woken_first_count_against_max_and_cost_no_hours() {
    let jobs = [job(0, 10, 6), job(10_000, 10, 4), job(20_000, 10, 6)];
    let (suspended, _) = replay("max = 3\nparked = 2", &jobs);
    assert_eq!((suspended.jobs, suspended.boots, suspended.wakes), (3, 3 + 1, 2 + 2));
    assert!(suspended.wait_seconds.percentiles[0] <= 11.0 && suspended.vm_hours < 1.0, "{suspended:?}");
    for way in ["park_by = 'Power-Off'", "gpus = 1"] {
        let (off, _) = replay(&format!("max = 3\nparked = 2\n{way}"), &jobs);
        assert!(off.wakes == 4 && off.wait_seconds.percentiles[0] >= 60.0, "{way}: {off:?}");
    }
}

#[test]
fn a_job_waits_for_a_node_whose_time_limit_ends_before_a_boot_would_and_otherwise_boots() {
    let behind = |running: TraceJob, arrives| boots(1, vec![running, job(LATER + arrives, 10, 2)]);
    assert_eq!(behind(limited(2, job(LATER, 119, 2)), 70), 0);
    assert_eq!(behind(limited(2, job(LATER, 119, 2)), 50), 1);
    assert_eq!(behind(job(LATER, 119, 2), 70), 1, "it has no limit");
}

#[test]
fn one_node_that_is_about_to_be_free_spares_one_vm() {
    let running = limited(1, job(LATER, 59, 2));
    assert_eq!(boots(1, vec![running.clone(), job(LATER + 30, 600, 2), job(LATER + 30, 600, 2)]), 1);
    assert_eq!(boots(1, vec![running, job(LATER + 30, 600, 6)]), 2);
}

#[test]
fn with_no_boot_seen_yet_a_job_boots() {
    assert_eq!(replay("min = 1\nmax = 2", &[limited(1, job(0, 59, 2)), job(55, 10, 2)]).0.boots, 1);
}

#[test]
fn an_array_gets_only_the_vms_that_would_come_in_time() {
    assert_eq!(boots(4, array(LATER, 3, 80)), 0);
    assert!((10..30).contains(&boots(4, array(LATER, 5, 300))));
}

#[test]
fn an_array_of_long_tasks_waits_a_fifth_of_a_boot_for_its_vms() {
    let (figures, _) = replay("min = 1\nmax = 64", &[vec![job(0, 1, 4)], array(LATER, 600, 20)].concat());
    assert_eq!(figures.boots, 1 + 9);
    assert!((72.0..74.5).contains(&longest_wait(&figures)), "{figures:?}");
}

#[test]
fn an_array_whose_later_tasks_are_slow_gets_its_vms_after_all() {
    let (figures, _) =
        replay("min = 1\nmax = 64", &[vec![job(0, 1, 4)], array(LATER, 1, 2), array(LATER, 3600, 10)].concat());
    assert!(longest_wait(&figures) < 150.0, "{}", longest_wait(&figures));
}

#[test]
fn any_history_runs_whole_within_max_and_costs_no_less_than_its_work() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..12 {
        let (max, mut at) = (random.u32(2..7), 0);
        let pool = format!(
            "max = {max}\nmin = {}\nparked = {}\nidle_timeout = '{}s'",
            random.u32(..2),
            random.u32(..3),
            random.u32(..400)
        );
        let some_job = |_| {
            at += if random.u8(..5) == 0 { random.u64(..900) } else { random.u64(..9) };
            let job =
                TraceJob { array: random.bool().then_some(1), ..job(at, random.u64(..200), random.u32(1..=2 * max)) };
            if random.bool() { limited(4, job) } else { job }
        };
        let jobs: Vec<_> = (0..40).map(some_job).collect();
        let (figures, _) = replay(&pool, &jobs);
        assert_eq!(figures.jobs, jobs.len(), "{pool}");
        assert!(figures.timeline.vms.iter().all(|vms| *vms <= f64::from(max) + 1e-9), "{pool}");
        assert!(figures.least_vm_hours <= figures.vm_hours * (1.0 - figures.idle_share), "{pool}");
    }
}

#[test]
fn ten_times_the_jobs_take_at_most_twelve_times_the_work_however_long_the_queue_grows() {
    let beside_gpus = "max = 2\n[pools.g]\nmax = 2\ngpus = 1";
    // The pools, the seconds between arrivals, the longest run, and the fewest and most CPUs of a job.
    for (pools, gap, longest_run, cpus) in [
        ("max = 4", 600, 600, 1..=4),
        ("max = 2", 10, 600, 1..=1),
        ("max = 4", 0, 10, 1..=2),
        ("max = 4", 10, 600, 1..=8),
        ("max = 8", 10, 600, 9..=12),
        (beside_gpus, 10, 6000, 1..=4),
    ] {
        let mut random = fastrand::Rng::with_seed(1);
        let some_job =
            |place: u64| limited(100, job(place * gap, random.u64(1..longest_run), random.u32(cpus.clone())));
        let jobs: Vec<_> = (0..1000).map(some_job).collect();
        let [of_a_tenth, of_all] = [100, 1000].map(|count| {
            let before = ALLOCATED.get();
            assert_eq!(replay(pools, &jobs[..count]).0.jobs, count);
            ALLOCATED.get() - before
        });
        let ratio = of_all as f64 / of_a_tenth as f64;
        println!("{pools:?}, {cpus:?} CPUs: {ratio:.1} times the work");
        assert!(ratio <= 12.0);
    }
}

#[test]
fn a_job_far_down_a_long_queue_gets_a_vm_of_another_pool_at_once() {
    let mut jobs = vec![job(0, 600, 2); 300];
    jobs.push(TraceJob { gpus: 1, ..job(100, 9, 1) });
    let (figures, _) = replay("max = 1\n[pools.g]\nmax = 1\ngpus = 1\nidle_timeout = '0s'", &jobs);
    assert_eq!((figures.jobs, figures.boots), (301, 2));
    assert!(figures.timeline.vms[0] > 1.05, "{:?}", figures.timeline.vms);
}

#[test]
fn each_job_that_is_left_out_has_its_own_cause() {
    let on_one_node = |job| TraceJob { nodes: Some(1), ..job };
    for (job, cause) in [
        (job(0, 9, 5), "more VMs at once"),
        (on_one_node(job(0, 9, 3)), "more CPUs on a node"),
        (TraceJob { memory_mib: 9000, ..job(0, 9, 1) }, "more memory on a node"),
        (TraceJob { gpus: 1, ..job(0, 9, 1) }, "more GPUs on a node"),
        (TraceJob { partition: "shut".to_owned(), ..job(0, 9, 1) }, "may have any VM"),
    ] {
        let (figures, _) = replay("max = 2\nmemory = '4GiB'\n[pools.shut]\nmax = 0\nmemory = '4GiB'", &[job]);
        assert!(figures.left_out[0].cause.contains(cause), "{cause}: {:?}", figures.left_out);
    }
}

#[test]
fn each_pools_hours_are_charged_at_its_own_price() {
    let pools =
        "max = 1\nprice = 0.5\nidle_timeout = '0s'\n[pools.g]\nmax = 1\ngpus = 1\nprice = 20\nidle_timeout = '0s'";
    let (elastic, fixed) = replay(pools, &[job(0, 36_000, 2), TraceJob { gpus: 1, ..job(0, 3540, 1) }]);
    assert_eq!([elastic.cost, elastic.least_cost, fixed.cost].map(f64::round), [25.0, 25.0, 205.0]);
    let (parking, _) = replay("max = 1\nparked = 1\nprice = 0\nparked_price = 2", &[job(0, 9, 1), job(36_400, 9, 1)]);
    assert_eq!(parking.cost.round(), 20.0);
}

#[test]
fn a_job_without_gpus_waits_rather_than_take_an_idle_gpu_vm() {
    let (elastic, fixed) = replay("max = 1\n[pools.g]\nmin = 1\nmax = 1\ngpus = 1", &[job(0, 600, 2), job(0, 600, 2)]);
    assert!(longest_wait(&elastic) > 600.0 && longest_wait(&fixed) > 600.0);
}
