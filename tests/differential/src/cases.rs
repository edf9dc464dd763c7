//! Tries jobs on one cluster, from its controller, and prints a verdict for each.

use std::sync::Arc;

use fastrand::Rng;
use oneburst_planner::{Memory, Queue};
use oneburst_slurm::Layout;

use crate::Options;
use crate::cluster::{Cluster, SITE_NODES};
use crate::job::Job;
use crate::judge::{Judge, Way};
use crate::planner::{Planner, Vms, update_made_by, wanted_by};

pub const STARTS: &str = "starts";
pub const WAITS: &str = "waits";
pub const UNPREDICTABLE_STARTS: &str = "starts in the end";
pub const UNPREDICTABLE_IS_REPORTED: &str = "is reported";

const ON_THE_SITE: &str = "The site's own nodes have room";

/// So often a job that the quick way agrees on is also tried as a batch job, to see that the two ways agree.
const BATCH_EVERY: usize = 50;
/// Longer than all the rounds of the fallback for stalled jobs.
const FALLBACK_SECONDS: u64 = 300;

pub fn run(options: &Options) {
    let cluster = Cluster::draw(options.seed);
    let mut planner = Planner::new(&cluster);
    let mut judge = Judge::new(planner.names_of(&planner.at_max()));
    let (mut rng, mut tried) = (Rng::with_seed(!options.seed), 0);
    while tried < options.jobs {
        let job = match &options.job {
            Some(typed) => Job::typed(typed, options.copies),
            None => Job::draw(&cluster, &mut rng),
        };
        if !judge.queue(&job) {
            assert!(options.job.is_none(), "sbatch refuses the job");
            continue;
        }
        tried += 1;
        let queue = planner.read_queue();
        judge.clear();
        if cluster.is_attached {
            planner.free_site_nodes = options.free_site_nodes.unwrap_or_else(|| rng.usize(..=SITE_NODES.len()));
        }
        judge.update = update_made_by(&planner.plan(&queue, &Vms::new(), &Memory::default(), 0));
        let mut case = Case { job: &job, queue, planner: &planner, judge: &mut judge };
        let verdict = if options.blind {
            case.by_the_fallback_alone()
        } else if job.is_unpredictable(&cluster) {
            case.starts_or_is_reported()
        } else if tried % BATCH_EVERY == 0 {
            case.compare(Way::ByBatch)
        } else {
            case.compare(Way::AtOnce).or_else(|_| case.compare(Way::ByBatch))
        };
        match verdict {
            Ok(agreement) => println!("{agreement}"),
            Err(disagreement) => {
                let (typed, mut facts) = (job.options.join(" "), job.circumstances(&cluster));
                if cluster.is_attached {
                    facts += &format!("; {} of the site's nodes free", planner.free_site_nodes);
                }
                println!("seed {}: {} of `{typed}`: {disagreement} [{facts}]", options.seed, job.copies);
            }
        }
    }
}

struct Case<'a> {
    job: &'a Job,
    /// As it was read with no node in service.
    queue: Queue,
    planner: &'a Planner,
    judge: &'a mut Judge,
}

impl Case<'_> {
    fn starts_on(&mut self, vms: &Vms, way: Way) -> usize {
        self.judge.starts(self.job, &self.planner.names_of(vms), way)
    }

    fn compare(&mut self, way: Way) -> Result<&'static str, String> {
        let plan = self.planner.plan(&self.queue, &Vms::new(), &Memory::default(), 0);
        let vms = wanted_by(&plan);
        let served =
            plan.explanations.iter().filter(|(_, why)| why.contains(" new VM") || why.contains(ON_THE_SITE)).count();
        if served < self.job.copies && self.starts_on(&self.planner.at_max(), way) > served {
            let why = plan.explanations.iter().last().map_or("", |(_, why)| why);
            return Err(format!("more than {served} start with the pools at max, but: {why}"));
        } else if served == 0 {
            return if vms.is_empty() { Ok(WAITS) } else { Err(format!("{} are asked for in vain", listed(&vms))) };
        }
        for pool in vms.keys() {
            let mut fewer = vms.clone();
            fewer.entry(pool.clone()).and_modify(|count| *count -= 1);
            if self.starts_on(&fewer, way) >= served {
                return Err(format!("{} are asked for, and {} will do", listed(&vms), listed(&fewer)));
            }
        }
        match self.starts_on(&vms, way) {
            started if started >= served => Ok(STARTS),
            started => Err(format!("{} will not do: {started} of {served} start", listed(&vms))),
        }
    }

    /// Hides from the planner what the job asks of sockets, cores and threads.
    fn by_the_fallback_alone(&mut self) -> Result<&'static str, String> {
        for job in &mut self.queue.jobs {
            Arc::make_mut(&mut job.request).layout = Layout::default();
        }
        match self.follow_the_planner()? {
            Ending::Started { requests: 1 } => Err("it starts without the fallback".to_owned()),
            Ending::Started { .. } => Ok(STARTS),
            Ending::Reported(report) => Err(format!("the fallback has not started it: {report}")),
        }
    }

    fn starts_or_is_reported(&mut self) -> Result<&'static str, String> {
        Ok(match self.follow_the_planner()? {
            Ending::Started { .. } => UNPREDICTABLE_STARTS,
            Ending::Reported(_) => UNPREDICTABLE_IS_REPORTED,
        })
    }

    /// Gives the planner every VM that it asks for, until a copy of the job starts or the planner says that none will.
    fn follow_the_planner(&mut self) -> Result<Ending, String> {
        let mut vms = Vms::new();
        let mut memory = Memory::default();
        let mut requests = 0;
        let mut why = String::new();
        for second in (0..FALLBACK_SECONDS).step_by(2) {
            let plan = self.planner.plan(&self.queue, &vms, &memory, second);
            let wanted = wanted_by(&plan);
            why = plan.explanations.iter().next().map_or("", |(_, why)| why).to_owned();
            if !wanted.is_empty() {
                wanted.into_iter().for_each(|(pool, count)| *vms.entry(pool).or_default() += count);
                requests += 1;
                if self.starts_on(&vms, Way::ByBatch) > 0 {
                    return Ok(Ending::Started { requests });
                }
            } else if why.contains(ON_THE_SITE) {
                // If Slurm disagrees, the job goes on to ask for VMs.
                if second == 0 && self.starts_on(&vms, Way::ByBatch) > 0 {
                    return Ok(Ending::Started { requests });
                }
            } else if let Some(problem) = plan.problems.iter().find(|problem| problem.text.contains("is set aside")) {
                return Ok(Ending::Reported(problem.text.clone()));
            } else if why.contains("boots nothing") {
                return Ok(Ending::Reported(why));
            }
            memory = plan.memory;
        }
        Err(format!("it has neither started on {} nor been reported: {why}", listed(&vms)))
    }
}

enum Ending {
    /// After that many requests for VMs.
    Started { requests: u32 },
    /// What `status` or `why` says.
    Reported(String),
}

fn listed(vms: &Vms) -> String {
    vms.iter().map(|(pool, count)| format!("{count}{pool}")).collect::<Vec<_>>().join("+")
}
