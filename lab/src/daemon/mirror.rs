//! Stands for DRBD between two controllers, since a lab's data disks are folders.
//!
//! It has DRBD's states and its times, and answers `guest/drbd.c`. It holds no write up: a standby that is promoted gets
//! all that its primary has by then. So it cannot show that a write is kept, which `make test-standby-vm` does. It
//! says in the VM's log when a promotion would have made two primaries, or lost a write.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use oneburst_emulator::{VmSpec, Volume};
use oneburst_model::VmId;
use oneburst_model::standby::{OWN_ID_VARIABLE, PRIMARY_VARIABLE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixListener;

use super::data_disks::{self, DataDisks};
use super::lock;
use crate::vm::Conditions;

const TICK: Duration = Duration::from_millis(200);
/// A second of silence, and a ping that has had no answer for three.
const TICKS_TO_NOTICE: u32 = 20;
const TICKS_TO_FILL: u32 = 5;

#[derive(Clone, Copy, Default, PartialEq)]
enum Link {
    #[default]
    Down,
    Filling(u32),
    InStep,
}

/// What a controller's kernel knows, for one boot.
#[derive(Clone, Copy, Default)]
struct Kernel {
    is_attached: bool,
    is_primary: bool,
    is_frozen: bool,
    peer: Option<Ipv4Addr>,
    link: Link,
    ticks_unheard: u32,
    /// Whether the VM itself stands still.
    is_halted: bool,
    /// Whether it has stood still in step, and has not heard its peer or thawed since. So none of its writes complete.
    has_overslept: bool,
    conditions: Conditions,
}

#[derive(Clone, Copy)]
struct Side {
    address: Ipv4Addr,
    volumes: [Volume; 2],
    is_sound: bool,
    /// Whether it was made as a standby, and has not been promoted.
    awaits_data: bool,
    /// `None` while it is off.
    kernel: Option<Kernel>,
}

pub struct Mirrors {
    disks: Arc<DataDisks>,
    sides: Mutex<BTreeMap<VmId, Side>>,
    /// The VM that was last promoted.
    primary: Mutex<Option<VmId>>,
}

impl Mirrors {
    pub fn start(disks: Arc<DataDisks>) -> Arc<Self> {
        let mirrors = Arc::new(Self { disks, sides: Mutex::default(), primary: Mutex::default() });
        let ticking = Arc::clone(&mirrors);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TICK).await;
                ticking.tick();
            }
        });
        mirrors
    }

    pub fn primary(&self) -> Option<VmId> {
        *lock(&self.primary)
    }

    /// Says whether the controller is to have `/home` from its boot on, and not only once it has been promoted.
    pub fn note_boot(&self, spec: &VmSpec) -> bool {
        let Some(volumes) = data_disks::of(spec) else { return true };
        let awaits_data = spec.context.get(PRIMARY_VARIABLE).is_some();
        let mut sides = lock(&self.sides);
        let is_first_boot = !sides.contains_key(&spec.id);
        let new = Side { address: spec.address, volumes, is_sound: false, awaits_data, kernel: None };
        sides.entry(spec.id).or_insert(new).kernel = Some(Kernel::default());
        spec.context.get(OWN_ID_VARIABLE).is_none() || (is_first_boot && !awaits_data)
    }

    pub fn note_stop(&self, vm: VmId) {
        lock(&self.sides).entry(vm).and_modify(|side| side.kernel = None);
    }

    pub fn note_state(&self, vm: VmId, is_halted: bool, conditions: Conditions) {
        if let Some(kernel) = lock(&self.sides).get_mut(&vm).and_then(|side| side.kernel.as_mut()) {
            (kernel.is_halted, kernel.conditions) = (is_halted, conditions);
            kernel.has_overslept |= is_halted && kernel.link == Link::InStep;
        }
    }

    /// Never returns.
    pub async fn serve(self: Arc<Self>, vm: VmId, listener: UnixListener, log: std::fs::File) {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut line = String::new();
            stream.read_to_string(&mut line).await.ok();
            let answer = match self.carry_out(vm, &line.split(' ').collect::<Vec<_>>(), &log) {
                Ok(output) => format!("0{output}"),
                Err(error) => format!("1{error:#}\n"),
            };
            stream.write_all(answer.as_bytes()).await.ok();
        }
    }

    fn carry_out(&self, vm: VmId, words: &[&str], log: &std::fs::File) -> Result<String> {
        let mut sides = lock(&self.sides);
        let is_serving = |side: &Side| side.kernel.is_some_and(|kernel| kernel.is_primary && !kernel.has_overslept);
        let rival = sides.iter().find(|(id, side)| **id != vm && is_serving(side)).map(|(id, _)| *id);
        let side = sides.get_mut(&vm).context("this VM has no data disks")?;
        let kernel = side.kernel.as_mut().context("this VM is off")?;
        match words {
            ["modprobe", "drbd" | "softdog", ..] | ["drbdmeta", .., "apply-al"] => {}
            ["drbdsetup", "down" | "new-resource" | "new-minor", ..] => {}
            ["losetup", ..] => return Ok("/dev/loop0\n".to_owned()),
            ["drbdmeta", .., "create-md"] => side.is_sound = false,
            ["drbdsetup", "attach", ..] => kernel.is_attached = true,
            ["drbdsetup", "events2", ..] => return Ok(events(*kernel, side.is_sound)),
            ["drbdsetup", "connect", _, _, peer, ..] => {
                kernel.peer = Some(peer.split(':').nth(1).context("that is no address")?.parse()?);
            }
            ["drbdsetup", "disconnect", ..] => {
                kernel.peer.take().context("unknown connection")?;
                kernel.lose_link();
            }
            ["drbdsetup", "resume-io", ..] => {
                (kernel.is_frozen, kernel.has_overslept) = (false, false);
                self.disks.stop_mirroring(side.volumes);
                if let Some(successor) = self.primary().filter(|primary| *primary > vm) {
                    note_fault(log, vm, &format!("it has thawed after VM {successor} took over"))?;
                }
            }
            ["drbdsetup", "primary", ..] => {
                let is_stale = std::mem::take(&mut side.awaits_data) && !self.disks.promote(side.volumes)?;
                self.disks.stop_mirroring(side.volumes);
                self.disks.show_at_home(Some(side.volumes[1]))?;
                (kernel.is_primary, side.is_sound) = (true, true);
                *lock(&self.primary) = Some(vm);
                let stale = is_stale.then(|| "its disks lack writes that were acknowledged".to_owned());
                for fault in rival.map(|rival| format!("VM {rival} is a primary too")).into_iter().chain(stale) {
                    note_fault(log, vm, &fault)?;
                }
            }
            _ => bail!("the lab has no stand-in for that"),
        }
        Ok(String::new())
    }

    fn tick(&self) {
        let mut sides = lock(&self.sides);
        let running = |side: &Side| Some((*side, side.kernel.filter(|kernel| !kernel.is_halted)?));
        let before: Vec<_> = sides.values().filter_map(running).collect();
        for side in sides.values_mut() {
            let Some(kernel) = side.kernel.as_mut().filter(|kernel| !kernel.is_halted) else { continue };
            let reaches = |(other, its): &&(Side, Kernel)| {
                kernel.reaches(other.address) && its.reaches(side.address) && kernel.is_primary != its.is_primary
            };
            match (kernel.link, before.iter().find(reaches)) {
                (Link::Down, Some((_, its))) if its.link == Link::Down => {
                    // Real DRBD would send only what it has held back, and thaw.
                    kernel.link = if kernel.is_frozen || its.is_frozen { Link::InStep } else { Link::Filling(0) };
                    side.is_sound &= kernel.is_primary || kernel.link == Link::InStep;
                    kernel.is_frozen = false;
                }
                (Link::Down, _) => {}
                (Link::Filling(TICKS_TO_FILL), Some((other, _))) => {
                    (kernel.link, side.is_sound) = (Link::InStep, true);
                    if kernel.is_primary {
                        self.disks.start_mirroring(side.volumes, other.volumes);
                    }
                }
                (Link::Filling(ticks), Some((_, its))) if its.link != Link::Down => {
                    kernel.link = Link::Filling(ticks + 1)
                }
                (Link::InStep, Some((_, its))) if its.link != Link::Down => {
                    (kernel.ticks_unheard, kernel.has_overslept) = (0, false);
                }
                _ if kernel.ticks_unheard < TICKS_TO_NOTICE => kernel.ticks_unheard += 1,
                _ => kernel.lose_link(),
            }
        }
    }
}

impl Kernel {
    fn reaches(&self, address: Ipv4Addr) -> bool {
        let Conditions { network_cut, cut, .. } = self.conditions;
        self.peer == Some(address) && !network_cut && !cut.is_some_and(|cut| cut.hits(address))
    }

    fn lose_link(&mut self) {
        self.is_frozen |= self.is_primary && self.link == Link::InStep;
        (self.link, self.ticks_unheard) = (Link::Down, 0);
    }
}

fn note_fault(mut log: &std::fs::File, vm: VmId, fault: &str) -> std::io::Result<()> {
    std::io::Write::write_all(&mut log, format!("lab: VM {vm} was promoted wrongly: {fault}\n").as_bytes())
}

/// As `drbdsetup events2 --now --statistics` prints it, less the counters.
fn events(kernel: Kernel, is_sound: bool) -> String {
    if !kernel.is_attached {
        return "exists -\n".to_owned();
    }
    let role = if kernel.is_primary { "Primary" } else { "Secondary" };
    let suspended = if kernel.is_frozen { "fencing" } else { "no" };
    let disk = if is_sound { "UpToDate" } else { "Inconsistent" };
    let (connection, replication, peer_disk, ticks) = match kernel.link {
        Link::Down => (if kernel.peer.is_some() { "Connecting" } else { "StandAlone" }, "Off", "DUnknown", 0),
        Link::Filling(ticks) if kernel.is_primary => ("Connected", "SyncSource", "Inconsistent", ticks),
        Link::Filling(ticks) => ("Connected", "SyncTarget", "UpToDate", ticks),
        Link::InStep => ("Connected", "Established", "UpToDate", TICKS_TO_FILL),
    };
    let mut text =
        format!("exists resource role:{role} suspended:{suspended}\nexists connection connection:{connection}\n");
    for volume in 0..2 {
        let lacking = TICKS_TO_FILL - ticks;
        writeln!(text, "exists device volume:{volume} disk:{disk} size:{TICKS_TO_FILL}").ok();
        writeln!(
            text,
            "exists peer-device volume:{volume} replication:{replication} peer-disk:{peer_disk} out-of-sync:{lacking}"
        )
        .ok();
    }
    text + "exists -\n"
}
