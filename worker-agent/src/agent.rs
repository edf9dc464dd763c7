//! The worker's life: join, watch, and join again when something has changed.
//!
//! A worker that is in the cluster asks OneGate nothing. It turns to OneGate only when Slurm does not know it.

use std::time::Duration;

use oneburst_appliance::record::{self, sentence};
use oneburst_appliance::{ContextSource, Mark, NodeTag, ThisVm, munge, process};
use oneburst_onegate::Value;
use oneburst_slurm::{Node, NodeChange};
use tokio::time::{Instant, sleep};

use crate::discover::discover;
use crate::hardware::{GpuFault, GpuWatch};
use crate::join::{is_releasable, join, release};
use crate::membership::{self, Membership, slurm};
use crate::names::Names;
use crate::obstacle::Obstacle;
use crate::quarantine::quarantine;
use crate::strays::Strays;

const TICK: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(250);

pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    membership::forget_leaving();
    let vm = source.open()?;
    let (strays, names) = (Strays::default(), Names::default());
    let mut agent = Agent { vm, peers: 0, logged: None, published: None, gpus: None, strays, names, is_held: false };
    // A package upgrade waits for this notice, and must not wait for a controller that is down.
    process::report_alive("starting");
    let mut retry = FIRST_RETRY;
    let mut in_cluster = match Membership::load() {
        Some(member) if agent.check(&member, None).await.is_ok() => Some(member),
        _ => None,
    };
    loop {
        if let Some(member) = in_cluster.take() {
            agent.peers = member.peers;
            let trouble = agent.watch(&member).await;
            tracing::warn!("{trouble}; looking for the controller again");
            retry = FIRST_RETRY;
        }
        process::report_alive(agent.logged.as_deref().unwrap_or("joining"));
        if membership::is_leaving() {
            sleep(TICK).await;
            continue;
        }
        // Such a VM cannot join anew, but it can go on serving the jobs that it has.
        if let Some((fault, member)) = agent.gpu_fault().zip(Membership::load())
            && agent.check(&member, Some(&fault)).await.is_ok()
        {
            in_cluster = Some(member);
            continue;
        }
        match agent.try_to_join().await {
            Ok(member) => {
                tracing::info!("joined as {} with {}", member.node, member.shape.summary());
                (agent.logged, in_cluster) = (None, Some(member));
            }
            Err(obstacle) => {
                agent.tell(&obstacle).await;
                sleep(jittered(retry)).await;
                retry = (retry * 2).min(agent.interval(Duration::from_secs(3)));
            }
        }
    }
}

struct Agent {
    vm: ThisVm,
    peers: usize,
    /// The obstacle that the log last named.
    logged: Option<String>,
    /// The problem that OneGate is known to show; empty for none.
    published: Option<String>,
    gpus: Option<GpuWatch>,
    strays: Strays,
    names: Names,
    /// Whether the node was last seen drained for want of names.
    is_held: bool,
}

impl Agent {
    /// Longer in a large cluster, so that all its workers together ask about ten times a second at most.
    fn interval(&self, base: Duration) -> Duration {
        (base + Duration::from_millis(100) * self.peers as u32).min(Duration::from_secs(60))
    }

    fn gpu_fault(&self) -> Option<GpuFault> {
        self.gpus.as_ref()?.fault()
    }

    async fn try_to_join(&mut self) -> Result<Membership, Obstacle> {
        let cluster = discover(&self.vm).await?;
        self.peers = cluster.vms.len();
        let member = join(&self.vm, &cluster, Membership::load().as_ref(), &mut self.names).await?;
        self.is_held = self.names.obstacle().is_some();
        Ok(member)
    }

    /// Logs an obstacle once, and shows it to the controller, which passes it on to `status` and `why`.
    async fn tell(&mut self, obstacle: &Obstacle) {
        let message = obstacle.to_string();
        if self.logged.as_ref() != Some(&message) {
            if obstacle.is_ordinary() {
                tracing::info!("{message}")
            } else {
                tracing::error!("{message}")
            }
            self.logged = Some(message.clone());
        }
        if !obstacle.is_ordinary() && self.published.as_ref() != Some(&message) {
            let sent = self.vm.gate.publish(self.vm.gate.vm_id(), &[(record::PROBLEM, sentence(&message))]).await;
            self.published = sent.ok().map(|()| message);
        }
    }

    async fn announce(&mut self, member: &Membership) {
        let hardware = serde_json::to_vec(&member.shape).expect("a shape has no map");
        let attributes = [
            (record::NODE_NAME, sentence(member.node.as_str())),
            (record::HARDWARE, Value::base64url(&hardware)),
            (record::PROBLEM, sentence("")),
            (record::READY, sentence("YES")),
        ];
        match self.vm.gate.publish(self.vm.gate.vm_id(), &attributes).await {
            Ok(()) => self.published = Some(String::new()),
            Err(error) => tracing::warn!("{error}; this node takes jobs all the same"),
        }
    }

    /// Returns when the node needs more than a restart of its daemons.
    async fn watch(&mut self, member: &Membership) -> String {
        if let (None, count @ 1..) = (&self.gpus, member.shape.gpu_count(None)) {
            self.gpus = Some(GpuWatch::start(count));
        }
        let mut fault = None;
        loop {
            match self.names.obstacle().filter(|_| self.is_held) {
                Some(obstacle) => self.tell(&obstacle).await,
                None if self.published.as_deref() != Some("") => self.announce(member).await,
                None => {}
            }
            let next_check = Instant::now() + jittered(self.interval(Duration::from_secs(5)));
            while Instant::now() < next_check && member.slurmd().is_running() && self.gpu_fault() == fault {
                process::report_alive(&format!("in the cluster as {}", member.node));
                if self.is_held && self.names.obstacle().is_none() {
                    break;
                }
                sleep(TICK).await;
                if let Err(error) = munge::keep_running().await {
                    return error.to_string();
                }
            }
            let earlier = std::mem::replace(&mut fault, self.gpu_fault());
            if let Some(new) = fault.as_ref().filter(|_| fault != earlier) {
                tracing::error!("{new}; see what nvidia-smi says");
            }
            if let Err(trouble) = self.check(member, fault.as_ref()).await {
                return trouble;
            }
            if !member.slurmd().is_running() {
                sleep(TICK).await;
                if let Err(error) = restart_slurmd(member).await {
                    return error.to_string();
                }
            }
        }
    }

    /// Whether slurmctld answers, and has this VM's node.
    async fn check(&mut self, member: &Membership, fault: Option<&GpuFault>) -> Result<(), String> {
        munge::keep_running().await.map_err(|error| error.to_string())?;
        self.names.follow(member.controller, member.tag.vm, &member.node, member.awaits_names);
        let node =
            slurm().with_limit(Duration::from_secs(8)).node(&member.node).await.map_err(|error| error.to_string())?;
        match node.filter(|node| NodeTag::of(node).as_ref() == Some(&member.tag)) {
            None => Err(format!("Slurm has no record of this VM as {}", member.node)),
            Some(node) if is_releasable(&node) && node.state.down => Err(format!("{} had left", member.node)),
            Some(node) if node.is_abandoned() => Err(format!("{} was taken for dead", member.node)),
            Some(node) => match fault {
                Some(fault) => quarantine(&node, fault).await.map_err(|error| error.to_string()),
                None => self.open_or_hold(member, &node).await.map_err(|error| error.to_string()),
            },
        }
    }

    async fn open_or_hold(&mut self, member: &Membership, node: &Node) -> Result<(), Obstacle> {
        self.is_held = is_releasable(node) && self.names.obstacle().is_some();
        let strays = &mut self.strays;
        let mark = match Mark::of(node) {
            _ if self.is_held => return Ok(()),
            _ if is_releasable(node) && strays.are_gone(&node.name).await? => return release(member).await,
            Some(Mark::RollCall) if !strays.are_gone(&node.name).await? => {
                tracing::info!("taking no jobs until the steps that slurmctld has forgotten have ended");
                Mark::Clearing
            }
            // Only the controller knows whether the roll call is over.
            Some(Mark::Clearing) if strays.are_gone(&node.name).await? => Mark::RollCall,
            _ => return Ok(()),
        };
        Ok(slurm().change(&[&node.name], NodeChange::Drain { reason: mark.reason() }).await?)
    }
}

async fn restart_slurmd(member: &Membership) -> oneburst_appliance::Result<()> {
    let slurmd = member.slurmd();
    if slurmd.is_running() || membership::is_leaving() { Ok(()) } else { slurmd.start().await }
}

fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.75 + fastrand::f64() / 2.0)
}
