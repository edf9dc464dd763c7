//! Turns the queue into a number of VMs for each pool.
//!
//! The pending jobs that more nodes would start are taken in order of priority. Each is packed onto free capacity,
//! then onto booting VMs, then onto new VMs of the lightest pool that fits.

mod capacity_index;
mod eligible;
mod route;
mod share;
mod supply;
mod wait;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use oneburst_model::{Moment, VmId};
use oneburst_slurm::{Job, JobId, JobState, Request};

use crate::memory::{Memory, SetAside};
use crate::view::{Phase, PoolView, View};
pub(crate) use eligible::is_in_requeue_delay;
use eligible::{Eligibility, SET_ASIDE_FOR};
use route::{Route, Router};
use supply::{Pick, Source, Supply};
pub(crate) use wait::Wait;

/// Slurm has passed over a job many times by then, for a reason that its fields do not show.
const STALL_LIMIT: Duration = Duration::from_secs(5 * 60);

/// Lists that go by pool are in the order of `view.pools`.
#[derive(Default)]
pub(crate) struct Demand {
    pub new_vms: Vec<u32>,
    pub jobs_on_new_vms: Vec<u32>,
    /// VMs whose nodes a waiting job counts on.
    pub needed: HashSet<VmId>,
    /// Booting VMs that a waiting job counts on, by pool and place.
    pub awaited: HashSet<(usize, usize)>,
    pub waits: Vec<(JobId, Wait)>,
}

pub(crate) fn measure(view: &View, memory: &mut Memory) -> Demand {
    let mut pending: Vec<_> = view.queue.jobs.iter().filter(|job| job.state == JobState::Pending).collect();
    pending.sort_by_key(|job| (std::cmp::Reverse(job.priority), job.id));
    let mut components: HashMap<JobId, Vec<&Job>> = HashMap::new();
    for job in &pending {
        if let Some(leader) = job.leader {
            components.entry(leader).or_default().push(job);
        }
    }
    let router = Router::new(view, memory);
    let mut packer = Packer::new(view, &router, memory);
    for job in &pending {
        match job.leader.map(|leader| components.remove(&leader)) {
            None => packer.consider(&[job], memory),
            Some(Some(jobs)) => packer.consider(&jobs, memory),
            Some(None) => {}
        }
    }
    packer.finish()
}

struct Packer<'a> {
    view: &'a View<'a>,
    router: &'a Router<'a>,
    eligibility: Eligibility<'a>,
    supply: Supply<'a>,
    demand: Demand,
    /// Free capacity only shrinks, so a request that has not fitted never will. Jobs that ask for the same share an
    /// address.
    refused: HashMap<*const Request, Wait>,
    /// For each pool, the first job that needs several of its nodes and cannot have them yet.
    blocked: Vec<Option<Blocked>>,
    fitting: BTreeMap<(JobId, u32), Moment>,
    vms_by_node: HashMap<&'a str, VmId>,
}

#[derive(Clone, Copy)]
struct Blocked {
    nodes: u32,
    overtaken: bool,
}

impl<'a> Packer<'a> {
    fn new(view: &'a View<'a>, router: &'a Router<'a>, memory: &mut Memory) -> Self {
        let may_grow = |pool: &PoolView| pool.is_scaling() && !memory.is_backing_off(pool.name, view.now);
        let named = view.workers().filter_map(|worker| Some((worker.node?.name.as_str(), worker.id)));
        Self {
            view,
            router,
            supply: Supply::present(view, |pool| if may_grow(pool) { pool.room() } else { 0 }),
            eligibility: Eligibility::new(view, memory),
            demand: Demand { jobs_on_new_vms: vec![0; view.pools.len()], ..Demand::default() },
            refused: HashMap::new(),
            blocked: vec![None; view.pools.len()],
            fitting: std::mem::take(&mut memory.fitting),
            vms_by_node: named.collect(),
        }
    }

    /// `jobs` is one job, or the components of a heterogeneous one, which start together or not at all.
    fn consider(&mut self, jobs: &[&'a Job], memory: &mut Memory) {
        let obstacle = jobs.iter().find_map(|job| self.eligibility.obstacle(job, memory));
        let wait = obstacle.unwrap_or_else(|| self.pack_runs(jobs));
        if wait == Wait::Starting {
            self.watch_for_a_stall(jobs[0], memory);
        }
        self.demand.waits.extend(jobs.iter().map(|job| (job.id, wait.clone())));
    }

    /// Packs as many tasks of an array as may run and fit. What the first one waits for stands for them all.
    fn pack_runs(&mut self, jobs: &[&'a Job]) -> Wait {
        let mut first = None;
        for _ in 0..jobs[0].array.map_or(1, |tasks| tasks.count) {
            let outcome = jobs.iter().find_map(|job| self.eligibility.quota(job)).map_or_else(|| self.pack(jobs), Err);
            match outcome {
                Ok(wait) => first.get_or_insert(wait),
                Err(wait) => return first.unwrap_or(wait),
            };
            jobs.iter().for_each(|job| self.eligibility.admit(job));
        }
        first.unwrap_or(Wait::Impossible)
    }

    fn pack(&mut self, jobs: &[&'a Job]) -> Result<Wait, Wait> {
        let key = (jobs.len() == 1).then(|| Arc::as_ptr(&jobs[0].request));
        if let Some(wait) = key.and_then(|key| self.refused.get(&key)) {
            return Err(wait.clone());
        }
        let packed = self.routes(jobs).and_then(|routes| match routes.iter().find_map(|it| self.supply.find(it)) {
            Some(picks) if picks.is_empty() => Err(Wait::NamedNodes),
            Some(picks) => Ok(self.commit(&picks)),
            None => Err(self.block(jobs[0], &routes)),
        });
        if let (Some(key), Err(wait)) = (key, &packed) {
            self.refused.insert(key, wait.clone());
        }
        packed
    }

    fn routes(&mut self, jobs: &[&'a Job]) -> Result<Vec<Route<'a, 'a>>, Wait> {
        for name in jobs.iter().flat_map(|job| &job.request.required_nodes) {
            self.demand.needed.insert(*self.vms_by_node.get(name.as_str()).ok_or(Wait::NamedNodes)?);
        }
        let mut routes = self.router.routes(&jobs[0].request)?;
        for component in &jobs[1..] {
            let own = self.router.routes(&component.request)?.swap_remove(0);
            routes.iter_mut().for_each(|route| route.extend(&own));
        }
        Ok(routes)
    }

    fn commit(&mut self, picks: &[Pick]) -> Wait {
        self.supply.commit(picks);
        for pick in picks {
            match pick.source {
                Source::Node(vm) => self.demand.needed.insert(vm),
                Source::Booting => self.demand.awaited.insert((pick.pool, pick.place)),
                Source::New => false,
            };
            if let Some(blocked) = &mut self.blocked[pick.pool] {
                blocked.overtaken = true;
            }
        }
        let of = |source| picks.iter().find(|pick| pick.source == source);
        let Some(&Pick { pool, source, .. }) = of(Source::New).or_else(|| of(Source::Booting)) else {
            return Wait::Starting;
        };
        self.demand.jobs_on_new_vms[pool] += u32::from(source == Source::New);
        let vms = picks.iter().filter(|pick| pick.pool == pool && pick.source == source).count() as u32;
        Wait::Booting { pool, vms, asked: source == Source::Booting }
    }

    /// A job that must wait for others to end boots nothing yet, but keeps the idle nodes that it will need.
    fn block(&mut self, job: &Job, routes: &[Route]) -> Wait {
        let Some(picks) = self.router.at_best(routes) else { return self.router.hopeless(&job.request) };
        for (index, pool) in self.view.pools.iter().enumerate().filter(|_| picks.len() > 1) {
            let nodes = picks.iter().filter(|pick| pick.pool == index).count();
            if nodes > 0 && self.blocked[index].is_none() {
                let idle = pool.workers.iter().filter(|worker| worker.is_idle() && !worker.held);
                self.demand.needed.extend(idle.take(nodes).map(|worker| worker.id));
                let overtaken = pool.workers.iter().any(|worker| worker.load.newest > job.id);
                self.blocked[index] = Some(Blocked { nodes: nodes as u32, overtaken });
            }
        }
        Wait::Full { pool: picks.first().map_or(0, |pick| pick.pool), nodes: picks.len() as u32 }
    }

    fn watch_for_a_stall(&mut self, job: &Job, memory: &mut Memory) {
        // Behind a blocked job, Slurm is right to leave nodes free.
        if self.blocked.iter().all(Option::is_none) {
            let (now, key) = (self.view.now, (job.id, job.array.map_or(0, |tasks| tasks.first)));
            let since = self.fitting.get(&key).copied().unwrap_or(now);
            if now.since(since) < STALL_LIMIT {
                memory.fitting.insert(key, since);
            } else {
                memory
                    .set_aside
                    .insert(job.id, SetAside { until: now + SET_ASIDE_FOR, reason: Arc::clone(&job.reason) });
            }
        }
    }

    /// Slurm saves nodes for a large job only if enough of them exist. So once later jobs overtake it, they are booted.
    fn finish(self) -> Demand {
        let new_vms = |(index, pool): (usize, &PoolView)| {
            let for_blocked =
                self.blocked[index].filter(|blocked| blocked.overtaken).map_or(0, |blocked| blocked.nodes);
            self.supply.new_vms(index).max(for_blocked.saturating_sub(pool.count(&[Phase::Usable, Phase::Starting])))
        };
        Demand { new_vms: self.view.pools.iter().enumerate().map(new_vms).collect(), ..self.demand }
    }
}
