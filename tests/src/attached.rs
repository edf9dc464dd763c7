//! A site's own cluster, and oneburst attached to it.

use crate::{Lab, wait_for_words, wait_until};

pub const CONFIGLESS: &str = "SlurmctldParameters=enable_configless\n";
pub const ACCOUNTING: &str = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=controller\n";
pub const CLOUD_POOL: &str = "[pools.cloud]\nmax = 3\nidle_timeout = '2s'\n";
pub const ADD_THE_LINE: &str = "echo 'Include oneburst.conf' >>\"${SLURM_CONF:-/etc/slurm/slurm.conf}\"";

/// Every file of the site's that oneburst must leave alone, with its digest.
const DIGESTS: &str = "find /etc/slurm /etc/munge /etc/hosts /etc/passwd /etc/ssh /etc/nsswitch.conf -type f \
                       ! -name oneburst.conf ! -name slurm.conf -exec sha256sum {} + | sort";

impl Lab {
    /// A site of two nodes. `slurm_lines` go in its slurm.conf.
    #[track_caller]
    pub fn site(cluster_file: &str, slurm_lines: &str, options: &[&str]) -> Self {
        Self::unstarted().start_site(cluster_file, slurm_lines, options)
    }

    #[track_caller]
    pub fn start_site(self, cluster_file: &str, slurm_lines: &str, options: &[&str]) -> Self {
        let lines = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&lines, slurm_lines).unwrap();
        let options = [&["--site", "2", "--site-conf", lines.path().to_str().unwrap()], options].concat();
        self.start_as_written(cluster_file, &options)
    }

    /// A site that has been attached to, and whose pools take jobs.
    #[track_caller]
    pub fn attached(cluster_file: &str, slurm_lines: &str) -> Self {
        let lab = Self::site(cluster_file, slurm_lines, &[]);
        lab.attach();
        lab
    }

    /// Names `site1` as the backup controller, and moves Slurm's state to `/home`. It does not start that slurmctld.
    #[track_caller]
    pub fn add_a_backup_slurmctld(&self) {
        self.root("install -d -o slurm /home/slurm-state");
        let add = "sed -i -e '/^SlurmctldHost/a SlurmctldHost=site1' -e '/^StateSave/s|=.*|=/home/slurm-state|' \
                   \"${SLURM_CONF:-/etc/slurm/slurm.conf}\"";
        ["controller", "site1", "site2"].iter().for_each(|host| drop(self.on(host, add)));
        self.signal("controller", "KILL", "slurmctld");
        wait_until("slurmctld to use the shared folder", || self.root("ls /home/slurm-state").contains("clustername"));
        wait_for_words("primary) at controller is UP", || self.root("scontrol ping || true"));
        self.root("scontrol reconfigure");
    }

    /// Does as the manual says, and waits until the pools take jobs.
    #[track_caller]
    pub fn attach(&self) {
        self.root(&format!("oneburst attach --yes; {ADD_THE_LINE}; scontrol reconfigure"));
        self.wait_until_ready();
    }

    #[track_caller]
    pub fn wait_until_ready(&self) {
        wait_until("the cluster to be ready", || {
            self.root("oneburst status --json || true").contains("\"ready\": true")
        });
    }

    #[track_caller]
    pub fn wait_for_no_vms(&self) {
        let has_a_node = || self.root("scontrol --oneliner show nodes | grep -c DYNAMIC_NORM || true") != "0";
        wait_until("the last VM to go", || self.workers().is_empty() && !has_a_node());
    }

    /// What a command that must fail has said.
    #[track_caller]
    pub fn refusal(&self, script: &str) -> String {
        self.root(&format!("if {script} 2>&1; then exit 1; fi"))
    }
}

/// From `attach` to `detach`, on a site with [`CLOUD_POOL`], while a job of the site's runs.
pub fn burst_and_detach(lab: &Lab) {
    let site_files = || ["controller", "site1", "site2"].map(|host| lab.on(host, DIGESTS));
    let files = site_files();
    let slurm_conf = lab.root("cat /etc/slurm/slurm.conf");
    let first = lab.submit("--exclusive --nodelist=site1");
    first.wait_for_start(1);
    let its_record = || lab.root(&format!("squeue -h -j {} -O StartTime,EndTime,NodeList,RestartCnt", first.id));
    let record = its_record();
    assert!(lab.root("oneburst attach check").contains("Nothing stands in the way"));
    assert_eq!(lab.root("ls -d /etc/slurm/oneburst.conf /var/lib/oneburst /run/oneburst 2>/dev/null || true"), "");
    lab.attach();
    lab.wait_for_no_vms();

    let in_the_pool = lab.submit("--partition=cloud");
    assert!(in_the_pool.wait_for_start(1).starts_with("cloud-"));
    let vms_are_older = lab.on(in_the_pool.wait_for_start(1), "slurmd -V") != lab.root("slurmd -V");
    in_the_pool.completes(1);
    lab.wait_for_no_vms();

    let booted = lab.workers_ever().len();
    let at_home = lab.submit("--partition=batch,cloud --exclusive");
    assert_eq!(at_home.wait_for_start(1), "site2");
    let the_sites_alone = lab.submit("--partition=batch --exclusive");
    lab.let_the_controller_look(2);
    assert_eq!(lab.workers_ever().len(), booted);
    let bursting = lab.submit("--partition=batch,cloud --exclusive");
    assert!(bursting.wait_for_start(1).starts_with("cloud-"));
    [bursting, at_home, the_sites_alone].iter().for_each(|job| job.completes(1));

    let wide = "PartitionName=wide Nodes=site[1-2],cloud.vms";
    lab.root(&format!("echo '{wide}' >>/etc/slurm/slurm.conf; scontrol reconfigure"));
    let spanning =
        lab.submit_doing("--partition=wide --nodes=2 --exclusive", "srun hostname >said.new 2>&1; mv said.new said");
    let mut hosts = wait_for_words("site2", || lab.user("sort said 2>/dev/null || true"));
    if vms_are_older {
        // `attach check` warns of this. The older `srun` can start a step on both kinds.
        assert!(hosts.contains("Application launch failed"), "{hosts}");
        let step = format!("runuser -l researcher -c 'srun --jobid={} --overlap -N2 hostname' | sort", spanning.id);
        hosts = lab.on(lab.root("sinfo --noheader --partition=cloud --states=alloc --format=%N"), &step);
    }
    assert!(hosts.starts_with("cloud-") && hosts.lines().count() == 2, "{hosts}");

    std::thread::scope(|scope| {
        let detaching = scope.spawn(|| lab.root("oneburst detach 2>&1"));
        wait_for_words("drain", || lab.root("sinfo --noheader --partition=cloud --format=%T"));
        spanning.completes(1);
        let said = detaching.join().unwrap();
        assert!(said.contains("left, with 1 job") && said.contains("Change the key"), "{said}");
    });
    assert!(lab.workers().is_empty());
    assert_eq!(lab.root("scontrol --future show nodes | grep -c ^NodeName; pgrep -x oneburst || true"), "2");
    lab.root("sed -i /^PartitionName=wide/d /etc/slurm/slurm.conf; scontrol reconfigure");
    assert_eq!(lab.user("srun --partition=batch hostname"), "site2");
    assert_eq!(its_record(), record);
    first.completes(1);
    assert_eq!(lab.root("cat /etc/slurm/slurm.conf"), format!("{slurm_conf}\nInclude oneburst.conf"));
    assert_eq!(site_files(), files);
}
