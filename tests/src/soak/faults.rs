//! Deals faults from a shuffled deck, so that every kind comes up before any comes again. They overlap.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::evidence::{Harm, Injection, Reach, now_ms};
use super::workload::Workload;
use super::{LOGIN, Soak, WITNESS};
use crate::cluster::NEW_MUNGE_KEY;
use crate::lab::{CUT_OFF, RECONNECT};
use crate::{Lab, Vm};

/// The faults of `oneburst-lab fault` that either provider meets.
pub const SWITCHES: [&str; 23] = [
    "gate-down",
    "flow-down",
    "gate-slow",
    "gate-empty",
    "gate-cut",
    "no-capacity",
    "no-lease",
    "boot-failure",
    "shutdown-ignored",
    "terminate-fails",
    "scale-unanswered",
    "action-unanswered",
    "boot-hang",
    "clock-skew",
    "no-token",
    "gpu-driver",
    "gpu-lost",
    "gpu-ecc",
    "controller-late",
    "port-closed",
    "network-cut",
    "disk-full",
    "home-full",
];
/// The faults of the direct provider alone. The first three are dealt as the others are. `strangers` is on throughout. A token that is revoked, or that
/// ends within an outage, takes its owner by design, so those two have scenarios instead.
pub const DIRECT_SWITCHES: [&str; 6] =
    ["no-quota", "request-late", "locked", "short-tokens", "tokens-revoked", "strangers"];
/// These faults affect the workstation's commands or a front-end of several servers, and have tests of their own.
pub const UNDEALT_SWITCHES: [&str; 5] = ["copy-fails", "copy-back-fails", "slow-copy", "election", "names-race"];
const VM_ACTIONS: [&str; 7] = ["kill", "crash", "terminate", "reboot", "reboot --hard", "poweroff", "poweroff --hard"];
const SLURMCTLD: &str = "slurmctld$";
const CONTROLLER_AGENT: &str = "oneburst controller";
/// With all of these stopped only a worker's kernel answers, as when a job has taken all its memory.
const WORKERS_DAEMONS: &str = "(oneburst-worker run|slurmd -Z|munged)";
const SILENT_WORKER: &str = "silent worker";
/// These may last for longer than it takes to give a worker up.
const SILENCES: [&str; 4] = [SILENT_WORKER, "network-cut", "oneburst-worker run", WORKERS_DAEMONS];

#[derive(Clone, Copy)]
enum Card {
    Switch(&'static str),
    WorkerVm(&'static str),
    WorkerProcess(&'static str),
    /// An action on a login node's VM, or on one that is parked.
    LoginVm(&'static str),
    ParkedVm(&'static str),
    LoginProcess(&'static str),
    ControllerVm(&'static str),
    ControllerProcess(&'static str),
    /// A process that is stopped for a while, on the controller or on a worker.
    FrozenOnTheController(&'static str),
    FrozenOnAWorker(&'static str),
    /// No packet reaches one worker for a while, or any VM of the cloud that the controller is not in.
    SilentWorker,
    SilentCloud,
    /// The options of `scontrol reboot`.
    SlurmReboots(&'static str),
    NewKey,
}

/// A fault that is on.
struct ActiveFault {
    name: &'static str,
    /// The lab's command that ends it.
    cure: Vec<String>,
    /// Its place among the injections.
    injection: usize,
    due_ms: u64,
}

pub struct Injector<'a> {
    lab: &'a Lab,
    workload: &'a Workload<'a>,
    rng: Rng,
    spares_the_controller: bool,
    is_direct: bool,
    is_attached: bool,
    deck: Vec<Card>,
    active: Vec<ActiveFault>,
    injections: Vec<Injection>,
    injected: usize,
}

impl<'a> Injector<'a> {
    pub fn new(
        lab: &'a Lab,
        workload: &'a Workload,
        rng: Rng,
        &Soak { spares_the_controller, is_direct, is_attached, .. }: &Soak,
    ) -> Self {
        let (deck, active, injections) = Default::default();
        Self {
            lab,
            workload,
            rng,
            spares_the_controller,
            is_direct,
            is_attached,
            deck,
            active,
            injections,
            injected: 0,
        }
    }

    /// How many faults took effect. Those that found no target, or that the lab refused, do not count.
    pub fn injected(&self) -> usize {
        self.injected
    }

    pub fn injections(self) -> Vec<Injection> {
        self.injections
    }

    /// Injects that many faults, and returns when the last has ended.
    pub fn round(&mut self, faults: usize) {
        let goal = self.injected + faults;
        while self.injected < goal {
            let next_ms = now_ms() + self.rng.u64(1000..5000);
            while now_ms() < next_ms {
                self.end_those_due();
            }
            let card = self.draw();
            let dice = self.rng.fork();
            self.injected += usize::from(self.play(card, dice));
        }
        while !self.active.is_empty() {
            self.end_those_due();
        }
    }

    fn draw(&mut self) -> Card {
        if self.deck.is_empty() {
            let switches = SWITCHES.iter().filter(|name| !self.is_direct || **name != "flow-down");
            self.deck.extend(
                switches.chain(&DIRECT_SWITCHES[..if self.is_direct { 3 } else { 0 }]).copied().map(Card::Switch),
            );
            self.deck.extend(VM_ACTIONS.repeat(2).into_iter().map(Card::WorkerVm));
            self.deck.extend(["oneburst-worker run", "slurmd -Z", "munged"].map(Card::WorkerProcess));
            self.deck.extend([SLURMCTLD, "munged"].map(Card::ControllerProcess));
            self.deck.extend([SLURMCTLD, "munged", "slurmdbd", "mariadbd"].map(Card::FrozenOnTheController));
            self.deck.extend(["slurmd -Z", "oneburst-worker run", WORKERS_DAEMONS].map(Card::FrozenOnAWorker));
            self.deck.extend([Card::SilentWorker; 3]);
            self.deck.extend(["", "ASAP", "ASAP nextstate=RESUME"].map(Card::SlurmReboots));
            self.deck.push(Card::NewKey);
            if !self.is_attached {
                self.deck.extend(["kill", "terminate", "reboot --hard"].map(Card::LoginVm));
                self.deck.extend(["oneburst-worker run", "munged"].map(Card::LoginProcess));
            }
            if self.is_direct {
                self.deck.extend(["kill", "terminate", "resume"].map(Card::ParkedVm));
                self.deck.push(Card::SilentCloud);
            }
            if !self.spares_the_controller {
                self.deck.extend([Card::ControllerProcess(CONTROLLER_AGENT); 3]);
                self.deck.extend(["reboot", "reboot --hard"].map(Card::ControllerVm));
            }
            self.rng.shuffle(&mut self.deck);
        }
        self.deck.pop().unwrap()
    }

    /// Injects the card's fault, and says whether it took effect.
    fn play(&mut self, card: Card, mut dice: Rng) -> bool {
        let is_a_target = |vm: &Vm| match card {
            Card::LoginVm(_) | Card::LoginProcess(_) => vm.state == "RUNNING" && vm.role == LOGIN,
            Card::ParkedVm(_) => ["SUSPENDED", "POWEROFF"].contains(&vm.state.as_str()),
            _ => vm.state == "RUNNING" && ![WITNESS, LOGIN].contains(&vm.role.as_str()),
        };
        let target = dice.choice(Vec::from_iter(self.lab.workers().into_iter().filter(is_a_target)));
        let on_all_nodes = Harm::LosesMessages(Reach::AllNodes);
        match (card, target) {
            (Card::Switch(name), _) => self.switch_on(name, dice),
            (Card::WorkerVm(action) | Card::LoginVm(action) | Card::ParkedVm(action), Some(vm)) => {
                let harm = match action {
                    "resume" => Harm::Nothing,
                    "kill" | "crash" | "terminate" => Harm::Ends(vm.id),
                    _ => Harm::Restarts(vm.id),
                };
                self.inject_fault(&format!("{action} {}", vm.id), &[], harm)
            }
            (Card::WorkerProcess(process) | Card::LoginProcess(process), Some(vm)) => {
                self.kill(&vm.id.to_string(), process, harm_of_stopping(process, Reach::Vm(vm.id)))
            }
            (Card::ControllerProcess(CONTROLLER_AGENT), _) => self.kill("controller", CONTROLLER_AGENT, Harm::Nothing),
            (Card::ControllerProcess(process), _) => {
                let _hold = self.workload.hold();
                self.kill("controller", process, if process == SLURMCTLD { Harm::LosesState } else { on_all_nodes })
            }
            (Card::ControllerVm(action), _) => {
                let _hold = self.workload.hold();
                // That fault is harmless until the controller boots. From now on it prolongs the outage.
                if let Some(late) = self.active.iter().find(|fault| fault.name == "controller-late") {
                    let injection = &mut self.injections[late.injection];
                    injection.from_ms = now_ms();
                    injection.harm = Harm::LosesState;
                }
                self.inject_fault(&format!("{action} controller"), &[], Harm::LosesState)
            }
            (Card::FrozenOnTheController(process), _) => {
                // A frozen slurmctld saves nothing, and the next fault may kill it.
                let _hold = (process == SLURMCTLD).then(|| self.workload.hold());
                self.freeze("controller", process, Reach::AllNodes, dice)
            }
            (Card::FrozenOnAWorker(process), Some(vm)) => {
                self.freeze(&vm.id.to_string(), process, Reach::Vm(vm.id), dice)
            }
            (Card::SilentWorker, Some(vm)) => {
                let nft = format!("exec {} -- nft", vm.id);
                let is_cut_off =
                    !self.is_on(SILENT_WORKER) && self.inject_fault(&nft, &[CUT_OFF], Harm::Silences(Reach::Vm(vm.id)));
                if is_cut_off {
                    self.schedule_cure(SILENT_WORKER, nft.split(' ').chain([RECONNECT]), dice);
                }
                is_cut_off
            }
            (Card::SilentCloud, _) => {
                let harm = Harm::Silences(Reach::Cloud("partner"));
                let is_cut_off =
                    !self.is_on("network-cut") && self.inject_fault("fault network-cut on --cloud partner", &[], harm);
                if is_cut_off {
                    self.schedule_cure("network-cut", "fault network-cut off".split(' '), dice);
                }
                is_cut_off
            }
            // Slurm waits for the node's jobs, so this excuses nothing.
            (Card::SlurmReboots(form), Some(vm)) => {
                let reboot = format!("timeout 5 scontrol reboot {form} {}", vm.hostname);
                self.inject_fault("exec controller -- sh -c", &[&reboot], Harm::Nothing)
            }
            (Card::NewKey, _) if self.is_attached => self.change_the_sites_key(),
            (Card::NewKey, _) => self.inject_fault("exec controller -- sh -ec", &[NEW_MUNGE_KEY], Harm::ChangesKey),
            (_, None) => false,
        }
    }

    /// The head node goes first, since it alone may fail, for a full disk.
    fn change_the_sites_key(&mut self) -> bool {
        let restart = "pkill -KILL -x munged || true";
        let has_worked =
            self.inject_fault("exec controller -- sh -ec", &[&format!("{NEW_MUNGE_KEY}; {restart}")], Harm::ChangesKey);
        if !has_worked {
            return false;
        }
        let key = self.lab.munge_key();
        for node in ["site1", "site2"] {
            self.lab.on(node, &format!("echo {key} | base64 -d >/etc/munge/munge.key; {restart}"));
        }
        true
    }

    fn kill(&mut self, vm: &str, process: &str, harm: Harm) -> bool {
        self.inject_fault(&format!("exec {vm} -- pkill -KILL -f"), &[&format!("^[a-z/]*{process}")], harm)
    }

    fn freeze(&mut self, vm: &str, process: &'static str, reach: Reach, dice: Rng) -> bool {
        let pattern = format!("^[a-z/]*{process}");
        let signal = |name| format!("exec {vm} -- pkill -{name} -f");
        let is_frozen =
            !self.is_on(process) && self.inject_fault(&signal("STOP"), &[&pattern], harm_of_stopping(process, reach));
        if is_frozen {
            self.schedule_cure(process, signal("CONT").split(' ').chain([pattern.as_str()]), dice);
        }
        is_frozen
    }

    fn is_on(&self, name: &str) -> bool {
        self.active.iter().any(|fault| fault.name == name)
    }

    /// Schedules the end of the fault that was last injected.
    fn schedule_cure<'w>(&mut self, name: &'static str, cure: impl Iterator<Item = &'w str>, mut dice: Rng) {
        let injection = self.injections.len() - 1;
        let due_ms = now_ms() + dice.u64(if SILENCES.contains(&name) { 4000..30_000 } else { 4000..15_000 });
        self.active.push(ActiveFault { name, cure: cure.map(str::to_owned).collect(), injection, due_ms });
    }

    fn switch_on(&mut self, name: &'static str, mut dice: Rng) -> bool {
        if self.is_on(name) {
            return false;
        }
        let pool = match name {
            // These last until the next boot, and only a worker that does not join is replaced within a round.
            "boot-hang" | "no-token" => Some("worker"),
            "clock-skew" => dice.choice(["worker", "gpu"]),
            "network-cut" if self.is_attached => dice.choice(["worker", "gpu", "controller"]),
            "network-cut" => dice.choice(["worker", "gpu", "controller", LOGIN]),
            _ => None,
        };
        let is_on_the_controller =
            pool == Some("controller") || ["controller-late", "port-closed", "disk-full", "home-full"].contains(&name);
        let cloud = if self.is_direct && !is_on_the_controller {
            dice.choice([None, Some("home"), Some("partner")]).flatten()
        } else {
            None
        };
        let room = (["no-capacity", "no-lease", "no-quota"].contains(&name) && dice.bool()).then_some("1");
        let harm = match (name, pool) {
            ("disk-full", _) => Harm::LosesState,
            ("port-closed", _) | ("network-cut", Some("controller")) => Harm::LosesMessages(Reach::AllNodes),
            ("network-cut", Some(pool)) => Harm::Silences(Reach::Pool { pool, cloud }),
            _ => Harm::Nothing,
        };
        let options = [("--pool", pool), ("--cloud", cloud), ("--room", room)];
        let options: Vec<_> = options.into_iter().filter_map(|(flag, value)| Some([flag, value?])).flatten().collect();
        let _hold = (name == "disk-full").then(|| self.workload.hold());
        assert!(self.inject_fault(&format!("fault {name} on"), &options, harm), "the lab refused {name}");
        self.schedule_cure(name, ["fault", name, "off"].into_iter(), dice);
        true
    }

    fn end_those_due(&mut self) {
        for fault in self.active.extract_if(.., |fault| fault.due_ms <= now_ms()) {
            let is_cured = self.lab.command().args(&fault.cure).output().unwrap().status.success();
            // Another fault may have ended a frozen process, or its VM.
            assert!(is_cured || fault.cure[0] != "fault", "the lab does not end {}", fault.name);
            self.injections[fault.injection].until_ms = now_ms();
        }
        sleep(Duration::from_millis(100));
    }

    /// Injects a fault. One that fails is recorded too: a terminate that fails on the host has still shut the guest
    /// down.
    fn inject_fault(&mut self, words: &str, more: &[&str], harm: Harm) -> bool {
        let args = Vec::from_iter(words.split(' ').chain(more.iter().copied()));
        let from_ms = now_ms();
        let has_worked = self.lab.attempt(&args).status.success();
        let what = args.join(" ") + if has_worked { "" } else { " (failed)" };
        self.injections.push(Injection { what, from_ms, until_ms: now_ms(), harm });
        has_worked
    }
}

/// Only Slurm's own daemons and munged carry a job's messages. The agents and the accounting database do not.
fn harm_of_stopping(process: &str, reach: Reach) -> Harm {
    let carries_messages = [SLURMCTLD, "munged", "slurmd -Z", WORKERS_DAEMONS].contains(&process);
    if carries_messages { Harm::LosesMessages(reach) } else { Harm::Nothing }
}
