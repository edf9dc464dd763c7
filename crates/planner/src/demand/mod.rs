//! Turns the queue into a number of VMs for each pool.
//!
//! The pending jobs that more nodes would start are taken in order of priority. Each is packed onto free capacity,
//! then onto booting VMs, then onto capacity that is about to be free, then onto new VMs of the lightest pool that fits.
//! A site's own nodes come before all of those. A parked VM counts as a new one that is taken first. Each job uses
//! up its accounting limits for those after it.

mod access;
mod accounting;
mod burst;
mod capacity_index;
mod displacement;
mod eligible;
mod fit;
mod node_group;
mod route;
mod share;
mod stalled_jobs;
mod supply;
mod turnover;
mod unused_vms;
mod wait;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use oneburst_model::{Moment, VmId};
use oneburst_slurm::{Constraint, Job, JobHandle, JobId, JobState, Request};

use crate::memory::{ArrayTimes, Memory};
use crate::rules::grow::short_of_min;
use crate::view::{Phase, PoolView, SubpoolView, View, Worker};
use accounting::{Claim, Usage};
use burst::{Bursting, Terms};
use displacement::Displacement;
use eligible::Eligibility;
pub(crate) use eligible::{is_in_requeue_delay, is_limit};
use node_group::{Pick, Source};
use route::{Among, Route, Router};
use stalled_jobs::{Fitting, StalledJobFallback};
use supply::Supply;
use turnover::Turnover;
pub(crate) use unused_vms::{MOST_TIMES_IN_VAIN, UnusedVms};
pub(crate) use wait::{Refusal, Wait};

/// Lists that go by pool are in the order of `view.pools`.
#[derive(Default)]
pub(crate) struct Demand {
    /// For each subpool of each pool.
    pub new_vms: Vec<Vec<u32>>,
    pub jobs_on_new_vms: Vec<u32>,
    /// The same over all pools, with the waiting tasks of an array as one.
    pub submissions_on_new_vms: u32,
    /// The further VMs that jobs would get if the pool were not paused, backing off or short of quota.
    pub unmet: Vec<u32>,
    /// VMs whose nodes a waiting job counts on.
    pub needed: HashSet<VmId>,
    /// Booting VMs that a waiting job counts on, by pool, subpool and place.
    pub awaited: HashSet<(usize, usize, usize)>,
    /// Every waiting job but those that name only partitions of a site's own nodes.
    pub waits: Vec<(JobId, Wait)>,
    /// On a site's own Slurm, those of them that its nodes could never run.
    pub need_vms: Vec<JobId>,
    /// The jobs that are kept off VMs with GPUs although no other pool can run them, each by its handle and with the
    /// constraint that its user gave.
    pub need_gpu_vms: Vec<(JobHandle, String)>,
    /// That of the first job, if any, which waits for VMs in other clouds to go.
    pub displacement: Option<Displacement>,
    /// Whether an array's growth waits for its first task to finish.
    pub times_an_array: bool,
}

impl Demand {
    pub fn new_vms_of(&self, pool: usize) -> u32 {
        self.new_vms[pool].iter().sum()
    }
}

pub(crate) fn measure(view: &View, memory: &mut Memory) -> Demand {
    memory.arrays.observe(view.queue);
    let is_a_job_waiting = view.queue.jobs.iter().any(|job| job.state == JobState::Pending);
    if !is_a_job_waiting && view.pools.iter().all(|pool| pool.slots.is_empty()) {
        memory.forget_waiting_jobs();
        let new_vms = view.pools.iter().map(|pool| vec![0; pool.subpools.len()]).collect();
        let zeros = vec![0; view.pools.len()];
        return Demand { new_vms, jobs_on_new_vms: zeros.clone(), unmet: zeros, ..Demand::default() };
    }
    memory.unused_vms.follow_queue(view);
    let on_offer: Vec<_> = view.pools.iter().map(|pool| on_offer_to(pool, memory, view.now)).collect();
    let in_full: Vec<_> = view.pools.iter().map(|pool| vec![pool.headroom(); pool.subpools.len()]).collect();
    let earlier = (on_offer != in_full).then(|| memory.clone());
    let demand = pack(view, &on_offer, memory);
    let unhindered = earlier.map(|mut memory| pack(view, &in_full, &mut memory));
    let unmet = |pool: usize| {
        let wanted =
            unhindered.as_ref().filter(|_| on_offer[pool] != in_full[pool]).map_or(0, |it| it.new_vms_of(pool));
        wanted.saturating_sub(demand.new_vms_of(pool))
    };
    Demand { unmet: (0..view.pools.len()).map(unmet).collect(), ..demand }
}

/// How many VMs each subpool can get: its own parked ones, and new ones. A new one may take the place of a VM that is
/// parked in another of the pool's clouds.
fn on_offer_to(pool: &PoolView, memory: &Memory, now: Moment) -> Vec<u32> {
    let headroom = if pool.is_scaling() { pool.headroom() } else { 0 };
    let of_subpool = |(index, subpool): (usize, &SubpoolView)| {
        let parked = pool.wakeable(index).count() as u32;
        parked.saturating_add(subpool.on_offer(memory, now)).min(headroom)
    };
    pool.subpools.iter().enumerate().map(of_subpool).collect()
}

/// `on_offer` says how many new VMs each subpool of each pool may have.
fn pack(view: &View, on_offer: &[Vec<u32>], memory: &mut Memory) -> Demand {
    let mut pending: Vec<_> = view.queue.jobs.iter().filter(|job| job.state == JobState::Pending).collect();
    pending.sort_by_key(|job| (std::cmp::Reverse(job.priority), job.id));
    let mut components: HashMap<JobId, Vec<&Job>> = HashMap::new();
    for job in &pending {
        if let Some(leader) = job.leader {
            components.entry(leader).or_default().push(job);
        }
    }
    let router = Router::new(view, memory);
    let mut packer = Packer::new(view, &router, Supply::present(view, on_offer), memory);
    for job in &pending {
        match job.leader.map(|leader| components.remove(&leader)) {
            None => packer.consider(&[job], memory),
            Some(Some(jobs)) => packer.consider(&jobs, memory),
            Some(None) => {}
        }
    }
    packer.serve_stalled_jobs(memory);
    for (vm, job) in &packer.booting_for {
        memory.unused_vms.note_boot(*vm, job, view.now);
    }
    let demand = packer.finish(on_offer);
    memory.unused_vms.note_idle_vms(view, &demand);
    demand
}

struct Packer<'a> {
    view: &'a View<'a>,
    router: &'a Router<'a>,
    eligibility: Eligibility<'a>,
    bursting: Bursting<'a>,
    supply: Supply<'a>,
    turnover: Turnover,
    usage: Usage<'a>,
    demand: Demand,
    /// Free capacity only shrinks after a refusal, so a request that has not fitted never will. Jobs that ask for the same share an
    /// address. The rest of the key is the [`Terms`].
    refused: HashMap<(*const Request, Among, usize), Wait>,
    /// For each pool, the first job that needs several of its nodes and cannot have them yet.
    blocked: Vec<Option<Blocked>>,
    fitting: Vec<Fitting<'a>>,
    /// The pool of the last run that was packed, and how many nodes it has.
    last_packed: (usize, u32),
    /// The first job that counts on each booting VM.
    booting_for: HashMap<VmId, &'a Job>,
    /// Whether only VMs with GPUs can run each request that is kept off them.
    needs_gpu_vms: HashMap<*const Request, bool>,
    vms_by_node: HashMap<&'a str, VmId>,
}

/// The nodes for one run of a job, and what it would be charged there.
struct Placement<'a> {
    picks: Vec<Pick>,
    claims: Vec<Claim<'a>>,
}

#[derive(Clone, Copy)]
struct Blocked {
    nodes: u32,
    /// The subpool that it would get them from, if any could give them.
    subpool: usize,
    /// Whether it has a constraint, which may rule the later clouds out.
    is_bound: bool,
    overtaken: bool,
}

impl<'a> Packer<'a> {
    fn new(view: &'a View<'a>, router: &'a Router<'a>, supply: Supply<'a>, memory: &mut Memory) -> Self {
        let named = view.workers().filter_map(|worker| Some((worker.node?.name.as_str(), worker.id)));
        Self {
            view,
            router,
            turnover: Turnover::new(view, &supply, memory),
            usage: Usage::new(view, &supply),
            supply,
            eligibility: Eligibility::new(view, memory),
            bursting: Bursting::new(view, router, memory),
            demand: Demand { jobs_on_new_vms: vec![0; view.pools.len()], ..Demand::default() },
            refused: HashMap::new(),
            blocked: vec![None; view.pools.len()],
            fitting: Vec::new(),
            last_packed: (0, 0),
            booting_for: HashMap::new(),
            needs_gpu_vms: HashMap::new(),
            vms_by_node: named.collect(),
        }
    }

    /// `jobs` is one job, or the components of a heterogeneous one, which start together or not at all.
    fn consider(&mut self, jobs: &[&'a Job], memory: &mut Memory) {
        let obstacle = jobs.iter().find_map(|job| self.eligibility.obstacle(job, memory));
        if obstacle.is_none() {
            jobs.iter().for_each(|job| self.note_need_of_gpu_vms(job));
        }
        let terms = self.bursting.terms(jobs, memory);
        let on_new_vms = |demand: &Demand| demand.jobs_on_new_vms.iter().sum::<u32>();
        let before = on_new_vms(&self.demand);
        let wait = obstacle.unwrap_or_else(|| self.pack_runs(jobs, &terms, &mut memory.arrays));
        self.demand.submissions_on_new_vms += u32::from(on_new_vms(&self.demand) > before);
        if self.view.site.is_attached {
            // A job that is the site's alone only takes its share of the free nodes.
            if jobs.iter().all(|job| self.router.pools_of(&job.request).is_empty()) {
                return;
            }
            self.demand.need_vms.extend((!terms.site_could_run).then_some(jobs[0].id));
        }
        if wait == Wait::StartingOnTheSite {
            self.bursting.note_fit(jobs[0], memory);
        }
        // Behind a blocked job, Slurm is right to leave nodes free.
        if wait == Wait::Starting && self.blocked.iter().all(Option::is_none) {
            let (pool, nodes) = self.last_packed;
            self.fitting.push(Fitting { job: jobs[0], pool, nodes, entry: self.demand.waits.len() });
        }
        self.demand.waits.extend(jobs.iter().map(|job| (job.id, wait.clone())));
    }

    fn note_need_of_gpu_vms(&mut self, job: &'a Job) {
        let Some(own_constraint) = &job.request.own_constraint else { return };
        let known = self.needs_gpu_vms.entry(Arc::as_ptr(&job.request));
        if *known.or_insert_with(|| self.router.needs_gpu_vms(&job.request)) {
            self.demand.need_gpu_vms.push((job.handle(), own_constraint.clone()));
        }
    }

    /// Packs as many tasks of an array as may run and fit. What the first one waits for stands for them all.
    fn pack_runs(&mut self, jobs: &[&'a Job], terms: &Terms, arrays: &mut ArrayTimes) -> Wait {
        let mut first = None;
        for _ in 0..jobs[0].array.map_or(1, |tasks| tasks.count) {
            let outcome = jobs
                .iter()
                .find_map(|job| self.eligibility.quota(job))
                .map_or_else(|| self.pack(jobs, terms, arrays), Err);
            if first.is_none() && outcome == Ok(Wait::Starting) {
                arrays.note_start(jobs[0], self.view.now);
            }
            match outcome {
                Ok(wait) => first.get_or_insert(wait),
                Err(wait) => return first.unwrap_or(wait),
            };
            jobs.iter().for_each(|job| self.eligibility.admit(job));
        }
        first.unwrap_or(Wait::Impossible)
    }

    fn pack(&mut self, jobs: &[&'a Job], terms: &Terms, arrays: &ArrayTimes) -> Result<Wait, Wait> {
        let key = (jobs.len() == 1).then(|| (Arc::as_ptr(&jobs[0].request), terms.among, terms.closed.len()));
        let packed = match key.and_then(|key| self.refused.get(&key)) {
            Some(wait) => Err(wait.clone()),
            None => self.pack_anew(jobs, terms, arrays),
        };
        if let (Some(key), Err(wait)) = (key, &packed)
            && *wait != Wait::FirstTasks
        {
            self.refused.entry(key).or_insert_with(|| wait.clone());
        }
        packed.map_err(|wait| match wait {
            Wait::BurstAfter { .. } | Wait::Full { .. } => terms.wait().unwrap_or(wait),
            Wait::Impossible if terms.site_could_run => Wait::Site(None),
            Wait::Refused(refusal) if terms.site_could_run && terms.among == Among::Vms => Wait::Site(Some(refusal)),
            other => other,
        })
    }

    fn pack_anew(&mut self, jobs: &[&'a Job], terms: &Terms, arrays: &ArrayTimes) -> Result<Wait, Wait> {
        let tries_the_site = terms.site_could_run && terms.among == Among::Both;
        let on_the_site = tries_the_site.then(|| self.routes(jobs, Among::SiteNodes).ok()).flatten();
        let Placement { picks, claims } = match on_the_site.and_then(|routes| self.find(jobs, &routes, &[])) {
            Some(placement) => placement,
            None => {
                let routes = self.routes(jobs, terms.among)?;
                let found = self.find(jobs, &routes, &terms.closed).ok_or_else(|| self.block(jobs, &routes, terms))?;
                self.spare_boots(jobs, &routes, terms, found, arrays)?
            }
        };
        if picks.is_empty() {
            return Err(Wait::NamedNodes);
        }
        let run_time = turnover::run_time(jobs[0], arrays).filter(|_| jobs.len() == 1);
        self.turnover.note_run(&picks, run_time, &self.supply);
        self.usage.admit(&claims);
        for vm in picks.iter().filter_map(|pick| self.supply.booting_vm(pick)) {
            self.booting_for.entry(vm).or_insert(jobs[0]);
        }
        Ok(self.commit(&picks))
    }

    /// Replaces as many of the new VMs that were `found` as it can with nodes that will be free before those could boot.
    fn spare_boots(
        &mut self,
        jobs: &[&'a Job],
        routes: &[Route<'a, '_>],
        terms: &Terms,
        mut found: Placement<'a>,
        arrays: &ArrayTimes,
    ) -> Result<Placement<'a>, Wait> {
        let job = jobs[0];
        // Only the tasks that a throttle lets start now are packed, which says nothing of how many follow them.
        if job.array.is_some_and(|tasks| tasks.throttle.is_some()) || !job.request.licences.is_empty() {
            return Ok(found);
        }
        let is_timed = arrays.task_time(job).is_some();
        let mut releases_at_once = 1;
        while let Some(new) = found.picks.iter().copied().find(|pick| self.supply.needs_a_boot(pick)) {
            if !self.turnover.release_before(&new, is_timed, releases_at_once, &mut self.supply) {
                let trial = arrays.untimed_for(job, self.view.now).zip(self.turnover.boot_time(&new));
                if trial.is_some_and(|(so_far, boot_time)| so_far < boot_time / 5) {
                    self.demand.times_an_array = true;
                    return Err(Wait::FirstTasks);
                }
                break;
            }
            found = self.find(jobs, routes, &terms.closed).unwrap_or(found);
            releases_at_once *= 2;
        }
        Ok(found)
    }

    /// The first route that fits within the job's limits, unless a later one needs only some of its new VMs: Slurm would
    /// not wait for the rest.
    fn find(&self, jobs: &[&'a Job], routes: &[Route<'a, '_>], closed: &[usize]) -> Option<Placement<'a>> {
        let new_vms = |picks: &[Pick]| -> HashSet<_> {
            picks.iter().filter(|pick| pick.source == Source::New).map(|pick| (pick.group, pick.place)).collect()
        };
        let place = |route: &Route<'a, '_>| {
            let picks = self.supply.find_but_not_new_in(closed, route)?;
            let claims = self.claims(jobs, route, &picks, true);
            self.usage.refusal(&claims).is_none().then_some(Placement { picks, claims })
        };
        routes.iter().filter_map(place).reduce(|best, later| {
            let (of_best, of_later) = (new_vms(&best.picks), new_vms(&later.picks));
            if of_later.len() < of_best.len() && of_later.is_subset(&of_best) { later } else { best }
        })
    }

    /// None without accounting limits. Picks do not say which component of a heterogeneous job they are for, so each of
    /// those claims its least.
    fn claims(&self, jobs: &[&'a Job], route: &Route<'a, '_>, picks: &[Pick], are_present: bool) -> Vec<Claim<'a>> {
        if !self.usage.has_limits() {
            return Vec::new();
        }
        let fit_of =
            |job: &Job| route.iter().map(|(part, _)| part.fit).find(|fit| std::ptr::eq(fit.request, &*job.request));
        let claim = |fit| if jobs.len() == 1 { Claim::of_picks(fit, picks, are_present) } else { Claim::at_least(fit) };
        jobs.iter().filter_map(|job| fit_of(job)).map(claim).collect()
    }

    /// The nodes that a job would get within its limits if it had the cluster to itself. The error names the limit, if
    /// one is what rules them out.
    fn at_best(&self, jobs: &[&'a Job], routes: &[Route<'a, '_>]) -> Result<Vec<Pick>, Option<Refusal>> {
        let mut first_refusal = None;
        for route in routes {
            let Some(picks) = self.router.at_best(std::slice::from_ref(route)) else { continue };
            let present = if self.usage.has_limits() { self.supply.find(route) } else { None };
            let claims = self.claims(jobs, route, present.as_deref().unwrap_or(&picks), present.is_some());
            match self.usage.refusal(&claims) {
                Some(refusal) => first_refusal = first_refusal.or(Some(refusal)),
                None => return Ok(picks),
            }
        }
        Err(first_refusal)
    }

    fn routes(&mut self, jobs: &[&'a Job], among: Among) -> Result<Vec<Route<'a, 'a>>, Wait> {
        for name in
            jobs.iter().flat_map(|job| &job.request.required_nodes).filter(|name| self.router.class_of(name).is_none())
        {
            self.demand.needed.insert(*self.vms_by_node.get(name.as_str()).ok_or(Wait::NamedNodes)?);
        }
        let mut routes = self.router.routes(&jobs[0].request, among)?;
        for component in &jobs[1..] {
            let own = self.router.routes(&component.request, among)?.swap_remove(0);
            routes.iter_mut().for_each(|route| route.extend(&own));
        }
        Ok(routes)
    }

    fn commit(&mut self, picks: &[Pick]) -> Wait {
        self.supply.commit(picks);
        let on_vms = || picks.iter().filter(|pick| pick.source != Source::Site);
        let Some(first) = on_vms().next() else { return Wait::StartingOnTheSite };
        self.last_packed = (first.pool, on_vms().count() as u32);
        for pick in on_vms() {
            match pick.source {
                Source::Node(vm) => self.demand.needed.insert(vm),
                Source::Booting => self.demand.awaited.insert((pick.pool, pick.subpool, pick.place)),
                Source::New | Source::Site => false,
            };
            if let Some(blocked) = &mut self.blocked[pick.pool] {
                blocked.overtaken = true;
            }
        }
        let of = |source| picks.iter().find(|pick| pick.source == source);
        let Some(&Pick { pool, source, .. }) = of(Source::New).or_else(|| of(Source::Booting)) else {
            return if self.turnover.is_awaited_by(picks) { Wait::AboutToBeFree } else { Wait::Starting };
        };
        self.demand.jobs_on_new_vms[pool] += u32::from(source == Source::New);
        let vms = picks.iter().filter(|pick| pick.pool == pool && pick.source == source).count() as u32;
        Wait::Booting { pool, vms, asked: source == Source::Booting }
    }

    /// A job that must wait for others to end boots nothing yet, but keeps the idle nodes that it will need.
    fn block(&mut self, jobs: &[&'a Job], routes: &[Route<'a, '_>], terms: &Terms) -> Wait {
        let job = jobs[0];
        let on_vms = match (terms.among == Among::Both).then(|| self.routes(jobs, Among::Vms)) {
            Some(Ok(routes)) => self.at_best(jobs, &routes),
            Some(Err(Wait::Refused(refusal))) => Err(Some(refusal)),
            Some(Err(_)) | None => Err(None),
        };
        let refusal_of_vms = on_vms.as_ref().err().cloned().flatten();
        let mut picks = match on_vms.or_else(|_| self.at_best(jobs, routes)) {
            Ok(picks) => picks,
            Err(Some(refusal)) => return Wait::Refused(refusal),
            Err(None) => return refusal_of_vms.map_or_else(|| self.displace(job, routes, terms), Wait::Refused),
        };
        picks.retain(|pick| pick.source != Source::Site);
        if picks.is_empty() && terms.site_could_run {
            return Wait::Site(refusal_of_vms);
        } else if let Some(wait) = terms.wait() {
            return wait;
        }
        self.turnover.give_up();
        for (index, pool) in self.view.pools.iter().enumerate().filter(|_| picks.len() > 1) {
            let nodes = picks.iter().filter(|pick| pick.pool == index).count();
            if nodes > 0 && self.blocked[index].is_none() {
                let idle = pool.workers.iter().filter(|worker| worker.is_idle() && !worker.is_held);
                self.demand.needed.extend(idle.take(nodes).map(|worker| worker.id));
                let overtaken = pool.workers.iter().any(|worker| worker.load.newest > job.id);
                let new = picks.iter().find(|pick| pick.pool == index && pick.source == Source::New);
                let subpool = new.map_or(0, |pick| pick.subpool);
                let is_bound = job.request.constraint.as_ref().is_some_and(|it| *it != Constraint::None);
                self.blocked[index] = Some(Blocked { nodes: nodes as u32, subpool, is_bound, overtaken });
            }
        }
        Wait::Full { pool: picks.first().map_or(0, |pick| pick.pool), nodes: picks.len() as u32 }
    }

    /// What a job waits for that fits no pool with the VMs which that has.
    fn displace(&mut self, job: &'a Job, routes: &[Route<'a, '_>], terms: &Terms) -> Wait {
        let Some(displacement) = self.router.displacement(routes) else { return self.router.hopeless(&job.request) };
        terms.wait().unwrap_or_else(|| {
            let pool = displacement.pool;
            self.demand.displacement.get_or_insert(displacement);
            Wait::Displacing(pool)
        })
    }

    /// Runs after every job has been packed, so that the fallback takes only nodes that no other job needs.
    fn serve_stalled_jobs(&mut self, memory: &mut Memory) {
        let Some(mut fallback) = StalledJobFallback::new(self.view, memory) else { return };
        let router = self.router;
        for fitting in std::mem::take(&mut self.fitting) {
            let request = &fitting.job.request;
            let until = share::end_of(request, self.view.wall);
            let give = |pool, nodes| {
                let mut give_one = || self.supply.find_whole(pool, until).map(|pick| self.commit(&[pick]));
                (0..nodes).map_while(|_| give_one()).filter(|wait| *wait != Wait::Starting).count() > 0
            };
            self.demand.waits[fitting.entry].1 =
                fallback.handle(&fitting, || router.pools_open_to(request), give, memory);
        }
    }

    /// Slurm saves nodes for a large job only if enough of them exist. So once later jobs overtake it, they are booted.
    /// The same goes while its pool is under `min`, whose VMs would otherwise come from the first cloud.
    fn finish(self, on_offer: &[Vec<u32>]) -> Demand {
        let new_vms = |(index, pool): (usize, &PoolView)| {
            let mut vms: Vec<_> = (0..pool.subpools.len()).map(|subpool| self.supply.new_vms(index, subpool)).collect();
            let needs_a_later_cloud = |blocked: &Blocked| blocked.is_bound && blocked.subpool > 0;
            let is_due =
                |blocked: &Blocked| blocked.overtaken || (needs_a_later_cloud(blocked) && short_of_min(pool) > 0);
            if let Some(blocked @ Blocked { nodes, subpool, is_bound, .. }) = self.blocked[index].filter(is_due) {
                let could_serve = |worker: &&Worker| {
                    matches!(worker.phase, Phase::Usable | Phase::Starting)
                        && (!needs_a_later_cloud(&blocked) || worker.subpool == Some(subpool))
                };
                let serving = pool.workers.iter().filter(could_serve).count() as u32;
                let lacking = nodes.saturating_sub(serving + vms.iter().sum::<u32>());
                let giving =
                    (subpool..vms.len()).find(|subpool| is_bound || on_offer[index][*subpool] > 0).unwrap_or(subpool);
                vms.get_mut(giving).into_iter().for_each(|vms| *vms += lacking);
            }
            vms
        };
        let new_vms = self.view.pools.iter().enumerate().map(new_vms).collect();
        Demand { new_vms, ..self.demand }
    }
}
