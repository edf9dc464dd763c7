//! What a login node has that a worker has not: the shared host key, and copies of the controller's files.
//!
//! The copies are what Slurm's commands, `status`, `why` and the greeting read. They must not be forged, so they come
//! after their sealed digest. A report that is for one user on the controller is for that user here.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::net::SocketAddrV4;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use oneburst_appliance::files::{self, PRIVATE, PUBLIC, PUBLIC_DIR};
use oneburst_appliance::guest::{sshd, system};
use oneburst_appliance::{GREETING_FILE, RUN_DIR, munge, private_reports};
use ssh_key::private::Ed25519Keypair;
use ssh_key::sha2::{Digest, Sha256};
use ssh_key::{LineEnding, PrivateKey};

use crate::{Error, Result, feed};

const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key";
const SLURM_DIR: &str = "/etc/slurm";
/// Enough for the reasons of some 500,000 waiting jobs.
const LONGEST_REPORT: u64 = 8 << 20;

/// Makes the key that the `seed` stands for this VM's only one.
pub async fn install_host_key(seed: &str) -> Result<()> {
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&Sha256::digest(seed.trim()).into()));
    let texts = key.to_openssh(LineEnding::LF).and_then(|private| Ok((private, key.public_key().to_openssh()?)));
    let (private, public) = texts.map_err(Error::failed("write the host key"))?;
    files::write(format!("{HOST_KEY}.pub"), public + "\n", PUBLIC)?;
    let is_new = files::write(HOST_KEY, private.as_bytes(), PRIVATE)?;
    sshd::configure("oneburst-host-key.conf", Some(&format!("HostKey {HOST_KEY}\n"))).await?;
    if is_new { sshd::reload().await } else { Ok(()) }
}

fn reports() -> [PathBuf; 3] {
    [Path::new(RUN_DIR).join("status.json"), Path::new(RUN_DIR).join("why.json"), GREETING_FILE.into()]
}

fn digest(json: &str) -> String {
    format!("{:x}", Sha256::digest(json))
}

/// The controller's answer to a request for the files.
pub(crate) async fn public_files() -> Result<String> {
    let of_slurm = std::fs::read_dir(SLURM_DIR).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_public = |path: &PathBuf| path.symlink_metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o004 != 0);
    let public = of_slurm.chain(reports()).filter(is_public);
    let mut texts: BTreeMap<_, _> = public.map(|path| (path.clone(), system::read(path))).collect();
    for name in private_reports::NAMES {
        for path in private_reports::owners(name).map(|uid| private_reports::path(name, uid)) {
            // The file may have gone since it was listed, and its owner may have grown it.
            let mut text = String::new();
            if File::open(&path).and_then(|file| file.take(LONGEST_REPORT).read_to_string(&mut text)).is_ok() {
                texts.insert(path, text);
            }
        }
    }
    let json = serde_json::to_string(&texts).map_err(Error::failed("list the public files"))?;
    Ok(format!("{} {json}", munge::seal(digest(&json).as_bytes()).await?))
}

/// Brings this VM's copies up to date.
pub async fn copy_public_files(controller: SocketAddrV4) -> Result<()> {
    let answer = feed::public_files(controller).await?;
    let (sealed, json) = answer.split_once(' ').unwrap_or_default();
    if munge::unseal(sealed).await? != digest(json) {
        return Err(Error::Refused("the controller's files were altered on their way".to_owned()));
    }
    let texts: BTreeMap<PathBuf, String> =
        serde_json::from_str(json).map_err(Error::failed("read the controller's files"))?;
    let is_expected = |path: &Path| {
        reports().iter().any(|it| it == path)
            || (path.parent() == Some(Path::new(SLURM_DIR)) && path.file_name().is_some())
    };
    for (path, text) in texts.iter().filter(|(path, _)| is_expected(path)) {
        path.parent()
            .filter(|folder| !folder.exists())
            .map(|folder| files::make_dir(folder, PUBLIC_DIR))
            .transpose()?;
        files::write(path, text, PUBLIC)?;
    }
    for name in private_reports::NAMES {
        let of_a_user = |(path, text): (&PathBuf, &String)| {
            let uid = path.file_name()?.to_str()?.split('.').next()?.parse().ok()?;
            (*path == private_reports::path(name, uid)).then(|| (uid, text.clone()))
        };
        private_reports::write(name, &texts.iter().filter_map(of_a_user).collect())?;
    }
    Ok(())
}
