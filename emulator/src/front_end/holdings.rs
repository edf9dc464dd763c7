//! oned's calls for persistent images and for reservations of addresses.

use dxr::Value;
use oneburst_model::VmId;
use serde_json::{Value as Json, json};

use super::codes::{ACTION, ALLOCATE, INTERNAL, NO_EXISTS};
use super::{Account, FrontEnd, Image, Inventory, Network, Rejection};
use crate::model::{Attributes, Datablock, Reservation};

const READY: u8 = 1;
const ERROR: u8 = 5;
const USED_PERSISTENT: u8 = 8;
const DATASTORE: u32 = 1;

impl FrontEnd {
    /// The inventory, with what users have made since.
    pub(super) fn present_inventory(&self) -> Inventory {
        let mut inventory = Inventory::clone(&self.inventory);
        self.emulator.read(|model| {
            for (id, Datablock { name, owner, size_mib, is_in_error }) in &model.oned.datablocks {
                let at_rest = if *is_in_error { ERROR } else { READY };
                let state = model.oned.holder_of(*id).map_or(at_rest, |_| USED_PERSISTENT);
                inventory.images.push(Image {
                    size_mib: *size_mib,
                    persistent: true,
                    state,
                    ..Image::new(*id, name, *owner)
                });
            }
            let reservations = model.oned.reservations.iter();
            inventory.networks.extend(reservations.map(|(id, it)| Network { id: *id, name: it.name.clone() }));
        });
        inventory
    }

    pub(super) fn image_records(&self) -> Vec<Json> {
        let record = |image: &Image| {
            let owner = self.inventory.accounts.iter().find(|account| account.id == image.owner);
            let holder = self.emulator.read(|model| model.oned.holder_of(image.id)).filter(|_| image.persistent);
            json!({
                "ID": image.id, "UID": image.owner, "UNAME": owner.map_or("", |it| &it.name), "NAME": image.name,
                "SIZE": image.size_mib, "PERSISTENT": u8::from(image.persistent), "STATE": image.state,
                "DATASTORE_ID": DATASTORE, "VMS": { "ID": Vec::from_iter(holder) },
            })
        };
        self.present_inventory().images.iter().map(record).collect()
    }

    pub(super) fn network_records(&self) -> Vec<Json> {
        let record = |Network { id, name }: &Network| {
            let reserved =
                self.emulator.read(|model| model.oned.reservations.get(id).map(|it| (it.owner, it.addresses.len())));
            let (owner, size) = reserved.unwrap_or((0, 0));
            json!({ "ID": id, "UID": owner, "NAME": name, "AR_POOL": { "AR": { "SIZE": size } } })
        };
        self.present_inventory().networks.iter().map(record).collect()
    }

    /// `None` if it is no such call.
    pub(super) fn carry_out_on_holdings(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Boolean, Integer, String as Text};
        let done = match (method, arguments) {
            ("one.image.allocate", [Text(text), Integer(_), ..]) => self.make_datablock(caller, text),
            ("one.image.enable", [Integer(id), Boolean(true)]) => self.change_datablock(*id as u32, false),
            ("one.image.delete", [Integer(id), ..]) => self.change_datablock(*id as u32, true),
            ("one.vn.reserve", [Integer(parent), Text(text)]) => self.reserve(caller, *parent as u32, text),
            ("one.vn.delete", [Integer(id)]) => self.delete_reservation(*id as u32),
            ("one.vm.diskresize", [Integer(id), Integer(disk), Text(size)]) => {
                self.vm_record(caller, VmId(*id as u32)).and_then(|_| {
                    let grow = |model: &mut crate::model::Model| {
                        model.oned.grow_disk(VmId(*id as u32), *disk as usize, size.parse().unwrap_or(0))
                    };
                    let refusal = || {
                        Rejection::new(ACTION, "New disk size has to be greater than current one, in a running state")
                    };
                    self.emulator.change(grow).then_some(*id as u32).ok_or_else(refusal)
                })
            }
            _ => return None,
        };
        Some(done.map(|id| Integer(id as i32)))
    }

    fn make_datablock(&self, caller: &Account, text: &str) -> Result<u32, Rejection> {
        let (name, size_mib, _) = name_and_size(text)?;
        if let Some(twin) = self.present_inventory().images.iter().find(|it| it.name == name && it.owner == caller.id) {
            let reason = format!("Error allocating a new image. NAME is already taken by IMAGE {}.", twin.id);
            return Err(Rejection::new(ALLOCATE, reason));
        }
        Ok(self.emulator.change(|model| {
            let id = model.oned.new_holding_id();
            model.oned.datablocks.insert(id, Datablock { name, owner: caller.id, size_mib, is_in_error: false });
            id
        }))
    }

    fn change_datablock(&self, id: u32, delete: bool) -> Result<u32, Rejection> {
        self.emulator.change(|model| {
            if model.oned.holder_of(id).is_some() {
                return Err(Rejection::new(ACTION, "Cannot delete image. There are 1 VMs using it."));
            }
            let datablock = model.oned.datablocks.get_mut(&id);
            datablock.ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting image [{id}].")))?.is_in_error =
                false;
            model.oned.datablocks.retain(|other, _| !delete || *other != id);
            Ok(id)
        })
    }

    fn reserve(&self, caller: &Account, parent: u32, text: &str) -> Result<u32, Rejection> {
        let (name, size, attributes) = name_and_size(text)?;
        let to_extend = attributes.text("NETWORK_ID").and_then(|id| id.parse().ok());
        self.emulator.change(|model| {
            let oned = &mut model.oned;
            if oned.reservations.contains_key(&parent) {
                return Err(Rejection::new(ACTION, "Cannot reserve addresses from a previous reservation"));
            } else if to_extend.is_none()
                && oned.reservations.values().any(|it| it.name == name && it.owner == caller.id)
            {
                return Err(Rejection::new(ALLOCATE, "Error allocating a new virtual network. NAME is already taken."));
            }
            let id = to_extend.unwrap_or_else(|| oned.new_holding_id());
            oned.reservations.entry(id).or_insert(Reservation { name, owner: caller.id, addresses: Vec::new() });
            for _ in 0..size {
                let address = oned
                    .free_address()
                    .ok_or_else(|| Rejection::new(ACTION, "Not enough free addresses in an address range"))?;
                oned.reservations.entry(id).and_modify(|reservation| reservation.addresses.push(address));
            }
            Ok(id)
        })
    }

    fn delete_reservation(&self, id: u32) -> Result<u32, Rejection> {
        self.emulator.change(|model| {
            let reservation = model.oned.reservations.get(&id);
            let reservation = reservation
                .ok_or_else(|| Rejection::new(NO_EXISTS, format!("Error getting virtual network [{id}].")))?;
            if reservation.addresses.iter().any(|address| model.oned.is_leased(*address)) {
                let reason = "Cannot delete virtual network. Can not remove a virtual network with leases in use";
                return Err(Rejection::new(ACTION, reason));
            }
            model.oned.reservations.remove(&id);
            Ok(id)
        })
    }
}

fn name_and_size(text: &str) -> Result<(String, u64, Attributes), Rejection> {
    let attributes = Attributes::parse(text).ok_or_else(|| Rejection::new(INTERNAL, "Parse error."))?;
    let size =
        attributes.text("SIZE").and_then(|size| size.parse().ok()).ok_or_else(|| Rejection::new(ACTION, "No SIZE."))?;
    Ok((attributes.text("NAME").unwrap_or_default().to_owned(), size, attributes))
}
