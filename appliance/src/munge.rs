//! The Munge key, and proof that it works.

use std::path::Path;
use std::sync::OnceLock;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_model::program::{Command, USUAL_LIMIT, command, run, run_with_input};
use oneburst_onegate::Value;
use secrecy::{ExposeSecret, SecretSlice};

use crate::daemon::{Daemon, KEY_IN_MEMORY};
use crate::files::{self, PRIVATE, PRIVATE_DIR, PUBLIC_DIR};
use crate::{Error, RUN_DIR, Result};

const DIR: &str = "/etc/munge";
pub const KEY_FILE: &str = "/etc/munge/munge.key";
/// Marks a key of the controller's own. Any other is from Munge's package, and every VM of that image shares it.
const OWN_KEY_MARKER: &str = "/etc/munge/oneburst-made";

static SOCKET: OnceLock<String> = OnceLock::new();

/// Has this process reach munged by a site's own socket, which Slurm's `AuthInfo` names.
pub fn use_socket(path: &str) {
    SOCKET.get_or_init(|| format!("--socket={path}"));
}

fn client(program: &str) -> Command {
    let mut client = command(program);
    client.args(SOCKET.get());
    client
}

#[derive(Clone, Debug)]
pub struct MungeKey(SecretSlice<u8>);

impl PartialEq for MungeKey {
    fn eq(&self, other: &Self) -> bool {
        self.0.expose_secret() == other.0.expose_secret()
    }
}

impl MungeKey {
    fn new(bytes: Vec<u8>, origin: &str) -> Result<Self> {
        match bytes.len() {
            32..=1024 => Ok(Self(bytes.into())),
            length => Err(Error::Unfit(format!("{origin} has {length} bytes, and a Munge key has 32 to 1024"))),
        }
    }

    /// The controller's key: made at its first boot, and from then on whatever the key file holds.
    pub fn kept_or_new() -> Result<Self> {
        if !(Path::new(OWN_KEY_MARKER).exists() && Path::new(KEY_FILE).exists()) {
            let mut bytes = vec![0; 128];
            getrandom::fill(&mut bytes).map_err(|cause| Error::Unfit(format!("cannot make a Munge key: {cause}")))?;
            Self(bytes.into()).keep()?;
        }
        Self::from_file(Path::new(KEY_FILE))
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        Self::new(std::fs::read(path).map_err(Error::on("read", path))?, &path.display().to_string())
    }

    /// Makes this the controller's key.
    pub fn keep(&self) -> Result<()> {
        self.write()?;
        files::write(OWN_KEY_MARKER, "", PRIVATE).map(drop)
    }

    pub fn from_attribute(text: &str) -> Result<Self> {
        let origin = "the published SLURM_MUNGE_KEY";
        Self::new(STANDARD.decode(text.trim()).map_err(|_| Error::Unfit(format!("{origin} is not base64")))?, origin)
    }

    pub fn to_attribute(&self) -> Value {
        Value::base64(self.0.expose_secret())
    }

    /// Writes a copy that only root can read.
    pub fn copy_to(&self, path: &Path) -> Result<()> {
        files::write(path, self.0.expose_secret(), PRIVATE).map(drop)
    }

    fn write(&self) -> Result<bool> {
        files::make_dir(DIR, PRIVATE_DIR.owned_by("munge"))?;
        files::write(KEY_FILE, self.0.expose_secret(), PRIVATE.owned_by("munge"))
    }

    /// Has munged run with the key that its file holds already, even if that was replaced since it started.
    pub async fn adopt(&self) -> Result<()> {
        let in_force = Path::new(RUN_DIR).join("munge.key.in-force");
        if !std::fs::read(&in_force).is_ok_and(|old| old == self.0.expose_secret()) {
            Daemon::munged().stop().await?;
            files::write(in_force, self.0.expose_secret(), PRIVATE)?;
        }
        keep_running().await
    }

    /// Has munged run with this key, and says whether that is a new one.
    pub async fn install(&self) -> Result<bool> {
        let is_new = !std::fs::read(KEY_FILE).is_ok_and(|old| old == self.0.expose_secret());
        // Stopped first, so that an agent that dies here never leaves munged with another key than the file's.
        if is_new {
            Daemon::munged().stop().await?;
            self.write()?;
        }
        keep_running().await.map(|()| is_new)
    }

    /// As [`Self::install`], but the key is never on the disk, and only root can read it.
    pub async fn install_in_memory(&self) -> Result<bool> {
        let is_new = !std::fs::read(KEY_IN_MEMORY).is_ok_and(|old| old == self.0.expose_secret());
        if is_new {
            Daemon::munged().stop().await?;
            remove(KEY_FILE)?;
            files::write(KEY_IN_MEMORY, self.0.expose_secret(), PRIVATE)?;
        }
        keep_running().await.map(|()| is_new)
    }
}

/// The file that munged reads on this VM.
pub fn key_file() -> &'static Path {
    Path::new(if has_key_in_memory() { KEY_IN_MEMORY } else { KEY_FILE })
}

fn has_key_in_memory() -> bool {
    Path::new(KEY_IN_MEMORY).exists()
}

/// Undoes [`MungeKey::install_in_memory`]. A key on the disk is left alone.
pub async fn forget_key_in_memory() -> Result<()> {
    if has_key_in_memory() {
        Daemon::munged().stop().await?;
        remove(KEY_IN_MEMORY)?;
    }
    Ok(())
}

fn remove(path: &str) -> Result<()> {
    if Path::new(path).exists() { std::fs::remove_file(path).map_err(Error::on("remove", path)) } else { Ok(()) }
}

pub async fn keep_running() -> Result<()> {
    let munged = Daemon::munged();
    if !munged.is_running() {
        files::make_dir("/run/munge", PUBLIC_DIR.owned_by(if has_key_in_memory() { "root" } else { "munge" }))?;
        munged.start().await?;
    }
    Ok(())
}

/// A credential that only a holder of the running key can read. It has no payload, and lasts a second.
pub async fn make_proof() -> Result<String> {
    let credential = run(client("munge").args(["--no-input", "--ttl=1"]), USUAL_LIMIT).await;
    Ok(credential.map_err(Error::running("munge"))?.trim().to_owned())
}

/// Whether munged works, and has the key that `proof` was made with.
pub async fn shares_key(proof: &str) -> Result<bool> {
    let Err(error) = run_with_input(client("unmunge").arg("--no-output"), proof.as_bytes(), USUAL_LIMIT).await else {
        return Ok(true);
    };
    let status = if let oneburst_model::program::Error::Failed { status, .. } = &error { status.code() } else { None };
    match status {
        // Munge finds a credential expired, rewound or replayed only after it has decrypted it.
        Some(15..=17) => Ok(true),
        Some(8..=14) => Ok(false),
        _ => Err(Error::running("unmunge")(error)),
    }
}
