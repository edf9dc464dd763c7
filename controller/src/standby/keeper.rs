//! The daemon that keeps this controller's side of the mirror. It takes the steps that [`election`](super::election)
//! chooses, and renews the lease beside them, so that no slow step can cost the lease.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::Context as _;
use oneburst_appliance::ContextSource;
use oneburst_appliance::daemon::MIRROR_KEEPER;
use oneburst_appliance::files::{self as any_files, PRIVATE};
use oneburst_appliance::guest::system;
use oneburst_appliance::store::Store;
use oneburst_model::VmId;
use oneburst_model::encoding::decode;
use oneburst_model::standby::{Epoch, LEASE, LONGEST_DETECTION, PRIMARY_VARIABLE};
use oneburst_opennebula::Error as CloudError;
use oneburst_opennebula::direct::{Deployment, TOKENS_VARIABLE, Tokens, Witness};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep};

use super::drbd::{self, Link, Reading};
use super::election::{Duty, Situation, Step};
use super::files::{self, KeeperStatus, Orders, uptime};
use super::watchdog::{self, Watchdog};
use super::{Peer, own_id};

const INTERVAL: Duration = Duration::from_secs(1);
/// An older reading of the mirror renews no lease.
const OLDEST_READING: Duration = Duration::from_secs(1);
/// How long after it has lost its link a standby claims. By then the primary has noticed, and its lease has ended.
const STANDBY_WAIT: Duration = LONGEST_DETECTION.saturating_add(OLDEST_READING).saturating_add(LEASE);
/// How long a primary that has rebooted leaves the next epoch to its standby.
const REBOOT_WAIT: Duration = Duration::from_secs(30);
/// A primary that has lost its standby has the rest of its lease for three calls.
const CALL_LIMIT: Duration = Duration::from_secs(4);
/// With LDAP each try of a refused token is a failed bind, and some lock the account.
const REFUSAL_PAUSE: Duration = Duration::from_secs(600);

/// What outlasts a reboot.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Memory {
    duty: Duty,
    /// The standby that the primary has connected to.
    standby: Option<(VmId, Peer)>,
    given_up: Option<VmId>,
}

impl Memory {
    fn store() -> Store<Self> {
        Store::new(files::in_folder("duty.json"), 1, PRIVATE)
    }
}

struct Keeper<'a> {
    me: VmId,
    source: &'a ContextSource,
    /// `None` unless this VM was made as a standby.
    primary: Option<Peer>,
    memory: RefCell<Memory>,
    epoch: Cell<Option<Epoch>>,
    unlinked_since: Cell<Option<Instant>>,
    watchdog: RefCell<Watchdog>,
    /// By [`uptime`]. An earlier keeper's lease counts as ended.
    lease_ends: Cell<Duration>,
    /// The account's id for each token that oned has taken, or else when it was refused.
    logins: RefCell<HashMap<String, Result<u32, Instant>>>,
    trouble: RefCell<Option<String>>,
}

/// Returns only if the mirror cannot be set up.
pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    nix::sys::prctl::set_name(&std::ffi::CString::new(MIRROR_KEEPER)?)?;
    let lock = any_files::append(system::in_run("mirror.lock"), PRIVATE)?;
    lock.try_lock().context("another keeper of the mirror runs on this VM")?;
    let keeper = Keeper::start(source).await.inspect_err(|error| tracing::error!("{error:#}"))?;
    tokio::select! { never = keeper.renew_lease() => match never {}, never = keeper.take_steps() => match never {} }
}

impl<'a> Keeper<'a> {
    async fn start(source: &'a ContextSource) -> anyhow::Result<Self> {
        let context = source.context()?;
        let me = own_id(&context).context("this VM's context asks for no mirror")?;
        let primary =
            context.get(PRIMARY_VARIABLE).map(|text| decode(text).context("its primary's address is garbled"));
        let primary: Option<Peer> = primary.transpose()?;
        files::make_folder()?;
        // A damaged file is no reason to guess: this VM may be a former primary.
        let remembered = Memory::store().load()?;
        watchdog::load().await?;
        drbd::attach(remembered.as_ref().is_some_and(|memory| memory.duty != Duty::Alone)).await?;
        let duty = if primary.is_some() { Duty::Standby } else { Duty::Alone };
        let memory = remembered.unwrap_or(Memory { duty, standby: None, given_up: None });
        Memory::store().save(&memory)?;
        Ok(Self {
            me,
            source,
            primary,
            memory: memory.into(),
            epoch: Cell::default(),
            unlinked_since: Cell::default(),
            watchdog: RefCell::default(),
            lease_ends: Cell::default(),
            logins: RefCell::default(),
            trouble: RefCell::default(),
        })
    }

    async fn renew_lease(&self) -> Infallible {
        loop {
            sleep(INTERVAL).await;
            if matches!(self.memory.borrow().duty, Duty::Paired { .. }) {
                let read_at = Instant::now();
                let Ok(reading) = drbd::read().await else { continue };
                if self.situation(&reading, None).may_renew_lease()
                    && let Err(error) = self.renew(read_at)
                {
                    tracing::warn!("cannot renew the lease: {error:#}");
                }
                self.publish(&reading);
            }
        }
    }

    /// `read_at` is when the reading was begun which has shown the two sides in step.
    fn renew(&self, read_at: Instant) -> anyhow::Result<()> {
        anyhow::ensure!(read_at.elapsed() < OLDEST_READING, "this VM is too slow to read the mirror's state");
        self.watchdog.borrow_mut().renew()?;
        self.lease_ends.set(uptime() + LEASE);
        Ok(())
    }

    async fn take_steps(&self) -> Infallible {
        let mut last_step = Step::Wait;
        loop {
            let outcome = self.take_a_step(last_step).await;
            let trouble = outcome.as_ref().err().map(|error| format!("{error:#}"));
            if let Some(new) = trouble.as_ref().filter(|_| *self.trouble.borrow() != trouble) {
                tracing::warn!("{new}");
            }
            self.trouble.replace(trouble);
            let step = outcome.unwrap_or(Step::Wait);
            if step == Step::Wait || step == last_step {
                sleep(INTERVAL).await;
            }
            last_step = step;
        }
    }

    async fn take_a_step(&self, last_step: Step) -> anyhow::Result<Step> {
        let orders = Orders::store().load_or_set_aside()?;
        let read_at = Instant::now();
        let reading = drbd::read().await?;
        let is_unlinked = reading.mirror.link == Link::None;
        self.unlinked_since.set(is_unlinked.then(|| self.unlinked_since.get().unwrap_or_else(Instant::now)));
        self.publish(&reading);
        let step = self.situation(&reading, orders.as_ref()).next_step();
        if ![Step::Wait, Step::ReadEpoch, last_step].contains(&step) {
            tracing::info!("the mirror is {:?}, so: {step:?}", reading.mirror);
        }
        match step {
            Step::Wait => {}
            Step::ReadEpoch => self.ask_the_witness(None, orders).await?,
            Step::Claim(epoch) => {
                if epoch.standby.is_none() {
                    // The claim may arrive later, so the link's return must not undo it.
                    self.remember(|memory| memory.give_up_standby())?;
                }
                self.ask_the_witness(Some(epoch), orders).await?;
            }
            Step::ConnectToPrimary => connect(self.primary.as_ref().context("it has no primary")?).await?,
            Step::ConnectToStandby(_) => {
                let (vm, peer) = orders.and_then(|orders| orders.standby).context("it has no standby")?;
                self.remember(|memory| memory.standby = Some((vm, peer.clone())))?;
                self.epoch.take();
                connect(&peer).await?;
            }
            Step::Disconnect => disconnect(self.primary.as_ref().context("it has no primary")?).await?,
            Step::Pair(duty) => {
                self.renew(read_at)?;
                self.remember(|memory| memory.duty = duty)?;
            }
            Step::GoOnAlone => self.go_on_alone(&reading).await?,
            Step::Promote => drbd::promote().await?,
            Step::Reset => system::reset().await?,
        }
        Ok(step)
    }

    fn situation(&self, reading: &Reading, orders: Option<&Orders>) -> Situation {
        let memory = self.memory.borrow();
        let wanted = orders.and_then(|orders| Some(orders.standby.as_ref()?.0));
        let wait = if memory.duty == Duty::Standby { STANDBY_WAIT } else { REBOOT_WAIT };
        Situation {
            me: self.me,
            duty: memory.duty,
            mirror: reading.mirror,
            peer: memory.standby.as_ref().map(|(vm, _)| *vm),
            wanted: wanted.filter(|vm| Some(*vm) > memory.given_up),
            has_waited: self.unlinked_since.get().is_some_and(|since| since.elapsed() > wait),
            epoch: self.epoch.get(),
        }
    }

    /// Each part is safe to repeat, and the standby is forgotten last, so a failure has this step taken again.
    async fn go_on_alone(&self, reading: &Reading) -> anyhow::Result<()> {
        let standby = self.memory.borrow().standby.clone();
        self.remember(|memory| {
            memory.duty = Duty::Alone;
            memory.give_up_standby();
        })?;
        if let Some((_, peer)) = standby {
            self.watchdog.borrow_mut().stop()?;
            // A link that is gone already cannot be disconnected, and the next reading tells of one that is not.
            disconnect(&peer).await.ok();
        }
        if reading.mirror.is_primary {
            drbd::thaw().await?;
        }
        anyhow::ensure!(drbd::read().await?.mirror.link == Link::None, "the mirror does not let its peer go");
        self.remember(|memory| memory.standby = None)
    }

    fn remember(&self, change: impl FnOnce(&mut Memory)) -> anyhow::Result<()> {
        let mut changed = self.memory.borrow().clone();
        change(&mut changed);
        Memory::store().save(&changed)?;
        self.memory.replace(changed);
        Ok(())
    }

    /// Notes the current epoch, after making a `claim` if there is one. It tries the agent's token, and then the
    /// context's, which a standby has and `oneburst deploy` can replace.
    async fn ask_the_witness(&self, claim: Option<Epoch>, orders: Option<Orders>) -> anyhow::Result<()> {
        let context = self.source.context()?;
        let deployment: Deployment =
            context.get(Deployment::VARIABLE).and_then(decode).context("the context names no cloud")?;
        let mut tokens: Tokens = context.get(TOKENS_VARIABLE).and_then(decode).unwrap_or_default();
        let given = deployment.clouds.get(&deployment.home).cloned().zip(tokens.remove(&deployment.home));
        for (access, token) in orders.map(|orders| (orders.access, orders.token)).into_iter().chain(given) {
            let known = self.logins.borrow().get(&token).copied();
            if known.is_some_and(|login| login.is_err_and(|refused_at| refused_at.elapsed() < REFUSAL_PAUSE)) {
                continue;
            }
            let ask = async {
                let cloud = access.log_in(&token)?.with_limit(CALL_LIMIT);
                let user = if let Some(Ok(user)) = known { user } else { cloud.user().await?.id };
                self.logins.borrow_mut().insert(token.clone(), Ok(user));
                let witness = Witness { cloud: &cloud, user, cluster: &deployment.name };
                if let Some(claim) = claim { witness.claim(claim).await } else { witness.current().await }
            };
            match ask.await {
                Ok(epoch) => {
                    self.epoch.set(Some(epoch));
                    return Ok(());
                }
                Err(CloudError::Unauthenticated(_)) => _ = self.logins.borrow_mut().insert(token, Err(Instant::now())),
                Err(error) => anyhow::bail!("cannot ask which controller is the primary: {}", error.in_brief()),
            }
        }
        anyhow::bail!("oned takes no token of this VM's; unless another is the primary now, run `oneburst deploy`")
    }

    fn publish(&self, reading: &Reading) {
        let memory = self.memory.borrow();
        let waiting = match (memory.duty, self.epoch.get()) {
            (_, Some(epoch)) if epoch.primary > self.me => format!("VM {} has taken over from this one", epoch.primary),
            (Duty::Standby, _) => "this VM is the standby; `oneburst deploy` names the primary".to_owned(),
            _ => "this VM waits to hear whether it is still the primary".to_owned(),
        };
        let status = KeeperStatus {
            is_primary: reading.mirror.is_primary,
            waiting,
            peer: memory.standby.as_ref().map(|(vm, _)| *vm),
            given_up: memory.given_up,
            link: reading.mirror.link,
            percent: reading.percent,
            lease_ends: matches!(memory.duty, Duty::Paired { .. }).then(|| self.lease_ends.get()),
            trouble: self.trouble.borrow().clone(),
        };
        if let Err(error) = status.save() {
            tracing::warn!("{error}");
        }
    }
}

impl Memory {
    fn give_up_standby(&mut self) {
        self.given_up = self.given_up.max(self.standby.as_ref().map(|(vm, _)| *vm));
    }
}

async fn connect(peer: &Peer) -> anyhow::Result<()> {
    let own = peer.own_address()?;
    peer.guard(own).await?;
    Ok(drbd::connect(own, peer.address).await?)
}

async fn disconnect(peer: &Peer) -> anyhow::Result<()> {
    Ok(drbd::disconnect(peer.own_address()?, peer.address).await?)
}
