//! What a release stores only with the direct provider: on the state disk, on a site's head node, and in the cloud.

use std::process::Command;

use oneburst_tests::attached::{ACCOUNTING, ADD_THE_LINE, CLOUD_POOL};
use oneburst_tests::{Lab, release, wait_for_words};
use serde_json::Value;

use crate::{LATEST, fixture, read};

/// The files of the direct provider, as the release wrote them.
struct Stored {
    channel: Value,
    token: String,
    next_vm: u64,
    cluster: u64,
}

impl Stored {
    /// `folder` is where the agent's files are in the archive.
    fn in_archive(archive: &str, folder: &str) -> Self {
        let file = |name: &str| -> Value {
            let mut tar = Command::new("tar");
            tar.arg("-xzOf").arg(fixture(LATEST, archive)).arg(format!("{folder}/{name}"));
            serde_json::from_slice(&tar.output().unwrap().stdout).unwrap()
        };
        let tokens = file("direct/tokens.json");
        Self {
            channel: file("direct/channel.json"),
            token: tokens["clouds"]["home"]["token"].as_str().unwrap().to_owned(),
            next_vm: file("direct/ledger.json")["next"].as_u64().unwrap(),
            cluster: file("usage/open.json")["usage"]["service"].as_u64().unwrap(),
        }
    }

    /// Gives the lab's cloud the token and the register that the release's cloud had.
    fn put_in_the_cloud(&self, lab: &Lab, register: &str) {
        lab.call_oned("one.user.login", &["user", &self.token, "-1", "-1"]);
        let xml = read(LATEST, register);
        let attribute = |key: &str| {
            let (_, rest) = xml.split_once(&format!("<{key}>")).unwrap();
            format!("{key} = \"{}\"\n", rest.split_once('<').unwrap().0)
        };
        lab.call_oned("one.template.allocate", &[&["NAME", "DEPLOYMENT", "CLOUDS_IN_USE"].map(attribute).concat()]);
    }

    /// `node` is the first that the cluster has made since.
    #[track_caller]
    fn assert_taken_up(&self, lab: &Lab, node: &str) {
        let channel: Value = serde_json::from_str(&lab.root("cat /var/lib/oneburst/direct/channel.json")).unwrap();
        assert_eq!((channel, lab.status()["service"].as_u64()), (self.channel.clone(), Some(self.cluster)));
        assert!(node.ends_with(&format!("-{}", self.next_vm)), "{node}");
        // A token that the controller had not read would be in the cloud and not in its file.
        let is_in_use = lab.root("cat /var/lib/oneburst/direct/tokens.json").contains(&self.token);
        assert_eq!(lab.call_oned("one.user.info", &["-1"]).contains(&self.token), is_in_use);
    }
}

fn busy_hours_of(lab: &Lab, user: &str) -> f64 {
    let usage: Value = serde_json::from_str(&lab.root("oneburst usage --by user --since 2027-01 --json")).unwrap();
    let row = usage["rows"].as_array().unwrap().iter().find(|row| row["name"] == user);
    row.map_or(0.0, |row| row["busy_hours"].as_f64().unwrap())
}

#[test]
fn a_released_state_disk_register_and_backup_open_whole() {
    let stored = Stored::in_archive("state-disk.tar.gz", "./current/var/lib/oneburst");
    let lab = Lab::up_with(release::LASTING_CLUSTER, &["--fault", "controller-late", "--no-wait"]);
    assert!(lab.on_the_workstation("destroy --yes --hard --delete-data", release::LASTING_CLUSTER).status.success());
    stored.put_in_the_cloud(&lab, "register.xml");
    lab.deploy("--no-wait", release::LASTING_CLUSTER);
    wait_for_words("up", || {
        String::from_utf8_lossy(&lab.attempt(&["exec", "controller", "--", "echo", "up"]).stdout).into()
    });
    lab.send("controller", &fixture(LATEST, "state-disk.tar.gz"), "tar -C /srv/oneburst --numeric-owner -xz");
    lab.fault("controller-late off");
    lab.wait_until_ready();

    let log_in =
        format!("ldapwhoami -x -H ldapi:/// -D uid=ada,ou=People,dc=slurm,dc=local -w '{}'", release::PASSWORD);
    let assert_has_the_people_and_the_history = || {
        assert!(lab.root(&log_in).contains("uid=ada"));
        assert_eq!(lab.root("id -Gn grace; cat /etc/oneburst/note"), "grace staff\nkept");
        assert!(lab.root("sacct -anXP -S 2026-01-01 -o jobname,user,state").starts_with("released|ada|COMPLETED"));
    };
    assert_has_the_people_and_the_history();
    assert_eq!(lab.root("squeue --noheader --name=waiting --format='%A %T'"), "2 PENDING");
    assert!((busy_hours_of(&lab, "ada") * 3600.0 - 6.27).abs() < 0.5);
    let job = lab.submit("");
    stored.assert_taken_up(&lab, &job.wait_for_start(1));
    job.completes(1);
    assert!(job.id > 3);

    let restore = "rm /etc/oneburst/note; gunzip >/root/backup; oneburst restore --force /root/backup";
    lab.send("controller", &fixture(LATEST, "lasting-backup.gz"), restore);
    assert_has_the_people_and_the_history();
}

#[test]
fn a_released_sites_files_open_whole() {
    let stored = Stored::in_archive("attached-site.tar.gz", "var/lib/oneburst");
    let lab = Lab::site(CLOUD_POOL, ACCOUNTING, &[]);
    stored.put_in_the_cloud(&lab, "site-register.xml");
    lab.send("controller", &fixture(LATEST, "attached-site.tar.gz"), "tar -C / -xz");
    lab.root(ADD_THE_LINE);
    let events = lab.root("oneburst events -n 999");
    lab.reboot_controller("reboot");

    assert_eq!((&lab.status()["pools"][0]["paused"], lab.workers_ever().len()), (&true.into(), 0));
    assert!(events.lines().count() > 3 && lab.root("oneburst events -n 999").starts_with(&events));
    lab.root("oneburst pool resume cloud");
    stored.assert_taken_up(&lab, &lab.user("srun --partition=cloud hostname"));
    assert!(lab.root("oneburst detach 2>&1").contains("Change the key"));
    assert!(!lab.call_oned("one.templatepool.info", &["-2", "-1", "-1"]).contains("register"));
}
