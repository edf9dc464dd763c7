//! A cluster's register, which outlasts its VMs. It is a VM template in the first cloud that nobody instantiates.
//!
//! oned refuses a user a second template of a name. Of two that it makes at the same moment, the earlier counts.

use std::collections::BTreeMap;

use oneburst_model::CloudName;
use oneburst_model::encoding::{decode, encode};
use serde_json::json;

use crate::direct::data_disks::name_of;
use crate::direct::{CloudAccess, Deployment};
use crate::template_text::render;
use crate::{Cloud, Entry, Error, xml};

const DEPLOYMENT: &str = "DEPLOYMENT";
const CLOUDS_IN_USE: &str = "CLOUDS_IN_USE";

pub struct Register {
    pub template: u32,
    /// As `deploy` last wrote it.
    pub deployment: Deployment,
    /// The clouds that the controller has a token for. Its own file can add to them, and a removed one stays a while.
    pub clouds_in_use: BTreeMap<CloudName, CloudAccess>,
}

impl Register {
    /// `cluster` is the name in the cluster file. A register that has been renamed is known by what it holds.
    pub async fn find(cloud: &Cloud, user: u32, cluster: &str) -> Result<Option<Self>, Error> {
        let templates = cloud.own_vm_templates(user).await?;
        let name = name_of(cluster, "register");
        let deployment_in =
            |template: &Entry| xml::text(&template.attributes()[DEPLOYMENT]).and_then(decode::<Deployment>);
        let describes_the_cluster = |template: &&Entry| deployment_in(template).is_some_and(|it| it.name == cluster);
        let by_name = templates.iter().filter(|template| template.name == name).min_by_key(|template| template.id);
        let by_content = || templates.iter().filter(describes_the_cluster).min_by_key(|template| template.id);
        let Some(template) = by_name.or_else(by_content) else { return Ok(None) };
        let deployment = deployment_in(template).ok_or_else(|| Error::Choice {
            problem: format!("your VM template {}, {name:?}, is not as oneburst writes it", template.id),
            advice: "rename it, or set another `name` in the cluster file".to_owned(),
            choices: Vec::new(),
        })?;
        let clouds_in_use = xml::text(&template.attributes()[CLOUDS_IN_USE]).and_then(decode).unwrap_or_default();
        Ok(Some(Self { template: template.id, deployment, clouds_in_use }))
    }

    /// Refused if the user has a cluster of that name.
    pub async fn create(cloud: &Cloud, cluster: &str, deployment: Deployment) -> Result<Self, Error> {
        let description = "Not for VMs. `oneburst destroy` needs it to find the cluster's VMs, and then deletes it.";
        let attributes = [
            ("NAME", json!(name_of(cluster, "register"))),
            ("DESCRIPTION", json!(description)),
            (DEPLOYMENT, json!(encode(&deployment))),
        ];
        let template = cloud.create_vm_template(render(attributes.iter().map(|(key, value)| (key, value)))).await?;
        Ok(Self { template, deployment, clouds_in_use: BTreeMap::new() })
    }

    pub async fn set_deployment(&self, cloud: &Cloud, deployment: &Deployment) -> Result<(), Error> {
        cloud.merge_into_vm_template(self.template, render([(DEPLOYMENT, &json!(encode(deployment)))])).await
    }

    pub async fn set_clouds_in_use(
        &self,
        cloud: &Cloud,
        clouds: &BTreeMap<CloudName, CloudAccess>,
    ) -> Result<(), Error> {
        cloud.merge_into_vm_template(self.template, render([(CLOUDS_IN_USE, &json!(encode(clouds)))])).await
    }
}
