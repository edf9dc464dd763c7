//! The context's variables beyond those that every VM of these scenarios has. One boot serves for all of them.

use oneburst_emulator::VmAction;
use oneburst_vm_tests::Cluster;

const SECOND_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB second";

/// Variables, a command, and what it is to print then.
type Case = (&'static [(&'static str, &'static str)], &'static str, &'static str);

const CASES: [Case; 11] = [
    (
        &[("ETH0_GATEWAY", "192.0.2.1"), ("ETH0_METRIC", "7")],
        "ip route show default",
        "via 192.0.2.1 dev eth0 proto static metric 7",
    ),
    (&[("ETH0_ROUTES", "198.51.100.0/24 via 192.0.2.1")], "ip route show 198.51.100.0/24", "via 192.0.2.1"),
    (&[("ETH0_IP6", "2001:db8::7")], "ip -6 -o address show dev eth0", "2001:db8::7/64"),
    (&[("ETH0_MTU", "1400")], "cat /sys/class/net/eth0/mtu", "1400"),
    (&[("DNS", "192.0.2.1"), ("SEARCH_DOMAIN", "example")], "getent hosts nas", "192.0.2.99"),
    (
        &[("ETH0_ALIAS0_MAC", "02:00:c0:00:02:c8"), ("ETH0_ALIAS0_IP", "192.0.2.200")],
        "ip -4 -o address",
        "192.0.2.200/24",
    ),
    (&[("EC2_PUBLIC_KEY", SECOND_KEY)], "cut -d' ' -f3 /root/.ssh/authorized_keys | xargs", "test second"),
    (&[("TIMEZONE", "Asia/Kathmandu")], "date +%z", "+0545"),
    (
        &[("GROW_FS", "/data")],
        "df -BM --output=size /data | awk 'END { print ($1 + 0 < 150 ? $1 : \"grown\") }'",
        "grown",
    ),
    (
        &[("START_SCRIPT", "echo $TIMEZONE $(ls context.sh) $(systemctl is-active oneburst-worker) >/root/started")],
        "cat /root/started",
        "Asia/Kathmandu context.sh inactive",
    ),
    (
        &[("USER_DATA", "#cloud-config\nruncmd: ['echo by cloud-init >/root/user-data']")],
        "cat /root/user-data",
        "by cloud-init",
    ),
];

/// A file system of 20 MiB on a device of 200, which is mounted at every boot.
const DATA_DISK: &str = "mkdir /data; truncate -s 200M /var/data.img; mkfs.ext4 -q /var/data.img 20M
                         echo '/var/data.img /data ext4 loop' >>/etc/fstab";

pub fn each_variable_takes_effect_at_the_next_boot(cluster: &mut Cluster) {
    let (cloud, worker) = (&cluster.cloud, &cluster.workers[0]);
    worker.login.run(DATA_DISK);
    let host_key = worker.login.run("cat /etc/ssh/ssh_host_ed25519_key.pub");
    let variables = CASES.iter().flat_map(|(variables, ..)| *variables);
    assert!(
        cloud
            .emulator
            .merge_context(worker.vm.id, variables.map(|(name, value)| ((*name).into(), (*value).into())).collect())
    );
    let booted = cloud.powered_on(worker.vm.id);
    cloud.emulator.act(worker.vm.id, VmAction::Reboot).unwrap();
    cloud.wait_for_boot_after(worker.vm.id, booted);

    let login = cloud.login(&worker.vm);
    login.until("systemctl is-system-running || true", |state| state != "starting");
    assert_eq!(login.run("systemctl --failed --no-legend"), "");
    for (variables, command, expected) in CASES {
        let said = login.run(command);
        assert!(said.contains(expected), "with {variables:?}, `{command}` prints {said:?}");
    }
    assert_eq!(login.run("cat /etc/ssh/ssh_host_ed25519_key.pub"), host_key);
    assert_eq!(login.run("stat -c %a /run/cloud-init/instance-data.json /var/lib/cloud | xargs"), "600 700");
    login.until("hostname", |name| name == worker.node);
}
