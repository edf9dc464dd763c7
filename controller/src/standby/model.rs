//! Tries the rules of the election in every order of events, against a model of DRBD, the watchdog and oned.
//!
//! Up to three VMs take part: the first primary, its standby, and a later standby of whichever is the primary then. At any
//! moment the link may be cut or mended, a VM may crash, boot, be paused or lose a disk, and a claim that has been sent
//! may reach oned, however late. oned may leave any call unanswered.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use oneburst_model::VmId;
use oneburst_model::standby::Epoch;

use super::drbd::{Link, Mirror};
use super::election::{Duty, Situation, Step};

/// In ticks. As in the keeper, a standby waits for longer than the other two together.
const DETECTION: u8 = 1;
const LEASE: u8 = 1;
const WAIT: u8 = DETECTION + LEASE + 1;

#[derive(Clone, Copy)]
struct Rules {
    has_lease: bool,
    freezes: bool,
    /// Two, or three. `make test-election` tries three.
    vms: usize,
    /// How many crashes, pauses and failed disks a run may have. Cuts are not counted.
    faults: u8,
}

const AS_BUILT: Rules = Rules { has_lease: true, freezes: true, vms: 2, faults: 2 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Power {
    NotMade,
    On,
    /// Its clock stands still too, so its watchdog does not fire.
    Paused,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Vm {
    power: Power,
    duty: Duty,
    mirror: Mirror,
    /// The other end of its link: a primary's standby, or the primary that a standby was made for.
    partner: Option<u8>,
    given_up: Option<u8>,
    epoch: Option<Epoch>,
    claim_under_way: Option<Epoch>,
    has_every_write: bool,
    was_paused: bool,
    lease_left: Option<u8>,
    ticks_unheard: u8,
    ticks_unlinked: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    vms: [Vm; 3],
    oned: Epoch,
    faults: u8,
}

fn id(index: usize) -> VmId {
    VmId(index as u32 + 1)
}

impl Vm {
    fn new(power: Power, duty: Duty) -> Self {
        Self {
            power,
            duty,
            mirror: Mirror { is_primary: false, is_sound: false, link: Link::None },
            partner: None,
            given_up: None,
            epoch: None,
            claim_under_way: None,
            has_every_write: duty == Duty::Alone,
            was_paused: false,
            lease_left: None,
            ticks_unheard: 0,
            ticks_unlinked: 0,
        }
    }

    fn is_linked(&self) -> bool {
        matches!(self.mirror.link, Link::Behind | Link::InStep)
    }

    /// What it has on its disks stays.
    fn stop(&mut self) {
        let Self { duty, partner, given_up, claim_under_way, has_every_write, mirror, .. } = *self;
        let mirror = Mirror { is_primary: false, link: Link::None, ..mirror };
        *self = Self { partner, given_up, claim_under_way, has_every_write, mirror, ..Self::new(Power::Off, duty) };
    }
}

impl World {
    fn new() -> Self {
        let standby = Vm::new(Power::NotMade, Duty::Standby);
        Self { vms: [Vm::new(Power::On, Duty::Alone), standby, standby], oned: Epoch::NONE, faults: 0 }
    }

    /// The VM that this one's packets reach unless the link is cut, and that has a link to it too.
    fn reached_by(&self, me: usize) -> Option<usize> {
        let other = usize::from(self.vms[me].partner?);
        let Vm { power, partner, mirror, .. } = self.vms[other];
        (power == Power::On && partner == Some(me as u8) && mirror.link != Link::None).then_some(other)
    }

    fn standby_made_by(&self, me: usize) -> Option<usize> {
        let is_its =
            |other: &usize| self.vms[*other].partner == Some(me as u8) && Some(*other as u8) > self.vms[me].given_up;
        (me + 1..self.vms.len()).rfind(is_its)
    }

    fn situation(&self, me: usize) -> Situation {
        let Vm { duty, mirror, partner, epoch, ticks_unlinked, .. } = self.vms[me];
        let peer = partner.filter(|_| duty != Duty::Standby).map(|other| id(other.into()));
        let wanted = self.standby_made_by(me).map(id);
        Situation { me: id(me), duty, mirror, peer, wanted, has_waited: ticks_unlinked >= WAIT, epoch }
    }

    fn take_step(&mut self, me: usize, rules: Rules) {
        let (step, oned) = (self.situation(me).next_step(), self.oned);
        let vm = &mut self.vms[me];
        let standby = vm.partner.filter(|_| vm.duty != Duty::Standby);
        match step {
            Step::Wait => {}
            Step::ReadEpoch => vm.epoch = Some(oned),
            Step::Claim(epoch) => {
                vm.given_up = vm.given_up.max(standby.filter(|_| epoch.standby.is_none()));
                // An earlier claim is to the same epoch, and which of the two arrives first is tried both ways.
                vm.claim_under_way = Some(epoch);
            }
            Step::ConnectToPrimary => (vm.mirror.link, vm.ticks_unlinked) = (Link::Connecting, 0),
            Step::ConnectToStandby(VmId(other)) => {
                (vm.mirror.link, vm.ticks_unlinked) = (Link::Connecting, 0);
                (vm.partner, vm.epoch) = (Some(other as u8 - 1), None);
            }
            Step::Disconnect => vm.mirror.link = Link::None,
            Step::Pair(duty) => (vm.duty, vm.lease_left) = (duty, rules.has_lease.then_some(LEASE)),
            Step::GoOnAlone => {
                (vm.duty, vm.partner, vm.given_up) = (Duty::Alone, None, vm.given_up.max(standby));
                (vm.mirror.link, vm.lease_left, vm.ticks_unheard, vm.ticks_unlinked) = (Link::None, None, 0, 0);
            }
            Step::Promote => (vm.mirror.is_primary, vm.mirror.is_sound) = (true, true),
            Step::Reset => vm.stop(),
        }
    }

    fn tick(&mut self, is_cut: bool, rules: Rules) {
        for me in 0..self.vms.len() {
            let is_heard = !is_cut && self.reached_by(me).is_some_and(|other| self.vms[other].is_linked());
            let vm = &mut self.vms[me];
            if vm.power != Power::On {
                continue;
            }
            let is_waiting = vm.mirror.link == Link::None && vm.duty != Duty::Alone;
            vm.ticks_unlinked = if is_waiting { WAIT.min(vm.ticks_unlinked + 1) } else { 0 };
            vm.ticks_unheard = if vm.is_linked() && !is_heard { vm.ticks_unheard + 1 } else { 0 };
            if vm.ticks_unheard > DETECTION {
                let freezes = rules.freezes && vm.mirror.is_primary && vm.mirror.link == Link::InStep;
                (vm.mirror.link, vm.ticks_unheard) = (if freezes { Link::Frozen } else { Link::Connecting }, 0);
            }
            match vm.lease_left {
                Some(0) => vm.stop(),
                left => vm.lease_left = left.map(|left| left - 1),
            }
        }
    }

    /// DRBD's next step on the primary `me`: it connects, or ends the filling.
    fn replicate(&mut self, me: usize) {
        let Some(other) = self.reached_by(me).filter(|other| !self.vms[*other].mirror.is_primary) else { return };
        let (primary, standby) = (self.vms[me], self.vms[other]);
        let link = match (primary.mirror.link, standby.mirror.link) {
            (Link::Frozen, Link::Connecting) if standby.mirror.is_sound => Link::InStep,
            (Link::Connecting, Link::Connecting) if primary.mirror.is_sound => Link::Behind,
            (Link::Behind, Link::Behind) if primary.mirror.is_sound => Link::InStep,
            _ => return,
        };
        (self.vms[me].mirror.link, self.vms[other].mirror.link) = (link, link);
        self.vms[other].mirror.is_sound = link == Link::InStep;
        if primary.mirror.link == Link::Behind {
            self.vms[other].has_every_write = primary.has_every_write;
        }
    }

    /// A write is acknowledged, unless it must wait. Says whether the primary has every earlier one.
    fn write(&mut self, me: usize) -> bool {
        let vm = self.vms[me];
        let other = self.reached_by(me).filter(|other| vm.is_linked() && self.vms[*other].is_linked());
        if vm.mirror.link == Link::Frozen || (vm.is_linked() || !vm.mirror.is_sound) && other.is_none() {
            return true;
        }
        for (index, each) in self.vms.iter_mut().enumerate() {
            each.has_every_write &= each.mirror.is_sound && (index == me || Some(index) == other);
        }
        // One whose own disk has failed reads from its standby's.
        vm.has_every_write || !vm.mirror.is_sound
    }

    /// Every world that one event leads to, or else what has gone wrong.
    fn successors(&self, rules: Rules) -> Result<Vec<Self>, &'static str> {
        let is_serving = |vm: &&Vm| vm.mirror.is_primary && !vm.was_paused;
        if self.vms.iter().filter(is_serving).count() > 1 {
            return Err("two primaries");
        }
        let mut next = Vec::new();
        let mut add = |event: &dyn Fn(&mut Self)| {
            let mut world = self.clone();
            event(&mut world);
            // A claim to an epoch that is over changes nothing when it arrives.
            let current = world.oned.number;
            world.vms.iter_mut().for_each(|vm| _ = vm.claim_under_way.take_if(|claim| claim.number <= current));
            next.push(world);
        };
        add(&|world| world.tick(false, rules));
        add(&|world| world.tick(true, rules));
        for (me, vm) in self.vms.into_iter().enumerate() {
            if let Some(claim) = vm.claim_under_way {
                add(&|world| world.oned = claim);
            }
            if matches!(vm.power, Power::Off | Power::Paused) {
                add(&|world| world.vms[me].power = Power::On);
            }
            if vm.power != Power::On {
                continue;
            }
            add(&|world| world.take_step(me, rules));
            if matches!(self.situation(me).next_step(), Step::Claim(_)) {
                add(&|world| world.vms[me].epoch = Some(world.oned));
            }
            if vm.lease_left.is_some() && self.situation(me).may_renew_lease() {
                add(&|world| world.vms[me].lease_left = Some(LEASE));
            }
            if vm.mirror.is_primary {
                if !self.clone().write(me) {
                    return Err("an acknowledged write is lost");
                }
                add(&|world| _ = world.write(me));
                add(&|world| world.replicate(me));
                let new = self.vms[..rules.vms].iter().position(|vm| vm.power == Power::NotMade);
                if let Some(new) = new.filter(|_| self.standby_made_by(me).is_none()) {
                    add(&|world| (world.vms[new].power, world.vms[new].partner) = (Power::On, Some(me as u8)));
                }
            }
            if self.faults < rules.faults {
                let mut add_fault = |fault: &dyn Fn(&mut Self)| add(&|world| (fault(world), world.faults += 1).0);
                add_fault(&|world| world.vms[me].stop());
                add_fault(&|world| (world.vms[me].power, world.vms[me].was_paused) = (Power::Paused, true));
                // Without a standby that is listed, a failed disk loses data as on any one machine.
                if let Some(other) = self.reached_by(me).filter(|_| self.may_lose_a_disk(me)) {
                    add_fault(&|world| {
                        world.vms[me].mirror.is_sound = false;
                        (world.vms[me].mirror.link, world.vms[other].mirror.link) = (Link::Behind, Link::Behind);
                    });
                }
            }
        }
        Ok(next)
    }

    fn may_lose_a_disk(&self, me: usize) -> bool {
        let vm = self.vms[me];
        let is_listed = self.oned.standby.is_some() && vm.epoch == Some(self.oned) && vm.given_up < vm.partner;
        let is_in_step = |vm: Vm| vm.mirror.link == Link::InStep;
        is_in_step(vm)
            && vm.partner.is_some_and(|other| is_in_step(self.vms[usize::from(other)]))
            && (is_listed || !vm.mirror.is_primary)
    }
}

/// How many worlds can come about, or else the first thing that goes wrong. Only each one's hash is kept.
fn explore(rules: Rules) -> Result<usize, &'static str> {
    let hash = |world: &World| BuildHasherDefault::<DefaultHasher>::default().hash_one(world);
    let (mut seen, mut unexplored) = (HashSet::new(), VecDeque::from([World::new()]));
    let mut has_last_vm_served = false;
    while let Some(world) = unexplored.pop_front() {
        has_last_vm_served |= world.vms[rules.vms - 1].mirror.is_primary;
        let next = world.successors(rules).inspect_err(|fault| println!("{fault}: {world:#?}"))?;
        unexplored.extend(next.into_iter().filter(|next| *next != world && seen.insert(hash(next))));
    }
    // Or the rules could be safe by doing nothing.
    if has_last_vm_served { Ok(seen.len()) } else { Err("no takeover") }
}

#[test]
fn in_no_order_of_events_are_there_two_primaries_or_is_an_acknowledged_write_lost() {
    let number = |name| std::env::var(name).ok().map(|number| number.parse::<u8>().unwrap());
    let vms = number("ELECTION_VMS").map_or(AS_BUILT.vms, usize::from);
    let faults = number("ELECTION_FAULTS").unwrap_or(AS_BUILT.faults);
    println!("{} states", explore(Rules { vms, faults, ..AS_BUILT }).unwrap());
}

#[test]
fn without_the_lease_there_are_two_primaries() {
    assert_eq!(explore(Rules { has_lease: false, ..AS_BUILT }).err(), Some("two primaries"));
}

#[test]
fn without_the_freeze_an_acknowledged_write_is_lost() {
    assert_eq!(explore(Rules { freezes: false, ..AS_BUILT }).err(), Some("an acknowledged write is lost"));
}
