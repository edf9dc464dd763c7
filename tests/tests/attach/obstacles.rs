//! Each thing that `attach check` finds, and that its advice, followed to the letter, cures it.

use oneburst_tests::attached::CLOUD_POOL;
use oneburst_tests::{Lab, wait_for_words};
use serde::Deserialize;
use test_tag::tag;

use crate::SLURM_CONF;

const CONFIG: &str = "/etc/oneburst/config.toml";
const FILES: &str = "etc/slurm etc/oneburst etc/munge root/.one";
const SCRIPT: &str = "mkdir -p /opt/site; printf '#!/bin/sh\\n' >/opt/site/run; chmod +x /opt/site/run";

#[derive(Debug, Deserialize)]
struct Finding {
    level: String,
    topic: String,
    problem: String,
    advice: String,
    file: Option<String>,
    line: Option<String>,
}

struct Site(Lab);

impl Site {
    fn new() -> Self {
        let mounts = "[[mounts]]\npath = '/apps'\nsource = 'none'\ntype = 'tmpfs'\n";
        let lab = Lab::site(&format!("{mounts}{CLOUD_POOL}[pools.gpu]\nmax = 1\ngpus = 1\n"), "GresTypes=gpu\n", &[]);
        lab.root(&format!("{SCRIPT}; tar -C / -cf /tmp/clean.tar {FILES}"));
        let site = Self(lab);
        site.with_setting(&format!("image_slurm = '{}'", site.0.root("sinfo -V | grep -o '[0-9][0-9][.][0-9]*'")));
        assert_eq!(site.findings().len(), 0);
        site
    }

    fn findings(&self) -> Vec<Finding> {
        #[derive(Deserialize)]
        struct Check {
            findings: Vec<Finding>,
        }
        let output = self.0.attempt(&["exec", "controller", "--", "oneburst", "attach", "check", "--json"]);
        let Ok(Check { findings }) = serde_json::from_slice(&output.stdout) else { panic!("{output:?}") };
        assert_eq!(output.status.success(), findings.iter().all(|it| it.level != "obstacle"));
        findings
    }

    /// Puts a line in place of the one that begins with the same key, or else at the end.
    fn put(&self, file: &str, line: &str) {
        let key = |line: &str| match line.split_once('=').map(|(key, _)| key.trim()) {
            Some("NodeName" | "PartitionName") | None => line.split(' ').next().map(str::to_owned),
            key => key.map(str::to_owned),
        };
        let text = self.0.root(&format!("cat {file}"));
        let lines = text.lines().filter(|old| key(old) != key(line)).chain([line]);
        let text: String = lines.flat_map(|line| [line, "\n"]).collect();
        self.0.run(&["exec", "controller", "--", "sh", "-ec", "printf %s \"$1\" >\"$0\"", file, &text]);
    }

    /// Has slurmctld start afresh, as a change of plugins needs.
    fn restart(&self) {
        self.0.root(
            // The host's own service would start a second one meanwhile, which ends the first.
            "pkill -STOP -f 'site-service slurmctld$' || true\n\
             pkill -KILL ^slurmctld || true; while pgrep ^slurmctld; do sleep 0.1; done\n\
             rm -f /var/spool/slurmctld/*_state*; slurmctld; until pgrep ^slurmscriptd; do sleep 0.1; done",
        );
        wait_for_words("UP", || self.0.root("scontrol ping || true"));
    }

    fn with_lines(&self, lines: &str) -> &Self {
        lines.lines().for_each(|line| self.put(SLURM_CONF, line));
        self.restart();
        self
    }

    fn with_setting(&self, line: &str) -> &Self {
        self.put(CONFIG, line);
        self
    }

    fn after(&self, script: &str) -> &Self {
        self.0.root(script);
        self
    }

    #[track_caller]
    fn finds(&self, level: &str, topic: &str) -> Finding {
        let mut findings = self.findings();
        assert!(matches!(&findings[..], [one] if one.level == level && one.topic == topic), "{findings:#?}");
        findings.remove(0)
    }

    fn follow(&self, finding: &Finding) {
        self.put(finding.file.as_ref().unwrap(), finding.line.as_ref().unwrap());
    }

    #[track_caller]
    fn is_cured_by_its_line(&self, topic: &str) {
        let finding = self.finds("obstacle", topic);
        self.follow(&finding);
        if finding.file.is_some_and(|file| file != CONFIG) {
            self.restart();
        }
        self.is_cured();
    }

    /// For advice in words, of which `words` are a part, and which `script` carries out.
    #[track_caller]
    fn is_cured_by(&self, topic: &str, words: &str, script: &str) {
        let Finding { problem, advice, .. } = self.finds("obstacle", topic);
        assert!(format!("{problem} {advice}").contains(words), "{problem} {advice}");
        self.after(script).is_cured();
    }

    #[track_caller]
    fn is_cured(&self) {
        let findings = self.findings();
        assert!(findings.is_empty(), "{findings:#?}");
        self.reset();
    }

    fn reset(&self) {
        let digest = || self.0.root(&format!("sha256sum {SLURM_CONF}"));
        let changed = digest();
        self.0.root("find /etc/slurm -type f ! -name slurm.conf -delete; tar -C / -xf /tmp/clean.tar");
        if digest() != changed {
            self.restart();
        }
    }
}

#[test]
fn obstacles_in_slurms_plugins_are_cured_by_their_lines() {
    let site = Site::new();
    site.with_lines("SelectType=select/linear\nSelectTypeParameters=CR_Memory");
    site.put(SLURM_CONF, "SelectTypeParameters=CR_Core");
    site.follow(&site.findings().remove(0));
    assert!(site.findings()[0].problem.contains("still runs with"));
    site.with_lines("").is_cured();

    site.after("install -o slurm -m 600 /etc/munge/munge.key /etc/slurm/slurm.key");
    site.with_lines("AuthType=auth/slurm").is_cured_by_its_line("authentication");

    site.after("echo 'SwitchName=top Nodes=site[1-2]' >/etc/slurm/topology.conf");
    site.with_lines("TopologyPlugin=topology/tree").is_cured_by_its_line("topology");
    site.after("printf 'BlockName=one Nodes=site[1-2]\\nBlockSizes=2\\n' >/etc/slurm/topology.conf");
    site.with_lines("TopologyPlugin=topology/block").is_cured_by_its_line("topology");
    site.with_lines("SwitchType=switch/nvidia_imex").is_cured_by_its_line("switch");
    site.with_lines("SlurmdUser=slurm").is_cured_by_its_line("slurm-user");
}

#[test]
fn obstacles_in_slurms_settings_are_cured_by_their_lines() {
    let site = Site::new();
    site.with_lines("MaxNodeCount=5").is_cured_by_its_line("node-count");
    site.with_lines("GresTypes=bandwidth").is_cured_by_its_line("gres-types");
    site.with_lines("PartitionName=debug Nodes=ALL MaxTime=5").is_cured_by_its_line("all-nodes");
    site.after(&format!("echo 'SlurmctldHost=site1' >>{SLURM_CONF}")).with_lines("");
    site.is_cured_by_its_line("backup-controller");
    site.with_lines("Prolog=/opt/site/run\nTaskEpilog=/opt/site/run").is_cured_by_its_line("prolog");
    site.with_lines("SlurmdPort=6815").is_cured_by_its_line("port");
    site.with_lines("SlurmUser=researcher\nStateSaveLocation=/home/researcher\nSlurmctldLogFile=/home/researcher/log");
    site.is_cured_by_its_line("slurm-user");
}

#[test]
fn a_name_that_the_site_uses_is_cured_by_the_name_that_is_offered() {
    let site = Site::new();
    for line in ["PartitionName=cloud Nodes=site1", "NodeSet=cloud Nodes=site1", "NodeName=cloud-7 NodeAddr=127.0.0.2"]
    {
        let table = site.with_lines(line).finds("obstacle", "name").line.unwrap();
        site.after(&format!("sed -i 's/^.pools.cloud./{table}/' {CONFIG}")).is_cured();
    }
    site.with_setting("[partitions.batch]").is_cured_by("name", "Rename", &format!("sed -i s/batch/vms/ {CONFIG}"));
    site.after("echo KillWait=9 >/etc/slurm/oneburst.conf");
    site.is_cured_by("name", "Rename it", "mv /etc/slurm/oneburst.conf /etc/slurm/old.conf");
}

#[tag(not_in_ci)]
#[test]
fn obstacles_on_the_host_and_in_the_clouds_are_cured_as_advised() {
    let site = Site::new();
    site.with_setting("image_slurm = '27.05'").is_cured_by_its_line("release");
    site.with_setting("image_slurm = '21.08'").is_cured_by_its_line("release");
    site.follow(&site.with_setting("image_slurm = '24.05'").finds("warning", "release"));
    site.is_cured();
    site.with_setting("slurm_conf = '/opt/slurm.conf'").is_cured_by_its_line("slurm-conf");
    site.after("cp -r /etc/slurm /opt/copy").with_setting("slurm_conf = '/opt/copy/slurm.conf'");
    site.is_cured_by_its_line("slurm-conf");
    site.with_setting("port = 22").is_cured_by_its_line("port");
    site.after("echo 'required /opt/site/plugin.so' >/etc/slurm/plugstack.conf").is_cured_by_its_line("spank");

    let without_the_last_line = format!("sed -i '$d' {CONFIG}");
    site.with_setting("munge_key = '/opt/key'").is_cured_by("munge", "`munge_key`", &without_the_last_line);
    site.with_setting("copy = ['/opt/none']").is_cured_by("copy", "Correct `copy`", &without_the_last_line);
    site.with_setting("slurm_bin = '/opt'").is_cured_by("slurmctld", "`slurm_bin`", &without_the_last_line);
    site.with_setting("[partitions.cloud]\nMaxTime = 'soon'").is_cured_by("partitions", "soon", &without_the_last_line);
    site.with_setting("[inputs]\nONEAPP_SLURM_NFS_HOME = 'nas'").is_cured_by(
        "input",
        "NFS_HOME",
        &without_the_last_line,
    );
    site.after("mv /root/.one/one_auth /tmp; echo user:wrong >/root/.one/one_auth");
    site.is_cured_by("cloud", "home", "mv /tmp/one_auth /root/.one");
    site.after(&format!("sed -i '/^.clouds.home/a network = \"far\"' {CONFIG}"));
    assert!(site.findings().iter().all(|it| it.topic == "cloud" && it.problem.contains("far")));
    site.after(&format!("sed -i /^network/d {CONFIG}")).is_cured();

    site.put(SLURM_CONF, "Include oneburst.conf");
    site.is_cured_by("include", "touch", "touch /etc/slurm/oneburst.conf; scontrol reconfigure");
    site.after("touch /etc/slurm/oneburst.conf").with_lines("Include /etc/slurm/oneburst.conf");
    site.is_cured_by_its_line("include");
}

#[test]
fn what_only_a_trial_shows_is_found_and_cured_as_advised() {
    let site = Site::new();
    let plugins = site.0.root("dirname /usr/lib/*/slurm-wlm/auth_munge.so");
    let pid_of_slurmctld = || site.0.root("pgrep ^slurmctld");
    let before = pid_of_slurmctld();
    site.after(&format!("mkdir /tmp/away; mv {plugins}/data_parser_* /tmp/away"));
    site.is_cured_by("json", "json-c", &format!("mv /tmp/away/* {plugins}"));

    // This host has the file, so only a slurmd that sees what a VM would have can tell that it is no plugin.
    site.after("echo 'required /opt/site/run' >/etc/slurm/plugstack.conf").with_setting("copy = ['/opt/site']");
    site.is_cured_by("slurmd", "/opt/site/run", "rm /etc/slurm/plugstack.conf");
    assert_eq!(pid_of_slurmctld(), before);
    assert_eq!(site.0.root("ls -d /tmp/oneburst-trial-* /var/spool/slurmd/* 2>/dev/null || true"), "");

    site.with_lines("JobContainerType=job_container/tmpfs\nPrologFlags=Contain");
    site.after("echo BaseFolder=/local/jobs >/etc/slurm/job_container.conf");
    let cure = "echo BasePath=/local/jobs >/etc/slurm/job_container.conf";
    site.is_cured_by("slurmd", "BaseFolder", cure);

    site.with_lines("MpiDefault=pmix_v4").after(&format!("cp {plugins}/mpi_pmi2.so {plugins}/mpi_pmix_v4.so"));
    let [finding] = <[Finding; 1]>::try_from(site.findings()).unwrap();
    assert!(finding.topic == "pmix" && finding.problem.contains("pmix_v4"), "{finding:?}");
    site.follow(&finding);
    site.after(&format!("rm {plugins}/mpi_pmix_v4.so")).is_cured();

    // To this host's /etc/passwd, a user who has gone is like one of a directory.
    site.after("useradd ada; runuser -u ada -- sbatch --hold --chdir=/tmp --wrap true; sed -i /^ada:/d /etc/passwd");
    let finding = site.finds("warning", "users");
    assert!(finding.problem.contains("bare uid"), "{finding:?}");
    site.follow(&finding);
    site.is_cured();
}

#[test]
fn warnings_and_notes_stop_nothing_and_all_obstacles_are_listed_at_once() {
    let site = Site::new();
    let saving = "SuspendProgram=/usr/bin/true\nResumeProgram=/usr/bin/true\nSuspendTime=600";
    site.with_lines(saving).finds("note", "power-saving");
    assert!(
        site.0
            .root("oneburst attach check")
            .contains("PartitionName=cloud Nodes=cloud DefMemPerCPU=128 SuspendTime=INFINITE")
    );
    site.reset();
    site.after("scontrol create partition=course nodes=site1").finds("warning", "reconfigure");
    site.after("scontrol delete partition=course").is_cured();
    site.follow(&site.with_lines("SlurmctldParameters=cloud_dns").finds("warning", "names"));
    site.is_cured();

    site.with_lines("MaxNodeCount=5\nGresTypes=bandwidth\nPartitionName=gpu Nodes=ALL\nEpilog=/opt/site/run");
    let findings = site.with_setting("image_slurm = '27.05'").findings();
    let topics = Vec::from_iter(findings.iter().map(|it| &it.topic));
    assert_eq!(topics, ["release", "node-count", "gres-types", "all-nodes", "name", "prolog"]);
    assert!(site.0.refusal("oneburst attach --yes").contains("Found 6 obstacles. Nothing was changed."));
    site.reset();

    site.0.attach();
    site.put(SLURM_CONF, "PartitionName=wide Nodes=site[1-2],cloud");
    site.follow(&site.after("scontrol reconfigure").finds("warning", "placeholders"));
    assert_eq!(site.after("scontrol reconfigure").findings().len(), 0);
}
