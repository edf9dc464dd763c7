//! The commands, and how they find a cluster file's service.

mod change;
mod deploy;
mod destroy;
pub mod direct;
mod disks;
mod holdings;
pub mod image;
mod init;
mod lock;
mod new_options;
mod progress;
pub mod remote;
mod report;
mod reshape;
mod ssh_login;
mod standing;
mod survey;
mod template;
mod verdict;
mod watch;

use std::path::Path;

use oneburst_cluster::{ClusterFile, SlurmKind, cleartext_warning};
use oneburst_onegate::ServiceState;
use oneburst_opennebula::Service;
use oneburst_opennebula::direct::Register;

use self::holdings::Holdings;
use crate::cli::Deploy;
use crate::template::is_ours;
use crate::{Console, Error};

pub use self::{deploy::deploy, destroy::destroy, init::init, template::template};

fn load_cluster_file(path: &Path) -> Result<ClusterFile, Error> {
    let file = ClusterFile::load(path)?;
    if file.config.slurm_kind() == SlurmKind::Managed { Ok(file) } else { Err(Error::ForASite) }
}

/// For the endpoints that a cluster is about to use for the first time.
fn agree_on_cleartext<'a>(
    endpoints: impl IntoIterator<Item = &'a str>,
    options: &Deploy,
    console: &mut Console<'_>,
) -> Result<(), Error> {
    let Some(warning) = cleartext_warning(endpoints) else { return Ok(()) };
    console.say(warning);
    if options.yes || options.dry_run || console.confirm("Go on without TLS?") { Ok(()) } else { Err(Error::NotAgreed) }
}

/// The service that a cluster's name stands for. Where there is any doubt, no command may act on one.
async fn find_service(Holdings { cloud, user, cluster: name }: Holdings<'_>) -> Result<Option<Service>, Error> {
    // An administrator sees everybody's.
    let mut services = cloud.services().await?;
    services.retain(|service| service.owner == user && service.name == name && service.state != ServiceState::Done);
    services.sort_by_key(|service| service.id);
    match &services[..] {
        [] if Register::find(cloud, user, name).await?.is_some() => {
            Err(Error::OtherProvider { name: name.to_owned(), was: "with" })
        }
        [] => Ok(None),
        [only] if is_ours(&only.description) => Ok(services.pop()),
        [only] => Err(Error::NameTaken { name: name.to_owned(), id: only.id }),
        several => {
            let ids: Vec<_> = several.iter().map(|service| service.id.to_string()).collect();
            Err(Error::Twins { name: name.to_owned(), ids: ids.join(", ") })
        }
    }
}
