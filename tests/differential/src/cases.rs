//! Tries jobs on one cluster, from its controller, and prints a verdict for each.

use std::sync::Arc;

use fastrand::Rng;
use oneburst_planner::{Memory, Queue};
use oneburst_slurm::Layout;

use crate::Options;
use crate::cluster::Cluster;
use crate::job::Job;
use crate::judge::{Judge, Way};
use crate::planner::{Planner, Vms, wanted_by};

pub const STARTS: &str = "starts";
pub const WAITS: &str = "waits";

/// So often a job that the quick way agrees on is also tried as a batch job, to see that the two ways agree.
const BATCH_EVERY: usize = 50;
/// Longer than all the rounds of the net.
const NET_SECONDS: u64 = 300;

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
        let mut case = Case { job: &job, queue, planner: &planner, judge: &mut judge };
        let verdict = match options.blind {
            true => case.with_the_net_alone(),
            false if tried % BATCH_EVERY == 0 => case.compare(Way::ByBatch),
            false => case.compare(Way::AtOnce).or_else(|_| case.compare(Way::ByBatch)),
        };
        match verdict {
            Ok(agreement) => println!("{agreement}"),
            Err(disagreement) => {
                let (typed, facts) = (job.options.join(" "), cluster.describe(&job.partitions()));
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
        let served = plan.explanations.iter().filter(|(_, why)| why.contains(" new VM")).count();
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

    /// Gives the planner every VM that it asks for, until the job starts.
    fn with_the_net_alone(&mut self) -> Result<&'static str, String> {
        for job in &mut self.queue.jobs {
            Arc::make_mut(&mut job.request).layout = Layout::default();
        }
        let (mut vms, mut memory, mut requests) = (Vms::new(), Memory::default(), 0);
        for second in (0..NET_SECONDS).step_by(2) {
            let plan = self.planner.plan(&self.queue, &vms, &memory, second);
            let wanted = wanted_by(&plan);
            memory = plan.memory;
            if !wanted.is_empty() {
                wanted.into_iter().for_each(|(pool, count)| *vms.entry(pool).or_default() += count);
                requests += 1;
                if self.starts_on(&vms, Way::ByBatch) == self.job.copies {
                    return if requests > 1 { Ok(STARTS) } else { Err("it starts without the net".to_owned()) };
                }
            }
        }
        Err(format!("the net has not started it, with {}", listed(&vms)))
    }
}

fn listed(vms: &Vms) -> String {
    vms.iter().map(|(pool, count)| format!("{count}{pool}")).collect::<Vec<_>>().join("+")
}
