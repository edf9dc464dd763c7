//! The addresses that a cluster keeps for its controllers and login nodes, so that no other VM is ever given them.

use serde_json::json;

use crate::template_text::render;
use crate::{Cloud, Entry, Error, reservation_prefix};

#[derive(Clone, Copy)]
pub struct Reservations<'a> {
    pub cloud: &'a Cloud,
    pub user: u32,
    /// The cluster file's `name`.
    pub cluster: &'a str,
}

impl Reservations<'_> {
    pub async fn list(&self) -> Result<Vec<Entry>, Error> {
        let mut all = self.cloud.networks_and_reservations().await?;
        all.retain(|it| it.owner == self.user && it.name.starts_with(&reservation_prefix(self.cluster)));
        Ok(all)
    }

    /// The id of a reservation of at least that many addresses of the `network`.
    pub async fn reserve(&self, role: &str, network: u32, addresses: u32) -> Result<u32, Error> {
        let name = format!("{}{role} on {network})", reservation_prefix(self.cluster));
        let earlier = self.list().await?.into_iter().find(|it| it.name == name);
        let lacking = addresses.saturating_sub(earlier.as_ref().map_or(0, Entry::addresses));
        let (key, value) = match earlier {
            Some(earlier) if lacking == 0 => return Ok(earlier.id),
            Some(earlier) => ("NETWORK_ID", json!(earlier.id.to_string())),
            None => ("NAME", json!(name)),
        };
        let text = render([(key, &value), ("SIZE", &json!(lacking.to_string()))]);
        self.cloud.reserve_addresses(network, text).await
    }
}
