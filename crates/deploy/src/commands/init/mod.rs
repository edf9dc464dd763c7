//! `init`: writes a cluster file that fits an account. It is `templates/complete.toml`, with other values.

mod person;
mod sizing;

use std::io::Write;
use std::path::Path;

use oneburst_cluster::{ClusterFile, Size};
use oneburst_opennebula::direct::{Register, SSH_KEY_VARIABLE};
use oneburst_opennebula::{Cloud, Entry, choose};
use toml_edit::{DocumentMut, value};

use self::person::Person;
use self::sizing::{Disks, Sizes, VmSize};
use super::holdings::Holdings;
use crate::cli::Init;
use crate::template::Release;
use crate::{Console, Error};

const EXAMPLE: &str = include_str!("../../../../../templates/complete.toml");

pub async fn init(options: &Init, console: &mut Console<'_>) -> Result<(), Error> {
    if options.file.symlink_metadata().is_ok() {
        return Err(Error::FileExists(options.file.clone()));
    }
    let cloud = options.access.cloud()?;
    Release::of_cloud(&cloud.version().await?)?;
    let user = cloud.user().await?;
    let endpoint = endpoint(&cloud, options, console)?;
    let (network, network_name) = network(&cloud, user.id, options, console).await?;
    let person = Person::find(&cloud, &user, options, console)?;
    let sizes = Sizes::fit(&cloud, &network).await?;
    let disks = Disks::fit(&cloud, user.id).await?;

    let mut file: DocumentMut = EXAMPLE.parse().expect("the example is TOML");
    file["name"] = value(unused_name(&cloud, user.id).await?);
    file["clouds"]["home"]["endpoint"] = value(endpoint);
    file["clouds"]["home"]["network"] = value(network_name);
    if let Some(authority) = &options.access.ca {
        file["clouds"]["home"]["ca"] = value(std::path::absolute(authority).unwrap_or_default().display().to_string());
    }
    file["pools"]["worker"]["max"] = value(i64::from(sizes.workers));
    set_size(&mut file["pools"]["worker"], sizes.worker);
    set_size(&mut file["login"], sizes.login);
    file["state"]["home"] = value(disks.home.to_string());
    file["state"]["size"] = value(disks.state.to_string());
    file["first_user"]["name"] = value(&person.name);
    file["first_user"]["ssh_key"] = value(person.key.to_string());
    if !user.ssh_keys().any(|key| key == person.key) {
        let inputs = file["inputs"].as_table_mut().expect("the example has that table");
        inputs.insert(SSH_KEY_VARIABLE, value(person.key.to_string()));
        inputs
            .key_mut(SSH_KEY_VARIABLE)
            .expect("it was inserted")
            .leaf_decor_mut()
            .set_prefix("# Who logs in as root.\n");
    }
    write_new(&options.file, ClusterFile::parse(&file.to_string())?.text())?;

    let (path, Person { name, .. }) = (options.file.display(), person);
    console.say(format!("It has {sizes}, {} for /home, and the user {name}.", disks.home));
    let first = if disks.has_image { String::new() } else { format!("`oneburst image build {path}` and ") };
    console.print(format!("Wrote {path}. Read it, and then run {first}`oneburst deploy {path}`."))
}

fn set_size(table: &mut toml_edit::Item, size: VmSize) {
    table["cpus"] = value(i64::from(size.cpus));
    table["memory"] = value(Size::from_mib(size.memory_mib).to_string());
}

/// oned's address, as the controller is to reach it.
fn endpoint(cloud: &Cloud, options: &Init, console: &mut Console<'_>) -> Result<String, Error> {
    if let Some(given) = &options.controller_endpoint {
        return Ok(given.trim().to_owned());
    } else if !cloud.is_on_loopback() {
        return Ok(cloud.endpoint().to_owned());
    }
    let question = format!("VMs cannot reach oned as {}. Which address can they use?", cloud.endpoint());
    options.answer(&question, "--controller-endpoint", console)
}

/// The network, and how the file is to name it.
async fn network(
    cloud: &Cloud,
    user: u32,
    options: &Init,
    console: &mut Console<'_>,
) -> Result<(Entry, String), Error> {
    let all = cloud.networks().await?;
    let chosen = |wanted| choose(all.clone(), wanted, user, "virtual network", "name one with --network");
    let answer;
    let network = if options.network.is_none() && all.len() > 1 && !options.yes {
        all.iter().for_each(|network| console.say(format!("{:>4}  {}", network.id, network.name.escape_debug())));
        let typed =
            options.answer("On which of these networks do VMs reach oned, and you them?", "--network", console)?;
        answer = typed.parse().map_err(|problem| Error::State(format!("{typed:?}: {problem}")))?;
        chosen(Some(&answer))?
    } else {
        chosen(options.network.as_ref())?
    };
    // A name may be a number, or belong to another owner's network too.
    let by_name = network.name.parse().ok().and_then(|name| choose(all.clone(), Some(&name), user, "", "").ok());
    let name =
        if by_name.is_some_and(|it| it.id == network.id) { network.name.clone() } else { network.id.to_string() };
    Ok((network, name))
}

/// With the name of a cluster that exists, the new file would change that one, or take up its data.
async fn unused_name(cloud: &Cloud, user: u32) -> Result<String, Error> {
    let mut name = "one".to_owned();
    for number in 2.. {
        let holdings = Holdings { cloud, user, cluster: &name };
        if Register::find(cloud, user, &name).await?.is_none()
            && holdings.deployed_template().await?.is_none()
            && !holdings.has_data().await?
        {
            break;
        }
        name = format!("one{number}");
    }
    Ok(name)
}

/// Fails if the file has appeared meanwhile.
fn write_new(path: &Path, text: &str) -> Result<(), Error> {
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        draft.persist_noclobber(path).map(drop).map_err(std::io::Error::from)
    };
    write().map_err(|cause| Error::Unwritable { path: path.to_owned(), cause })
}

impl Init {
    /// Asks what has no default. The `option` gives the same answer.
    fn answer(&self, question: &str, option: &'static str, console: &mut Console<'_>) -> Result<String, Error> {
        let answer = if self.yes { None } else { console.ask(question) };
        answer.ok_or_else(|| Error::Unanswered { question: question.to_owned(), option })
    }
}
