//! The baseline for scaling: Slurm's own power saving, with cloud nodes that take as long to boot as the lab's VMs.
//!
//! Each node has a VM that runs throughout, and stands for a new one: it starts slurmd one boot time after the
//! `ResumeProgram` has asked for it. It counts from then until the `SuspendProgram` is run.

use oneburst_tests::Lab;

use crate::sleep_until;

const NODE: &str = r#"#!/bin/sh -e
node=cloud$(echo "$VM_HOSTNAME" | cut -d- -f2)
hostname "$node"
printf '%s slurm-one-controller\n127.0.1.1 %s\n' "$CONTROLLER_IP" "$node" >>/etc/hosts
install -d -o munge /run/munge /etc/munge
install -o munge -m 600 /home/key /etc/munge/munge.key
: >/etc/slurm/gres.local
setpriv --reuid munge --regid munge --clear-groups munged
id researcher || useradd --uid "$(stat -c %u /home/researcher)" researcher
touch "/home/power/$node.ready"
while :; do
    until [ -e "/home/power/$node" ]; do sleep 0.2; done
    sleep "$(cat /home/power/boot)"
    slurmd -D -b --conf-server slurm-one-controller &
    while [ -e "/home/power/$node" ]; do sleep 0.2; done
    kill $!
    wait
done
"#;

/// Logs the time with the sign that it has in a sum of VM-seconds.
fn program(name: &str, act: &str, sign: &str) -> String {
    let text = format!(r#"for node in $(scontrol show hostnames "$1"); do {act} $node; date +{sign}%s.%N >>log; done"#);
    format!("printf '#!/bin/sh\\ncd /home/power\\n%s\\n' '{text}' >/usr/bin/{name}; chmod 755 /usr/bin/{name}")
}

pub fn lab(nodes: u32, boot_seconds: u32, idle_seconds: u32) -> Lab {
    let dir = tempfile::tempdir().unwrap();
    let script = dir.path().join("node");
    std::fs::write(&script, NODE).unwrap();
    let lab = Lab::up_with("[pools.bare]\n", &["--boot-script", &format!("bare={}", script.display())]);
    lab.signal("controller", "STOP", "oneburst controller");
    lab.root(&format!(
        "install -m 600 /etc/munge/munge.key /home/key; install -d -m 777 /home/power; echo {boot_seconds} >/home/power/boot\n\
         {}\n{}\n\
         printf '%s\\n' ResumeProgram=/usr/bin/resume SuspendProgram=/usr/bin/suspend SuspendTime={idle_seconds} \
         ResumeTimeout=300 SuspendTimeout=2 'NodeName=cloud[0-{}] State=CLOUD CPUs=2 RealMemory=1920' >>/etc/slurm/slurm.conf\n\
         scontrol reconfigure",
        program("resume", "touch", "-"),
        program("suspend", "rm", ""),
        nodes - 1,
    ));
    lab.run(&["scale", "bare", &nodes.to_string()]);
    sleep_until("the nodes' VMs", || lab.root("ls /home/power | grep -c ready || true") == nodes.to_string());
    lab
}

/// Waits until every node is powered down.
pub fn vm_hours(lab: &Lab) -> f64 {
    sleep_until("the nodes to power down", || lab.root("find /home/power -name 'cloud*[0-9]'").is_empty());
    lab.root("sleep 1; cat /home/power/log").lines().map(|time| time.parse::<f64>().unwrap()).sum::<f64>() / 3600.0
}
