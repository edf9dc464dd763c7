//! What a test can ask of the cluster in a lab.

use serde::Deserialize;
use serde_json::Value;

use crate::{Lab, wait_for, wait_until};

pub const NEW_MUNGE_KEY: &str =
    "cd /etc/munge; head -c 64 /dev/urandom >new; chown munge: new; chmod 600 new; mv new munge.key";

#[derive(Clone, Debug, Deserialize)]
pub struct Vm {
    pub id: u32,
    /// None with OneFlow.
    pub cloud: Option<String>,
    pub role: String,
    pub hostname: String,
    pub ip: Option<String>,
    pub state: String,
    pub started_ms: Option<u64>,
    pub created_ms: u64,
    pub ended_ms: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: String,
    pub state: String,
}

/// A batch job of the ordinary user's that runs until it is told to end.
pub struct Job<'a> {
    lab: &'a Lab,
    pub id: u32,
}

impl Lab {
    /// Live workers, oldest first.
    pub fn workers(&self) -> Vec<Vm> {
        self.workers_ever().into_iter().filter(|vm| vm.state != "DONE").collect()
    }

    /// The emulator counts VMs from 1, and a real oned from 0.
    pub fn controller_id(&self) -> u32 {
        self.json::<Vec<Vm>>(&["vms"]).into_iter().find(|vm| vm.role == "controller").expect("there is a controller").id
    }

    pub fn workers_ever(&self) -> Vec<Vm> {
        self.json::<Vec<Vm>>(&["vms", "--all"]).into_iter().filter(|vm| vm.role != "controller").collect()
    }

    #[track_caller]
    pub fn vm_of(&self, node: &str) -> Vm {
        self.workers().into_iter().find(|vm| vm.hostname == node).expect("the node has a VM")
    }

    #[track_caller]
    pub fn nodes(&self) -> Vec<Node> {
        let node =
            |line: &str| line.split_once(' ').map(|(name, state)| Node { name: name.into(), state: state.into() });
        self.root("sinfo --noheader --Node --partition=all --format='%N %T' | sort").lines().filter_map(node).collect()
    }

    /// Waits until Slurm has these many nodes, and all are idle.
    #[track_caller]
    pub fn wait_for_idle(&self, count: usize) -> Vec<String> {
        wait_for(&format!("{count} idle nodes"), || {
            let nodes = self.nodes();
            let settled = nodes.len() == count && nodes.iter().all(|node| node.state == "idle");
            settled.then(|| nodes.into_iter().map(|node| node.name).collect())
        })
    }

    #[track_caller]
    pub fn wait_for_no_workers(&self) {
        wait_until("the last worker to go", || self.workers().is_empty() && self.nodes().is_empty());
    }

    /// How many VMs of each of these pools `work` boots, starting from none and ending with none.
    #[track_caller]
    pub fn booted_by<const N: usize>(&self, pools: [&str; N], work: impl FnOnce()) -> [usize; N] {
        self.wait_for_no_workers();
        // A VM that the controller still sees counts against `max`.
        wait_until("the controller to see none", || {
            self.status()["pools"].as_array().unwrap().iter().all(|pool| pool["vms"] == 0)
        });
        let before = self.workers_ever().len();
        work();
        self.wait_for_no_workers();
        let booted = self.workers_ever().split_off(before);
        pools.map(|pool| booted.iter().filter(|vm| vm.role == pool).count())
    }

    pub fn has_slurm_24_11(&self) -> bool {
        self.user("sbatch --version").contains(" 24.11.")
    }

    /// Writes a file in the controller's /etc/oneburst.
    #[track_caller]
    pub fn put(&self, name: &str, text: &str) {
        let write = "mkdir -p /etc/oneburst; printf %s \"$1\" >\"/etc/oneburst/$0\"";
        self.run(&["exec", "controller", "--", "sh", "-ec", write, name, text]);
    }

    /// Writes the controller's own configuration file.
    #[track_caller]
    pub fn configure(&self, text: &str) {
        self.put("config.toml", text);
    }

    /// Returns when the cluster takes jobs again. `how` is `reboot` or `reboot --hard`.
    #[track_caller]
    pub fn reboot_controller(&self, how: &str) {
        self.act(how, "controller");
        self.wait_until_ready();
    }

    #[track_caller]
    pub fn replace_the_munge_key(&self) {
        self.root(NEW_MUNGE_KEY);
    }

    /// What `status` has against the cluster, as one text.
    #[track_caller]
    pub fn problems(&self) -> String {
        let problems = self.status()["problems"].take();
        problems.as_array().unwrap().iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n")
    }

    #[track_caller]
    pub fn state_and_reason(&self, node: &str) -> String {
        self.root(&format!("sinfo --noheader --partition=all --nodes={node} --format='%T %E'"))
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.user("oneburst status --json || [ $? = 3 ]")).unwrap()
    }

    /// Whether the cluster is healthy or degraded.
    #[track_caller]
    pub fn status_text(&self) -> String {
        self.user("oneburst status || [ $? = 3 ]")
    }

    pub fn service_state(&self) -> String {
        self.json::<Value>(&["service"])["state"].as_str().unwrap().to_owned()
    }

    /// The requests that OneGate has had, or with the direct provider oned.
    pub fn requests(&self) -> Vec<Value> {
        serde_json::from_value(self.json::<Value>(&["requests"])["requests"].take()).unwrap()
    }

    /// How many VMs have been asked of any oned, whether or not it made them.
    pub fn requests_for_vms(&self) -> usize {
        self.requests()
            .iter()
            .filter(|request| request["path"] == "one.vm.allocate" || request["path"] == "one.template.instantiate")
            .count()
    }

    /// The cloud of each live worker, oldest first.
    pub fn clouds(&self) -> Vec<String> {
        self.workers().into_iter().filter_map(|vm| vm.cloud).collect()
    }

    /// Each time that a pool was grown: the pool, and how many VMs it was to have.
    pub fn scales(&self) -> Vec<(String, u64)> {
        self.timed_scales().into_iter().map(|(_, pool, vms)| (pool, vms)).collect()
    }

    /// The same, with the time in milliseconds. oned is asked for one VM at a time, so there those that a pool gets
    /// within a second of each other count as one scale.
    pub fn timed_scales(&self) -> Vec<(u64, String, u64)> {
        let scale = |request: &Value| {
            let pool = request["path"].as_str()?.strip_prefix("/service/role/")?.to_owned();
            Some((request["at_ms"].as_u64()?, pool, request["cardinality"].as_u64()?))
        };
        let vms = self.workers_ever();
        let is_followed = |vm: &Vm| {
            vms.iter().any(|next| next.role == vm.role && next.id > vm.id && next.created_ms < vm.created_ms + 1000)
        };
        let size_after = |last: &Vm| {
            let is_there = |vm: &&Vm| vm.id <= last.id && vm.ended_ms.is_none_or(|at| at > last.created_ms);
            (
                last.created_ms,
                last.role.clone(),
                vms.iter().filter(|vm| vm.role == last.role).filter(is_there).count() as u64,
            )
        };
        let direct = vms.iter().filter(|vm| vm.cloud.is_some() && !is_followed(vm)).map(size_after);
        self.requests().iter().filter_map(scale).chain(direct).collect()
    }

    /// As workers are given it.
    pub fn munge_key(&self) -> String {
        self.root("base64 --wrap=0 /etc/munge/munge.key")
    }

    /// A VM's token for OneGate, or else what its context has for the channel or for oned.
    pub fn token_of(&self, vm: &str) -> String {
        self.on(vm, "cd $ONEBURST_CONTEXT_DIR; cat token.txt 2>/dev/null || { . ./context.sh; echo $CHANNEL_TOKEN$ONED_TOKENS; }")
    }

    /// Waits until the controller has turned its loop that many more times, each with a fresh reading of Slurm.
    #[track_caller]
    pub fn let_the_controller_look(&self, turns: usize) {
        let read_at = || self.status()["slurm"]["read_at_ms"].clone();
        for _ in 0..turns {
            let before = read_at();
            wait_until("the controller to read Slurm", || read_at() != before);
        }
    }

    /// Waits until slurmctld has saved its state, as it does within seconds of a change.
    #[track_caller]
    pub fn let_slurm_save(&self) {
        self.root("touch /run/mark; scontrol update nodename=$(sinfo -hN -o%N | head -n 1) comment=$$");
        self.user("sbatch --hold --wrap true");
        let folder = self.root("scontrol show config | sed -n 's/^StateSaveLocation *= //p'");
        let saved = format!("cd {folder}; find job_state node_state -newer /run/mark 2>/dev/null | wc -l");
        wait_until("Slurm to save its state", || self.root(&saved) == "2");
    }

    /// Adds waiting jobs by the thousand, each thousand of another size. Changing part of an array gives each task of that part a
    /// record of its own, which is far quicker than an sbatch for each.
    #[track_caller]
    pub fn fill_the_queue(&self, jobs: u32, options: &str) {
        for thousand in 0..jobs / 1000 {
            let size = format!("-n{} --mem={}", if thousand % 10 == 9 { 2 } else { 1 }, 100 + thousand % 100);
            let id = self.user(&format!("sbatch --parsable --array=1-1000 {size} {options} --wrap 'sleep 9999'"));
            self.root(&format!("scontrol update jobid={id}_[1-999] comment=split"));
        }
    }

    #[track_caller]
    pub fn submit(&self, options: &str) -> Job<'_> {
        self.submit_doing(options, "true")
    }

    /// A job that runs `command` before it waits to be let end.
    #[track_caller]
    pub fn submit_doing(&self, options: &str, command: &str) -> Job<'_> {
        let work =
            format!("hostname >>starts-$SLURM_JOB_ID; {command}; until [ -e end-$SLURM_JOB_ID ]; do sleep 0.5; done");
        let id = self.user(&format!("sbatch --parsable {options} --wrap '{work}'"));
        Job { lab: self, id: id.parse().unwrap() }
    }
}

impl Job<'_> {
    /// The node on which it began, for each time that it did.
    pub fn starts(&self) -> Vec<String> {
        self.lab.user(&format!("cat starts-{} 2>/dev/null || true", self.id)).lines().map(str::to_owned).collect()
    }

    /// Waits for its `nth` start, and returns the node.
    #[track_caller]
    pub fn wait_for_start(&self, nth: usize) -> String {
        wait_for(&format!("start {nth} of job {}", self.id), || self.starts().get(nth - 1).cloned())
    }

    #[track_caller]
    pub fn state(&self) -> String {
        self.lab.root(&format!("squeue --noheader --states=all --jobs={} --format=%T", self.id))
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) {
        wait_until(&format!("job {} to be {state}", self.id), || self.state() == state);
    }

    #[track_caller]
    pub fn why(&self) -> String {
        self.lab.user(&format!("oneburst why {}", self.id))
    }

    /// Lets it end, and checks that it completes having begun just that many times.
    #[track_caller]
    pub fn completes(&self, starts: usize) {
        self.lab.user(&format!("touch end-{}", self.id));
        self.wait_for_state("COMPLETED");
        assert_eq!(self.starts().len(), starts, "job {} began on {:?}", self.id, self.starts());
    }
}
