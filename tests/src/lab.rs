//! One lab, through the command line that people use.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

use quick_xml::escape::{escape, unescape};
use serde::de::DeserializeOwned;

/// Commands of `nft`.
pub(crate) const CUT_OFF: &str = "table ip silence { chain input { type filter hook input priority 0; iif != lo drop; }; \
                                  chain output { type filter hook output priority 0; oif != lo drop; }; }";
pub(crate) const RECONNECT: &str = "delete table ip silence";

/// A running lab. It ends by itself if this process is killed.
///
/// When a test drops it, it checks that `doctor` and `status` agree, and is taken down.
pub struct Lab {
    name: String,
    /// The folder of `oneburst-lab` and the agents.
    programs: PathBuf,
}

impl Lab {
    /// A lab that has not been started.
    pub fn unstarted() -> Self {
        Self::of_programs(Self::programs())
    }

    /// An unstarted lab of other programs, such as an earlier release's.
    pub fn of_programs(programs: PathBuf) -> Self {
        static STARTED: AtomicU32 = AtomicU32::new(0);
        let name = format!("t{}-{}", std::process::id(), STARTED.fetch_add(1, Ordering::Relaxed));
        Self { name, programs }
    }

    #[track_caller]
    pub fn up(cluster_file: &str) -> Self {
        Self::up_with(cluster_file, &[])
    }

    #[track_caller]
    pub fn up_with(cluster_file: &str, options: &[&str]) -> Self {
        Self::unstarted().start(cluster_file, options)
    }

    /// For a scenario that is about OneFlow or OneGate themselves, or needs VMs that the controller has not made.
    #[track_caller]
    pub fn on_oneflow(cluster_file: &str, options: &[&str]) -> Self {
        Self::unstarted().start_as_written(cluster_file, options)
    }

    #[track_caller]
    pub fn start(self, cluster_file: &str, options: &[&str]) -> Self {
        let needs_a_cloud = Self::runs_direct() && !cluster_file.contains("[clouds.");
        self.start_as_written(
            &(cluster_file.to_owned() + if needs_a_cloud { "\n[clouds.home]\n" } else { "" }),
            options,
        )
    }

    #[track_caller]
    pub(crate) fn start_as_written(self, cluster_file: &str, options: &[&str]) -> Self {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(cluster_file.as_bytes()).unwrap();
        self.run(&[&["up", file.path().to_str().unwrap()], options].concat());
        self
    }

    /// Whether a scenario whose file names no cloud is given one, and so the direct provider.
    pub fn runs_direct() -> bool {
        std::env::var("ONEBURST_TEST_PROVIDER").is_ok_and(|provider| provider == "direct")
    }

    pub fn has_real_servers() -> bool {
        std::env::var_os("ONEBURST_LAB_OPENNEBULA").is_some_and(|prefix| !prefix.is_empty())
    }

    /// The folder of the programs that were built with this one.
    pub fn programs() -> PathBuf {
        let this = std::env::current_exe().unwrap();
        let dir = this.ancestors().skip(1).take(2).find(|dir| dir.join("oneburst-lab").exists());
        dir.expect("oneburst-lab has not been built; `make test` and `make bench` build it first").to_owned()
    }

    /// `oneburst-lab`, set to this lab.
    pub fn command(&self) -> Command {
        let mut command = crate::command_in_own_session(self.programs.join("oneburst-lab"));
        command.env("ONEBURST_LAB", &self.name).env("ONEBURST_LAB_OWNER", std::process::id().to_string());
        command.stdin(Stdio::null());
        command
    }

    pub fn attempt(&self, args: &[&str]) -> Output {
        self.command().args(args).output().unwrap()
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> String {
        let output = self.attempt(args);
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{args:?} failed:\n{stdout}{stderr}");
        stdout.trim_end().to_owned()
    }

    #[track_caller]
    pub fn json<T: DeserializeOwned>(&self, args: &[&str]) -> T {
        serde_json::from_str(&self.run(&[args, &["--json"]].concat())).unwrap()
    }

    /// Runs a shell line as root in a VM.
    #[track_caller]
    pub fn on(&self, vm: impl ToString, script: &str) -> String {
        self.run(&["exec", &vm.to_string(), "--", "timeout", "100", "sh", "-ec", script])
    }

    #[track_caller]
    pub fn root(&self, script: &str) -> String {
        self.on("controller", script)
    }

    /// Runs a shell line as root in a VM, with a file of the host as its input.
    #[track_caller]
    pub fn send(&self, vm: impl ToString, file: &Path, script: &str) {
        let mut command = self.command();
        command.args(["exec", &vm.to_string(), "--", "timeout", "100", "sh", "-ec", script]);
        let output = command.stdin(std::fs::File::open(file).unwrap()).output().unwrap();
        assert!(output.status.success(), "{script} failed: {}", String::from_utf8_lossy(&output.stderr));
    }

    /// Runs a shell line on the controller as an ordinary user, in their home.
    #[track_caller]
    pub fn user(&self, script: &str) -> String {
        let script = format!("cd; {script}");
        self.run(&["exec", "--user", "researcher", "controller", "--", "timeout", "100", "sh", "-ec", &script])
    }

    /// Does something to a VM, such as `kill`.
    #[track_caller]
    pub fn act(&self, action: &str, vm: impl ToString) {
        self.run(&action.split(' ').chain([vm.to_string().as_str()]).collect::<Vec<_>>());
    }

    /// Takes what follows `oneburst-lab fault`.
    #[track_caller]
    pub fn fault(&self, words: &str) {
        self.run(&["fault"].into_iter().chain(words.split(' ')).collect::<Vec<_>>());
    }

    /// From now on every packet to or from that one VM is lost, and its cloud goes on showing it as running.
    #[track_caller]
    pub fn cut_off(&self, vm: impl ToString) {
        self.run(&["exec", &vm.to_string(), "--", "nft", CUT_OFF]);
    }

    #[track_caller]
    pub fn reconnect(&self, vm: impl ToString) {
        self.run(&["exec", &vm.to_string(), "--", "nft", RECONNECT]);
    }

    /// Runs `oneburst` on the workstation, with that cluster file after its words.
    pub fn on_the_workstation(&self, words: &str, cluster_file: &str) -> Output {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, cluster_file).unwrap();
        self.command().args(["workstation", "--", "oneburst"]).args(words.split(' ')).arg(file.path()).output().unwrap()
    }

    /// Makes one XML-RPC call to the first cloud's oned, as the workstation's account, and returns the value in the
    /// answer. An argument that is a number is sent as one.
    #[track_caller]
    pub fn call_oned(&self, method: &str, arguments: &[&str]) -> String {
        let parameter = |argument: &&str| match argument.parse::<i32>() {
            Ok(number) => format!("<param><value><i4>{number}</i4></value></param>"),
            Err(_) => format!("<param><value><string>{}</string></value></param>", escape(*argument)),
        };
        let credentials = self.run(&["workstation", "--", "sh", "-c", "cat \"$ONE_AUTH\""]);
        let parameters: String = [credentials.as_str()].iter().chain(arguments).map(parameter).collect();
        let call = format!("<methodCall><methodName>{method}</methodName><params>{parameters}</params></methodCall>");
        let post = "curl --silent --show-error --noproxy '*' --max-time 30 --header 'Content-Type: text/xml' \
                    --data-binary \"$0\" \"$ONE_XMLRPC\"";
        let answer = self.run(&["workstation", "--", "sh", "-c", post, &call]);
        let value = answer.split_once("<boolean>1</boolean>").and_then(|(_, rest)| {
            let (_, typed_value) = rest.split_once("<value>")?;
            Some(typed_value.split_once('>')?.1.split_once('<')?.0)
        });
        unescape(value.unwrap_or_else(|| panic!("{method} has failed: {answer}"))).unwrap().into_owned()
    }

    /// Returns what `oneburst deploy` has said on the way.
    #[track_caller]
    pub fn deploy(&self, options: &str, cluster_file: &str) -> String {
        let output = self.on_the_workstation(format!("deploy --timeout=100s {options}").trim_end(), cluster_file);
        let messages = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(output.status.success(), "{messages}");
        messages
    }

    pub fn log(&self, vm: impl ToString) -> String {
        String::from_utf8_lossy(&self.attempt(&["logs", &vm.to_string()]).stdout).into_owned()
    }

    /// Sends a signal to a VM's process, found by how its command line begins.
    #[track_caller]
    pub fn signal(&self, vm: impl ToString, signal: &str, command: &str) {
        self.on(vm, &format!("pkill -{signal} -f '^[a-z/]*{command}'"));
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let has_failed = std::thread::panicking();
        // A benchmark is no scenario, and an earlier release's programs are as they are.
        let is_a_scenario = std::env::var_os("NEXTEST").is_some();
        let is_judged = !has_failed && is_a_scenario && self.programs == Self::programs();
        let disagreement = if is_judged { self.lasting_disagreement() } else { None };
        if has_failed || disagreement.is_some() {
            let state = "oneburst status; sinfo -N -o '%N %T %E'; squeue | head -n 20; \
                         cd /var/log/oneburst; tail -n 15 slurmctld.log; tail -n 40 agent.log";
            for args in [
                &["logs", "controller"][..],
                &["vms", "--all"],
                &["exec", "controller", "--", "timeout", "9", "sh", "-c", state],
            ] {
                println!("{}", String::from_utf8_lossy(&self.attempt(args).stdout));
            }
        }
        self.attempt(&["down"]);
        if let Some(disagreement) = disagreement {
            panic!("at the end of the scenario, {disagreement}");
        }
    }
}
