//! What a controller with `[state]` keeps beside its state: people's files, logs and daily backups, within its room.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::logins::feed;

const CLUSTER: &str =
    "[clouds.home]\nendpoint = 'http://10.77.0.1:2633/RPC2'\n[state]\n[pools.worker]\nmin = 1\nmax = 1\n";
const LOGROTATE: &str = include_str!("../../../appliance/package/logrotate");

#[test]
fn logs_root_s_files_homes_in_var_local_and_the_latest_user_outlive_the_vm() {
    let lab = Lab::up(CLUSTER);
    lab.user("srun --job-name=first true");
    wait_for_words("Name=first", || lab.root("cat /var/log/oneburst/jobs.log"));
    feed(&lab, "cat >/etc/logrotate-test.conf", LOGROTATE).unwrap();
    // More often than the other logs are kept for. Each rotation needs a second of its own for its name.
    lab.root(
        "cd /var/log/oneburst; sed -i 's/-%s/-%s.ROUND/' /etc/logrotate-test.conf
         for round in $(seq 10); do sed s/ROUND/$round/ /etc/logrotate-test.conf >/etc/round.conf; logrotate -f /etc/round.conf; done",
    );
    wait_until("slurmctld to open the new log", || {
        lab.user("srun --job-name=second true");
        lab.root("cat /var/log/oneburst/jobs.log").contains("Name=second")
    });
    lab.root("echo kept | tee /root/note >>/var/log/oneburst/munged.log; useradd -m -d /var/local/ops ops");
    wait_until("the first daily backup", || !lab.root("ls /var/backups/oneburst").is_empty());

    lab.root("useradd late");
    lab.act("terminate", "controller");
    lab.deploy("--yes", CLUSTER);
    let kept = "cat /root/note; grep -x kept /var/log/oneburst/munged.log; stat -c %U /var/local/ops/.bashrc; id -un late; \
                zcat -f /var/log/oneburst/jobs.log* | grep -c Name=first; ls /var/backups/oneburst | wc -l";
    assert_eq!(lab.root(kept), "kept\nkept\nops\nlate\n1\n1");
    // Beneath the mount, no key waits for the next boot.
    lab.root("test -s /root/.ssh/authorized_keys; mount --bind / /mnt; test ! -e /mnt/root/.ssh/authorized_keys");
    assert_eq!(
        lab.user("for place in /root /var/backups/oneburst /srv/oneburst/files; do ls $place || echo closed; done"),
        "closed\nclosed\nclosed"
    );
}

#[test]
fn a_backup_is_taken_each_day_and_a_disk_that_fills_is_a_problem() {
    let lab = Lab::up(CLUSTER);
    wait_until("the first daily backup", || !lab.root("ls /var/backups/oneburst").is_empty());
    lab.root(
        "cd /var/backups/oneburst
         for days in $(seq 2 9); do touch -d \"$days days ago\" daily-$days; done; rm daily-*.backup",
    );
    wait_until("the next, in place of the two oldest", || {
        lab.root("ls /var/backups/oneburst | grep -v backup | xargs")
            == "daily-2 daily-3 daily-4 daily-5 daily-6 daily-7"
    });
    assert!(lab.root("tar -xOf /var/backups/oneburst/daily-*.backup cluster.toml").contains("[clouds.home]"));

    let is_named = |words: &str| {
        wait_for_words(words, || lab.problems());
        let doctor = lab.root("oneburst doctor || true");
        assert!(doctor.lines().any(|line| line.starts_with("FAILED   room") && line.contains(words)), "{doctor}");
    };
    lab.fault("home-full on");
    is_named("/home is full");
    lab.fault("home-full off");
    // A small file system of the VM's own, laid over the disk.
    lab.root("mount -t tmpfs -o size=64m,nr_inodes=100 small /home; cd /home; mkdir researcher; touch $(seq 95)");
    is_named("/home is nearly full, with less than 5% of its inodes");
    lab.root("rm /home/[0-9]*; fallocate -l 62m /home/large");
    is_named("/home is nearly full, with less than 5% of its space");
    lab.root("umount /home");
    wait_until("the problem to go", || lab.problems().is_empty());
    // In the lab the state disk is a file system in memory, whose size can be set.
    lab.root(
        "fallocate -l 300m /root/large; used=$(df --output=used -k /srv/oneburst | tail -n 1)
         mount -o remount,size=$((used + 10000))k /srv/oneburst",
    );
    is_named("the state disk is nearly full");
}
