//! A cluster that outlives its VMs: `[state]`, `upgrade`, `stop`, `start` and login nodes.
//!
//! A lab's VMs have no block devices, so here the disks are folders. `make test-state-vm` has real ones.

mod copies;
mod first_hour;
mod login;
mod standby;
mod state;
mod upgrade;

use std::io::Write;
use std::process::{Child, Stdio};

use oneburst_tests::{Lab, Vm};
use tempfile::NamedTempFile;

const DIRECT: &str = "[clouds.home]\nendpoint = 'http://10.77.0.1:2633/RPC2'\n";
const STATE: &str = "[state]\nhome = '2GiB'\nsize = '1GiB'\n";
const KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA";
const OTHER_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB";
const WORKERS: &str = "[pools.worker]\nmin = 1\nmax = 2\ncpus = 1\nmemory = '1GiB'\n";

/// A lab, and the cluster file on its workstation. With clouds, the lab has deployed that already.
struct Site {
    lab: Lab,
    file: NamedTempFile,
}

impl Site {
    fn new(cluster_file: &str) -> Self {
        Self::with(cluster_file, &[])
    }

    /// Takes further options of `up`.
    fn with(cluster_file: &str, options: &[&str]) -> Self {
        let site = Self { lab: Lab::unstarted(), file: NamedTempFile::new().unwrap() };
        site.write(cluster_file);
        let what = if cluster_file.contains("[clouds.") { site.file.path().to_str().unwrap() } else { "--empty" };
        site.lab.run(&[&["up", what], options].concat());
        site
    }

    fn write(&self, cluster_file: &str) {
        std::fs::write(&self.file, cluster_file).unwrap();
    }

    /// Starts `oneburst` on the workstation, with that answer to any question.
    fn begin(&self, words: &str, answer: &str) -> Child {
        let mut command = self.lab.command();
        command.args(["workstation", "--", "oneburst"]).args(words.split(' ')).arg(self.file.path());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(answer.as_bytes()).ok();
        child
    }

    /// All that it has printed, as an error if it has failed.
    fn attempt(&self, words: &str) -> Result<String, String> {
        outcome(self.begin(words, ""))
    }

    #[track_caller]
    fn run(&self, words: &str) -> String {
        self.attempt(words).unwrap_or_else(|said| panic!("{words} has failed: {said}"))
    }

    #[track_caller]
    fn deploy(&self) -> String {
        self.deploy_with_key(KEY)
    }

    #[track_caller]
    fn deploy_with_key(&self, public_key: &str) -> String {
        let key = NamedTempFile::new().unwrap();
        std::fs::write(&key, public_key).unwrap();
        self.run(&format!("deploy --yes --timeout=100s --ssh-key {}", key.path().display()))
    }

    fn vms(&self, role: &str) -> Vec<Vm> {
        self.lab.json::<Vec<Vm>>(&["vms"]).into_iter().filter(|vm| vm.role == role && vm.state != "DONE").collect()
    }

    #[track_caller]
    fn controller(&self) -> Vm {
        self.vms("controller").pop().expect("there is a controller")
    }
}

fn outcome(child: Child) -> Result<String, String> {
    let output = child.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    if output.status.success() { Ok(said) } else { Err(said) }
}
