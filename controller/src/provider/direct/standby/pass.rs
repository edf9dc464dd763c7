//! One look at the cluster's controllers, and the steps that follow from it. Each is safe to take again.

use std::collections::BTreeMap;
use std::time::Duration;

use oneburst_model::cloud::Placement;
use oneburst_model::encoding::decode;
use oneburst_model::standby::{Epoch, PRIMARY_VARIABLE, SUCCESSOR_VARIABLE, Standby};
use oneburst_model::{VmId, VmState, printable};
use oneburst_onegate::Context;
use oneburst_opennebula::direct::data_disks::{DataDisks, TARGETS};
use oneburst_opennebula::direct::{Deployment, Member, Witness};
use oneburst_opennebula::{Account, Error, Phase, VmDisks, VmRecord};
use tokio::time::Instant;

use super::StandbyView;
use crate::provider::direct::Login;
use crate::provider::direct::state::State;
use crate::provider::placement;
use crate::standby::files::{KeeperStatus, Orders};
use crate::standby::{Link, Peer};

/// How long a standby's VM may run with no link to the primary, before it is replaced.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(600);
/// The pause after a standby that has never been in step. It doubles up to the longest.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(1800);
/// How often a former controller is terminated again. One on a lost host goes when that returns.
const TERMINATE_INTERVAL: Duration = Duration::from_secs(20);

/// What one pass leaves to the next.
#[derive(Default)]
pub struct History {
    /// The latest standby that has been found unfit.
    pub(super) rejected: Option<VmId>,
    /// The standby's VM, and since when it has run with no link.
    unlinked: Option<(VmId, Instant)>,
    /// The standby that is being filled, and has never been in step.
    filling: Option<VmId>,
    /// After a standby that has failed: why, when, and the pause before the next.
    failure: Option<(String, Instant, Duration)>,
    /// When each former controller was first and last terminated.
    terminated: BTreeMap<VmId, (Instant, Instant)>,
    /// The epoch for which the disks have their names, and no spare one or earlier claim is left.
    tidied_for: Option<Epoch>,
}

impl History {
    fn note_failure(&mut self, standby: VmId, failure: &str) {
        tracing::warn!("the standby, VM {standby}, is replaced: {failure}");
        let pause = self.failure.as_ref().map_or(FIRST_PAUSE, |(_, _, last)| LONGEST_PAUSE.min(2 * *last));
        self.failure = Some((format!("the last one, VM {standby}, has failed: {failure}"), Instant::now(), pause));
    }

    pub fn is_tidy(&self) -> bool {
        self.tidied_for.is_some()
    }
}

/// Whether the same call may well succeed in a moment, so that it is no news.
pub fn is_passing(error: &Error) -> bool {
    match error {
        Error::Refused { reason, .. } => reason.contains("state"),
        _ => matches!(error, Error::Unreachable { .. } | Error::Garbled { .. } | Error::Unauthenticated(_)),
    }
}

pub struct Pass<'a> {
    pub state: &'a State,
    pub login: &'a Login,
    pub context: &'a Context,
    pub me: VmId,
    /// Of the latest listing, oldest first.
    pub controllers: Vec<Member>,
    /// It was read before the epoch is.
    pub keeper: KeeperStatus,
    pub account: Account,
    pub history: &'a mut History,
}

impl Pass<'_> {
    pub async fn run(mut self) -> Result<StandbyView, Error> {
        let cluster = self.state.settings.borrow().deployment.name.clone();
        let (cloud, user) = (&self.login.client, self.login.user);
        let (witness, disks) =
            (Witness { cloud, user, cluster: &cluster }, DataDisks { cloud, user, cluster: &cluster });
        let epoch = witness.current().await?;
        let ids: Vec<_> = self.controllers.iter().map(|member| member.vm.id).collect();
        let records = cloud.vm_records(&ids).await?;
        let own = records.iter().find(|record| record.vm.id == self.me && record.vm.state != VmState::Done);
        let Some(own) = own.filter(|_| epoch.primary <= self.me) else {
            return Ok(only(Standby::Missing { cause: "another VM has taken over from this one".to_owned() }));
        };

        let deployment = self.deployment_for_a_standby(epoch);
        let candidate = deployment.as_ref().and_then(|deployment| self.candidate(&records, own, deployment));
        let link = candidate.and_then(link_to);
        self.order(candidate.map(|record| record.vm.id).zip(link.clone()));
        let leftovers = self.end_former_controllers(&records, candidate, epoch).await;
        let tidying = self.tidy(witness, disks, epoch, deployment.is_some() && candidate.is_none()).await;
        let listed = records.iter().find(|record| Some(record.vm.id) == epoch.standby);
        self.revoke_spent_tokens(&candidate.into_iter().chain(listed).collect::<Vec<_>>()).await?;

        let is_parting = epoch.standby.is_some() && epoch.primary == self.me || self.keeper.peer.is_some();
        let standby = match (candidate, &deployment) {
            (Some(record), Some(deployment)) => {
                self.pass_context_on(record, deployment).await?;
                Some(self.state_of(record, epoch))
            }
            _ if is_parting => Some(starting("the last one is being given up")),
            (_, Some(deployment)) => Some(self.make_if_due(disks, own, deployment).await?),
            (_, None) => None,
        };
        tidying?;
        Ok(StandbyView { standby, address: link.map(|peer| peer.address), leftovers })
    }

    fn order(&self, standby: Option<(VmId, Peer)>) {
        let orders = Orders { access: self.login.access.clone(), token: self.login.secret.clone(), standby };
        if let Err(error) = Orders::store().save(&orders) {
            tracing::warn!("{error}");
        }
    }

    /// What the standby is to be made from. `None` if there is to be none now.
    fn deployment_for_a_standby(&self, epoch: Epoch) -> Option<Deployment> {
        let settings = self.state.settings.borrow();
        let is_on_trial = settings.deployment.upgrade.as_ref().is_some_and(|upgrade| !upgrade.is_committed);
        let is_wanted = settings.config.controller.standby && !is_on_trial && !epoch.is_closed_for(self.me);
        let successor = self.context.get(SUCCESSOR_VARIABLE).and_then(decode);
        is_wanted.then(|| successor.unwrap_or_else(|| settings.deployment.clone()))
    }

    /// The newest standby, unless it has been given up or is unfit.
    fn candidate<'r>(&mut self, records: &'r [VmRecord], own: &VmRecord, wanted: &Deployment) -> Option<&'r VmRecord> {
        if let Some(id) = self.history.filling.take_if(|id| Some(*id) <= self.keeper.given_up) {
            // One that this has rejected itself was given up for that.
            if Some(id) > self.history.rejected {
                self.history.note_failure(id, "its link broke before it had all of the data");
            }
        }
        let spent = [Some(self.me), self.keeper.given_up, self.history.rejected].into_iter().max().flatten();
        let standbys = records.iter().filter(|record| record.context_variable(PRIMARY_VARIABLE).is_some());
        let newest = standbys.filter(|record| Some(record.vm.id) > spent).max_by_key(|record| record.vm.id)?;
        let id = newest.vm.id;
        let is_linked = self.keeper.peer == Some(id) && matches!(self.keeper.link, Link::Behind | Link::InStep);
        if is_linked && self.keeper.link == Link::InStep {
            (self.history.failure, self.history.filling) = (None, None);
        } else if is_linked {
            self.history.filling = Some(id);
        }
        let since = self.history.unlinked.filter(|(vm, _)| *vm == id).map_or_else(Instant::now, |(_, since)| since);
        self.history.unlinked = (!is_linked && newest.vm.state == VmState::Running).then_some((id, since));

        if let Some(failure) = failure_of(newest, since.elapsed()).filter(|_| !is_linked) {
            self.history.note_failure(id, &failure);
        } else if let Some(misfit) = misfit(newest, own, wanted) {
            tracing::info!("the standby, VM {id}, is replaced: {misfit}");
        } else {
            return Some(newest);
        }
        self.history.rejected = Some(id);
        None
    }

    fn state_of(&self, standby: &VmRecord, epoch: Epoch) -> Standby {
        let vm = standby.vm.id;
        let trouble = standby.vm.trouble.as_deref();
        match (self.keeper.link, &self.keeper.trouble) {
            _ if standby.vm.state == VmState::Pending && placement(trouble) != Placement::Queued => {
                let reason = printable(trouble.unwrap_or_default());
                let cause = format!(
                    "the cloud has no other host for VM {vm} ({reason}), and on the controller's own host a standby \
                     protects nothing"
                );
                Standby::Missing { cause }
            }
            (Link::InStep, _) if epoch.standby == Some(vm) => Standby::Ready { vm },
            (_, Some(trouble)) => Standby::Starting { step: trouble.clone() },
            (Link::Behind | Link::InStep, _) if self.keeper.peer == Some(vm) => {
                Standby::Filling { vm, percent: self.keeper.percent }
            }
            _ => starting(&format!("VM {vm} is booting")),
        }
    }

    async fn make_if_due(
        &mut self,
        disks: DataDisks<'_>,
        own: &VmRecord,
        wanted: &Deployment,
    ) -> Result<Standby, Error> {
        match &self.history.failure {
            Some((cause, at, pause)) if at.elapsed() < *pause => Ok(Standby::Missing { cause: cause.clone() }),
            // Workers come first: after a takeover they are waiting.
            _ if self.state.address.get().is_none() => Ok(starting("the controller is starting")),
            _ => {
                self.history.tidied_for = None;
                self.make(disks, own, wanted).await
            }
        }
    }

    /// Returns a sentence for each that has not gone.
    async fn end_former_controllers(
        &mut self,
        records: &[VmRecord],
        candidate: Option<&VmRecord>,
        epoch: Epoch,
    ) -> Vec<String> {
        let spared = [Some(self.me), candidate.map(|record| record.vm.id), self.keeper.peer, epoch.standby];
        let is_former = |record: &&VmRecord| {
            (record.vm.id < self.me || record.context_variable(PRIMARY_VARIABLE).is_some())
                && !spared.contains(&Some(record.vm.id))
                && !matches!(record.disks().phase, Phase::Done | Phase::Copying)
        };
        let mut left = Vec::new();
        self.history.terminated.retain(|vm, _| records.iter().any(|record| record.vm.id == *vm));
        for id in records.iter().filter(is_former).map(|record| record.vm.id) {
            let earlier = self.history.terminated.get(&id).copied();
            let first = earlier.map_or_else(Instant::now, |(first, _)| first);
            if earlier.is_none_or(|(_, last)| last.elapsed() > TERMINATE_INTERVAL) {
                self.history.terminated.insert(id, (first, Instant::now()));
                if let Err(error) = self.login.client.terminate_hard(id).await {
                    tracing::debug!("{}", error.in_brief());
                }
            }
            left.extend((first.elapsed() > TERMINATE_INTERVAL).then(|| {
                format!(
                    "VM {id}, a former controller, can do no harm, but oned cannot end it, and it counts against the \
                     quotas. Unless its host returns, the cloud's administrator must run `onevm recover --delete {id}`"
                )
            }));
        }
        left
    }

    /// Names the primary's disks, and deletes the spare ones that no VM has or is about to get, and the earlier claims.
    async fn tidy(
        &mut self,
        witness: Witness<'_>,
        disks: DataDisks<'_>,
        epoch: Epoch,
        is_making: bool,
    ) -> Result<(), Error> {
        let has_former_controllers = self.controllers.len() > 1 + usize::from(epoch.standby.is_some());
        if self.history.tidied_for == Some(epoch) && !has_former_controllers {
            return Ok(());
        }
        self.history.tidied_for = None;
        let mut is_tidy = !has_former_controllers;
        let coming = self.names_for_new_disks(disks);
        for image in disks.follow(epoch).await? {
            if image.holder.is_none() && !(is_making && coming.contains(&image.name)) {
                is_tidy = false;
                // It is refused while oned is making or deleting it, and is then tried at the next pass.
                disks.cloud.delete_image(image.id, image.state).await.ok();
            }
        }
        witness.forget_earlier().await?;
        self.history.tidied_for = is_tidy.then_some(epoch);
        Ok(())
    }
}

fn only(standby: Standby) -> StandbyView {
    StandbyView { standby: Some(standby), ..StandbyView::default() }
}

pub fn starting(step: &str) -> Standby {
    Standby::Starting { step: step.to_owned() }
}

fn link_to(standby: &VmRecord) -> Option<Peer> {
    let its_own: Peer = decode(standby.context_variable(PRIMARY_VARIABLE)?)?;
    Some(its_own.reversed(standby.last_address()?))
}

/// Why a standby that has had no link for that long will get none.
fn failure_of(standby: &VmRecord, unlinked_for: Duration) -> Option<String> {
    let disks = standby.disks();
    if matches!(disks.phase, Phase::NeverBooted | Phase::Failed | Phase::Lost | Phase::Off | Phase::Done) {
        Some(disks.error.as_deref().map_or_else(|| format!("it is {}", standby.vm.state), printable))
    } else {
        let words = "it has not reached the controller; the network must carry IPsec (ESP) between the two";
        (unlinked_for > CONNECT_TIMEOUT).then(|| words.to_owned())
    }
}

/// Why a standby that works is not the one that is wanted.
fn misfit(standby: &VmRecord, own: &VmRecord, wanted: &Deployment) -> Option<&'static str> {
    let (its, ours) = (standby.disks(), own.disks());
    let image = wanted.controller.as_ref().and_then(|controller| controller.image).or(own.image());
    let size = |vm: &VmDisks, target| vm.with_target(target).map(|disk| disk.size_mib);
    if standby.image() != image {
        Some("it has another image")
    } else if TARGETS.iter().any(|target| size(&its, target) < size(&ours, target)) {
        Some("the controller's disks have grown")
    } else {
        (its.host_id.is_some() && its.host_id == ours.host_id).then_some("it is on the controller's host")
    }
}
