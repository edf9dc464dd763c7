//! Kills the workstation's commands at random points and fails oned's copies, and looks for the data after each.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use axum::Router;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use futures_util::future::join_all;
use oneburst_emulator::Fault;
use oneburst_model::Time;
use tokio::sync::Notify;

use crate::persistent_state::{Provider, without_backups};
use crate::rig::{Rig, Run, administrator, alice, serve};

const STEPS: usize = 6;
const AT_ONCE: usize = 16;
const NEVER: i64 = i64::MAX;

/// Counts calls to oned and OneFlow, and lets the last one that is allowed take effect without an answer.
#[derive(Clone, Default)]
struct Killer {
    calls_left: Arc<AtomicI64>,
    has_struck: Arc<Notify>,
}

impl Killer {
    fn before(&self, router: Router) -> Router {
        let killer = self.clone();
        router.layer(from_fn(move |request: Request, next: Next| {
            let killer = killer.clone();
            async move {
                let answer = next.run(request).await;
                if killer.calls_left.fetch_sub(1, Ordering::SeqCst) == 1 {
                    killer.has_struck.notify_waiters();
                }
                answer
            }
        }))
    }

    /// `None` if the command was killed. Dropping it ends it as a signal would, with nothing tidied.
    async fn run(&self, rig: &Rig, command: &str, calls: i64) -> Option<Run> {
        let struck = self.has_struck.notified();
        self.calls_left.store(calls, Ordering::SeqCst);
        let run = tokio::select! { biased; () = struck => None, run = rig.run(command) => Some(run) };
        self.calls_left.store(NEVER, Ordering::SeqCst);
        run
    }
}

struct Trial {
    rig: Rig,
    killer: Killer,
    provider: Provider,
    random: fastrand::Rng,
    /// What was last written.
    data: String,
    history: Vec<String>,
}

impl Trial {
    async fn new(seed: u64) -> Self {
        let provider = if seed % 4 == 3 { Provider::OneFlow } else { Provider::Direct };
        let (mut rig, killer) = (Rig::with_data_disks(provider, without_backups).await, Killer::default());
        let unwatched =
            std::mem::replace(&mut rig.oned, serve(killer.before(rig.front_end.rpc_router())).await + "/RPC2");
        rig.oneflow = serve(killer.before(rig.front_end.flow_router())).await;
        rig.write("cluster.toml", &rig.read("cluster.toml").replace(&unwatched, &rig.oned));
        // OneFlow falls back on a delete only under an administrator's account.
        rig.log_in(&if seed % 8 == 7 { administrator() } else { alice() });
        rig.run("deploy --yes").await.ok();
        let history = vec![format!("seed {seed}, {provider:?}")];
        Self { rig, killer, provider, random: fastrand::Rng::with_seed(seed), data: String::new(), history }
    }

    async fn step(&mut self) {
        let rig = &self.rig;
        if rig.controller_runs() {
            self.data = format!("written after {} steps", self.history.len());
            rig.write_data(&self.data);
        }
        let commands = match self.provider {
            Provider::Direct => &[
                "stop",
                "stop",
                "start",
                "deploy --yes",
                "upgrade --image next",
                "upgrade --image later",
                "destroy --yes",
                "destroy --yes --hard",
            ][..],
            Provider::OneFlow => &["deploy --yes", "destroy --yes", "destroy --yes --hard"],
        };
        let command = commands[self.random.usize(..commands.len())];
        let fault = [None, None, Some(Fault::CopyBackFails), Some(Fault::CopyFails)][self.random.usize(..4)];
        let calls = if self.random.bool() { self.random.i64(1..90) } else { NEVER };

        fault.inspect(|fault| rig.fault(*fault, 0));
        let run = self.killer.run(rig, command, calls).await;
        let failed_vms = rig.settle().await;
        fault.inspect(|fault| rig.emulator.end_fault(*fault));
        let outcome = run.as_ref().map(|run| &run.error);
        self.history.push(format!("{command}, {fault:?}, {calls} calls: {outcome:?}"));

        let (in_the_vm, in_the_images) = (rig.data_of_the_controller(), rig.data_in_the_images().await);
        let has_it = |found: &Option<String>| found.as_ref() == Some(&self.data);
        assert!(has_it(&in_the_vm) || has_it(&in_the_images), "the data is lost: {:#?}", self.history);
        if outcome == Some(&None) && (command.starts_with("stop") || command.starts_with("destroy")) {
            assert!(has_it(&in_the_images) && rig.live_vms() == 0, "it has not succeeded: {:#?}", self.history);
        } else if outcome == Some(&None) {
            assert!(has_it(&in_the_vm) && rig.controller_runs(), "it has not succeeded: {:#?}", self.history);
        }
        if !failed_vms.is_empty() && self.random.bool() {
            rig.retry_failed_vms().await;
        }
    }

    /// With the faults gone, the commands that the messages name must bring the cluster back with its data.
    async fn recover(&mut self) {
        let rig = &self.rig;
        rig.retry_failed_vms().await;
        let mut command = "deploy --yes";
        for _ in 0..4 {
            let run = rig.run(command).await;
            self.history.push(format!("{command}: {:?}", run.error));
            command = match run.error.as_deref() {
                None if command.starts_with("deploy") => {
                    assert_eq!(rig.data_of_the_controller().as_ref(), Some(&self.data), "{:#?}", self.history);
                    return;
                }
                Some(error) if error.contains("--accept-stale-disks") => "deploy --yes --accept-stale-disks",
                Some(error) if error.contains("`oneburst upgrade` again") => "upgrade --image later",
                Some(error) if error.contains("`oneburst destroy`") => "destroy --yes",
                _ => "deploy --yes",
            };
        }
        panic!("the cluster has not come back: {:#?}", self.history);
    }

    /// The host is lost after the day's copy, and the restore is killed until it gets through.
    async fn lose_the_host(&mut self) {
        let rig = &self.rig;
        rig.save_disks(Time::from_secs(1)).await;
        rig.lose_the_controller().await;
        for _ in 0..3 {
            let calls = self.random.i64(1..70);
            let run = self.killer.run(rig, "deploy --from-copy", calls).await;
            self.history.push(format!("deploy --from-copy, {calls} calls: {:?}", run.map(|run| run.error)));
            rig.settle().await;
        }
        if !rig.controller_runs() {
            rig.run("deploy --from-copy").await.ok();
        }
        assert_eq!(rig.data_of_the_controller().as_ref(), Some(&self.data), "{:#?}", self.history);
    }
}

/// `DATA_LOSS_SEEDS` asks for more.
#[tokio::test]
async fn no_killed_command_and_no_failed_copy_loses_data_and_none_claims_what_it_has_not_done() {
    let seeds = std::env::var("DATA_LOSS_SEEDS").map_or(AT_ONCE as u64, |seeds| seeds.parse().unwrap());
    let try_seed = async |seed: &u64| {
        let mut trial = Trial::new(*seed).await;
        for _ in 0..STEPS {
            trial.step().await;
        }
        trial.recover().await;
        if trial.provider == Provider::Direct && seed.is_multiple_of(2) {
            trial.lose_the_host().await;
        }
        trial.history
    };
    let mut steps = Vec::new();
    for batch in Vec::from_iter(0..seeds).chunks(AT_ONCE) {
        steps.extend(join_all(batch.iter().map(try_seed)).await.concat());
    }
    let count = |words: &str| steps.iter().filter(|step| step.contains(words)).count();
    let (killed, stopped) = (count("calls: None"), count("only current copy"));
    println!("{} commands, {killed} killed, {stopped} stopped for the data's sake", count(": "));
    assert!(killed >= 5 && stopped >= 3, "the seeds have tried too little: {steps:#?}");
}
