//! An emulated OpenNebula on loopback, and a workstation to run the commands on.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use clap::{CommandFactory, Parser};
use oneburst_cluster::Config;
use oneburst_deploy::{Command, Console};
use oneburst_emulator::{
    Account, Datastore, Emulator, Fault, FaultScope, FrontEnd, HostCommand, HostEvent, Inventory, MemoryStorage,
    Settings, VmSpec,
};
use oneburst_model::VmState;
use tokio::net::TcpListener;

use crate::guest;

pub const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
/// Only a command that hangs takes this long, even where a test runs 160 at once on a busy machine.
const LIMIT: Duration = Duration::from_secs(300);

#[derive(Parser)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

/// An ordinary user, with a password that XML and Basic authentication must both carry.
pub fn alice() -> Account {
    Account { ssh_key: Some(format!("{KEY} alice\n{KEY} laptop")), ..Account::new(2, "alice", "<p&ss>:word") }
}

pub fn administrator() -> Account {
    Account { ssh_key: Some(KEY.into()), ..Account::new(0, "oneadmin", "secret") }
}

pub struct Rig {
    pub emulator: Emulator,
    pub front_end: FrontEnd,
    pub oned: String,
    pub oneflow: String,
    /// Whether guests report READY as soon as they run.
    pub guests_report: Arc<AtomicBool>,
    pub storage: Arc<MemoryStorage>,
    booted: Arc<Mutex<Vec<VmSpec>>>,
    folder: tempfile::TempDir,
}

pub struct Run {
    pub output: String,
    pub messages: String,
    pub error: Option<String>,
}

impl Run {
    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.error, None, "{}", self.messages);
        self
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok().output).unwrap()
    }

    #[track_caller]
    pub fn fails_with(&self, words: &[&str]) {
        let error = self.error.as_ref().unwrap_or_else(|| panic!("it succeeded: {}", self.output));
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }

    pub fn all(&self) -> String {
        format!("{}{}{}", self.output, self.messages, self.error.as_deref().unwrap_or_default())
    }
}

/// The commands share their messages, so one may advise a flag that only another has. A flag in backticks or on a line of
/// OpenNebula's goes with the command that is written there.
fn assert_has_the_flags_that_it_names(command: &str, said: &str) {
    let program = Cli::command();
    let flags: Vec<_> =
        program.find_subcommand(command).unwrap().get_arguments().filter_map(clap::Arg::get_long).collect();
    let prose =
        said.split('`').step_by(2).flat_map(str::lines).filter(|line| !line.trim_start().starts_with("oneimage"));
    for flag in prose.flat_map(str::split_whitespace).filter_map(|word| word.strip_prefix("--")) {
        let flag = flag.trim_end_matches(|c: char| !c.is_alphanumeric());
        assert!(flags.contains(&flag), "`{command}` has no --{flag}, and says: {said}");
    }
}

pub async fn serve(router: axum::Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

impl Rig {
    pub async fn new(cluster_file: &str) -> Self {
        Self::with(cluster_file, |_| ()).await
    }

    /// The cloud has the stock datastores, and one for backups.
    pub async fn with(cluster_file: &str, edit: impl FnOnce(&mut Inventory)) -> Self {
        let brief = Duration::from_millis(20);
        let (emulator, mut commands) =
            Emulator::new(Settings { failure_delay: brief, wait_timeout: 5 * brief, ..Settings::default() });
        let mut inventory = Inventory::new(administrator());
        inventory.accounts.push(alice());
        inventory.datastores.push(Datastore::backup(100));
        edit(&mut inventory);
        let storage = Arc::new(MemoryStorage::default());
        emulator.use_storage(storage.clone());
        let front_end = FrontEnd::new(emulator.clone(), inventory);
        let rig = Self {
            oned: serve(front_end.rpc_router()).await + "/RPC2",
            oneflow: serve(front_end.flow_router()).await,
            emulator: emulator.clone(),
            front_end,
            guests_report: Arc::new(true.into()),
            storage: storage.clone(),
            booted: Arc::default(),
            folder: tempfile::tempdir().unwrap(),
        };
        let (booted, guests_report) = (rig.booted.clone(), rig.guests_report.clone());
        tokio::spawn(async move {
            while let Some(command) = commands.recv().await {
                match command {
                    HostCommand::Boot(vm) => {
                        emulator.report(vm.id, HostEvent::Running);
                        let is_refusing =
                            guests_report.load(Ordering::Relaxed) && !guest::start(&emulator, &storage, &vm);
                        if !is_refusing {
                            guest::follow_context(&emulator, &vm);
                        }
                        booted.lock().unwrap().push(vm);
                    }
                    HostCommand::Reconfigure(vm) => {
                        guest::follow_context(&emulator, &vm);
                        booted.lock().unwrap().push(vm);
                    }
                    HostCommand::Shutdown(id) | HostCommand::Suspend(id) | HostCommand::Destroy(id) => {
                        emulator.report(id, HostEvent::Stopped)
                    }
                }
            }
        });
        rig.write("cluster.toml", cluster_file);
        rig.log_in(&alice());
        rig
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        let mut options = std::fs::File::options();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(self.path(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn log_in(&self, account: &Account) {
        self.write("one_auth", &format!("{}:{}\n", account.name, account.password));
    }

    /// Runs `oneburst LINE cluster.toml`, where `@` stands for the workstation's folder.
    pub async fn run(&self, line: &str) -> Run {
        self.answer(line, "").await
    }

    pub async fn answer(&self, line: &str, answers: &str) -> Run {
        let command = line.split(' ').next().unwrap();
        let line = format!(
            "oneburst {line} @/cluster.toml --auth @/one_auth --endpoint {} --oneflow {}",
            self.oned, self.oneflow
        );
        let words = shlex::split(&line).unwrap().into_iter();
        let cli = Cli::parse_from(words.map(|word| word.replace('@', self.folder.path().to_str().unwrap())));
        let (mut output, mut messages) = (Vec::new(), Vec::new());
        let mut console = Console { output: &mut output, messages: &mut messages, answers: &mut answers.as_bytes() };
        let outcome = tokio::time::timeout(LIMIT, oneburst_deploy::run_on(cli.command, &mut console)).await.unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        let error = outcome.err().map(|error| error.to_string());
        let run = Run { output: text(output), messages: text(messages), error };
        assert_has_the_flags_that_it_names(command, &run.all());
        run
    }

    pub async fn until(&self, condition: impl FnMut(&Emulator) -> bool) {
        tokio::time::timeout(LIMIT, self.emulator.wait_until(condition)).await.unwrap();
    }

    pub fn fault(&self, fault: Fault, room: u32) {
        self.emulator.start_fault(fault, FaultScope { role: None, room }).unwrap();
    }

    /// The latest VM of a role to have booted.
    pub fn guest(&self, role: &str) -> VmSpec {
        self.booted.lock().unwrap().iter().rfind(|vm| vm.role == role).unwrap().clone()
    }

    /// What the controller makes of its context.
    pub fn controller_config(&self) -> Config {
        Config::layered_with_text(self.guest("controller").context.iter(), Path::new("config.toml"), None).unwrap()
    }

    pub fn live_vms(&self) -> usize {
        self.emulator.vms().iter().filter(|vm| vm.state != VmState::Done).count()
    }

    #[track_caller]
    pub fn assert_untouched(&self) {
        assert_eq!((self.emulator.services(), self.front_end.template_names()), (vec![], vec![]));
    }
}
