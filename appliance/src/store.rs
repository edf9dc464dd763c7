//! Durable JSON files with a format version.
//!
//! A [`Store`] never takes a file that it cannot read for a missing one, and never writes over it. A damaged file is
//! renamed, so that it can be reported and mended. A file from a later release is left where it is.

use std::io::ErrorKind;
use std::marker::PhantomData;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::files::{self, Access};
use crate::{Error, Result, clock};

/// Put in front of a damaged file's name when it is set aside.
pub const DAMAGED_PREFIX: &str = "damaged.";

/// One file that holds a `T`, as the object `{"version": N, ...the fields of T}`.
///
/// `T` is a struct with no `version` field of its own. It must also read every earlier version of its file.
pub struct Store<T> {
    path: PathBuf,
    version: u32,
    access: Access,
    content: PhantomData<fn() -> T>,
}

/// What a store found in its file.
enum Content<T> {
    Absent,
    Intact(T),
    /// Says where the damage is. The parser's own message could quote a secret.
    Damaged(String),
}

#[derive(Deserialize)]
struct Header {
    /// Missing in files that were written before they had a version.
    version: Option<u32>,
}

#[derive(Serialize)]
struct Versioned<'a, T> {
    version: u32,
    #[serde(flatten)]
    content: &'a T,
}

impl<T: Serialize + DeserializeOwned> Store<T> {
    /// `version` is the one that this release writes, and the latest that it reads.
    pub fn new(path: impl Into<PathBuf>, version: u32, access: Access) -> Self {
        Self { path: path.into(), version, access, content: PhantomData }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Reads the file and changes nothing. `None` means that there is no such file.
    pub fn load(&self) -> Result<Option<T>> {
        match self.read()? {
            Content::Absent => Ok(None),
            Content::Intact(content) => Ok(Some(content)),
            Content::Damaged(place) => Err(Error::Unfit(format!(
                "{} is damaged {place}: restore it, or move it away to go on without it",
                self.path.display()
            ))),
        }
    }

    /// Like [`load`](Self::load), for an owner that can go on without the file. A damaged one is set aside under
    /// [`DAMAGED_PREFIX`], and gives `None`.
    pub fn load_or_set_aside(&self) -> Result<Option<T>> {
        match self.read()? {
            Content::Absent => Ok(None),
            Content::Intact(content) => Ok(Some(content)),
            Content::Damaged(place) => {
                let mut aside = self.aside_path();
                if aside.exists() {
                    aside.as_mut_os_string().push(format!(".{}", clock::wall().0));
                }
                std::fs::rename(&self.path, &aside).map_err(Error::on("set aside the damaged file", &self.path))?;
                tracing::warn!("{} is damaged {place}, and has been moved to {}", self.path.display(), aside.display());
                Ok(None)
            }
        }
    }

    /// Replaces the file atomically. It sets a damaged one aside first, and refuses to replace a later release's.
    pub fn save(&self, content: &T) -> Result<()> {
        self.load_or_set_aside()?;
        let json = serde_json::to_vec(&Versioned { version: self.version, content });
        files::write(&self.path, json.map_err(Error::on("write", &self.path))?, self.access).map(drop)
    }

    /// Deletes the file, if there is one.
    pub fn remove(&self) -> Result<()> {
        match std::fs::remove_file(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(Error::on("remove", &self.path)),
        }
    }

    /// Where the first damaged copy of the file is kept.
    pub fn aside_path(&self) -> PathBuf {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        self.path.with_file_name(format!("{DAMAGED_PREFIX}{name}"))
    }

    /// Fails for a file that cannot be read, or is from a later release.
    fn read(&self) -> Result<Content<T>> {
        let json = match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Content::Absent),
            json => json.map_err(Error::on("read", &self.path))?,
        };
        if let Ok(Header { version: Some(version) }) = serde_json::from_slice(&json)
            && version > self.version
        {
            return Err(Error::Unfit(format!(
                "{} is of version {version}, from a later release: install that release again, or move the file away",
                self.path.display()
            )));
        }
        let content = serde_json::from_slice::<Header>(&json).and_then(|_| serde_json::from_slice(&json));
        Ok(match content {
            Ok(content) => Content::Intact(content),
            Err(error) => Content::Damaged(format!("at line {}, column {}", error.line(), error.column())),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use tempfile::TempDir;

    use super::*;
    use crate::files::PRIVATE;

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Tokens {
        by_number: BTreeMap<u32, String>,
    }

    const WHOLE: &str = r#"{"version":2,"by_number":{"7":"secret"}}"#;

    fn store_with(text: &str) -> (TempDir, Store<Tokens>) {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::new(dir.path().join("tokens.json"), 2, PRIVATE);
        std::fs::write(store.path(), text).unwrap();
        (dir, store)
    }

    fn text_of(path: impl AsRef<Path>) -> String {
        std::fs::read_to_string(path).unwrap()
    }

    #[test]
    fn every_version_up_to_the_current_one_opens_and_is_saved_as_the_current_one() {
        for version in [r#""version":2,"#, r#""version":1,"#, ""] {
            let (_dir, store) = store_with(&WHOLE.replace(r#""version":2,"#, version));
            store.save(&store.load().unwrap().unwrap()).unwrap();
            assert_eq!(text_of(store.path()), WHOLE);
        }
    }

    #[test]
    fn only_a_missing_file_reads_as_none() {
        let (_dir, store) = store_with(WHOLE);
        store.remove().unwrap();
        assert_eq!(store.load().unwrap(), None);
        std::fs::create_dir(store.path()).unwrap();
        assert!(store.load().is_err() && store.load_or_set_aside().is_err());
    }

    #[test]
    fn a_later_release_s_file_is_neither_read_nor_moved_nor_replaced() {
        let later = r#"{"version":3,"by_name":[]}"#;
        let (_dir, store) = store_with(later);
        for error in [store.load().err(), store.load_or_set_aside().err(), store.save(&Tokens::default()).err()] {
            assert!(error.unwrap().to_string().contains("from a later release"));
        }
        assert_eq!(text_of(store.path()), later);
    }

    #[test]
    fn saving_keeps_each_damaged_file_and_no_error_quotes_one() {
        let first = r#"{"version":2,"by_number":"secret"}"#;
        let (dir, store) = store_with(first);
        assert!(!store.load().unwrap_err().to_string().contains("secret"));
        store.save(&Tokens::default()).unwrap();
        std::fs::write(store.path(), r#"{"version":"two","by_number":{}}"#).unwrap();
        store.save(&Tokens::default()).unwrap();
        assert_eq!(text_of(store.aside_path()), first);
        assert_eq!(std::fs::read_dir(dir.path()).unwrap().count(), 3);
    }

    #[test]
    fn a_file_that_is_cut_short_is_an_error_until_it_is_set_aside() {
        for length in 0..WHOLE.len() {
            let (_dir, store) = store_with(&WHOLE[..length]);
            assert!(store.load().unwrap_err().to_string().contains("is damaged"));
            assert_eq!(store.load_or_set_aside().unwrap(), None);
            assert_eq!(text_of(store.aside_path()), WHOLE[..length]);
        }
    }
}
