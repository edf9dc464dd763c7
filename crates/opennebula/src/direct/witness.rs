//! oned as the witness of which controller is the primary.
//!
//! Each claim to an [`Epoch`] is a VM template that nobody instantiates. The current epoch is the one with the highest
//! number, and of several claims to that the earliest. A claim that arrives late therefore changes nothing, and no
//! claim is deleted until there is one to a later epoch.

use std::cmp::Reverse;

use oneburst_model::encoding::{decode, encode};
use oneburst_model::standby::Epoch;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::direct::data_disks::name_of;
use crate::template_text::render;
use crate::{Cloud, Error, xml};

const CLAIM: &str = "EPOCH_CLAIM";

/// It names its cluster, so that it still counts after someone has renamed the template.
#[derive(Serialize, Deserialize)]
struct Claim {
    cluster: String,
    epoch: Epoch,
}

#[derive(Clone, Copy)]
pub struct Witness<'a> {
    pub cloud: &'a Cloud,
    pub user: u32,
    /// The cluster file's `name`.
    pub cluster: &'a str,
}

impl Witness<'_> {
    pub async fn current(&self) -> Result<Epoch, Error> {
        Ok(winner_of(&self.claims().await?))
    }

    /// Returns the current epoch, which is `wanted` if the claim has won. It is safe to repeat.
    pub async fn claim(&self, wanted: Epoch) -> Result<Epoch, Error> {
        let attributes = [
            ("NAME", json!(name_of(self.cluster, &format!("epoch {}", wanted.number)))),
            ("DESCRIPTION", json!("Not for VMs. It says which of the cluster's controllers has the current data.")),
            (CLAIM, json!(encode(&Claim { cluster: self.cluster.to_owned(), epoch: wanted }))),
        ];
        match self.cloud.create_vm_template(render(attributes.iter().map(|(key, value)| (key, value)))).await {
            Err(error) if !error.is_name_taken() => Err(error),
            _ => self.current().await,
        }
    }

    /// Deletes the claims to epochs before the current one.
    pub async fn forget_earlier(&self) -> Result<(), Error> {
        let claims = self.claims().await?;
        let current = winner_of(&claims);
        for (template, _) in claims.iter().filter(|(_, epoch)| epoch.number < current.number) {
            self.cloud.delete_vm_template(*template).await?;
        }
        Ok(())
    }

    /// For a cluster that has neither VMs nor disks any more.
    pub async fn forget_all(&self) -> Result<(), Error> {
        for (template, _) in self.claims().await? {
            self.cloud.delete_vm_template(template).await?;
        }
        Ok(())
    }

    /// Each with the id of its template.
    async fn claims(&self) -> Result<Vec<(u32, Epoch)>, Error> {
        let templates = self.cloud.own_vm_templates(self.user).await?;
        let claims = templates.iter().filter_map(|template| {
            let claim: Claim = decode(xml::text(&template.attributes()[CLAIM])?)?;
            (claim.cluster == self.cluster).then_some((template.id, claim.epoch))
        });
        Ok(claims.collect())
    }
}

/// oned can give one name to two templates that are asked for at the same moment, but it stores them in the order of
/// their ids. So whoever sees the second also sees the first.
fn winner_of(claims: &[(u32, Epoch)]) -> Epoch {
    let winner = claims.iter().max_by_key(|(template, epoch)| (epoch.number, Reverse(*template)));
    winner.map_or(Epoch::NONE, |(_, epoch)| *epoch)
}

#[cfg(test)]
mod tests {
    use oneburst_model::VmId;

    use super::*;

    #[test]
    fn the_earliest_claim_to_the_latest_epoch_wins_whatever_comes_after_it() {
        let first = Epoch::NONE.next(VmId(1), Some(VmId(2)));
        let [takeover, rival] = [2, 1].map(|vm| first.next(VmId(vm), None));
        assert_eq!(winner_of(&[]), Epoch::NONE);
        assert_eq!(winner_of(&[(11, rival), (10, takeover), (12, first)]), takeover);
    }
}
