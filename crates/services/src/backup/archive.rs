//! The backup file: a tar archive whose first entry is a manifest, with a checksum for each of the others.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA256};
use oneburst_appliance::named_files;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// Raised only for a change that an older release would misread.
const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    #[serde(default)]
    sha256: BTreeMap<String, String>,
}

/// Packs those of `names` that `folder` has, in a file that only its owner can read.
pub fn pack(folder: &Path, names: &[&str], to: &Path) -> Result<()> {
    let pack = |output: &mut dyn Write| {
        let present = names.iter().filter(|name| folder.join(name).exists());
        let sums = present.map(|name| Ok((name.to_string(), checksum(&folder.join(name))?)));
        let manifest = Manifest { version: VERSION, sha256: sums.collect::<io::Result<_>>()? };
        std::fs::write(folder.join(MANIFEST), serde_json::to_vec_pretty(&manifest)?)?;
        let mut archive = tar::Builder::new(output);
        for name in [MANIFEST].into_iter().chain(manifest.sha256.keys().map(String::as_str)) {
            archive.append_path_with_name(folder.join(name), name)?;
        }
        archive.finish()
    };
    named_files::write_archive(to, pack).map_err(Error::on("write", named_files::output_name(to)))
}

/// Unpacks those of `names` that the backup has, and fails unless each is whole.
pub fn unpack(from: &Path, names: &[&str], folder: &Path) -> Result<()> {
    let source = named_files::input_name(from);
    let refuse = |problem: &str| Error::Refused(format!("{source} {problem}"));
    let mut archive = tar::Archive::new(named_files::open_input(from).map_err(Error::on("read", &source))?);
    let mut entries = archive.entries().map_err(Error::on("read", &source))?;
    let first = entries.next().and_then(Result::ok).filter(|entry| entry.path_bytes() == MANIFEST.as_bytes());
    let manifest: Option<Manifest> = first.and_then(|entry| serde_json::from_reader(entry.take(1 << 20)).ok());
    let manifest = manifest.ok_or_else(|| refuse("is not a backup that `oneburst backup` made"))?;
    if manifest.version > VERSION {
        return Err(refuse("is from a later release of oneburst: upgrade this controller first"));
    }
    for mut entry in entries.map_while(Result::ok) {
        if let Some(name) = names.iter().find(|name| entry.path_bytes() == name.as_bytes()) {
            let path = folder.join(name);
            let file = File::options().write(true).create_new(true).mode(0o600).open(&path);
            let copied = file.and_then(|mut file| io::copy(&mut entry, &mut file).and_then(|_| file.sync_all()));
            copied.map_err(Error::on("write", path))?;
        }
    }
    match names.iter().find(|name| checksum(&folder.join(name)).ok().as_ref() != manifest.sha256.get(**name)) {
        Some(name) => Err(refuse(&format!("is damaged or cut short, in {name}: copy it again"))),
        None => Ok(()),
    }
}

/// Makes one part of the plain files in a folder.
pub fn pack_folder(folder: &Path, to: &Path) -> Result<()> {
    let pack = || {
        let mut archive = tar::Builder::new(File::options().write(true).create_new(true).mode(0o600).open(to)?);
        for entry in std::fs::read_dir(folder)? {
            let entry = entry?;
            archive.append_path_with_name(entry.path(), entry.file_name())?;
        }
        archive.finish()
    };
    pack().map_err(Error::on("write", to))
}

/// The files are on the disk when it returns.
pub fn unpack_folder(from: &Path, folder: &Path) -> Result<()> {
    let unpack = || -> io::Result<()> {
        tar::Archive::new(File::open(from)?).unpack(folder)?;
        Ok(nix::unistd::syncfs(File::open(folder)?)?)
    };
    unpack().map_err(Error::on("write", folder))
}

fn checksum(path: &Path) -> io::Result<String> {
    let (mut file, mut sum, mut buffer) = (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 16]);
    while let length @ 1.. = file.read(&mut buffer)? {
        sum.update(&buffer[..length]);
    }
    Ok(hex::encode(sum.finish()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What comes of a backup of one file, after `harm`.
    fn after(harm: impl FnOnce(Vec<u8>) -> Vec<u8>) -> Result<String, String> {
        let [from, to] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let file = from.path().join("backup");
        std::fs::write(from.path().join("a"), "text".repeat(1000)).unwrap();
        pack(from.path(), &["a", "absent"], &file).unwrap();
        std::fs::write(&file, harm(std::fs::read(&file).unwrap())).unwrap();
        unpack(&file, &["a", "absent"], to.path()).map_err(|error| error.to_string())?;
        Ok(std::fs::read_to_string(to.path().join("a")).unwrap())
    }

    #[test]
    fn a_whole_backup_is_read_and_each_other_file_has_its_message() {
        assert_eq!(after(|whole| whole).unwrap(), "text".repeat(1000));
        assert!(after(|whole| whole[..3000].to_vec()).unwrap_err().contains("cut short"));
        assert!(after(|whole| whole[..1024].to_vec()).unwrap_err().contains("cut short"));
        assert!(after(|_| b"something else".to_vec()).unwrap_err().contains("is not a backup"));
        let later = |whole: Vec<u8>| String::from_utf8(whole).unwrap().replace("n\": 1", "n\": 2").into_bytes();
        assert!(after(later).unwrap_err().contains("later release"));
    }
}
