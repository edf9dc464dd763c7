//! An empty lab, and the machine from which one deploys on it. It takes the host's `ssh` and `ssh-keygen`.

use std::path::Path;

use serde_json::Value;

use crate::{Lab, wait_until};

pub struct Workstation {
    pub lab: Lab,
    folder: tempfile::TempDir,
}

impl Workstation {
    /// Takes further options of `up`.
    pub fn new(options: &[&str]) -> Self {
        let lab = Lab::unstarted();
        lab.run(&[&["up", "--empty"], options].concat());
        Self::beside(lab)
    }

    /// For a lab whose cluster file has clouds.
    pub fn beside(lab: Lab) -> Self {
        Self { lab, folder: tempfile::tempdir().unwrap() }
    }

    pub fn write(&self, name: &str, text: impl ToString) -> String {
        let path = self.folder.path().join(name);
        std::fs::write(&path, text.to_string()).unwrap();
        path.to_str().unwrap().to_owned()
    }

    /// Slurm refuses a job for an empty pool until the controller has seen one of its VMs.
    #[track_caller]
    pub fn wait_for_shapes(&self) {
        wait_until("the cluster to take jobs", || {
            let status = self.lab.attempt(&["exec", "controller", "--", "oneburst", "status", "--json"]);
            serde_json::from_slice::<Value>(&status.stdout).is_ok_and(|status| status["ready"] == true)
        });
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let script = format!("cd \"$0\"; {script}");
        self.lab.run(&[
            "workstation",
            "--",
            "timeout",
            "3600",
            "sh",
            "-ec",
            &script,
            self.folder.path().to_str().unwrap(),
        ])
    }

    /// Deploys `cluster.toml` with a new SSH key, and returns the line that logs in.
    #[track_caller]
    pub fn deploy(&self, options: &str) -> String {
        self.run("ssh-keygen -q -t ed25519 -N '' -f key");
        self.run(&format!("oneburst deploy cluster.toml --ssh-key key.pub {options}"))
    }

    /// Runs a shell line as root, by a `login` line such as `deploy` prints.
    #[track_caller]
    pub fn ssh(&self, login: &str, script: &str) -> String {
        let options =
            "-F none -i key -o IdentitiesOnly=yes -o UserKnownHostsFile=known -o StrictHostKeyChecking=accept-new";
        self.write("script", script);
        self.run(&format!("{login} {options} -n \"$(cat script)\""))
    }

    /// Starts a service from the templates called `elastic` in a folder of the checkout.
    #[track_caller]
    pub fn instantiate_elastic(&self, folder: &str) {
        self.instantiate_edited_elastic(folder, |_| ());
        self.wait_for_shapes();
    }

    /// Like [`Self::instantiate_elastic`], with a change to the service template, and without waiting.
    #[track_caller]
    pub fn instantiate_edited_elastic(&self, folder: &str, edit: impl FnOnce(&mut Value)) {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(folder);
        let read = |name: &str| std::fs::read_to_string(folder.join(name)).unwrap();
        let service = read("elastic.service.json").replace("\"template_id\": -1", "\"template_id\": 0");
        let service = service.replace(r#""IMAGE": "oneburst","#, r#""IMAGE": "oneburst", "IMAGE_UNAME": "oneadmin","#);
        let image_datastore = if Lab::has_real_servers() { "101" } else { "1" };
        for disk in ["state", "home"].into_iter().filter(|_| service.contains("STATE_DISKS")) {
            self.lab.call_oned("one.image.allocate", &[&read(&format!("elastic.{disk}.image.tmpl")), image_datastore]);
        }
        let vm = read("elastic.vm.tmpl").replace("IMAGE = ", "IMAGE_UNAME = \"oneadmin\", IMAGE = ");
        let mut service: Value = serde_json::from_str(&service).unwrap();
        edit(&mut service);
        let service = self.write("service.json", service);
        let vm = self.write("vm.tmpl", vm);
        // Its workers may have more CPUs than this host can bind tasks to.
        self.lab.run(&["instantiate", &service, &vm, "--input", "ONEBURST_SLURM_TASKPLUGIN=task/none"]);
    }
}
