//! The baseline worker: munged and slurmd, started by a script that has the key in hand.

use oneburst_tests::Lab;

const SCRIPT: &str = r#"#!/bin/sh -e
hostname "$VM_HOSTNAME"
printf '%s slurm-one-controller\n127.0.1.1 %s\n' "$CONTROLLER_IP" "$VM_HOSTNAME" >>/etc/hosts
install -d -o munge /run/munge /etc/munge
install -o munge -m 600 /home/key /etc/munge/munge.key
: >/etc/slurm/gres.local
setpriv --reuid munge --regid munge --clear-groups munged
slurmd -Z --conf-server slurm-one-controller
"#;

/// A new node does not make Slurm schedule. Without this the baseline would wait for backfill, and be easy to beat.
const NUDGE: &str = r#"
until SLURM_CONF_SERVER=slurm-one-controller scontrol update nodename="$VM_HOSTNAME" comment=new; do sleep 0.03; done
"#;

/// A lab with a pool `worker` that could grow to `max`, and a pool `bare` of such workers. Neither has a VM.
pub fn lab(max: u32, nudges: bool, is_direct: bool) -> Lab {
    let dir = tempfile::tempdir().unwrap();
    let script = dir.path().join("bare");
    std::fs::write(&script, [SCRIPT, if nudges { NUDGE } else { "" }].concat()).unwrap();
    let clouds = if is_direct { "[clouds.home]\n" } else { "" };
    let file = format!("{clouds}[pools.worker]\nmax = {max}\nidle_timeout = \"1h\"\n[pools.bare]\n");
    let lab = Lab::up_with(&file, &["--boot-script", &format!("bare={}", script.display())]);
    lab.root("install -m 600 /etc/munge/munge.key /home/key");
    lab
}
