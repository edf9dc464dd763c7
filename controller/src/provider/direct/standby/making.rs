//! Makes a standby: its disks, its address and its VM.

use oneburst_cluster::{CLUSTER_FILE_VARIABLE, Size};
use oneburst_model::encoding::encode;
use oneburst_model::persistent_state::{DISKS_VARIABLE, HOST_KEY_VARIABLE, IN_USE_VARIABLE, STOP_VARIABLE};
use oneburst_model::rollout::CHANGE_VARIABLE;
use oneburst_model::standby::{OWN_ID_VARIABLE, PRIMARY_VARIABLE, Standby};
use oneburst_model::{CONTROLLER_HOST, CONTROLLER_ROLE, VmState};
use oneburst_opennebula::direct::data_disks::{DataDisks, ROLES, TARGETS, disk_attribute, image_template};
use oneburst_opennebula::direct::{
    Catalogue, Deployment, Recipe, Reservations, SSH_KEY_VARIABLE, TOKENS_VARIABLE, VmChoices, names,
};
use oneburst_opennebula::{Error, ImageState, Reference, VmRecord};
use serde_json::{Map, json};

use super::pass::{Pass, starting};
use crate::standby::Peer;

/// The variables of the primary's context that its standby must have too.
const SHARED: [&str; 5] = [CLUSTER_FILE_VARIABLE, HOST_KEY_VARIABLE, STOP_VARIABLE, CHANGE_VARIABLE, SSH_KEY_VARIABLE];
/// Keeps the controller to the system datastores that do not copy its disks.
const DATASTORE_REQUIREMENTS: &str = "SCHED_DS_REQUIREMENTS";

impl Pass<'_> {
    /// They stay the same until a VM has been made with them, so that a pass finds the disks that the last has begun.
    pub(super) fn names_for_new_disks(&self, disks: DataDisks<'_>) -> [String; 2] {
        let listed = self.controllers.iter().map(|member| member.vm.id);
        let newest = listed.chain(self.keeper.given_up).chain(self.history.rejected).max().unwrap_or(self.me);
        ROLES.map(|role| disks.spare_name(role, &format!("after VM {newest}")))
    }

    /// Takes the next step. A request that is sent twice makes one VM, since only one can have the disks.
    pub(super) async fn make(
        &self,
        disks: DataDisks<'_>,
        own: &VmRecord,
        deployment: &Deployment,
    ) -> Result<Standby, Error> {
        let missing = |cause: &str| Ok(Standby::Missing { cause: cause.to_owned() });
        let reserved = deployment.reservations.get(CONTROLLER_ROLE).filter(|reserved| !reserved.is_empty());
        let (Some(reserved), Some(address)) = (reserved, own.last_address()) else {
            return missing(
                "it needs a network whose addresses oned assigns, and on which the account may reserve some",
            );
        };
        let Some(images) = self.make_disks(disks, own).await? else { return Ok(starting("its disks are being made")) };
        let (cloud, user) = (disks.cloud, disks.user);
        // A former controller on a lost host keeps its address.
        let addresses = self.controllers.len() as u32 + 1;
        for network in reserved.keys() {
            Reservations { cloud, user, cluster: disks.cluster }.reserve(CONTROLLER_ROLE, *network, addresses).await?;
        }

        let mut choices = VmChoices::of_controller(&self.state.settings.borrow().config, deployment);
        if deployment.controller.as_ref().is_none_or(|controller| controller.image.is_none()) {
            choices.image = own.image().map(|image| image.to_string());
        }
        let other_host = own.disks().host_id.map(|host| ("SCHED_REQUIREMENTS", format!("ID != {host}")));
        let same_datastores =
            own.attribute(DATASTORE_REQUIREMENTS).map(|text| (DATASTORE_REQUIREMENTS, text.to_owned()));
        let placement = other_host.into_iter().chain(same_datastores).map(|(key, text)| (key.to_owned(), json!(text)));
        let recipe = Recipe::new(cloud, &Catalogue::read(cloud, user).await?, &choices).await?;
        let attributes = images.into_iter().zip(TARGETS).map(|(id, target)| disk_attribute(&Reference::Id(id), target));
        let recipe = recipe.with_disks(attributes.collect()).with_attributes(placement.collect());

        let (tokens, link) = (self.new_token(deployment).await?, encode(&Peer::new(address)));
        let mut variables = self.shared_variables(deployment);
        variables.retain(|(_, value)| !value.is_empty());
        variables.extend([
            ("SET_HOSTNAME", CONTROLLER_HOST.to_owned()),
            (DISKS_VARIABLE, format!("{} {}", images[0], images[1])),
            (IN_USE_VARIABLE, "YES".to_owned()),
            (OWN_ID_VARIABLE, "$VMID".to_owned()),
            (PRIMARY_VARIABLE, link.clone()),
            (TOKENS_VARIABLE, tokens.clone()),
        ]);
        match recipe.make(cloud, &names::controller(deployment.cluster), CONTROLLER_ROLE, variables).await {
            Ok(vm) => {
                tracing::info!("made a standby, VM {vm}");
                self.state.home().inspect(|home| home.hurry_listing.notify_one());
                Ok(starting(&format!("VM {vm} is booting")))
            }
            Err(error @ Error::Refused { .. }) => {
                missing(&error.in_brief().replace(&tokens, "(hidden)").replace(&link, "(hidden)"))
            }
            Err(error) => Err(error),
        }
    }

    /// Their ids, once a VM can have both. Each is as large as the primary's, and in the same datastore.
    async fn make_disks(&self, disks: DataDisks<'_>, own: &VmRecord) -> Result<Option<[u32; 2]>, Error> {
        let (all, ours) = (disks.cloud.own_images(disks.user).await?, own.disks());
        let mut ready = Vec::new();
        for (name, target) in self.names_for_new_disks(disks).into_iter().zip(TARGETS) {
            let Some(disk) = ours.with_target(target) else { continue };
            match all.iter().find(|image| image.name == name) {
                None => {
                    let text = image_template(&name, Size::from_mib(disk.size_mib));
                    disks.cloud.create_image(text, disk.datastore).await?;
                }
                Some(image) if image.holder.is_some() || image.state == ImageState::Unfinished => {}
                Some(image) if image.state == ImageState::Ready && image.size_mib == disk.size_mib => {
                    ready.push(image.id)
                }
                Some(image) => disks.cloud.delete_image(image.id, image.state).await?,
            }
        }
        Ok(ready.try_into().ok())
    }

    fn shared_variables(&self, deployment: &Deployment) -> Vec<(&'static str, String)> {
        let as_ours = SHARED.map(|name| (name, self.context.get(name).unwrap_or_default().trim().to_owned()));
        as_ours.into_iter().chain([(Deployment::VARIABLE, encode(deployment))]).collect()
    }

    /// Gives the standby what `deploy` has changed since it was made, and a token if its own is ageing or gone.
    pub(super) async fn pass_context_on(&self, standby: &VmRecord, deployment: &Deployment) -> Result<(), Error> {
        // oned takes no context while a VM boots.
        if standby.vm.state != VmState::Running {
            return Ok(());
        }
        let mut variables = self.shared_variables(deployment);
        variables.retain(|(name, value)| standby.context_variable(name).unwrap_or_default() != value);
        if self.needs_a_token(standby) {
            variables.push((TOKENS_VARIABLE, self.new_token(deployment).await?));
        }
        if variables.is_empty() {
            return Ok(());
        }
        let variables: Map<_, _> = variables.into_iter().map(|(name, value)| (name.to_owned(), json!(value))).collect();
        self.login.client.merge_context(standby.vm.id, &variables.into()).await
    }
}
