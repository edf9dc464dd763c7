//! What users have added to the inventory, and oned's calls for reservations of addresses.

use dxr::Value;
use serde_json::{Value as Json, json};

use super::codes::{ACTION, ALLOCATE, INTERNAL, NO_EXISTS};
use super::{Account, FrontEnd, Image, Inventory, Network, Rejection};
use crate::model::{Attributes, Reservation};

impl FrontEnd {
    pub fn image_names(&self) -> Vec<String> {
        self.present_inventory().images.into_iter().map(|image| image.name).collect()
    }

    /// The inventory, with what users have made since.
    pub(super) fn present_inventory(&self) -> Inventory {
        let mut inventory = Inventory::clone(&self.inventory);
        self.emulator.read(|model| {
            inventory.images.extend(model.oned.images.iter().map(|(id, image)| Image {
                size_mib: image.size_mib,
                persistent: image.is_persistent,
                state: model.oned.image_state(*id).0,
                ..Image::new(*id, &image.name, image.owner)
            }));
            let reservations = model.oned.reservations.iter();
            inventory
                .networks
                .extend(reservations.map(|(id, reservation)| Network { id: *id, name: reservation.name.clone() }));
        });
        inventory
    }

    pub(super) fn network_records(&self) -> Vec<Json> {
        let record = |Network { id, name }: &Network| {
            let reserved = self.emulator.read(|model| {
                model.oned.reservations.get(id).map(|reservation| (reservation.owner, reservation.addresses.len()))
            });
            let (owner, size) = reserved.unwrap_or((0, 0));
            json!({ "ID": id, "UID": owner, "NAME": name, "AR_POOL": { "AR": { "SIZE": size } } })
        };
        self.present_inventory().networks.iter().map(record).collect()
    }

    /// `None` if it is no such call.
    pub(super) fn carry_out_on_reservations(
        &self,
        caller: &Account,
        method: &str,
        arguments: &[Value],
    ) -> Option<Result<Value, Rejection>> {
        use Value::{Integer, String as Text};
        let done = match (method, arguments) {
            ("one.vn.reserve", [Integer(parent), Text(text)]) => self.reserve(caller, *parent as u32, text),
            ("one.vn.delete", [Integer(id)]) => self.delete_reservation(*id as u32),
            _ => return None,
        };
        Some(done.map(|id| Integer(id as i32)))
    }

    fn reserve(&self, caller: &Account, parent: u32, text: &str) -> Result<u32, Rejection> {
        let (name, size, attributes) = name_and_size(text)?;
        let to_extend = attributes.text("NETWORK_ID").and_then(|id| id.parse().ok());
        self.emulator.change(|model| {
            let oned = &mut model.oned;
            if oned.reservations.contains_key(&parent) {
                return Err(Rejection::new(ACTION, "Cannot reserve addresses from a previous reservation"));
            } else if to_extend.is_none()
                && oned
                    .reservations
                    .values()
                    .any(|reservation| reservation.name == name && reservation.owner == caller.id)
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

pub fn name_and_size(text: &str) -> Result<(String, u64, Attributes), Rejection> {
    let attributes = Attributes::parse(text).ok_or_else(|| Rejection::new(INTERNAL, "Parse error."))?;
    let size =
        attributes.text("SIZE").and_then(|size| size.parse().ok()).ok_or_else(|| Rejection::new(ACTION, "No SIZE."))?;
    Ok((attributes.text("NAME").unwrap_or_default().to_owned(), size, attributes))
}
