//! The data disks of a standby, and of a former primary.
//!
//! Only the primary's disks have the names by which every command finds a cluster's data. After a takeover the names
//! pass to the new primary's.

use oneburst_model::VmId;
use oneburst_model::standby::Epoch;

use crate::direct::data_disks::{DataDisks, LAST_CONTROLLER, ROLES, TARGETS};
use crate::{Error, Image};

impl DataDisks<'_> {
    /// `which` tells the pair from other spare ones.
    pub fn spare_name(&self, role: &str, which: &str) -> String {
        format!("{}{which})", self.spare_prefix(role))
    }

    fn spare_prefix(&self, role: &str) -> String {
        self.name_of(&format!("{role}, spare ")).trim_end_matches(')').to_owned()
    }

    /// Whether a disk that once had this name was made for that role, for whichever controller.
    pub fn is_for_role(&self, name: &str, role: &str) -> bool {
        name == self.name_of(role) || name.starts_with(&self.spare_prefix(role))
    }

    fn is_spare(&self, image: &Image) -> bool {
        ROLES.iter().any(|role| image.name.starts_with(&self.spare_prefix(role)))
    }

    /// Gives the cluster's names to the disks of the epoch's primary, and returns the spare disks that are left.
    ///
    /// Both old disks lose their names before either new one gets its own. So if this is cut off, a disk is missing and
    /// no controller is made from a mixed pair.
    pub async fn follow(&self, epoch: Epoch) -> Result<Vec<Image>, Error> {
        let all = self.cloud.own_images(self.user).await?;
        let mut spares: Vec<_> = all.iter().filter(|image| self.is_spare(image)).cloned().collect();
        if spares.is_empty() || epoch == Epoch::NONE {
            return Ok(spares);
        }
        let own = self.images_of(epoch.primary).await?;
        let is_unnamed = |(_, id): &(&str, u32)| spares.iter().any(|image| image.id == *id);
        let unnamed: Vec<_> = own.into_iter().filter(is_unnamed).collect();
        for (role, _) in &unnamed {
            if let Some(old) = all.iter().find(|image| image.name == self.name_of(role)) {
                self.cloud.rename_image(old.id, &self.spare_name(role, &format!("image {}", old.id))).await?;
                spares.push(old.clone());
            }
        }
        for (role, id) in unnamed {
            self.cloud.set_image_attribute(id, LAST_CONTROLLER, &epoch.primary.to_string()).await?;
            self.cloud.rename_image(id, &self.name_of(role)).await?;
            spares.retain(|image| image.id != id);
        }
        Ok(spares)
    }

    /// The role and the image of each data disk that a VM has or had.
    async fn images_of(&self, vm: VmId) -> Result<Vec<(&'static str, u32)>, Error> {
        // It lists nothing if the cloud's administrator has purged the record.
        let Some(record) = self.cloud.vm_records(&[vm]).await?.pop() else { return Ok(Vec::new()) };
        let disks = record.disks();
        let image = |(role, target)| Some((role, disks.with_target(target)?.image));
        Ok(ROLES.into_iter().zip(TARGETS).filter_map(image).collect())
    }
}
