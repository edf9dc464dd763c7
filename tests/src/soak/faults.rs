//! Deals faults from a shuffled deck, so that every kind comes up before any comes again. They overlap.

use std::thread::sleep;
use std::time::Duration;

use fastrand::Rng;

use super::evidence::{Harm, Strike, now_ms};
use super::workload::Workload;
use super::{Soak, WITNESS};
use crate::Lab;
use crate::cluster::NEW_MUNGE_KEY;

/// Those of `oneburst-lab fault` that either provider meets.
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
/// The rest. The first three are dealt as the others are. `strangers` is on throughout. A token that is revoked, or that
/// ends within an outage, takes its owner by design, so those two have scenarios instead.
pub const DIRECT_SWITCHES: [&str; 6] =
    ["no-quota", "request-late", "locked", "short-tokens", "tokens-revoked", "strangers"];
/// These strike the workstation's commands or a front-end of several servers, and have tests of their own.
pub const UNDEALT_SWITCHES: [&str; 4] = ["copy-fails", "copy-back-fails", "slow-copy", "election"];
const VM_ACTIONS: [&str; 7] = ["kill", "crash", "terminate", "reboot", "reboot --hard", "poweroff", "poweroff --hard"];
const CONTROLLER_AGENT: &str = "oneburst controller";

#[derive(Clone, Copy)]
enum Card {
    Switch(&'static str),
    WorkerVm(&'static str),
    WorkerProcess(&'static str),
    ControllerVm(&'static str),
    ControllerProcess(&'static str),
    /// A process that is stopped for a while, on the controller or on a worker.
    FrozenOnTheController(&'static str),
    FrozenOnAWorker(&'static str),
    /// The options of `scontrol reboot`.
    SlurmReboots(&'static str),
    NewKey,
}

/// A fault that is on.
struct Lasting {
    name: &'static str,
    /// The lab's command that ends it.
    cure: Vec<String>,
    strike: usize,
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
    lasting: Vec<Lasting>,
    strikes: Vec<Strike>,
    injected: usize,
}

impl<'a> Injector<'a> {
    pub fn new(
        lab: &'a Lab,
        workload: &'a Workload,
        rng: Rng,
        &Soak { spares_the_controller, is_direct, is_attached, .. }: &Soak,
    ) -> Self {
        let (deck, lasting, strikes) = Default::default();
        Self { lab, workload, rng, spares_the_controller, is_direct, is_attached, deck, lasting, strikes, injected: 0 }
    }

    /// How many faults took effect. Those that found no target, or that the lab refused, do not count.
    pub fn injected(&self) -> usize {
        self.injected
    }

    pub fn strikes(self) -> Vec<Strike> {
        self.strikes
    }

    /// Returns when the last has ended.
    pub fn round(&mut self, faults: usize) {
        let goal = self.injected + faults;
        while self.injected < goal {
            let next_ms = now_ms() + self.rng.u64(1000..5000);
            while now_ms() < next_ms {
                self.end_those_due();
            }
            let (card, dice) = (self.draw(), self.rng.fork());
            self.injected += usize::from(self.play(card, dice));
        }
        while !self.lasting.is_empty() {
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
            self.deck.extend(["slurmctld$", "munged"].map(Card::ControllerProcess));
            self.deck.extend(["slurmctld$", "munged", "slurmdbd", "mariadbd"].map(Card::FrozenOnTheController));
            self.deck.extend(["slurmd -Z", "oneburst-worker run"].map(Card::FrozenOnAWorker));
            self.deck.extend(["", "ASAP", "ASAP nextstate=RESUME"].map(Card::SlurmReboots));
            self.deck.push(Card::NewKey);
            if !self.spares_the_controller {
                self.deck.extend([Card::ControllerProcess(CONTROLLER_AGENT); 3]);
                self.deck.extend(["reboot", "reboot --hard"].map(Card::ControllerVm));
            }
            self.rng.shuffle(&mut self.deck);
        }
        self.deck.pop().unwrap()
    }

    fn play(&mut self, card: Card, mut dice: Rng) -> bool {
        let mut workers = self.lab.workers();
        workers.retain(|vm| vm.state == "RUNNING" && vm.role != WITNESS);
        let (worker, node) = dice.choice(workers).map(|vm| (vm.id, vm.hostname)).unzip();
        match (card, worker) {
            (Card::Switch(name), _) => self.switch_on(name, dice),
            (Card::WorkerVm(action), Some(vm)) => {
                let harm = if action.starts_with("reboot") || action.starts_with("poweroff") {
                    Harm::Restarts
                } else {
                    Harm::Ends
                };
                self.inject_fault(&format!("{action} {vm}"), &[], harm(vm))
            }
            (Card::WorkerProcess(process), Some(vm)) => self.kill(&vm.to_string(), process),
            (Card::ControllerProcess(CONTROLLER_AGENT), _) => self.kill("controller", CONTROLLER_AGENT),
            (Card::ControllerProcess(process), _) => {
                let _hold = self.workload.hold();
                self.kill("controller", process)
            }
            (Card::ControllerVm(action), _) => {
                let _hold = self.workload.hold();
                self.inject_fault(&format!("{action} controller"), &[], Harm::Messages)
            }
            (Card::FrozenOnTheController(process), _) => {
                // A frozen slurmctld saves nothing, and the next fault may kill it.
                let _hold = (process == "slurmctld$").then(|| self.workload.hold());
                self.freeze("controller", process, dice)
            }
            (Card::FrozenOnAWorker(process), Some(vm)) => self.freeze(&vm.to_string(), process, dice),
            // Slurm waits for the node's jobs, so this excuses nothing.
            (Card::SlurmReboots(form), Some(_)) => {
                let reboot = format!("timeout 5 scontrol reboot {form} {}", node.unwrap_or_default());
                self.inject_fault("exec controller -- sh -c", &[&reboot], Harm::Nothing)
            }
            (Card::NewKey, _) if self.is_attached => self.change_the_sites_key(),
            (Card::NewKey, _) => self.inject_fault("exec controller -- sh -ec", &[NEW_MUNGE_KEY], Harm::Key),
            (_, None) => false,
        }
    }

    /// The head node goes first, since it alone may fail, for a full disk.
    fn change_the_sites_key(&mut self) -> bool {
        let restart = "pkill -KILL -x munged || true";
        let has_struck =
            self.inject_fault("exec controller -- sh -ec", &[&format!("{NEW_MUNGE_KEY}; {restart}")], Harm::Key);
        let key = self.lab.munge_key();
        for node in ["site1", "site2"].into_iter().filter(|_| has_struck) {
            self.lab.on(node, &format!("echo {key} | base64 -d >/etc/munge/munge.key; {restart}"));
        }
        has_struck
    }

    fn kill(&mut self, vm: &str, process: &str) -> bool {
        let harm = if process.starts_with("oneburst") { Harm::Nothing } else { Harm::Messages };
        self.inject_fault(&format!("exec {vm} -- pkill -KILL -f"), &[&format!("^[a-z/]*{process}")], harm)
    }

    fn freeze(&mut self, vm: &str, process: &'static str, dice: Rng) -> bool {
        let (pattern, signal) = (format!("^[a-z/]*{process}"), |name| format!("exec {vm} -- pkill -{name} -f"));
        let carries_jobs = ["slurmctld$", "munged", "slurmd -Z"].contains(&process);
        let harm = if carries_jobs { Harm::Messages } else { Harm::Nothing };
        let is_frozen = !self.is_on(process) && self.inject_fault(&signal("STOP"), &[&pattern], harm);
        if is_frozen {
            self.let_it_last(process, signal("CONT").split(' ').chain([pattern.as_str()]), dice);
        }
        is_frozen
    }

    fn is_on(&self, name: &str) -> bool {
        self.lasting.iter().any(|it| it.name == name)
    }

    /// Has the fault that was last injected end in a while.
    fn let_it_last<'w>(&mut self, name: &'static str, cure: impl Iterator<Item = &'w str>, mut dice: Rng) {
        let (strike, due_ms) = (self.strikes.len() - 1, now_ms() + dice.u64(4000..15_000));
        self.lasting.push(Lasting { name, cure: cure.map(str::to_owned).collect(), strike, due_ms });
    }

    fn switch_on(&mut self, name: &'static str, mut dice: Rng) -> bool {
        if self.is_on(name) {
            return false;
        }
        let scope = match name {
            // These last until the next boot, and nothing would reboot the controller.
            "boot-hang" | "no-token" => " --pool worker",
            "network-cut" => dice.choice([" --pool worker", " --pool gpu", " --pool controller"]).unwrap(),
            "no-capacity" | "no-lease" | "no-quota" => dice.choice(["", " --room 1"]).unwrap(),
            _ => "",
        };
        let is_the_controllers = scope.ends_with("controller")
            || ["controller-late", "port-closed", "disk-full", "home-full"].contains(&name);
        let clouds = ["", " --cloud home", " --cloud partner"];
        let cloud = if self.is_direct && !is_the_controllers { dice.choice(clouds).unwrap() } else { "" };
        let disturbs = ["port-closed", "network-cut", "disk-full", "controller-late"].contains(&name);
        let _hold = (name == "disk-full").then(|| self.workload.hold());
        let harm = if disturbs { Harm::Messages } else { Harm::Nothing };
        assert!(self.inject_fault(&format!("fault {name} on{scope}{cloud}"), &[], harm), "the lab refused {name}");
        self.let_it_last(name, ["fault", name, "off"].into_iter(), dice);
        true
    }

    fn end_those_due(&mut self) {
        for fault in self.lasting.extract_if(.., |fault| fault.due_ms <= now_ms()) {
            let is_cured = self.lab.command().args(&fault.cure).output().unwrap().status.success();
            // Another fault may have ended a frozen process, or its VM.
            assert!(is_cured || fault.cure[0] != "fault", "the lab does not end {}", fault.name);
            self.strikes[fault.strike].until_ms = now_ms();
        }
        sleep(Duration::from_millis(100));
    }

    /// Injects a fault. One that fails is recorded too: a terminate that fails on the host has still shut the guest
    /// down.
    fn inject_fault(&mut self, words: &str, more: &[&str], harm: Harm) -> bool {
        let (args, from_ms) = (Vec::from_iter(words.split(' ').chain(more.iter().copied())), now_ms());
        let has_struck = self.lab.attempt(&args).status.success();
        let what = args.join(" ") + if has_struck { "" } else { " (failed)" };
        self.strikes.push(Strike { what, from_ms, until_ms: now_ms(), harm });
        has_struck
    }
}
