//! What can go wrong, and what to do about it.

use std::io;
use std::path::PathBuf;

use oneburst_cluster::{ConfigError, Size};
use oneburst_model::{CloudName, PoolName, ServiceId, VmId};
use oneburst_opennebula::listed;

/// A wait that has run out. It is shown as the end of a sentence, after the word "after".
#[derive(Debug, thiserror::Error)]
#[error("{limit}{}", listed(awaited))]
pub struct Timeout {
    pub limit: String,
    /// A line for each thing that was still waited for.
    pub awaited: Vec<String>,
}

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
    #[error("{} exists, and is left as it is; name another file", .0.display())]
    FileExists(PathBuf),
    #[error("nothing was written, for lack of an answer, which {option} can give: {question}")]
    Unanswered { question: String, option: &'static str },
    #[error("ask the cloud's administrator for more: your account has no room for {0}")]
    NoRoom(String),
    #[error(
        "you can use no image called \"oneburst\"; run `oneburst image build`, or choose one with `deploy --image`"
    )]
    NoImage,
    #[error("no image was built: {0}")]
    BuildFailed(String),
    #[error("oned could not store {what}: {cause}")]
    ImageFailed { what: String, cause: String },
    #[error("cannot run ssh: {0}")]
    Ssh(io::Error),
    #[error("cannot print the result: {0}")]
    Output(io::Error),

    #[error(transparent)]
    Cloud(#[from] oneburst_opennebula::Error),
    #[error("this cloud runs OpenNebula {0}, and oneburst needs 6.10 or later")]
    TooOld(String),
    #[error(
        "your OpenNebula account has no SSH key, so nobody could log in; \
         give one, as in `oneburst deploy --ssh-key ~/.ssh/id_ed25519.pub`"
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
    #[error(
        "service {id} has no running controller: {state}; resume that VM, or if it is gone, run `oneburst destroy` and deploy again"
    )]
    NoController { id: ServiceId, state: String },
    #[error(
        "service {id} is not ready after {timeout}\n\
         It goes on starting. Run `oneburst deploy` again to wait for it, or `oneburst destroy` to end it."
    )]
    NotReady { id: ServiceId, timeout: Timeout },
    #[error("a cluster with [clouds.NAME] has no templates, since its controller makes the VMs; run `oneburst deploy`")]
    NoTemplates,
    #[error("cloud {cloud}: {problem}")]
    InCloud { cloud: CloudName, problem: String },
    #[error(
        "your cluster {name} was deployed {was} [clouds.NAME], and a running cluster cannot change its provider; \
         put the file back as it was, or set another `name`"
    )]
    OtherProvider { name: String, was: &'static str },
    #[error("the controller does not run: {0}; resume that VM with `onevm resume`, or run `oneburst deploy` again")]
    ControllerStopped(String),
    #[error(
        "the controller is not ready after {0}\n\
         It goes on starting. Run `oneburst deploy` again to wait for it, or `oneburst destroy` to end it."
    )]
    ControllerNotReady(Timeout),
    #[error("the controller has refused the change, and runs on as it was: {0}")]
    ChangeRefused(String),
    #[error(
        "the change is not in force after {0}\n\
         See `oneburst status` on the controller, and then run `oneburst deploy` again."
    )]
    ChangeUnfinished(Timeout),
    #[error("the cluster has not ended after {0}\nRun this again once that is mended.")]
    VmsLeft(Timeout),
    #[error("{0}")]
    State(String),
    #[error("the cluster runs, but its controller has no standby: {0}")]
    NoStandby(String),
    #[error("`oneburst {0}` needs a cluster with [clouds.NAME] and data disks")]
    NeedsState(&'static str),
    #[error("you have no cluster called {0}; run `oneburst deploy`")]
    NoCluster(String),
    #[error(
        "the controller, VM {0}, is on a lost host and still holds the cluster's disks, so nothing was changed. Unless the \
         host returns, the cloud's administrator must see that it is off, and run `onevm recover --delete {0}`, which \
         loses nothing, since this datastore has the data itself. Then run `oneburst deploy`"
    )]
    ControllerLost(VmId),
    #[error(
        "the controller, VM {vm}, is on host {host}, which does not answer, so nothing was changed. That host has the \
         only current copy of /home and the cluster's state, and deleting the VM would discard it. Ask the cloud's \
         administrator to bring the host back. If the VM is then powered off, run `onevm resume {vm}`. Only if the \
         host's disk is lost for good should the VM be removed; `oneburst deploy` then offers the last copy"
    )]
    OnlyCopyOnLostHost { vm: VmId, host: String },
    #[error(
        "the controller, VM {vm}, has failed, and host {host} has the only current copy of /home and the cluster's \
         state. Do not terminate or delete the VM or its service: that would discard the copy. Ask the cloud's \
         administrator to mend the cause and run `onevm recover --retry {vm}`, which saves it. Then run this again{cause}"
    )]
    OnlyCopyInFailedVm { vm: VmId, host: String, cause: String },
    #[error(
        "the controller, VM {vm}, has failed, and still holds the cluster's disks. Ask the cloud's administrator to mend \
         the cause and run `onevm recover --retry {vm}`. Then run this again{cause}"
    )]
    DisksInFailedVm { vm: VmId, cause: String },
    #[error("the controller has not ended after {0}\nIts disks are unharmed. Run this again to wait on.")]
    ControllerNotEnded(Timeout),
    #[error("the cluster's disks may lack what its last controller wrote{0}\n`oneburst deploy` shows the ways on.")]
    DisksAreStale(String),
    #[error("nothing was started, since the cluster's disks may be stale. Choose one{0}")]
    NoStartChosen(String),
    #[error("the cluster has no copy of its disks to start from")]
    NoCopy,
    #[error(
        "--from-copy would take a running cluster back in time; run `oneburst destroy` first, which keeps the data"
    )]
    RunsAlready,
    #[error("the copy has not been restored, and the disks are as they were: {0}")]
    RestoreFailed(String),
    #[error(
        "oned refused to make the disk {name:?} of {size}: {reason}\n\
         Under [state], set a smaller `home` or another `datastore`, or `keep = false` for a throwaway cluster."
    )]
    DiskRefused { name: String, size: Size, reason: String },
    #[error("nothing was made; answer `yes`, or pass --yes")]
    NotAgreed,
    #[error("the cluster runs on with its old settings; to change them, answer `yes`, or pass --yes")]
    NotChanged,
    #[error("another oneburst command is still changing the cluster after {0}; run this again when it has ended")]
    Locked(String),
    #[error("another oneburst command has taken the cluster over while this one stood still; run this again")]
    LockLost,
    #[error(
        "the controller refuses its settings, and runs on with the last good ones: {0}\n\
         Correct the cluster file, and run `oneburst deploy`."
    )]
    SettingsRefused(String),
    #[error("not all of the change is in force{0}")]
    PartlyInForce(String),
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
    #[error("service {id} has not ended after {timeout}\nSee `oneflow show {id}` and `onevm list`.")]
    NotEnded { id: ServiceId, timeout: Timeout },
}
