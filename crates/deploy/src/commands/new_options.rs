//! The options of a `deploy` that differ from what a running cluster was made with.

use oneburst_opennebula::direct::SSH_KEY_VARIABLE;
use oneburst_opennebula::template_text::render;
use oneburst_opennebula::xml::{each, number, text};
use oneburst_opennebula::{Cloud, Entry, VmRecord};
use serde_json::{Value as Json, json};

use super::deploy::ServiceDeployment;
use super::survey;
use crate::Error;
use crate::template::Vms;

/// For a OneFlow service, which keeps no record of its options but its VM template and its VMs.
pub struct NewOptions {
    /// A key that is to replace root's.
    pub ssh_key: Option<String>,
    /// A line for each of the others, which a service keeps for life.
    pub fixed: Vec<String>,
    /// The VM template that `deploy` has made, if a key was given.
    template: Option<Entry>,
}

impl NewOptions {
    pub async fn find(deployment: &ServiceDeployment<'_>, controller: &VmRecord) -> Result<Self, Error> {
        let ServiceDeployment { holdings, file, options, .. } = *deployment;
        let given = &options.vms;
        let mut fixed = controller_options_that_differ(controller, given);
        if let Some(image) = &given.every.image
            && controller.image() != Some(survey::image(holdings.cloud, holdings.user, image).await?.id)
        {
            fixed.push("--image".to_owned());
        }
        let cpu_model = text(&controller.tree()["TEMPLATE"]["CPU_MODEL"]["MODEL"]);
        if given.every.cpu_model.as_deref().zip(cpu_model).is_some_and(|(given, model)| given != model) {
            fixed.push("--cpu-model".to_owned());
        }
        // A key among the inputs wins over the option.
        let key = given.every.settle(None)?.ssh_key.filter(|_| !file.config.inputs.contains_key(SSH_KEY_VARIABLE));
        let Some(key) = key else { return Ok(Self { ssh_key: None, fixed, template: None }) };
        let template = holdings.deployed_template().await?;
        // The template gets the key last, so a change that was cut off still shows there.
        let has_the_key =
            |template: &Entry| text(&template.attributes()["CONTEXT"][SSH_KEY_VARIABLE]) == Some(key.trim());
        let is_everywhere = controller.context_variable(SSH_KEY_VARIABLE) == Some(key.trim())
            && template.as_ref().is_none_or(has_the_key);
        Ok(Self { ssh_key: (!is_everywhere).then_some(key), fixed, template })
    }

    pub fn is_empty(&self) -> bool {
        self.ssh_key.is_none() && self.fixed.is_empty()
    }

    /// So that no later VM boots with the old one.
    pub async fn put_key_in_template(&self, cloud: &Cloud) -> Result<(), Error> {
        let (Some(key), Some(template)) = (&self.ssh_key, &self.template) else { return Ok(()) };
        let Json::Object(mut context) = template.attributes()["CONTEXT"].clone() else { return Ok(()) };
        context.insert(SSH_KEY_VARIABLE.to_owned(), json!(key));
        Ok(cloud.merge_into_vm_template(template.id, render([("CONTEXT", &context.into())])).await?)
    }
}

/// The options that were given, and ask for another size than the controller's VM has.
pub fn controller_options_that_differ(controller: &VmRecord, given: &Vms) -> Vec<String> {
    let template = &controller.tree()["TEMPLATE"];
    let boot_disk = each(&template["DISK"]).first().unwrap_or(&Json::Null);
    let differs =
        |given: Option<u64>, value: &Json| given.zip(number::<u64>(value)).is_some_and(|(given, has)| given != has);
    // A disk is never smaller than its image, whatever was asked for.
    let disk_grows =
        given.every.disk.zip(number::<u64>(&boot_disk["SIZE"])).is_some_and(|(given, has)| given.mib() > has);
    let options = [
        ("--controller-cpus", differs(given.controller_cpus.map(u64::from), &template["VCPU"])),
        ("--controller-memory", differs(given.controller_memory.map(|size| size.mib()), &template["MEMORY"])),
        ("--disk", disk_grows),
    ];
    options.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name.to_owned()).collect()
}
