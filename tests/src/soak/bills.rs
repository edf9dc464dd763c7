//! After each round, does what could make a bill wrong: reprices, renames and removes pools under load, and then destroys
//! the cluster and deploys it again. It draws on none of the soak's random streams.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use super::WITNESS;
use super::evidence::now_ms;
use super::workload::Workload;
use crate::Lab;
use crate::usage::Prices;

/// How long each set of prices, and each VM of a pool that has gone, is kept at least.
const STEP: Duration = Duration::from_secs(10);
/// How long the cluster stays destroyed. Half of this for each VM would be far more than the error that is allowed.
const DOWNTIME: Duration = Duration::from_secs(60);
/// Taken in turn. None is 1, the price of a pool that has none.
const PRICES: [f64; 7] = [4.0, 6.0, 3.0, 7.0, 5.0, 9.0, 2.0];
const PARKED_SHARE: f64 = 0.25;

pub struct Administrator<'a> {
    lab: &'a Lab,
    cluster_file: String,
    /// Every price that has been put in force, oldest first.
    pub prices: Vec<Prices>,
    pools_added: usize,
}

impl<'a> Administrator<'a> {
    /// `cluster_file` is what the lab was deployed with.
    pub fn begin(lab: &'a Lab, cluster_file: String) -> Self {
        let default = |pool: &str| Prices { pool: pool.to_owned(), since_ms: 0, running: 1.0, parked: 0.0 };
        let prices = ["worker", "gpu", WITNESS].map(default).into();
        let mut administrator = Self { lab, cluster_file, prices, pools_added: 0 };
        administrator.apply(None);
        administrator
    }

    /// Adds a pool, renames it under a job, and removes it under another. Each step reprices the other pools.
    pub fn change_pools(&mut self, workload: &Workload) {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let changes = scope.spawn(|| self.rename_and_remove_a_pool());
            scope.spawn(|| workload.submit_until(&is_over));
            let outcome = changes.join();
            is_over.store(true, Ordering::Relaxed);
            outcome.unwrap();
        });
    }

    /// The witness's pool comes back with another price, which must not count for its earlier VM.
    pub fn destroy_and_deploy(&mut self) {
        let destroyed = self.lab.on_the_workstation("destroy --yes", &self.cluster_file);
        assert!(destroyed.status.success(), "{}", String::from_utf8_lossy(&destroyed.stderr));
        sleep(DOWNTIME);
        let table = format!("[pools.{WITNESS}]\n");
        let keys = self.reprice(WITNESS);
        self.lab.deploy("--yes", &self.cluster_file.replace(&table, &format!("{table}{keys}")));
        self.lab.wait_until_ready();
    }

    fn rename_and_remove_a_pool(&mut self) {
        let [first, second] = [1, 2].map(|number| format!("spare{}", self.pools_added + number));
        self.pools_added += 2;
        self.apply(Some(&first));
        for (pool, successor) in [(&first, Some(second.as_str())), (&second, None)] {
            // Slurm takes no job for a pool until a VM has shown its shape.
            let has_a_node = format!("sinfo --noheader --partition={pool} --states=idle,mixed,allocated --format=%N");
            crate::wait_for_words(pool, || self.lab.root(&has_a_node));
            let job = self.lab.submit(&format!("--partition={pool}"));
            job.wait_for_start(1);
            self.apply(successor);
            sleep(STEP);
            job.completes(1);
        }
    }

    /// Gives the pools that take the load new prices, and makes `spare` the only further pool.
    fn apply(&mut self, spare: Option<&str>) {
        let unchanged = self.prices.len();
        let mut text = String::new();
        for pool in ["worker", "gpu"].into_iter().chain(spare) {
            text += &format!("[pools.{pool}]\n{}", self.reprice(pool));
        }
        if spare.is_some() {
            text += "min = 1\nmax = 1\n";
        }
        self.lab.configure(&text);
        self.lab.root("oneburst config apply");
        let applied_ms = now_ms();
        self.prices[unchanged..].iter_mut().for_each(|prices| prices.since_ms = applied_ms);
    }

    /// Takes the next price for the pool, from now on, and returns the keys that set it.
    fn reprice(&mut self, pool: &str) -> String {
        let running = PRICES[self.prices.len() % PRICES.len()];
        let parked = running * PARKED_SHARE;
        self.prices.push(Prices { pool: pool.to_owned(), since_ms: now_ms(), running, parked });
        format!("price = {running}\nparked_price = {parked}\n")
    }
}
