//! `template`: writing the templates, for people who deploy with Sunstone or OpenNebula's commands.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use oneburst_cluster::ProviderKind;
use oneburst_model::PoolName;
use oneburst_opennebula::direct::data_disks::{ROLES, image_template, name_of};
use oneburst_opennebula::{Reference, listed, plain_value};

use super::survey;
use crate::cli::Template;
use crate::template::{Blueprint, Disks, Inputs, Secrets, sizes};
use crate::{Console, Error};

pub async fn template(options: &Template, console: &mut Console<'_>) -> Result<(), Error> {
    let file = super::load_cluster_file(&options.file)?;
    if file.config.provider() == ProviderKind::Direct {
        return Err(Error::NoTemplates);
    }
    file.config.ignored_inputs().iter().for_each(|warning| console.say(format!("warning: {warning}")));
    let inputs = Inputs::split(&file, options.opennebula, Secrets::LeftOut)?;
    let ids = ids(options, &survey::named_templates(&file.config)?, console).await?;
    let authority = options.access.authority()?;
    let blueprint = Blueprint::new(&file.config, inputs, options.opennebula, &options.vms, authority, &ids.templates)?;
    let image_owner = image_owner(options, console).await;
    let state = file.config.data_disks();
    let disks = state.as_ref().map(|_| Disks::by_name(&file.config.name));
    let blueprint =
        Blueprint { network: ids.network, login_network: ids.login_network, image_owner, disks, ..blueprint };

    let stem = options.file.file_stem().unwrap_or_default().display();
    let [vm, service] = ["vm.tmpl", "service.json"].map(|ending| options.output.join(format!("{stem}.{ending}")));
    write(&vm, &blueprint.vm_template(&format!("oneburst-{}", blueprint.name)))?;
    write(&service, &format!("{:#}\n", blueprint.service_template(options.vm_template, true)))?;
    console.print(format!("{}\n{}", vm.display(), service.display()))?;
    if let Some(state) = &state {
        let mut image_commands = Vec::new();
        let datastore = state.datastore.map_or("default".to_owned(), |id| id.to_string());
        for (role, size) in ROLES.into_iter().zip(sizes(state)) {
            let path = options.output.join(format!("{stem}.{role}.image.tmpl"));
            write(&path, &image_template(&name_of(&blueprint.name, role), size))?;
            console.print(path.display())?;
            image_commands.push(format!("oneimage create --datastore {datastore} {}", path.display()));
        }
        console.say(format!(
            "Before the service is first started, make the disks that keep its data{}",
            listed(image_commands)
        ));
        console.say("Once it runs, `oneburst deploy` sets up their daily backup, if their datastore needs one.");
    }

    for name in blueprint.inputs.secrets.keys() {
        console.say(format!("{name} is left out, as it is a secret. Give it when you instantiate the service."));
    }
    match options.vm_template {
        Some(_) => console.say(format!("Next, run `oneflow-template create {}`.", service.display())),
        None => console.say(format!(
            "Next, run `onetemplate create {}`, and then this command again with --vm-template and the id that it \
             prints. Until then the service template names no VM template.",
            vm.display()
        )),
    }
    Ok(())
}

struct Ids {
    network: Option<u32>,
    login_network: Option<u32>,
    templates: BTreeMap<PoolName, u32>,
}

/// Looks up the ids of what the options name. The cloud is asked only about those that are given by name.
async fn ids(
    options: &Template,
    named: &BTreeMap<PoolName, Reference>,
    console: &mut Console<'_>,
) -> Result<Ids, Error> {
    let id = |reference: &Reference| if let Reference::Id(id) = reference { Some(*id) } else { None };
    let (network, login_network) = (options.vms.every.network.as_ref(), options.vms.login_network.as_ref());
    if named.values().chain(network).chain(login_network).all(|reference| id(reference).is_some()) {
        let templates = named.iter().filter_map(|(pool, it)| Some((pool.clone(), id(it)?))).collect();
        return Ok(Ids { network: network.and_then(id), login_network: login_network.and_then(id), templates });
    }
    console.say("A service template holds ids, so oned is asked for those of the names. Give ids to work offline.");
    let cloud = options.access.cloud()?;
    let user = cloud.user().await?.id;
    let network = match network {
        Some(wanted) => Some(survey::network(&cloud, user, Some(wanted)).await?.id),
        None => None,
    };
    Ok(Ids {
        network,
        login_network: survey::login_network(&cloud, user, login_network).await?,
        templates: survey::templates(&cloud, user, options.opennebula, named).await?,
    })
}

/// The owner of an image that is given by name. The command needs no cloud, so one that cannot tell is only remarked
/// on.
async fn image_owner(options: &Template, console: &mut Console<'_>) -> Option<String> {
    let image = &options.vms.every.image();
    if options.image_owner.is_some() || matches!(image, Reference::Id(_)) {
        return options.image_owner.clone();
    }
    let asked = async {
        let cloud = options.access.cloud()?;
        survey::image(&cloud, cloud.user().await?.id, image).await
    };
    let owner = asked.await.map(|image| image.owner_name).inspect_err(|cause| {
        console.say(format!(
            "The VM template names the image {image} with no owner, so only its owner can start it. For anyone else, \
             give --image-owner, or the image's id. oned did not tell whose it is: {cause}"
        ))
    });
    plain_value(&owner.ok()?).ok()
}

/// Writes a file that only its owner can read: oneburst cannot tell every secret in a cluster file from the rest.
fn write(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        let mut file = AtomicWriteFile::options().mode(0o600).open(path)?;
        file.set_permissions(PermissionsExt::from_mode(0o600))?;
        file.write_all(text.as_bytes())?;
        file.commit()
    };
    write().map_err(|cause| Error::Unwritable { path: path.to_owned(), cause })
}
