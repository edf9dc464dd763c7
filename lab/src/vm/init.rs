//! A VM's first process. It does the little of systemd's work that the agents rely on.

use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::{Pid, setsid};

use super::mounts::Mounts;
use super::namespace_order::precede_later_namespaces;
use super::provision::{self, BOOT_SCRIPT};
use super::watchdog::Watchdog;
use super::{Conditions, Environment, Guest, Order, Workload, isolation, site_host};
use crate::channel::Channel;
use crate::process::{self, FirstProcess};

const RESTART_PAUSE: Duration = Duration::from_secs(1);
/// In the image, a worker's sshd yields the CPU to the agent until the boot is over. The lab has no cgroups for that.
const WORKER_SSHD_DELAY: Duration = Duration::from_secs(1);
const STOP_LIMIT: Duration = Duration::from_secs(5);
const LEAVE_LIMIT: Duration = Duration::from_secs(30);
/// How long a normal shutdown can take.
pub const SHUTDOWN_LIMIT: Duration = Duration::from_secs(45);

/// How the first process ends when the guest reboots itself.
pub const REBOOT_STATUS: i32 = 75;

const SSHD: &[&str] = &["/usr/sbin/sshd", "-D", "-E", "/var/log/oneburst/sshd.log"];

pub fn run() -> Result<()> {
    let first = FirstProcess::prove()?;
    setsid()?;
    let mut lab = Channel::from_stdin()?;
    let Some(guest) = lab.receive::<Guest>()? else { return Ok(()) };
    let booted = Init::boot(first, guest);
    lab.answer(booted.as_ref().map(|_| ()))?;
    let mut init = booted?;
    loop {
        let mut sources =
            [lab.as_fd(), init.signals.as_fd(), init.watchdog.device()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let next_start = init.services.iter().filter_map(|service| service.due).chain(init.watchdog.deadline()).min();
        poll(&mut sources, next_start.map_or(PollTimeout::NONE, until))?;
        if sources[0].any() == Some(true) {
            match lab.receive()? {
                Some(Order::Apply(conditions)) => lab.answer(init.apply(conditions).as_ref())?,
                Some(Order::ChangeContext(text)) => lab.answer(provision::write_context(&text).as_ref())?,
                Some(Order::SetHalted(is_halted)) => {
                    init.first.signal_the_rest(if is_halted { Signal::SIGSTOP } else { Signal::SIGCONT });
                    init.watchdog.set_paused(is_halted);
                    lab.answer(Ok(()))?;
                }
                Some(Order::ShutDown) => break,
                None => return Ok(()),
            }
        }
        if init.watchdog.has_fired() {
            eprintln!("init: the watchdog resets this VM");
            std::process::exit(REBOOT_STATUS);
        }
        init.reap();
        if init.must_reboot {
            init.shut_down();
            std::process::exit(REBOOT_STATUS);
        }
        init.start_due();
    }
    init.shut_down();
    Ok(())
}

fn until(deadline: Instant) -> PollTimeout {
    process::timeout(deadline.saturating_duration_since(Instant::now()))
}

#[derive(Clone, Copy, PartialEq)]
enum Restart {
    Always,
    /// A boot script may well start its daemons and end.
    OnFailure,
    Never,
}

struct Service {
    command: &'static [&'static str],
    restart: Restart,
    /// A child that is not reaped yet, so the id is still its own.
    running: Option<Pid>,
    due: Option<Instant>,
}

impl Service {
    fn new(command: &'static [&'static str], restart: Restart, due: Option<Instant>) -> Self {
        Self { command, restart, running: None, due }
    }

    fn start(&mut self, environment: &Environment) {
        let mut command = Command::new(self.command[0]);
        command.args(&self.command[1..]).env_clear().envs(environment).stdin(Stdio::null());
        // SAFETY: the closure makes system calls only.
        unsafe { command.pre_exec(|| Ok(setsid().and_then(|_| SigSet::empty().thread_set_mask())?)) };
        self.due = None;
        match command.spawn() {
            Ok(child) => self.running = Some(Pid::from_raw(child.id() as i32)),
            Err(error) => self.ended(&format!("could not be started: {error}"), false),
        }
    }

    fn ended(&mut self, how: &str, succeeded: bool) {
        eprintln!("init: `{}` {how}", self.command.join(" "));
        let again = self.restart == Restart::Always || self.restart == Restart::OnFailure && !succeeded;
        self.running = None;
        self.due = again.then(|| Instant::now() + RESTART_PAUSE);
    }
}

struct Init {
    first: FirstProcess,
    guest: Guest,
    conditions: Conditions,
    /// Children's ends, and the SIGINT by which `reboot` asks, as Ctrl-Alt-Del does. `reboot --force` sends SIGQUIT.
    signals: SignalFd,
    must_reboot: bool,
    watchdog: Watchdog,
    /// The agent comes first.
    services: Vec<Service>,
}

impl Init {
    fn boot(first: FirstProcess, guest: Guest) -> Result<Self> {
        let mounts = Mounts::private(&first)?;
        isolation::separate(&first)?;
        mounts.enter_root(&guest)?;
        precede_later_namespaces(&first)?;
        isolation::give_up_host_powers()?;
        provision::provision(&guest)?;

        let awaited = Signal::SIGCHLD | Signal::SIGINT | Signal::SIGQUIT;
        awaited.thread_block()?;
        let signals = SignalFd::with_flags(&awaited, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let worker_sshd =
            || Service::new(SSHD, Restart::Always, Some(Instant::now() + guest.delay + WORKER_SSHD_DELAY));
        let services = match &guest.workload {
            Workload::Controller => vec![
                Service::new(&["/usr/bin/oneburst", "controller"], Restart::Always, None),
                Service::new(SSHD, Restart::Always, Some(Instant::now())),
            ],
            Workload::Worker => {
                vec![Service::new(&["/usr/bin/oneburst-worker", "run"], Restart::Always, None), worker_sshd()]
            }
            Workload::Login => vec![
                Service::new(&["/usr/bin/oneburst-worker", "run"], Restart::Always, None),
                Service::new(SSHD, Restart::Always, Some(Instant::now())),
            ],
            Workload::Script(_) => vec![Service::new(&[BOOT_SCRIPT], Restart::OnFailure, None), worker_sshd()],
            Workload::SiteHost(host) => {
                let daemons = host.daemons().into_iter().chain(host.is_head_node().then_some(SSHD));
                let daemons = daemons.map(|command| Service::new(command, Restart::Always, Some(Instant::now())));
                [Service::new(site_host::AGENT, Restart::OnFailure, None)].into_iter().chain(daemons).collect()
            }
        };
        let held = Conditions { agent_held: true, ..Conditions::default() };
        let wanted = guest.conditions;
        let mut init =
            Self { first, guest, conditions: held, signals, must_reboot: false, watchdog: Watchdog::new()?, services };
        eprintln!("init: booted{}", if wanted.agent_held { "; a fault holds the agent back" } else { "" });
        init.apply(wanted)?;
        Ok(init)
    }

    fn apply(&mut self, mut wanted: Conditions) -> Result<()> {
        provision::apply(self.conditions, wanted)?;
        // A fault delays the agent's first start; it never stops one that has started.
        wanted.agent_held &= self.conditions.agent_held;
        if self.conditions.agent_held && !wanted.agent_held {
            self.services[0].due = Some(Instant::now() + self.guest.delay);
        }
        self.conditions = wanted;
        Ok(())
    }

    fn start_due(&mut self) {
        let due = self.services.iter_mut().filter(|service| service.due.is_some_and(|due| due <= Instant::now()));
        due.for_each(|service| service.start(&self.guest.environment));
    }

    /// Reaps services and orphans, and says whether any child is left.
    fn reap(&mut self) -> bool {
        while let Ok(Some(signal)) = self.signals.read_signal() {
            if signal.ssi_signo == Signal::SIGQUIT as u32 {
                // The kernel kills all the others.
                std::process::exit(REBOOT_STATUS);
            }
            self.must_reboot |= signal.ssi_signo == Signal::SIGINT as u32;
        }
        loop {
            let (pid, how, succeeded) = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) => (pid, format!("ended with status {code}"), code == 0),
                Ok(WaitStatus::Signaled(pid, signal, _)) => (pid, format!("was ended by {signal}"), false),
                Ok(WaitStatus::StillAlive) => return true,
                Err(Errno::ECHILD) => return false,
                // An orphan that died of a signal which has no name.
                _ => continue,
            };
            let services = self.services.iter_mut();
            services.filter(|service| service.running == Some(pid)).for_each(|service| service.ended(&how, succeeded));
        }
    }

    fn wait_until(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) {
        let deadline = Instant::now() + limit;
        while self.reap() && !done(self) && Instant::now() < deadline {
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], until(deadline));
        }
    }

    fn signal_and_wait(&mut self, index: usize, signal: Signal) {
        if self.services[index].running.is_some_and(|pid| kill(pid, signal).is_ok()) {
            self.wait_until(STOP_LIMIT, |init| init.services[index].running.is_none());
        }
    }

    /// The worker leaves while its jobs, Munge and the network are still there.
    fn shut_down(mut self) {
        eprintln!("init: shutting down");
        self.signal_and_wait(0, Signal::SIGTERM);
        self.signal_and_wait(0, Signal::SIGKILL);
        if matches!(self.guest.workload, Workload::Worker) && !self.conditions.agent_held {
            self.services[0] = Service::new(&["/usr/bin/oneburst-worker", "leave"], Restart::Never, None);
            self.services[0].start(&self.guest.environment);
            self.wait_until(LEAVE_LIMIT, |init| init.services[0].running.is_none());
        }
        self.first.signal_the_rest(Signal::SIGTERM);
        // What ignores that, the kernel kills when this process ends.
        self.wait_until(STOP_LIMIT, |_| false);
        eprintln!("init: powered off");
    }
}
