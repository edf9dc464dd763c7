//! The soak of a cluster with a standby: one controller after another is lost under the usual workload.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;

use super::evidence::{Evidence, Harm, Injection, now_ms};
use super::workload::Workload;
use super::{Soak, WITNESS, checker, settle};
use crate::Lab;

/// Every VM has the one `/home`, so a run that finds its job's lock taken is a second one at the same time.
const NOTE_A_SECOND_RUN: &str = "exec 9>lock-$SLURM_JOB_ID; flock -n 9 || echo $SLURM_JOB_ID >>ran-twice; ";
const LIMIT: Duration = Duration::from_secs(300);
/// By then a primary that has lost its standby has either been reset, or has gone on alone.
const TIME_TO_DECIDE: Duration = Duration::from_secs(16);

#[derive(Clone, Copy, PartialEq)]
enum Target {
    Primary,
    Standby,
}

/// The lab's command, with `VM` for its target, and the one that ends the fault.
const CARDS: [(Target, &str, &str); 22] = [
    (Target::Primary, "crash VM", ""),
    (Target::Primary, "crash VM", "resume VM"),
    (Target::Primary, "kill VM", ""),
    (Target::Primary, "freeze VM", "thaw VM"),
    (Target::Primary, "freeze VM", "thaw VM"),
    (Target::Primary, "reboot --hard VM", ""),
    (Target::Primary, "poweroff VM", "resume VM"),
    (Target::Primary, "exec VM -- pkill -STOP -x mirror-keeper", ""),
    (Target::Primary, "cut VM peer cloud", "cut VM"),
    (Target::Primary, "cut VM peer cloud --way in", "cut VM"),
    (Target::Primary, "cut VM peer cloud --way out", "cut VM"),
    (Target::Primary, "cut VM peer cloud workers", "cut VM"),
    (Target::Primary, "cut VM peer cloud workers --way in", "cut VM"),
    (Target::Primary, "cut VM peer cloud workers --way out", "cut VM"),
    // The primary outlasts these, unless oned is down too.
    (Target::Primary, "cut VM peer", "cut VM"),
    (Target::Primary, "cut VM peer --way in", "cut VM"),
    (Target::Primary, "cut VM peer --way out", "cut VM"),
    (Target::Primary, "cut VM peer workers", "cut VM"),
    (Target::Primary, "cut VM cloud workers", "cut VM"),
    (Target::Standby, "cut VM peer cloud", "cut VM"),
    (Target::Standby, "freeze VM", "thaw VM"),
    (Target::Standby, "crash VM", ""),
];

#[derive(Default)]
pub struct Takeovers {
    /// For each fault, how many takeovers it has led to, and how often it was dealt.
    pub faults: BTreeMap<String, (usize, usize)>,
    /// For each takeover with oned up: the seconds from the fault until a new job had run.
    pub seconds: Vec<f64>,
    pub jobs: usize,
    pub violations: Vec<String>,
}

impl Takeovers {
    pub fn count(&self) -> usize {
        self.faults.values().map(|(takeovers, _)| takeovers).sum()
    }
}

struct Run<'a> {
    lab: &'a Lab,
    workload: &'a Workload<'a>,
    rng: Rng,
    evidence: Evidence,
    outcome: Takeovers,
}

impl Soak<'_> {
    /// Goes on until there have been as many takeovers as this has `faults`.
    pub fn run_takeovers(&self) -> Takeovers {
        let lab = &Lab::up_with(
            &format!("controller.standby = true\n{}", self.cluster_file()),
            &["--hosts=2", "--timeout=300"],
        );
        let mut workload = Workload::new(lab, Rng::with_seed(self.seed), false);
        workload.prelude = NOTE_A_SECOND_RUN;
        let (evidence, outcome) = (Evidence::begin(lab), Takeovers::default());
        let mut run = Run { lab, workload: &workload, rng: Rng::with_seed(!self.seed), evidence, outcome };
        let long_job = lab.submit(&format!("--partition={WITNESS} --mem=1"));
        long_job.wait_for_start(1);

        let is_over = AtomicBool::new(false);
        let ended = std::thread::scope(|scope| {
            scope.spawn(|| workload.submit_until(&is_over));
            let faults = scope.spawn(|| run.until(self.faults, self.seed)).join();
            is_over.store(true, Ordering::Relaxed);
            faults.unwrap()
        });
        let Run { mut evidence, mut outcome, .. } = run;
        let (pools, mut interventions) = (self.pools(), Vec::new());
        lab.user(&format!("touch end-{}", long_job.id));
        let settled = ended.and_then(|()| settle::wait(lab, &pools, false, &mut interventions));
        outcome.violations.extend(settled.and_then(|()| until_nothing_is_left_over(lab)).err());
        evidence.collect(lab);
        evidence.accepted = workload.accepted();
        let limits: Vec<_> = pools.iter().map(|pool| (pool.name, pool.max)).collect();
        outcome.violations.extend(checker::judge(&evidence, &limits).violations);
        outcome.violations.extend(interventions.into_iter().chain(lab.wrong_promotions()));
        let twice = lab.user("cat ran-twice 2>/dev/null || true");
        outcome.violations.extend(twice.lines().map(|job| format!("job {job} ran twice at once")));
        if long_job.starts().len() != 1 {
            outcome.violations.push(format!("the job that ran throughout began on {:?}", long_job.starts()));
        }
        eprintln!("seed {}: done, with the violations {:?}", self.seed, outcome.violations);
        if !outcome.violations.is_empty() {
            evidence.keep(lab, &self.keep_in.join(format!("seed-{}", self.seed)));
        }
        Takeovers { jobs: evidence.accepted.len(), ..outcome }
    }
}

impl Run<'_> {
    fn until(&mut self, takeovers: usize, seed: u64) -> Result<(), String> {
        let mut deck = Vec::new();
        while self.outcome.count() < takeovers {
            if deck.is_empty() {
                deck = CARDS.to_vec();
                self.rng.shuffle(&mut deck);
            }
            let said = self.play(deck.pop().unwrap())?;
            eprintln!("seed {seed}: {said}; {} takeovers so far", self.outcome.count());
        }
        Ok(())
    }

    fn play(&mut self, (target, fault, cure): (Target, &str, &str)) -> Result<String, String> {
        let lab = self.lab;
        let standby = within("no standby is ready", || lab.ready_standby())?;
        let primary = lab.primary().ok_or("the primary does not run")?;
        let vm = if target == Target::Primary { primary } else { standby }.to_string();
        let act = |words: &str| lab.attempt(&words.replace("VM", &vm).split(' ').collect::<Vec<_>>());
        let oned_is_down = self.rng.u8(..4) == 0;
        // As on a dead host. It also lets a former primary come back before it has been removed.
        let stays_listed = self.rng.bool();

        // Slurm forgets the submissions of its last seconds. Real DRBD stops it at its next save, and the lab's does not.
        let hold = self.workload.hold();
        let (began, from_ms) = (Instant::now(), now_ms());
        stays_listed.then(|| lab.fault("terminate-fails on --pool controller"));
        oned_is_down.then(|| lab.fault("gate-down on --cloud home"));
        assert!(act(fault).status.success(), "the lab refused {fault}");
        sleep(TIME_TO_DECIDE.saturating_sub(began.elapsed()));
        if oned_is_down {
            sleep(Duration::from_millis(self.rng.u64(..20_000)));
            lab.fault("gate-down off");
        }
        // Some faults end just as the standby claims, and some after it has taken over.
        sleep(Duration::from_millis(self.rng.u64(..12_000)));
        let ends_early = cure.starts_with("cut") || self.rng.bool();
        (ends_early && !cure.is_empty()).then(|| act(cure));
        let is_a_pause = fault == "freeze VM" && target == Target::Primary;
        if is_a_pause && ends_early {
            // Its last seconds may have only begun.
            sleep(TIME_TO_DECIDE);
        }
        drop(hold);

        let as_a_user = |script: &str| {
            let output =
                lab.attempt(&["exec", "--user", "researcher", "controller", "--", "timeout", "3", "sh", "-c", script]);
            output.status.success().then(|| began.elapsed().as_secs_f64())
        };
        let probe =
            format!("cd; sbatch --partition={WITNESS} --mem=1 --output=/dev/null --wrap 'touch probe-{from_ms}'");
        // A frozen VM still runs what the lab starts in it.
        let is_frozen = is_a_pause && !ends_early;
        let takes_a_job = || (!is_frozen || lab.primary() != Some(primary)).then(|| as_a_user(&probe)).flatten();
        let taken = within("the cluster takes no job", takes_a_job)?;
        (!ends_early && !cure.is_empty()).then(|| act(cure));
        let has_run = || as_a_user(&format!("test -e ~/probe-{from_ms}"));
        let ran = within("the cluster runs no job", has_run)?;
        lab.fault("terminate-fails off");
        // The last standby may be in the report for a moment yet.
        let was_parted = fault != "cut VM cloud workers";
        within("no new standby is ready", || lab.ready_standby().filter(|new| !was_parted || *new > standby))?;

        let name = format!(
            "{}{}",
            fault.replace("VM", if target == Target::Primary { "primary" } else { "standby" }),
            if oned_is_down { ", oned down" } else { "" }
        );
        let is_a_takeover = lab.primary() != Some(primary);
        let counts = self.outcome.faults.entry(name.clone()).or_default();
        *counts = (counts.0 + usize::from(is_a_takeover), counts.1 + 1);
        self.outcome.seconds.extend((is_a_takeover && !oned_is_down).then_some(ran));
        let what = format!("{name} ({vm})");
        self.evidence.injections.push(Injection {
            what,
            from_ms,
            until_ms: from_ms + (ran * 1000.0) as u64,
            harm: Harm::LosesState,
        });
        self.evidence.collect(lab);
        Ok(format!("{name}: a job was taken after {taken:.0} s, and had run after {ran:.0} s"))
    }
}

/// Two controllers and their four disks, the primary's token and the standby's, and the current epoch.
fn until_nothing_is_left_over(lab: &Lab) -> Result<(), String> {
    let holdings = || (lab.controllers_ever().iter().filter(|vm| vm.state != "DONE").count(), lab.holdings());
    within("", || (holdings() == (2, [4, 2, 1])).then_some(()))
        .map_err(|_| format!("the controllers, and the disks, tokens and epochs, are {:?}", holdings()))
}

fn within<T>(lack: &str, mut look: impl FnMut() -> Option<T>) -> Result<T, String> {
    let began = Instant::now();
    while began.elapsed() < LIMIT {
        if let Some(found) = look() {
            return Ok(found);
        }
        sleep(Duration::from_secs(1));
    }
    Err(format!("{lack} after {} s", LIMIT.as_secs()))
}
