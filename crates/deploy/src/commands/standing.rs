//! How a cluster stands, as far as its cloud shows. It changes nothing, and takes no lock.

use oneburst_cluster::{ClusterFile, LOGIN_ROLE, ProviderKind};
use oneburst_model::persistent_state::STOP_VARIABLE;
use oneburst_model::{CONTROLLER_ROLE, VmId, printable, record};
use oneburst_opennebula::{Phase, VmRecord, listed};
use serde::Serialize;

use super::disks::{check_can_be_ended, doubts_about};
use super::holdings::Holdings;
use super::watch::{check_has_not_refused, describe};
use super::{direct, find_service, load_cluster_file};
use crate::Error;
use crate::cli::Reach;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Absent,
    /// By `stop` or `destroy`, with its data kept.
    Stopped,
    Starting,
    Running,
    /// The cloud lists the controller as running, and SSH does not get there.
    Unreachable,
    Stopping,
    Off,
    TakingOver,
    Lost,
}

/// What a provider has of a cluster.
#[derive(Default)]
pub struct Found {
    pub controller: Option<VmRecord>,
    /// A standby that may take over.
    pub standby: Option<VmId>,
    pub login_nodes: Vec<VmRecord>,
    /// Whether a controller has been at work since the last `stop` or `destroy`.
    pub was_in_use: bool,
}

pub struct Standing {
    pub name: String,
    pub state: State,
    /// One or more sentences on the state, and on what to do.
    pub summary: String,
    pub found: Found,
}

impl Standing {
    pub async fn read(path: &std::path::Path, reach: &Reach) -> Result<Self, Error> {
        let file = load_cluster_file(path)?;
        if file.config.provider() == ProviderKind::Direct {
            let (home, found) = direct::look_up(path, &file.config, &reach.access).await?;
            return Self::judge(found, home.holdings(&file.config.name)).await;
        }
        Self::of_service(&file, reach).await
    }

    async fn of_service(file: &ClusterFile, reach: &Reach) -> Result<Self, Error> {
        let cloud = reach.access.cloud()?;
        let holdings = Holdings { cloud: &cloud, user: cloud.user().await?.id, cluster: &file.config.name };
        let mut found = Found::default();
        if let Some(service) = find_service(holdings).await? {
            found.was_in_use = true;
            for &id in service.vms_of(CONTROLLER_ROLE).iter().take(1) {
                found.controller = Some(cloud.vm_record(id).await?).filter(|it| it.disks().phase != Phase::Done);
            }
            for &id in service.vms_of(LOGIN_ROLE).iter().filter(|_| file.config.login.is_some()) {
                found.login_nodes.push(cloud.vm_record(id).await?);
            }
        }
        Self::judge(found, holdings).await
    }

    async fn judge(found: Found, holdings: Holdings<'_>) -> Result<Self, Error> {
        let is_down = |it: &VmRecord| !matches!(it.disks().phase, Phase::Running | Phase::Copying | Phase::Changing);
        let (state, words) = match (&found.controller, found.standby) {
            (controller, Some(standby)) if controller.as_ref().is_none_or(is_down) => {
                (State::TakingOver, format!("has lost its controller, and the standby, VM {standby}, is to take over."))
            }
            (Some(controller), _) => with_controller(controller),
            (None, _) => without_controller(found.was_in_use, holdings).await?,
        };
        let name = holdings.cluster.to_owned();
        Ok(Self { summary: format!("Cluster {name} {words}"), name, state, found })
    }
}

fn with_controller(controller: &VmRecord) -> (State, String) {
    let (vm, disks) = (describe(&controller.vm), controller.disks());
    if let Err(error) = check_can_be_ended(&disks) {
        return (State::Lost, format!("has lost its controller: {error}"));
    }
    match disks.phase {
        Phase::Lost | Phase::Failed | Phase::NeverBooted => {
            (State::Lost, format!("has lost its controller, {vm}. Run `oneburst deploy`."))
        }
        Phase::Off | Phase::PoweringOff => {
            (State::Off, format!("was not stopped, but its controller is off: {vm}. Run `oneburst deploy`."))
        }
        _ if controller.context_variable(STOP_VARIABLE).is_some() => (
            State::Stopping,
            "is being stopped. `oneburst stop` finishes that, and `oneburst start` takes it back.".to_owned(),
        ),
        _ if controller.vm.ready => (State::Running, "is running.".to_owned()),
        _ => {
            let refusal = check_has_not_refused(controller).err().map(|error| error.to_string());
            let problem = refusal.or(controller.attribute(record::PROBLEM).map(printable));
            (State::Starting, format!("is starting{}", listed([vm].into_iter().chain(problem))))
        }
    }
}

async fn without_controller(was_in_use: bool, holdings: Holdings<'_>) -> Result<(State, String), Error> {
    let doubts = doubts_about(holdings.disks(), &holdings.disks().images().await?, false).await?;
    Ok(if was_in_use || !doubts.is_empty() {
        let words = "was not stopped, and its controller's VM is gone. `oneburst deploy` shows the ways on";
        (State::Lost, format!("{words}{}", listed(doubts)))
    } else if holdings.has_data().await? {
        (State::Stopped, "is stopped, and its data is kept. `oneburst deploy` brings it back.".to_owned())
    } else {
        (State::Absent, "does not exist. `oneburst deploy` starts it.".to_owned())
    })
}
