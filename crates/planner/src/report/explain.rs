//! Says in a sentence or two why each job waits.

use std::collections::HashMap;
use std::time::Duration;

use oneburst_model::cloud::Intake;
use oneburst_model::{Time, count, printable, roughly};
use oneburst_slurm::JobId;
use serde::{Deserialize, Serialize};

use super::advice;
use crate::demand::{Demand, MOST_TIMES_IN_VAIN, Refusal, Wait};
use crate::memory::Memory;
use crate::view::{Closure, Phase, PoolView, View, Worker};

/// Thousands of jobs share a few sentences.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanations {
    sentences: Vec<String>,
    jobs: Vec<(JobId, usize)>,
    /// On a site's own Slurm: the waiting jobs that its own nodes could never run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub need_vms: Vec<JobId>,
}

impl Explanations {
    pub fn of(&self, job: JobId) -> Option<&str> {
        let (_, index) = self.jobs.iter().find(|(id, _)| *id == job)?;
        self.sentences.get(*index).map(String::as_str)
    }

    pub fn iter(&self) -> impl Iterator<Item = (JobId, &str)> {
        self.jobs.iter().filter_map(|(job, index)| Some((*job, self.sentences.get(*index)?.as_str())))
    }

    pub(crate) fn commonest(&self, most: usize) -> Vec<(usize, String)> {
        let mut counts: Vec<_> = (0..self.sentences.len()).map(|index| (0, index)).collect();
        self.jobs.iter().for_each(|(_, index)| counts[*index].0 += 1);
        counts.sort_by_key(|(jobs, _)| std::cmp::Reverse(*jobs));
        counts.into_iter().take(most).map(|(jobs, index)| (jobs, self.sentences[index].clone())).collect()
    }
}

pub(crate) fn explain(view: &View, demand: &Demand, memory: &Memory) -> Explanations {
    if demand.waits.is_empty() {
        return Explanations::default();
    }
    let pools: Vec<_> = view.pools.iter().map(|pool| PoolFacts::new(view, pool, memory)).collect();
    let (mut sentences, mut known) = (Vec::new(), HashMap::new());
    let jobs = demand.waits.iter().map(|(job, wait)| {
        let index = known.entry(wait).or_insert_with(|| {
            sentences.push(sentence(view, &pools, wait));
            sentences.len() - 1
        });
        (*job, *index)
    });
    Explanations { jobs: jobs.collect(), sentences, need_vms: demand.need_vms.clone() }
}

fn sentence(view: &View, pools: &[PoolFacts], wait: &Wait) -> String {
    let needs_vms = matches!(
        wait,
        Wait::Reservation(..) | Wait::Learning(_) | Wait::Displacing(_) | Wait::Booting { .. } | Wait::Full { .. }
    );
    if let Some(closure) = view.pools.iter().find_map(|pool| pool.closure).filter(|_| needs_vms) {
        let until = match closure {
            Closure::Budget => "the next month, or for the administrator to raise the budget",
            Closure::Stop => "the administrator to start it again",
        };
        return format!("Boots nothing: {}. It waits for {until}.", closure.cause());
    }
    match wait {
        Wait::Held(reason) => format!("Held ({}). It boots nothing until `scontrol release`.", printable(reason)),
        Wait::Dependency(on) => {
            format!("Waits for other jobs ({}), and boots nothing until they allow it.", printable(on))
        }
        Wait::FailedDependency(on) => format!(
            "Cannot start, and boots nothing: its dependency {} can never be met. Cancel it, or clear that with \
             `scontrol update job JOB Dependency=`.",
            printable(on)
        ),
        Wait::Begin(at) => format!("Deferred until {}, and boots nothing before that.", Time::from_secs(*at)),
        Wait::Throttled(most) => {
            format!("Its array may run {} at a time, and more nodes would not change that.", count(*most, "task"))
        }
        Wait::Licence(name) => format!("Waits for the licence {}, and more nodes would not free one.", printable(name)),
        Wait::Reservation(name, Some(start)) => {
            format!("Waits for its reservation {}, which starts at {}.", printable(name), Time::from_secs(*start))
        }
        Wait::Reservation(name, None) => {
            format!("Waits for room in its reservation {}, and boots nothing else.", printable(name))
        }
        Wait::Maintenance(name) => {
            format!(
                "It would run into the maintenance {}, so it waits for that to end. A shorter --time may help.",
                printable(name)
            )
        }
        Wait::Refused(refusal @ Refusal::LimitUsedUp(_)) => {
            format!("Waits for its limit, and boots nothing: {}.", in_words(refusal))
        }
        Wait::Refused(refusal) => format!("Cannot start, and boots nothing: {}.", in_words(refusal)),
        Wait::GivenUp(reason) => format!(
            "It has had VMs {MOST_TIMES_IN_VAIN} times, and Slurm has not started it ({}), so it boots nothing more. To \
             try again, run `scontrol hold` and `scontrol release` on it.",
            printable(reason)
        ),
        Wait::SetAside(reason) => {
            format!("Slurm does not start it even with a node free ({}), so it boots nothing.", printable(reason))
        }
        Wait::NamedNodes => {
            "Waits for the nodes that it names. New VMs get other names, and placeholders run nothing.".into()
        }
        Wait::Impossible | Wait::Full { .. } if view.pools.iter().any(|pool| pool.orders.retiring) => {
            "Cannot start, and boots nothing: oneburst is being detached from this cluster.".into()
        }
        Wait::Impossible => impossible(view),
        Wait::Displacing(pool) => format!(
            "Needs VMs of pool {} in another cloud than its present ones, which count against its max. It gets their \
             places once enough of them are idle.",
            pools[*pool].pool.name
        ),
        Wait::Starting => "There are free nodes for it, and Slurm starts it when its turn comes.".into(),
        Wait::AboutToBeFree => {
            "Waits for a node that is about to be free, and boots nothing: a new VM would take longer.".into()
        }
        Wait::FirstTasks => {
            "Its first tasks run. It boots nothing for a moment, since they may free their nodes before a VM could boot."
                .into()
        }
        Wait::StartingOnTheSite => "The site's own nodes have room for it, so it boots nothing.".into(),
        Wait::Site(refusal) => {
            let cause = refusal.as_ref().map_or_else(|| "no pool could run it".to_owned(), in_words);
            format!("Waits for the site's own nodes, and boots nothing: {cause}.")
        }
        Wait::BurstAfter { pool, left } => format!(
            "Waits for the site's own nodes. If they have not started it in {left}, it gets VMs of pool {}, whose \
             burst_after is {}.",
            pools[*pool].pool.name,
            roughly(pools[*pool].pool.settings.burst_after)
        ),
        Wait::Stalled(reason) => format!(
            "By its request it fits on free nodes, but Slurm has not started it ({}). If that lasts, it gets more.",
            printable(reason)
        ),
        Wait::GivenMore { reason, pool, nodes } => format!(
            "Slurm has not started it on the nodes that seemed enough ({}), so it gets up to {} more of pool {}.",
            printable(reason),
            count(*nodes, "node"),
            pools[*pool].pool.name
        ),
        Wait::Learning(pool) => pools[*pool].learning(),
        Wait::Booting { pool, vms, asked: true } => pools[*pool].booting(*vms),
        Wait::Booting { pool, vms, asked: false } => pools[*pool].asking(view, *vms),
        Wait::Full { pool, nodes } => pools[*pool].full(*nodes) + &pools[*pool].booked(),
    }
}

/// A VM that an administrator has drained counts against `max`, so it may be all that the job lacks.
fn impossible(view: &View) -> String {
    let cause = "no pool has enough nodes of its kind, even at max";
    let drained: u32 = view.pools.iter().map(|pool| pool.count(&[Phase::AdministratorDrained])).sum();
    if drained == 0 {
        return format!("Cannot start, and boots nothing: {cause}.");
    }
    let vms = count(drained, "VM");
    format!("Cannot start for now, and boots nothing: {cause}, without the {vms} that an administrator has drained.")
}

fn in_words(refusal: &Refusal) -> String {
    match refusal {
        Refusal::Partition(name, problem) => format!("partition {} {problem}", printable(name)),
        Refusal::OutsideLimit(limit) => format!("it is outside the limit {}", printable(limit)),
        Refusal::LimitUsedUp(limit) => format!("other jobs leave too little of {}", printable(limit)),
        Refusal::Switches => "it has --switches, and VMs are on no switch".to_owned(),
    }
}

/// What is worth saying about a pool, worked out once.
struct PoolFacts<'a> {
    pool: &'a PoolView<'a>,
    /// Why the pool gets no VM now.
    obstacle: Option<String>,
    hindrance: Option<String>,
    /// Whether no cloud gives the pool any VM now.
    is_stopped: bool,
    /// The time since its oldest booting VM appeared.
    asked_ago: Duration,
    usual_boot: Option<Duration>,
    note: Option<&'a str>,
    busy: usize,
    /// How many of the pool's VMs are idle or booting, and in no reservation.
    unused: u32,
    /// How many run no job and can take none, yet count against `max`: drained, failed or on their way out.
    out_of_service: usize,
    reserved: usize,
    room: u32,
}

impl<'a> PoolFacts<'a> {
    fn new(view: &View, pool: &'a PoolView<'a>, memory: &Memory) -> Self {
        let coming = || pool.workers.iter().filter(|worker| worker.phase == Phase::Starting);
        let oldest = coming().filter_map(|worker| memory.vms.get(&worker.id)?.unusable_since).min();
        let hindrance = advice::hindrance(view, pool, memory);
        let is_stopped = advice::is_held_back(view, pool, memory);
        let is_unused = |it: &&Worker| (it.is_idle() || it.phase == Phase::Starting) && !it.is_reserved();
        let is_out_of_service = |it: &&Worker| {
            !matches!(it.phase, Phase::Usable | Phase::Starting | Phase::Gone) && !it.is_parked() && !it.has_work()
        };
        let unreadable = (!view.listing_is_current).then(|| format!("{} gives no usable answer", view.cloud.source));
        Self {
            pool,
            obstacle: unreadable
                .or_else(|| advice::blockage(view))
                .or_else(|| hindrance.clone().filter(|_| is_stopped)),
            // A quota that leaves room for what was asked is no news to a job whose VMs are coming.
            hindrance: hindrance.filter(|_| pool.orders.paused || pool.has_failure(memory)),
            is_stopped: pool.orders.paused || pool.subpools.iter().all(|it| it.on_offer(memory, view.now) == 0),
            asked_ago: view.now.since(oldest.unwrap_or(view.now)),
            usual_boot: pool.subpools.iter().find_map(|it| memory.boot_time(&it.name)),
            note: coming().find_map(|worker| worker.note.as_deref()),
            busy: pool.workers.iter().filter(|worker| worker.has_work()).count(),
            unused: pool.workers.iter().filter(is_unused).count() as u32,
            out_of_service: pool.workers.iter().filter(is_out_of_service).count(),
            reserved: pool.workers.iter().filter(|worker| worker.is_reserved()).count(),
            room: pool.headroom(),
        }
    }

    fn booting(&self, vms: u32) -> String {
        let (name, ago) = (self.pool.name, roughly(self.asked_ago));
        let outlook = match (self.note, &self.hindrance, self.usual_boot) {
            (Some(note), ..) => format!(". One reports: {note}"),
            (_, Some(hindrance), _) => format!("; {hindrance}"),
            (.., Some(usual)) => format!("; they usually take {}", roughly(usual.max(Duration::from_secs(1)))),
            _ => String::new(),
        };
        format!("Waiting for {} of pool {name}, asked for {ago} ago{outlook}.", count(vms, "VM"))
    }

    fn asking(&self, view: &View, vms: u32) -> String {
        let need = format!("Needs {} of pool {}", count(vms, "new VM"), self.pool.name);
        let is_blocked = self.is_stopped || !view.listing_is_current || advice::blockage(view).is_some();
        match (self.obstacle.as_ref().filter(|_| is_blocked), &self.hindrance, &view.cloud.intake) {
            (Some(obstacle), ..) => format!("{need}, but {obstacle}."),
            (_, Some(hindrance), _) => format!("{need}; {hindrance}."),
            (.., Intake::Busy { wait }) => format!("{need}, and {wait}."),
            _ => format!("{need}, about to be asked for."),
        }
    }

    fn learning(&self) -> String {
        let need = format!("Waits for a first VM of pool {} to show what that pool offers", self.pool.name);
        self.obstacle.as_ref().map_or_else(|| format!("{need}."), |obstacle| format!("{need}, but {obstacle}."))
    }

    fn booked(&self) -> String {
        match self.pool.slots.len() + self.reserved {
            0 => String::new(),
            booked => format!(" Reservations hold {booked}, which only a job whose --time ends before them may use."),
        }
    }

    fn full(&self, nodes: u32) -> String {
        let (need, name) = (format!("Needs {}", count(nodes, "node")), self.pool.name);
        let busy = format!("{} {} busy", self.busy, if self.busy == 1 { "is" } else { "are" });
        let has_enough = self.pool.is_autoscaled() && self.pool.slots.is_empty() && self.unused + self.room >= nodes;
        let busy = if has_enough { "jobs ahead of this one take what is free".to_owned() } else { busy };
        let sentence = match (self.pool.settings.max, &self.obstacle) {
            (Some(_), Some(obstacle)) if self.room > 0 => return format!("{need}, but {obstacle}."),
            (Some(max), _) if self.room == 0 => format!("{need}; pool {name} is at its max of {max} and {busy}."),
            (Some(max), _) => format!("{need}; pool {name} has a max of {max} and {busy}."),
            (None, _) => format!("{need}; pool {name} is scaled by hand, and {busy} of its {}.", self.pool.live()),
        };
        match self.out_of_service {
            0 => sentence,
            1 => sentence + " Another is out of service.",
            vms => format!("{sentence} Another {vms} are out of service."),
        }
    }
}
