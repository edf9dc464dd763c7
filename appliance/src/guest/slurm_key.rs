//! The key of `AuthType=auth/slurm`. Slurm's daemons read it as they start, from a file beside slurm.conf.

use std::os::unix::fs::symlink;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_model::site_slurm::CONF_DIR;
use oneburst_onegate::Value;
use secrecy::{ExposeSecret, SecretSlice};

use super::system::in_run;
use crate::files::{self, PRIVATE, PUBLIC_DIR};
use crate::{Error, Result};

/// A set of keys in JSON. Where this file exists, Slurm ignores the other.
const KEY_SET_FILE: &str = "slurm.jwks";
const SINGLE_KEY_FILE: &str = "slurm.key";
/// The files that Slurm looks for, in its order.
pub const FILES: [&str; 2] = [KEY_SET_FILE, SINGLE_KEY_FILE];
/// Slurm sets no limit. Every VM is sent the key, and its manual suggests 1 KiB.
const MAX_BYTES: u64 = 64 << 10;

/// The content of either file.
#[derive(Clone, Debug)]
pub struct SlurmKey(SecretSlice<u8>);

impl SlurmKey {
    /// The key that a daemon would take if it started now with that slurm.conf.
    pub fn beside(slurm_conf: &Path) -> Result<Self> {
        let key_set = slurm_conf.with_file_name(KEY_SET_FILE);
        Self::from_file(&if key_set.exists() { key_set } else { slurm_conf.with_file_name(SINGLE_KEY_FILE) })
    }

    pub fn from_file(path: &Path) -> Result<Self> {
        let length = path.metadata().map_err(Error::on("read", path))?.len();
        if !(1..=MAX_BYTES).contains(&length) {
            return Err(Error::Unfit(format!("{} has {length} bytes, and a key has 1 to {MAX_BYTES}", path.display())));
        }
        Ok(Self(std::fs::read(path).map_err(Error::on("read", path))?.into()))
    }

    pub fn from_attribute(text: &str) -> Result<Self> {
        let bytes = STANDARD.decode(text.trim()).map_err(|_| Error::Unfit("the assigned key is not base64".into()))?;
        Ok(Self(bytes.into()))
    }

    pub fn to_attribute(&self) -> Value {
        Value::base64(self.0.expose_secret())
    }

    /// Writes a copy that only root can read, and says whether the file has changed.
    pub fn copy_to(&self, path: &Path) -> Result<bool> {
        files::write(path, self.0.expose_secret(), PRIVATE)
    }

    fn file_name(&self) -> &'static str {
        let json = serde_json::from_slice::<serde_json::Value>(self.0.expose_secret());
        if json.is_ok_and(|json| json.get("keys").is_some()) { KEY_SET_FILE } else { SINGLE_KEY_FILE }
    }

    /// Gives this VM's slurmd the key for its next start, and says whether it is a new one. The key is never on the
    /// disk: Slurm's folder has only links to it.
    pub fn install_in_memory(&self) -> Result<bool> {
        files::make_dir(CONF_DIR, PUBLIC_DIR)?;
        let mut is_new = self.copy_to(&in_run(self.file_name()))?;
        for name in FILES {
            let link = Path::new(CONF_DIR).join(name);
            if !link.read_link().is_ok_and(|target| target == in_run(name)) {
                remove(&link)?;
                symlink(in_run(name), &link).map_err(Error::on("make the link", &link))?;
            }
            // To Slurm, a link that leads nowhere is no file.
            if name != self.file_name() {
                is_new |= remove(&in_run(name))?;
            }
        }
        Ok(is_new)
    }
}

/// Whether this VM has been given such a key, and so needs no munged.
pub fn is_in_memory() -> bool {
    FILES.iter().any(|name| in_run(name).exists())
}

/// Undoes [`SlurmKey::install_in_memory`], and says whether there was a key.
pub fn forget() -> Result<bool> {
    Ok(remove(&in_run(KEY_SET_FILE))? | remove(&in_run(SINGLE_KEY_FILE))?)
}

/// Says whether the file was there.
fn remove(path: &Path) -> Result<bool> {
    match std::fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(Error::on("remove", path)(error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_of_keys_wins_over_a_single_key_and_keeps_its_name_on_the_way_to_a_vm() {
        let dir = tempfile::tempdir().unwrap();
        let name_on_a_vm = || {
            let key = SlurmKey::beside(&dir.path().join("slurm.conf"))?;
            SlurmKey::from_attribute(key.to_attribute().as_str()).map(|key| key.file_name())
        };
        assert!(name_on_a_vm().unwrap_err().to_string().contains("slurm.key"));
        std::fs::write(dir.path().join("slurm.key"), [b'{'; 4096]).unwrap();
        assert_eq!(name_on_a_vm().unwrap(), "slurm.key");
        std::fs::write(dir.path().join("slurm.jwks"), r#" {"keys": [{"kid": "a"}]}"#).unwrap();
        assert_eq!(name_on_a_vm().unwrap(), "slurm.jwks");
        std::fs::write(dir.path().join("slurm.jwks"), "").unwrap();
        assert!(name_on_a_vm().unwrap_err().to_string().contains("has 0 bytes"));
    }
}
