//! The worker's life: join, watch, and join again when something has changed.
//!
//! A worker that is in the cluster asks OneGate nothing. It turns to OneGate when Slurm does not know it. When Slurm
//! does not answer it asks both, since the controller may have a new address or key, and goes on with whichever
//! answers.

use std::time::Duration;

use oneburst_appliance::backoff::{Backoff, jittered};
use oneburst_appliance::{ContextSource, ThisVm, munge, process};
use oneburst_model::{Mark, record};
use oneburst_onegate::Value;
use oneburst_slurm::{Node, NodeChange};
use tokio::time::{Instant, sleep};

use crate::discover::{Cluster, discover};
use crate::folders::Folders;
use crate::ghosts::Ghosts;
use crate::hardware::{GpuFault, GpuWatch};
use crate::join::{is_releasable, join, release};
use crate::lost_prologs::LostPrologs;
use crate::membership::{self, Membership, slurm};
use crate::names::Names;
use crate::obstacle::Obstacle;
use crate::quarantine::quarantine;
use crate::strays::Strays;
use crate::{login, role, ssh_access, standby};

const TICK: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// One command that fails is no reason to ask OneGate.
const SLURM_HEAD_START: Duration = Duration::from_secs(1);
const REVISION_LIMIT: Duration = Duration::from_secs(3);

pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    anyhow::ensure!(
        !role::has_opted_out(&source.context()?),
        "the context has ONEBURST_ROLE=none, so this VM is no worker"
    );
    membership::forget_leaving();
    if let Some(seed) = source.context()?.get(oneburst_model::lasting::HOST_KEY_VARIABLE) {
        oneburst_services::login::install_host_key(seed).await?;
    }
    let mut agent = Agent::new(source.clone(), source.open()?);
    // A package upgrade waits for this notice, and must not wait for a controller that is down.
    process::report_alive("starting");
    // A node whose package has been upgraded does not join again.
    if Membership::load().is_some() {
        ssh_access::restrict()?;
    }
    let mut member = match Membership::load() {
        None => agent.enter_the_cluster(None).await,
        Some(member) => match agent.check(&member, None).await {
            Ok(()) => member,
            Err(trouble) => agent.enter_the_cluster(trouble.may_pass().then_some(member)).await,
        },
    };
    loop {
        agent.peers = member.peers;
        let trouble = agent.watch(&member).await;
        tracing::warn!("{trouble}; looking for the controller again");
        member = agent.enter_the_cluster(trouble.may_pass().then_some(member)).await;
    }
}

/// Why a worker that had joined cannot go on as it is.
#[derive(Debug, thiserror::Error)]
enum Trouble {
    /// A command failed, which says nothing of the node's record.
    #[error("{0}")]
    NoAnswer(String),
    #[error("{0}")]
    MustJoinAgain(String),
}

impl Trouble {
    fn no_answer(error: impl ToString) -> Self {
        Self::NoAnswer(error.to_string())
    }

    fn may_pass(&self) -> bool {
        matches!(self, Self::NoAnswer(_))
    }
}

/// What ended the wait of a worker that is out of the cluster.
enum Contact {
    Slurm(Box<Membership>),
    OneGate(Box<Cluster>),
}

struct Agent {
    source: ContextSource,
    vm: ThisVm,
    peers: usize,
    /// The obstacle that the log last named.
    logged: Option<String>,
    /// The problem that OneGate is known to show; empty for none.
    published: Option<String>,
    gpus: Option<GpuWatch>,
    strays: Strays,
    ghosts: Ghosts,
    lost_prologs: LostPrologs,
    names: Names,
    folders: Folders,
    /// Whether the node was last seen drained for want of names.
    is_held: bool,
}

impl Agent {
    fn new(source: ContextSource, vm: ThisVm) -> Self {
        Self {
            source,
            vm,
            peers: 0,
            logged: None,
            published: None,
            gpus: None,
            strays: Strays::default(),
            ghosts: Ghosts::default(),
            lost_prologs: LostPrologs::default(),
            names: Names::default(),
            folders: Folders::default(),
            is_held: false,
        }
    }

    /// Longer in a large cluster, so that all its workers together ask about ten times a second at most.
    fn interval(&self, base: Duration) -> Duration {
        (base + Duration::from_millis(100) * self.peers as u32).min(LONGEST_INTERVAL)
    }

    fn gpu_fault(&self) -> Option<GpuFault> {
        self.gpus.as_ref()?.fault()
    }

    /// Returns once this VM is a node. `unconfirmed` is a membership that holds again as soon as Slurm confirms it.
    async fn enter_the_cluster(&mut self, mut unconfirmed: Option<Membership>) -> Membership {
        let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_INTERVAL);
        loop {
            let cluster = match self.make_contact(unconfirmed.as_ref(), &mut backoff).await {
                Contact::Slurm(member) => {
                    self.logged = None;
                    return *member;
                }
                Contact::OneGate(cluster) => *cluster,
            };
            if cluster.pool.is_login {
                self.serve_logins(&cluster, &mut backoff).await;
                continue;
            }
            if cluster.is_parked {
                unconfirmed = None;
                self.stand_by().await;
                backoff = Backoff::new(FIRST_RETRY, LONGEST_INTERVAL);
                continue;
            }
            unconfirmed.take_if(|it| (it.controller, &it.revision) != (cluster.controller, &cluster.revision));
            self.peers = cluster.vms.len();
            match join(&self.vm, &cluster, Membership::load().as_ref(), &mut self.names).await {
                Ok(member) => {
                    tracing::info!("joined as {} with {}", member.node, member.shape.summary());
                    self.is_held = self.names.obstacle().is_some();
                    self.logged = None;
                    return member;
                }
                Err(obstacle) => self.wait_out(&obstacle, &mut backoff).await,
            }
        }
    }

    /// Returns when the VM has been woken.
    async fn stand_by(&mut self) {
        tracing::info!("this VM is being parked, and stays out of the cluster until it is woken");
        (self.names, self.published) = (Names::default(), None);
        while let Err(obstacle) = standby::stand_by(&self.vm).await {
            self.tell(&obstacle.met_by(&self.vm.gate)).await;
            sleep(FIRST_RETRY).await;
            self.follow_the_context();
        }
    }

    /// A controller that has moved puts its new address there.
    fn follow_the_context(&mut self) {
        if self.vm.gate.is_channel() && self.source.context().is_ok_and(|context| context != self.vm.context) {
            self.source.open().into_iter().for_each(|vm| self.vm = vm);
        }
    }

    /// Returns when the controller is to be looked for again.
    async fn serve_logins(&mut self, cluster: &Cluster, backoff: &mut Backoff) {
        if let Err(obstacle) = login::set_up(&self.vm, cluster, &mut self.names).await {
            self.wait_out(&obstacle, backoff).await;
            // People can work without the software, and `status` should work for them.
            login::follow(cluster, 5).await.ok();
            return;
        }
        self.logged = None;
        let attributes = [(record::PROBLEM, Value::sentence("")), (record::READY, Value::sentence("YES"))];
        self.published = self.vm.gate.publish(self.vm.gate.vm_id(), &attributes).await.ok().map(|()| String::new());
        if let Err(obstacle) = login::follow(cluster, if self.published.is_some() { usize::MAX } else { 10 }).await {
            tracing::warn!("{obstacle}; looking for the controller again");
        }
    }

    async fn make_contact(&mut self, unconfirmed: Option<&Membership>, backoff: &mut Backoff) -> Contact {
        let Some(member) = unconfirmed else { return self.ask_onegate(backoff).await };
        let pause = self.interval(TICK);
        let slurm_confirms = async {
            while own_node(member).await.is_err() {
                sleep(jittered(pause)).await;
            }
            Contact::Slurm(member.clone().into())
        };
        let onegate_answers = async {
            sleep(SLURM_HEAD_START).await;
            self.ask_onegate(backoff).await
        };
        tokio::select! { contact = slurm_confirms => contact, contact = onegate_answers => contact }
    }

    /// Changes nothing that a later join would not mend, so it can be given up at any point.
    async fn ask_onegate(&mut self, backoff: &mut Backoff) -> Contact {
        loop {
            self.follow_the_context();
            process::report_alive(self.logged.as_deref().unwrap_or("joining"));
            if membership::is_leaving() {
                sleep(TICK).await;
                continue;
            }
            // Such a VM cannot join anew, but it can go on serving the jobs that it has.
            if let Some((fault, member)) = self.gpu_fault().zip(Membership::load())
                && !self.is_outdated(&member).await
                && self.check(&member, Some(&fault)).await.is_ok()
            {
                return Contact::Slurm(member.into());
            }
            match discover(&self.vm).await {
                Ok(cluster) => return Contact::OneGate(Box::new(cluster)),
                Err(obstacle) => self.wait_out(&obstacle, backoff).await,
            }
        }
    }

    async fn wait_out(&mut self, obstacle: &Obstacle, backoff: &mut Backoff) {
        self.tell(obstacle).await;
        sleep(backoff.next_pause().min(jittered(self.interval(Duration::from_secs(3))))).await;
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
        // A controller forgets what its channel was told when it starts again.
        if !obstacle.is_ordinary() && (self.published.as_ref() != Some(&message) || self.vm.gate.is_channel()) {
            let sent =
                self.vm.gate.publish(self.vm.gate.vm_id(), &[(record::PROBLEM, Value::sentence(&message))]).await;
            self.published = sent.ok().map(|()| message);
        }
    }

    async fn announce(&mut self, member: &Membership) {
        let hardware = serde_json::to_vec(&member.shape).expect("a shape has no map");
        let attributes = [
            (record::NODE_NAME, Value::sentence(member.node.as_str())),
            (record::HARDWARE, Value::base64url(&hardware)),
            (record::PROBLEM, Value::sentence("")),
            (record::READY, Value::sentence("YES")),
        ];
        match self.vm.gate.publish(self.vm.gate.vm_id(), &attributes).await {
            Ok(()) => self.published = Some(String::new()),
            Err(error) => {
                tracing::warn!("{}; this node takes jobs all the same", Obstacle::from(error).met_by(&self.vm.gate))
            }
        }
    }

    /// Returns when the node needs more than a restart of its daemons.
    async fn watch(&mut self, member: &Membership) -> Trouble {
        if let (None, count @ 1..) = (&self.gpus, member.shape.gpu_count(None)) {
            self.gpus = Some(GpuWatch::start(member.whole_gpus.unwrap_or(count)));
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
                if let Err(error) = self.attend_to_daemons(member).await {
                    return Trouble::MustJoinAgain(error.to_string());
                }
            }
            let earlier = std::mem::replace(&mut fault, self.gpu_fault());
            if let Some(new) = fault.as_ref().filter(|_| fault != earlier) {
                tracing::error!("{new}; see what nvidia-smi says");
            }
            if self.is_outdated(member).await {
                return Trouble::MustJoinAgain("the site's configuration or key has changed".to_owned());
            }
            if let Err(trouble) = self.check(member, fault.as_ref()).await {
                return trouble;
            }
            if !member.slurmd().is_running() {
                sleep(TICK).await;
                if let Err(error) = restart_slurmd(member).await {
                    return Trouble::MustJoinAgain(error.to_string());
                }
            }
        }
    }

    /// A site's own slurmctld sends this VM no files, so the channel is asked. While that is down, nothing has changed.
    async fn is_outdated(&self, member: &Membership) -> bool {
        let Some(known) = &member.revision else { return false };
        let own = self.vm.gate.with_patience(REVISION_LIMIT, 0).vm(self.vm.gate.vm_id()).await;
        own.is_ok_and(|own| own.attribute(record::REVISION).is_some_and(|latest| latest != known))
    }

    /// A slurmd that is stopped here is started again at once, and its jobs run on.
    async fn attend_to_daemons(&mut self, member: &Membership) -> oneburst_appliance::Result<()> {
        munge::keep_running().await?;
        if self.folders.follow(&member.node)? { member.slurmd().stop().await } else { Ok(()) }
    }

    /// Sees that slurmctld has this VM's node, and opens or drains that as need be.
    async fn check(&mut self, member: &Membership, fault: Option<&GpuFault>) -> Result<(), Trouble> {
        munge::keep_running().await.map_err(|error| Trouble::MustJoinAgain(error.to_string()))?;
        self.names.follow(member.controller, member.feed_port, member.tag.vm, &member.node, member.awaits_names);
        let node = own_node(member).await?;
        if self.ghosts.call_for_a_registration(&node).await.map_err(Trouble::no_answer)? {
            tracing::info!("Slurm takes a job for running that is not here, so slurmd starts again to tell it");
            member.slurmd().stop().await.map_err(Trouble::no_answer)?;
        }
        self.lost_prologs.free_jobs(&node).await.map_err(Trouble::no_answer)?;
        match fault {
            Some(fault) => quarantine(&node, fault).await.map_err(Trouble::no_answer),
            None => self.open_or_hold(member, &node).await.map_err(Trouble::no_answer),
        }
    }

    async fn open_or_hold(&mut self, member: &Membership, node: &Node) -> Result<(), Obstacle> {
        self.is_held = is_releasable(node) && self.names.obstacle().is_some();
        let strays = &mut self.strays;
        let mark = match node.mark() {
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

/// This VM's record in Slurm, if that is fit to go on with.
async fn own_node(member: &Membership) -> Result<Node, Trouble> {
    let name = &member.node;
    let node = slurm().with_limit(Duration::from_secs(8)).node(name).await.map_err(Trouble::no_answer)?;
    let cause = match node.filter(|node| node.tag().as_ref() == Some(&member.tag)) {
        None => format!("Slurm has no record of this VM as {name}"),
        Some(node) if is_releasable(&node) && node.state.down => format!("{name} had left"),
        Some(node) if node.is_abandoned() => format!("{name} was taken for dead"),
        Some(node) => return Ok(node),
    };
    Err(Trouble::MustJoinAgain(cause))
}

async fn restart_slurmd(member: &Membership) -> oneburst_appliance::Result<()> {
    let slurmd = member.slurmd();
    if slurmd.is_running() || membership::is_leaving() { Ok(()) } else { slurmd.start().await }
}
