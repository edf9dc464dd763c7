//! The controller agent: keeps the daemons up and the attributes published, and turns the loop.

mod pace;
mod publish;
mod roll_call;
mod rollout;
mod services;

use std::collections::BTreeSet;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use oneburst_appliance::files::{self, PUBLIC_DIR};
use oneburst_appliance::{ContextSource, NodeTag, ThisVm, process};
use oneburst_cluster::{Config, PoolName};
use oneburst_onegate::Context;
use oneburst_site::Keeper;
use oneburst_site::names::RegisteredNode;
use oneburst_slurm::{Node, Slurm};
use tokio::task::JoinHandle;

use crate::apply::{CloudHands, apply_to_slurm};
use crate::config::written::Written;
use crate::config::{Setup, request};
use crate::dashboard::Dashboard;
use crate::observe::{CloudReader, CloudWatch, QueueObserver, Sighting};
use crate::plan::{Action, Memory, Plan, Step, plan};
use crate::snapshot::{Queue, Snapshot};
use crate::store::events::{self, Event};
use crate::store::report::{self, Reading, Report};
use crate::store::{self, orders, state};
use crate::time::Time;
use pace::{Pace, Urgency};
use publish::Publisher;
use rollout::Standing;
pub use services::SLURM_CONF;
use services::Services;

/// A step that is planned again within this time is one that failed, and is not logged again.
const REPEAT_WINDOW: Duration = Duration::from_secs(60);

/// The configuration that the agent runs on.
pub fn load_config(vm: &ThisVm) -> anyhow::Result<Config> {
    Ok(rollout::at_start(&vm.context, &Written::load())?.0.config)
}

pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    let set_up = async {
        let vm = source.open()?;
        oneburst_site::finish_restore().await?;
        let written = Written::load();
        match rollout::at_start(&vm.context, &written) {
            Ok((setup, standing)) => Ok((vm, written, setup, standing)),
            Err(error) => {
                publish::problem(&vm.gate, &error.to_string()).await;
                Err(error.into())
            }
        }
    };
    let (vm, written, setup, standing) = set_up.await.inspect_err(|error: &anyhow::Error| {
        let mut report = Report { written_at_ms: Time::now(), ..Report::default() };
        report.summary.problems.push(format!("the agent cannot start: {error:#}"));
        report.save().ok();
    })?;
    files::make_dir(store::DIR, PUBLIC_DIR)?;
    let dashboard = Dashboard::start(&setup)?;
    let tasks = tokio::task::LocalSet::new();
    tasks.run_until(async { Agent::start(vm, written, setup, standing, dashboard).run().await }).await
}

/// Its task ends for a restore, which the next start of the agent carries out.
fn start_keeper(config: &Config) -> (Rc<Keeper>, JoinHandle<()>) {
    let site = Rc::new(Keeper::new(config));
    (Rc::clone(&site), tokio::task::spawn_local(async move { site.run().await }))
}

fn pools_of(sighting: &Sighting) -> Option<BTreeSet<PoolName>> {
    Some(sighting.cloud.as_ref()?.roles.keys().cloned().collect())
}

/// A worker's node, unless it has lost its address on being set down.
fn registered(node: &Node) -> Option<RegisteredNode> {
    Some(RegisteredNode {
        vm: NodeTag::of(node).filter(|_| !node.is_abandoned())?.vm,
        name: node.name.clone(),
        address: node.address.parse().ok()?,
        registered: node.slurmd_started,
        answers: !node.state.down && (node.state.summoned || !node.state.silent),
    })
}

struct Agent {
    context: Context,
    setup: Setup,
    standing: Standing,
    slurm: Slurm,
    services: Services,
    site: Rc<Keeper>,
    keeping: JoinHandle<()>,
    publisher: Rc<Publisher>,
    watch: Rc<CloudWatch>,
    queue: QueueObserver,
    hands: Rc<CloudHands>,
    memory: Memory,
    report: Report,
    dashboard: Dashboard,
    pace: Pace,
    /// The last plan's steps, and when they were logged.
    logged: (Vec<Step>, Time),
}

impl Agent {
    fn start(vm: ThisVm, written: Written, setup: Setup, standing: Standing, dashboard: Dashboard) -> Self {
        let (site, keeping) = start_keeper(&setup.config);
        let slurm = Slurm::local().with_limit(Duration::from_secs(20));
        let watch = Rc::new(CloudWatch::default());
        let publisher = Rc::new(Publisher::new(vm.gate.clone()));
        let (watcher, reader, announcer) = (Rc::clone(&watch), CloudReader::new(&vm.gate), Rc::clone(&publisher));
        tokio::task::spawn_local(async move { tokio::join!(watcher.run(reader), announcer.run()) });
        Self {
            services: Services::new(slurm.clone(), vm.context.clone(), written),
            queue: QueueObserver::new(slurm.clone()),
            hands: CloudHands::new(vm.gate, Rc::clone(&watch)),
            memory: state::load(Path::new(store::DIR)),
            report: Report { cluster: setup.config.name.clone(), ..Report::default() },
            pace: Pace::new(),
            logged: Default::default(),
            context: vm.context,
            setup,
            standing,
            site,
            keeping,
            slurm,
            publisher,
            dashboard,
            watch,
        }
    }

    async fn run(mut self) -> anyhow::Result<()> {
        while !self.keeping.is_finished() {
            process::report_alive(self.report.summary.problems.first().map_or("running", String::as_str));
            let urgency = self.turn().await;
            let is_urgent = || self.watch.has_news() || self.site.has_news() || self.keeping.is_finished();
            self.pace.wait(urgency, is_urgent, || self.queue.may_have_changed() || request::is_waiting()).await;
        }
        Ok(self.keeping.await?)
    }

    async fn turn(&mut self) -> Urgency {
        let pools = pools_of(&self.watch.latest());
        let wanted = self.standing.has_accepted().then_some(&self.setup).zip(pools.as_ref());
        let mut troubles = self.services.tend(wanted, &self.site).await;
        let queue = match self.services.controller_runs() {
            true => self.queue.read().await.map_err(|error| error.to_string()),
            false => Err("slurmctld is not running".to_owned()),
        };
        if let Ok(queue) = &queue {
            self.site.set_nodes(queue.nodes.iter().filter_map(registered).collect());
            self.services.end_roll_call_if_due(queue).await;
        }
        if self.reconsider(pools.as_ref(), queue.is_ok()).await {
            // What a check costs is not to be made up for by scaling more slowly.
            self.pace = Pace::new();
            return Urgency::Now;
        }
        troubles.extend(self.standing.problem());
        if let (Ok(_), Some(pools), Some(identity)) = (&queue, &pools, self.services.identity())
            && let Some(site) = self.site.offer()
        {
            self.publisher.offer(identity, &self.setup.config, pools, site);
        }
        self.publisher.set_problem(troubles.first());

        // Taken after Slurm was read, to be as fresh as can be.
        let sighting = self.watch.latest();
        if let Some(cloud) = sighting.cloud.as_ref().filter(|cloud| cloud.complete && sighting.error.is_none()) {
            self.site.set_workers(&cloud.roles.values().flat_map(|role| &role.vms).copied().collect());
        }
        let has_new_pools = pools_of(&sighting) != pools;
        self.note_readings(
            queue.as_ref().map(|queue| queue.read_at),
            sighting.cloud.as_ref().map(|it| it.read_at),
            &sighting.error,
        );
        let snapshot = Snapshot {
            orders: orders::load(Path::new(store::DIR), sighting.cloud.iter().flat_map(|cloud| cloud.roles.keys())),
            cloud: sighting.cloud,
            cloud_failed: sighting.error.is_some(),
            queue: queue.ok(),
            shapes: self.services.shapes_in_force().clone(),
            answer: self.hands.answer(),
        };
        let mut plan = plan(&snapshot, &self.setup.config, &self.memory, Time::now());
        self.memory = std::mem::take(&mut plan.memory);
        let is_news = self.record(&plan.steps, &mut troubles);
        self.carry_out(&plan, snapshot.queue.as_ref(), &mut troubles).await;
        let urgency = match is_news || has_new_pools {
            true => Urgency::Now,
            false if plan.read_queue_soon || (snapshot.queue.is_none() && self.services.controller_runs()) => {
                Urgency::Soon
            }
            false => Urgency::None,
        };
        self.write_report(plan, troubles);
        urgency
    }

    fn note_readings(&mut self, slurm: Result<Time, &String>, cloud: Option<Time>, cloud_error: &Option<String>) {
        let slurm = Reading { read_at_ms: slurm.ok().or(self.report.slurm.read_at_ms), error: slurm.err().cloned() };
        let onegate = Reading { read_at_ms: cloud, error: cloud_error.clone() };
        for (name, new, old) in
            [("Slurm", slurm, &mut self.report.slurm), ("OneGate", onegate, &mut self.report.onegate)]
        {
            match (&old.error, &new.error) {
                (None, Some(error)) if new.read_at_ms.is_some() => {
                    tracing::warn!("the view of {name} is stale: {error}")
                }
                (old, Some(error)) if new.read_at_ms.is_none() && *old != new.error => {
                    tracing::info!("waiting: {error}")
                }
                (Some(_), None) => tracing::info!("{name} answers"),
                _ => {}
            }
            *old = new;
        }
    }

    /// Stores what must be known if the agent dies before the steps are done. Says whether any step is new.
    fn record(&mut self, steps: &[Step], troubles: &mut Vec<String>) -> bool {
        let (dir, now) = (Path::new(store::DIR), Time::now());
        troubles.extend(state::save(dir, &self.memory).err().map(|error| error.to_string()));
        let (earlier, at) = std::mem::replace(&mut self.logged, (steps.to_vec(), now));
        if earlier == steps && now.since(at) < REPEAT_WINDOW {
            self.logged.1 = at;
            return false;
        }
        self.dashboard.count(steps);
        steps.iter().for_each(|step| tracing::info!("{step}"));
        let events: Vec<_> = steps.iter().map(|step| Event::new(now, step)).collect();
        if !events.is_empty() {
            troubles.extend(events::append(dir, &events).err().map(|error| format!("cannot log events: {error}")));
        }
        !steps.is_empty()
    }

    async fn carry_out(&mut self, plan: &Plan, queue: Option<&Queue>, troubles: &mut Vec<String>) {
        let mut stranded = Vec::new();
        for step in &plan.steps {
            match &step.action {
                Action::Learn { pool, learned } => self.services.learn(pool, learned),
                Action::EndRefresh { pool } => {
                    troubles.extend(
                        orders::set_refresh(Path::new(store::DIR), pool, None).err().map(|it| format!("{it:#}")),
                    );
                }
                Action::Free { job } => stranded.push(*job),
                action => self.hands.start(action),
            }
        }
        if plan.summary.is_some() {
            self.watch.inspect(&plan.inspect);
        }
        if plan.read_cloud_soon {
            self.watch.hurry();
        }
        // Before any more nodes are deleted, since it goes by the ones that were read.
        if let Some(queue) = queue.filter(|_| !stranded.is_empty()) {
            self.services.free(&stranded, queue).await;
        }
        apply_to_slurm(&self.slurm, &plan.steps).await;
    }

    fn write_report(&mut self, plan: Plan, mut troubles: Vec<String>) {
        let earlier = std::mem::take(&mut self.report.summary.problems);
        match &plan.summary {
            Some(summary) => self.report.summary.clone_from(summary),
            None => self.report.summary.ready = false,
        }
        let summary = &mut self.report.summary;
        summary.ready &= self.publisher.has_published();
        troubles.extend(self.publisher.error().into_iter().chain(self.dashboard.trouble()));
        troubles.append(&mut summary.problems);
        // Countdowns change the figures in a problem, and do not make it a new one.
        let gist = |problem: &String| problem.replace(|c: char| c.is_ascii_digit(), "");
        for problem in troubles.iter().filter(|problem| !earlier.iter().any(|old| gist(old) == gist(problem))) {
            tracing::warn!("{problem}");
        }
        summary.problems = troubles;
        self.report.written_at_ms = Time::now();
        if let Err(error) = self.report.save().and_then(|()| report::save_explanations(&plan.explanations)) {
            tracing::warn!("{error:#}");
        }
        self.dashboard.show(&self.setup, &self.report, plan);
    }
}
