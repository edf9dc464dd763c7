//! What can go wrong, and what to do about it.

use std::io;
use std::path::PathBuf;

use oneburst_cluster::{CloudName, ConfigError, PoolName};
use oneburst_onegate::ServiceId;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    ClusterFile(#[from] ConfigError),
    #[error("that file has [attach]: it is for a site's head node, where `oneburst attach` and `detach` take it")]
    ForASite,
    #[error("the input {name} {problem}")]
    Input { name: String, problem: &'static str },
    #[error("pool {pool} {problem}")]
    Pool { pool: PoolName, problem: String },
    #[error("cannot take an SSH key from {}: {problem}", path.display())]
    SshKey { path: PathBuf, problem: String },
    #[error("--uefi names {0}, which is no role of this cluster that oneburst writes the template of")]
    NoSuchRole(String),
    #[error("cannot write {}: {cause}", path.display())]
    Unwritable { path: PathBuf, cause: io::Error },
    #[error("cannot print the result: {0}")]
    Output(io::Error),

    #[error(transparent)]
    Cloud(#[from] oneburst_opennebula::Error),
    #[error("this cloud runs OpenNebula {0}, and oneburst needs 6.10 or later")]
    TooOld(String),
    #[error(
        "your OpenNebula account has no SSH key, so nobody could log in; \
         give one with --ssh-key, such as ~/.ssh/id_ed25519.pub"
    )]
    NoSshKey,
    #[error("your service {id} is also called {name}, and is not oneburst's; set another `name` in the cluster file")]
    NameTaken { name: String, id: ServiceId },
    #[error("your services {ids} are all called {name}; tell them apart with `oneflow rename`")]
    Twins { name: String, ids: String },

    #[error(
        "service {id} is {state}{reasons}\n\
         Fix the cause, which for quota, addresses or hosts takes the cloud's administrator, and run \
         `oneflow recover {id}`. Or clear the service away with `oneburst destroy`."
    )]
    Failed { id: ServiceId, state: String, reasons: String },
    #[error("service {0} is being deleted, or is gone; deploy again when `oneburst destroy` has finished")]
    Ending(ServiceId),
    #[error("service {id} has no running controller: {state}; resume that VM, or destroy the cluster and deploy again")]
    NoController { id: ServiceId, state: String },
    #[error(
        "service {id} is not ready after {waited}{reasons}\n\
         It goes on starting. Run `oneburst deploy` again to wait for it, or `oneburst destroy` to end it."
    )]
    NotReady { id: ServiceId, waited: String, reasons: String },
    #[error("a cluster with [clouds.NAME] has no templates, since its controller makes the VMs; run `oneburst deploy`")]
    NoTemplates,
    #[error("cloud {cloud}: {problem}")]
    InCloud { cloud: CloudName, problem: String },
    #[error(
        "your cluster {name} was deployed {was} [clouds.NAME], and a running cluster cannot change its provider; \
         put the file back as it was, or set another `name`"
    )]
    OtherProvider { name: String, was: &'static str },
    #[error("the controller does not run: {0}; resume that VM, or destroy the cluster and deploy again")]
    ControllerStopped(String),
    #[error(
        "the controller is not ready after {waited}{reasons}\n\
         It goes on starting. Run `oneburst deploy` again to wait for it, or `oneburst destroy` to end it."
    )]
    ControllerNotReady { waited: String, reasons: String },
    #[error("the controller has refused the change, and runs on as it was: {0}")]
    ChangeRefused(String),
    #[error(
        "the change is not in force after {waited}{reasons}\n\
         See `oneburst status` on the controller, and then run `oneburst deploy` again."
    )]
    ChangeUnfinished { waited: String, reasons: String },
    #[error("the cluster has not ended after {waited}{reasons}\nRun `oneburst destroy` again once that is mended.")]
    VmsLeft { waited: String, reasons: String },
    #[error("{0}")]
    State(String),
    #[error("`oneburst {0}` needs a cluster with [clouds.NAME] and [state]")]
    NeedsState(&'static str),
    #[error("you have no cluster called {0}; run `oneburst deploy`")]
    NoCluster(String),
    #[error(
        "the controller, VM {0}, is on a lost host and still holds the cluster's disks, so nothing was changed. Unless the \
         host returns, the cloud's administrator must see that it is off, and run `onevm recover --delete {0}`. Then run \
         this again"
    )]
    ControllerLost(oneburst_onegate::VmId),
    #[error("an upgrade was cut off: run `oneburst upgrade` again, which finishes it or takes it back")]
    UpgradeUnfinished,
    #[error("the upgrade has failed, and the cluster is back on its old image and state: {0}")]
    RolledBack(String),
    #[error(
        "the jobs have not ended after {0}; run `oneburst stop` again to wait on, or `oneburst start` to take jobs again"
    )]
    NotStopped(String),
    #[error("nothing was destroyed; answer `yes`, or pass --yes")]
    Declined,
    #[error("service {id} has not ended after {waited}{reasons}\nSee `oneflow show {id}` and `onevm list`.")]
    NotEnded { id: ServiceId, waited: String, reasons: String },
}
