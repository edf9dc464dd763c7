//! What the commands do about a controller's standby. The primary makes it, and only the witness says which is which.

use std::time::Duration;

use oneburst_model::encoding::{decode, encode};
use oneburst_model::rollout::CHANGE_VARIABLE;
use oneburst_model::standby::{ANSWER, Epoch, OWN_ID_VARIABLE, SUCCESSOR_VARIABLE, Standby, StandbyAnswer};
use oneburst_model::{VmId, printable};
use oneburst_opennebula::direct::names::random_text;
use oneburst_opennebula::direct::{Deployment, TOKENS_VARIABLE};
use oneburst_opennebula::{Error as CloudError, Phase, VmRecord};
use serde_json::json;

use super::{Cluster, controller};
use crate::commands::change::set_context;
use crate::commands::disks::Ending;
use crate::commands::progress::Progress;
use crate::commands::verdict::rollout_of;
use crate::{Console, Error};

/// By then a primary whose agent runs has given its standby up, and a standby whose primary is dead has taken over.
const TIME_TO_PART: Duration = Duration::from_secs(45);

/// `None` unless the controller has said how its standby stands since its context last changed.
fn answer_of(controller: &VmRecord) -> Option<Option<Standby>> {
    let answer: StandbyAnswer = decode(controller.attribute(ANSWER)?)?;
    (answer.change == controller.context_variable(CHANGE_VARIABLE).unwrap_or_default()).then_some(answer.standby)
}

/// Whether the controller has a standby, or is about to.
pub fn is_available(controller: &VmRecord) -> bool {
    is_up(controller.disks().phase)
        && answer_of(controller).flatten().is_some_and(|it| !matches!(it, Standby::Missing { .. }))
}

fn is_up(phase: Phase) -> bool {
    matches!(phase, Phase::Running | Phase::Copying | Phase::Changing)
}

async fn phase_of(cluster: Cluster<'_>, vm: VmId) -> Result<Phase, CloudError> {
    let record = cluster.home.client.vm_records(&[vm]).await?.pop();
    Ok(record.map_or(Phase::Done, |record| record.disks().phase))
}

/// Returns once no takeover is due, and the cluster's disks are those of the primary.
pub async fn await_takeover(cluster: Cluster<'_>, console: &mut Console<'_>) -> Result<(), Error> {
    let (holdings, mut progress) = (cluster.holdings(), Progress::new(cluster.limit));
    loop {
        let epoch = holdings.witness().current().await?;
        let due = match epoch.standby {
            Some(standby) if !is_up(phase_of(cluster, epoch.primary).await?) => {
                Some((standby, phase_of(cluster, standby).await?)).filter(|(_, it)| is_up(*it) || *it == Phase::Off)
            }
            _ => None,
        };
        let Some((standby, phase)) = due else { return Ok(holdings.disks().follow(epoch).await.map(drop)?) };
        if phase == Phase::Off {
            holdings.cloud.act_on_vm(standby, "resume").await?;
        } else if phase == Phase::Running {
            give_a_token_if_it_has_none(cluster, standby).await?;
        }
        let line = format!("the controller, VM {}, is down, and its standby, VM {standby}, takes over", epoch.primary);
        progress.wait(vec![line], console).await.map_err(Error::ControllerNotReady)?;
    }
}

async fn give_a_token_if_it_has_none(cluster: Cluster<'_>, standby: VmId) -> Result<(), Error> {
    let home = cluster.home;
    let (_, mut tokens) = controller::given_to(&home.client.vm_record(standby).await?, cluster.register);
    let account = home.client.account().await?;
    if !account.tokens.iter().any(|token| token.is_live() && tokens.get(&home.name) == Some(&token.value)) {
        tokens.insert(home.name.clone(), home.new_token(cluster.id).await?);
        home.client.merge_context(standby, &json!({ TOKENS_VARIABLE: encode(&tokens) })).await?;
    }
    Ok(())
}

/// Returns once no VM can take over, and the primary makes no further standby. It comes before a primary is ended or made.
///
/// Where either VM runs, the two decide which has the data: oned shows a dead host's VMs as running for minutes.
pub async fn dismiss(cluster: Cluster<'_>, keeps_data: bool, console: &mut Console<'_>) -> Result<(), Error> {
    let (holdings, mut progress) = (cluster.holdings(), Progress::new(cluster.limit));
    loop {
        let (epoch, found) = (holdings.witness().current().await?, controller::find(cluster).await?);
        let could_make_one = found.as_ref().is_some_and(|vm| vm.context_variable(OWN_ID_VARIABLE).is_some());
        let primary = found.map_or(epoch.primary, |record| record.vm.id);
        let mut standby = epoch.standby.filter(|_| epoch.primary == primary);
        if standby.is_none() && (!could_make_one || epoch.is_closed_for(primary)) {
            return Ok(holdings.disks().follow(epoch).await.map(drop)?);
        }
        if let Some(vm) = standby {
            let phases = [phase_of(cluster, primary).await?, phase_of(cluster, vm).await?];
            if !keeps_data || !phases.into_iter().any(is_up) {
                standby = None;
            } else if phases == [Phase::Running; 2] && progress.elapsed() > TIME_TO_PART {
                // The primary's keeper gives up a standby that is off, with no help from its agent.
                holdings.cloud.act_on_vm(vm, "poweroff-hard").await?;
            }
        }
        let closed = Epoch { number: epoch.number, primary, standby, is_closed: true };
        if closed != epoch {
            holdings.witness().claim(Epoch { number: epoch.number + 1, ..closed }).await?;
        }
        let line = standby.map(|vm| format!("waiting for the controller to give up its standby, VM {vm}"));
        progress.wait(line.into_iter().collect(), console).await.map_err(Error::ControllerNotEnded)?;
    }
}

/// Lets a controller have a standby again, after a command that had dismissed it was cut off.
pub async fn readmit(cluster: Cluster<'_>) -> Result<(), Error> {
    let (witness, progress) = (cluster.holdings().witness(), Progress::new(cluster.limit));
    let mut epoch = witness.current().await?;
    let Some(controller) = controller::find(cluster).await? else { return Ok(()) };
    while epoch.is_closed_for(controller.vm.id) && progress.pause().await.is_ok() {
        epoch = witness.claim(Epoch { number: epoch.number + 1, is_closed: false, ..epoch }).await?;
    }
    Ok(())
}

/// Returns once the controller's standby is being filled, or with `is_wanted` false, has been given up.
pub async fn until_as_wanted(cluster: Cluster<'_>, is_wanted: bool, console: &mut Console<'_>) -> Result<(), Error> {
    let is_overridden =
        |vm: &VmRecord| rollout_of(vm).is_some_and(|it| it.local_keys.iter().any(|key| key == "controller.standby"));
    let standby = until(cluster, console, |controller, answer| match answer {
        _ if is_overridden(controller) => true,
        _ if !is_wanted => controller.context_variable(OWN_ID_VARIABLE).is_none() || answer == Some(None),
        answer => matches!(answer, Some(Some(Standby::Filling { .. } | Standby::Ready { .. }))),
    });
    match standby.await? {
        Some(Standby::Ready { vm }) => console.say(format!("The standby, VM {vm}, is ready to take over.")),
        Some(Standby::Filling { vm, .. }) => console.say(format!(
            "The standby, VM {vm}, is being given a copy of the data. `oneburst status` says when it can take over."
        )),
        _ => {}
    }
    Ok(())
}

/// Waits for an answer that `is_final`. While a standby is being filled, the time does not count.
async fn until(
    cluster: Cluster<'_>,
    console: &mut Console<'_>,
    is_final: impl Fn(&VmRecord, Option<Option<Standby>>) -> bool,
) -> Result<Option<Standby>, Error> {
    let (mut progress, mut filled) = (Progress::new(cluster.limit), 0);
    loop {
        let controller =
            controller::find(cluster).await?.ok_or_else(|| Error::ControllerStopped("its VM is gone".to_owned()))?;
        let answer = answer_of(&controller);
        if is_final(&controller, answer.clone()) {
            return Ok(answer.flatten());
        }
        let line = match answer.flatten() {
            Some(Standby::Missing { cause }) => return Err(Error::NoStandby(printable(&cause))),
            Some(standby) => {
                if let Standby::Filling { percent, .. } = standby
                    && std::mem::replace(&mut filled, percent) < percent
                {
                    progress.start_afresh();
                }
                printable(&standby.describe())
            }
            None => "waiting for the controller's word on its standby".to_owned(),
        };
        progress
            .wait(vec![line], console)
            .await
            .map_err(|timeout| Error::NoStandby(format!("none has come in {timeout}")))?;
    }
}

/// Has the primary fill a standby that is made from the `new` deployment, and then powers the primary off.
pub async fn hand_over(
    cluster: Cluster<'_>,
    old: VmId,
    new: &Deployment,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let order = async |successor: String, console: &mut Console<'_>| {
        let variables = json!({ SUCCESSOR_VARIABLE: successor, CHANGE_VARIABLE: random_text() });
        set_context(&cluster.home.client, old, &variables, &mut Progress::new(cluster.limit), console).await
    };
    console.say("A standby with the new image is filled, and then takes over. Jobs run on, and /home is away for about a minute.");
    order(encode(new), console).await?;
    let is_over = |vm: &VmRecord, answer: Option<Option<Standby>>| {
        vm.vm.id != old || answer.flatten().is_some_and(|it| it.is_ready())
    };
    if let Err(error) = until(cluster, console, is_over).await {
        order(String::new(), console).await?;
        return Err(Error::State(format!("the upgrade was not begun: {error}")));
    }
    if cluster.holdings().witness().current().await?.primary == old {
        Ending::new(cluster.holdings().disks(), old, cluster.limit).power_off(console).await?;
    }
    await_takeover(cluster, console).await?;
    let image = new.controller.as_ref().and_then(|controller| controller.image);
    match controller::find(cluster).await? {
        Some(controller) if controller.image() == image => Ok(()),
        _ => Err(Error::State("the standby has not taken over; run `oneburst deploy`, and then this again".to_owned())),
    }
}

/// For a cluster that has no VM left, and whose data is known to be on the primary's disks.
pub async fn delete_spare_disks(cluster: Cluster<'_>) -> Result<(), Error> {
    let holdings = cluster.holdings();
    for image in holdings.disks().follow(holdings.witness().current().await?).await? {
        holdings.cloud.delete_image(image.id, image.state).await?;
    }
    // The primary may have gone before it could.
    Ok(holdings.witness().forget_earlier().await?)
}
