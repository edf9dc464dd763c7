//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum};
use oneburst_cluster::{Dashboard, Size};

use crate::cloud_options::{CloudOptions, seconds};
use crate::cut::{Party, Way};
use crate::fault::{Fault, ScopedFault};
use crate::image::{self, Mirror, Suite};
use crate::registry::Lab;
use crate::vm::RESEARCHER;
use crate::vm::hardware::Topology;

fn example(arguments: &str) -> String {
    format!("Example:\n  oneburst-lab {arguments}")
}

/// A whole oneburst cluster on one machine: real Slurm, Munge and SSH on an emulated or a real OpenNebula. It needs
/// root.
#[derive(Parser)]
#[command(name = "oneburst-lab", version, after_help = example("up"))]
pub struct Cli {
    /// Which lab, as several can run at once
    #[arg(long, global = true, env = "ONEBURST_LAB", default_value = "default", value_name = "LAB")]
    pub name: Lab,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Start a cluster, and wait until each pool's `min` workers are idle
    #[command(after_help = example("up cluster.toml --boot-delay 5"))]
    Up(Box<Up>),
    /// End a lab, and leave no process, mount or namespace
    #[command(after_help = example("down"))]
    Down,
    /// Build the cached Debian root now and print its path; `up` does so when it must
    #[command(after_help = example("prepare"))]
    Prepare {
        #[command(flatten)]
        root: Root,
    },
    /// List the running labs
    #[command(after_help = example("list"))]
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Run a command in a VM, passing on input, output and exit status
    #[command(after_help = example("exec --user researcher controller -- srun -N3 hostname"))]
    Exec {
        /// Whom to run it as
        #[arg(long, default_value = "root")]
        user: String,
        #[command(flatten)]
        target: Target,
        /// The program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Log in to the controller through its sshd
    #[command(after_help = example("ssh researcher -- sbatch --wrap 'sleep 60'"))]
    Ssh {
        /// Any user that the controller knows
        #[arg(default_value = RESEARCHER)]
        user: String,
        /// A program and its arguments, or a single line for the user's shell
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Show the controller's dashboard on this machine's loopback, until Ctrl-C
    #[command(after_help = example("dashboard"))]
    Dashboard {
        /// 0 takes any free one
        #[arg(long, default_value_t = Dashboard::DEFAULT_ADDRESS.port())]
        port: u16,
    },
    /// Run a command on the host, in the lab's network and with the variables that lead to its OpenNebula
    #[command(after_help = example("workstation -- oneburst deploy cluster.toml --ssh-key id_ed25519.pub"))]
    Workstation {
        /// The program and its arguments
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Start a service in an empty lab from OpenNebula's own templates, and print its id
    #[command(after_help = example("instantiate service.json vm.tmpl --input ONEAPP_LDAP_ENABLE=NO"))]
    Instantiate {
        /// A OneFlow service template
        service_template: PathBuf,
        /// The VM templates that it names; the lab's ids count from 0
        vm_templates: Vec<PathBuf>,
        /// A value for a service input, in place of its default
        #[arg(long, value_name = "NAME=VALUE", value_parser = name_and_value)]
        input: Vec<(String, String)>,
    },
    /// List the live VMs
    #[command(after_help = example("vms --all --json"))]
    Vms {
        /// List the terminated ones too
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print what a VM's agent has logged, also after the VM is gone; or a real `oned`, `oneflow` or `onegate`
    #[command(after_help = example("logs controller --daemons"))]
    Logs {
        #[command(flatten)]
        target: Target,
        /// Print the logs of Slurm, Munge and sshd instead
        #[arg(long)]
        daemons: bool,
    },
    /// Show the state of the OneFlow service and its roles
    #[command(after_help = example("service --json"))]
    Service {
        #[command(flatten)]
        format: Format,
    },
    /// List the latest requests that VMs have sent to OneGate or to oned
    #[command(after_help = example("requests --json"))]
    Requests {
        #[command(flatten)]
        format: Format,
    },
    /// Print or set one attribute of a VM
    #[command(after_help = example("attribute 2 SLURM_NODENAME"))]
    Attribute {
        #[command(flatten)]
        target: Target,
        /// The attribute's name
        key: String,
        /// Any text, which is stored as it is
        #[arg(allow_hyphen_values = true)]
        value: Option<String>,
    },
    /// Do what `oneflow scale` does; a lower number ends the oldest VMs
    #[command(after_help = example("scale worker 5"))]
    Scale {
        /// The pool to scale
        pool: String,
        /// How many VMs it is to have
        #[arg(value_name = "N")]
        cardinality: u32,
    },
    /// Change a pool's template, for the VMs that it creates from now on
    #[command(after_help = example("resize worker --cpus 4 --memory 8GiB"))]
    Resize {
        /// The pool to change
        pool: String,
        /// The number of CPUs
        #[arg(long)]
        cpus: Option<u32>,
        /// The amount of memory, with a unit
        #[arg(long)]
        memory: Option<Size>,
        /// The number of GPUs
        #[arg(long)]
        gpus: Option<u32>,
        /// The VMs' name, and so their host name; it may use $ROLE_NAME, $VM_NUMBER and $SERVICE_ID
        #[arg(long)]
        vm_name: Option<String>,
    },
    /// Shut a VM down and delete it
    #[command(after_help = example("terminate 2"))]
    Terminate {
        #[command(flatten)]
        target: Target,
    },
    /// Make a VM vanish, with no shutdown and no copy back of its disks, like `onevm recover --delete`
    #[command(after_help = example("kill worker-0--service-1"))]
    Kill {
        #[command(flatten)]
        target: Target,
    },
    /// Lose a VM's host: the VM stops, and stays listed as UNKNOWN
    #[command(after_help = example("crash 2"))]
    Crash {
        #[command(flatten)]
        target: Target,
    },
    /// Pause a VM behind OpenNebula's back: nothing in it runs or answers, and its watchdog stands still
    #[command(after_help = example("freeze controller"))]
    Freeze {
        #[command(flatten)]
        target: Target,
    },
    /// Let a frozen VM go on
    #[command(after_help = example("thaw 2"))]
    Thaw {
        #[command(flatten)]
        target: Target,
    },
    /// Lose the packets between a VM and some others. With none named, mend its cut
    #[command(after_help = example("cut controller peer cloud --way out"))]
    Cut {
        #[command(flatten)]
        target: Target,
        /// Whom to cut it from
        #[arg(value_name = "FROM")]
        parties: Vec<Party>,
        /// Which packets are lost
        #[arg(long, default_value = "both")]
        way: Way,
    },
    /// Shut a VM down, and keep its disk
    #[command(after_help = example("poweroff 2 --hard"))]
    Poweroff {
        #[command(flatten)]
        target: Target,
        /// Pull the plug instead
        #[arg(long)]
        hard: bool,
    },
    /// Shut a VM down, and boot it again
    #[command(after_help = example("reboot controller"))]
    Reboot {
        #[command(flatten)]
        target: Target,
        /// Reset it instead
        #[arg(long)]
        hard: bool,
    },
    /// Boot a VM that is powered off or has crashed
    #[command(after_help = example("resume 2"))]
    Resume {
        #[command(flatten)]
        target: Target,
    },
    /// Try again the boot or the copy of disks that has failed, like `onevm recover --retry`
    #[command(after_help = example("retry 2"))]
    Retry {
        #[command(flatten)]
        target: Target,
    },
    /// Give a VM another name in OpenNebula. The lab's commands go on knowing it by its host name
    #[command(after_help = example("rename 2 experiment"))]
    Rename {
        #[command(flatten)]
        target: Target,
        /// Its new name
        #[arg(value_name = "NAME")]
        new_name: String,
    },
    /// Give later VMs other agents, as a new image would. VMs that have booted keep theirs
    #[command(after_help = example("programs target/release"))]
    Programs {
        /// The folder with `oneburst` and `oneburst-worker`
        folder: PathBuf,
    },
    /// Begin every scheduled backup now, as if its time had come
    #[command(after_help = example("run-backups"))]
    RunBackups,
    /// Give a powered-off VM another address, and print it
    #[command(after_help = example("readdress controller"))]
    Readdress {
        #[command(flatten)]
        target: Target,
    },
    /// Switch a fault on or off
    #[command(after_help = format!("{}\n{}", fault_list(), example("fault no-capacity on --pool worker --room 1")))]
    Fault {
        /// One of the faults below
        #[arg(value_name = "NAME")]
        fault: Fault,
        /// `off` ends the fault for every pool
        switch: Switch,
        /// Affect only this pool, or `controller`
        #[arg(long)]
        pool: Option<String>,
        /// Affect only this cloud
        #[arg(long)]
        cloud: Option<String>,
        /// For no-capacity, no-lease and no-quota, how many more VMs fit
        #[arg(long, default_value_t = 0, value_name = "N")]
        room: u32,
    },
    /// Do what `oneflow recover` does
    #[command(after_help = example("recover"))]
    Recover,
    /// Restart oneflow-server
    #[command(after_help = example("restart-flow"))]
    RestartFlow,
    #[command(hide = true)]
    Daemon,
    #[command(hide = true)]
    VmInit,
    #[command(hide = true)]
    OpennebulaDriver,
}

#[derive(Args)]
pub struct Up {
    /// A cluster file [default: one pool, `worker`, of three VMs]
    pub file: Option<PathBuf>,
    /// Start only OpenNebula, for `workstation` or `instantiate` to start a cluster on
    #[arg(long, conflicts_with_all = ["file", "boot_script"])]
    pub empty: bool,
    /// Start a site's own Slurm instead, with N nodes and no oneburst running. FILE becomes its head node's config.toml
    #[arg(long, value_name = "N", conflicts_with = "empty", value_parser = clap::value_parser!(u32).range(1..=200))]
    pub site: Option<u32>,
    /// Lines for the site's slurm.conf, which take the place of the lab's with the same key
    #[arg(long, value_name = "FILE", requires = "site")]
    pub site_conf: Option<PathBuf>,
    /// How long each worker runs before its agent starts
    #[arg(long, default_value = "0", value_name = "SECONDS", value_parser = seconds)]
    pub boot_delay: Duration,
    /// Return as soon as the controller's VM runs
    #[arg(long)]
    pub no_wait: bool,
    /// How long to wait for the cluster, beyond the boot delay
    #[arg(long, default_value = "120", value_name = "SECONDS", value_parser = seconds)]
    pub timeout: Duration,
    /// Have a fault on from the start; see `fault --help`
    #[arg(long, value_name = "NAME[=POOL]")]
    pub fault: Vec<ScopedFault>,
    /// Run a script in place of the agent on a pool's VMs, with CONTROLLER_IP and VM_HOSTNAME set
    #[arg(long, value_name = "POOL=FILE", value_parser = pool_and_file)]
    pub boot_script: Vec<(String, PathBuf)>,
    /// Run the real oned, OneFlow and OneGate that are installed under PREFIX, in place of the emulator
    #[arg(long, env = "ONEBURST_LAB_OPENNEBULA", value_name = "PREFIX")]
    pub opennebula: Option<OsString>,
    /// Have OpenNebula's own QEMU driver boot this image, in place of the lab's VMs
    #[arg(long, value_name = "IMAGE", requires = "empty")]
    pub qemu: Option<PathBuf>,
    /// Give one pool's VMs another Debian suite, and so another Slurm, than the rest
    #[arg(long, value_name = "POOL=SUITE", value_parser = pool_and_suite)]
    pub pool_suite: Vec<(String, Suite)>,
    /// Divide the CPUs of one pool's VMs into sockets, with that many threads to a core
    #[arg(long, value_name = "POOL=SOCKETSxTHREADS", value_parser = pool_and_topology)]
    pub topology: Vec<(String, Topology)>,
    /// Lay this folder over the root of every VM, to give them more software
    #[arg(long, value_name = "DIR")]
    pub layer: Option<PathBuf>,
    #[command(flatten)]
    pub cloud: CloudOptions,
    #[command(flatten)]
    pub root: Root,
}

#[derive(Args)]
pub struct Root {
    /// The Debian suite of the VMs, which decides their Slurm
    #[arg(long, env = "ONEBURST_LAB_SUITE", default_value = "trixie", ignore_case = true)]
    pub suite: Suite,
    /// The Debian mirror to build the root from [default: mmdebstrap's own]
    #[arg(long, env = "ONEBURST_LAB_MIRROR", hide_env_values = true)]
    pub mirror: Option<String>,
    /// The mirror is a snapshot: accept its lists of packages past their date. Their signatures are still checked
    #[arg(long, env = "ONEBURST_LAB_SNAPSHOT", value_parser = clap::builder::BoolishValueParser::new())]
    pub snapshot: bool,
}

impl Root {
    /// The path of the root of a suite, which is built first if need be.
    pub fn prepare(&self, suite: Suite) -> anyhow::Result<PathBuf> {
        image::prepare(suite, &Mirror { url: self.mirror.as_deref(), is_snapshot: self.snapshot })
    }
}

#[derive(Args)]
pub struct Target {
    /// `controller`, a VM's id or its host name
    pub vm: String,
}

#[derive(Args)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Switch {
    On,
    Off,
}

fn fault_list() -> String {
    Fault::all().fold("Faults:\n".to_owned(), |list, (_, name, effect)| list + &format!("  {name:<18} {effect}\n"))
}

fn pool_and_file(typed: &str) -> Result<(String, PathBuf), &'static str> {
    typed.split_once('=').map(|(pool, file)| (pool.to_owned(), file.into())).ok_or("give a pool, `=` and a file")
}

fn pool_and_suite(typed: &str) -> Result<(String, Suite), &'static str> {
    let parsed =
        typed.split_once('=').and_then(|(pool, suite)| Some((pool.to_owned(), Suite::from_str(suite, true).ok()?)));
    parsed.ok_or("give a pool, `=` and trixie or forky")
}

fn pool_and_topology(typed: &str) -> Result<(String, Topology), &'static str> {
    let count = |text: &str| text.trim().parse().ok().filter(|count| (1..=64).contains(count));
    let parsed = typed.split_once('=').and_then(|(pool, counts)| {
        let (sockets, threads) = counts.split_once(['x', 'X'])?;
        Some((pool.to_owned(), Topology { sockets: count(sockets)?, threads_per_core: count(threads)? }))
    });
    parsed.ok_or("give a pool, `=`, and its sockets and threads, as in worker=2x2")
}

fn name_and_value(typed: &str) -> Result<(String, String), &'static str> {
    typed.split_once('=').map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("give a name, `=` and a value")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_an_example_of_itself_that_parses() {
        Cli::command().debug_assert();
        for command in Cli::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let help = command.get_after_help().unwrap_or_else(|| panic!("{command} has no example")).to_string();
            let words = shlex::split(help.lines().last().unwrap()).unwrap();
            let parsed = Cli::command().try_get_matches_from(words).unwrap();
            assert_eq!(parsed.subcommand_name(), Some(command.get_name()));
        }
    }

    #[test]
    fn a_time_is_a_plain_number_of_seconds() {
        assert_eq!(seconds("1.5"), Ok(Duration::from_millis(1500)));
        for typed in ["-1", "NaN", "inf", "5s", ""] {
            assert!(seconds(typed).is_err(), "{typed}");
        }
    }
}
