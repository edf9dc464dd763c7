//! The files that oneburst writes for Slurm, and its record of them, by which it knows a hand edit.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Context;
use oneburst_appliance::clock;
use oneburst_appliance::files::{self, PRIVATE, PUBLIC};
use oneburst_appliance::store::Store;
use serde::{Deserialize, Serialize};

use super::slurm_files::{MAIN_FILE, SLURM_DIR, STATE_DIR, SlurmFiles, is_ours};
use super::{CONFIG_DIR, Pair};
use crate::store;

const VERSION: u32 = 1;
const EDIT_PREFIX: &str = "hand-edit.";

#[derive(Default, Serialize, Deserialize)]
pub struct FileRecord {
    on_disk: SlurmFiles,
    /// What slurmctld and the workers were last given. An agent that dies between writing and the reconfigure, or a
    /// controller that reboots there, still does the reconfigure.
    in_force: SlurmFiles,
    /// Slurm may be running with something else.
    in_doubt: bool,
    /// The settings that went into slurm.conf for accounting and InfiniBand.
    needs: Vec<Pair>,
    #[serde(skip)]
    slurm_dir: PathBuf,
    #[serde(skip)]
    store_dir: PathBuf,
}

impl FileRecord {
    pub(crate) fn store(dir: &Path) -> Store<Self> {
        Store::new(dir.join("slurm-files.json"), VERSION, PRIVATE)
    }

    pub fn load() -> anyhow::Result<Self> {
        let mut record = Self::load_from(Path::new(SLURM_DIR), Path::new(store::DIR))?;
        // With both gone, as after a restore, this is a new cluster.
        if !Path::new(SLURM_DIR).join(MAIN_FILE).exists() && !Path::new(STATE_DIR).join("clustername").exists() {
            record.on_disk.0.remove(MAIN_FILE);
            record.in_force = SlurmFiles::default();
        }
        Ok(record)
    }

    fn load_from(slurm_dir: &Path, store_dir: &Path) -> anyhow::Result<Self> {
        let record = Self::store(store_dir).load()?.unwrap_or_else(|| {
            // The learned shapes are in slurm.conf too.
            let text = std::fs::read_to_string(slurm_dir.join(MAIN_FILE)).ok().filter(|text| is_ours(text));
            Self {
                on_disk: SlurmFiles(text.map(|text| (MAIN_FILE.to_owned(), text)).into_iter().collect()),
                ..Self::default()
            }
        });
        Ok(Self { slurm_dir: slurm_dir.to_owned(), store_dir: store_dir.to_owned(), ..record })
    }

    pub fn on_disk(&self) -> &SlurmFiles {
        &self.on_disk
    }

    pub fn in_force(&self) -> &SlurmFiles {
        &self.in_force
    }

    pub fn is_in_force(&self) -> bool {
        !self.in_doubt && self.in_force == self.on_disk
    }

    pub fn needs(&self) -> &[Pair] {
        &self.needs
    }

    /// The needs are stored by the `write` that follows.
    pub fn set_needs(&mut self, needs: Vec<Pair>) {
        self.needs = needs;
    }

    pub fn mark_in_doubt(&mut self) -> anyhow::Result<()> {
        self.in_doubt = true;
        self.save()
    }

    pub fn mark_in_force(&mut self) -> anyhow::Result<()> {
        self.in_force = self.on_disk.clone();
        self.in_doubt = false;
        self.save()
    }

    /// Makes Slurm's folder hold `wanted`. Whatever else is found in one of those files is first saved aside.
    pub fn write(&mut self, wanted: SlurmFiles) -> anyhow::Result<()> {
        // With no record, what was read back from slurm.conf may well be someone's edit.
        let is_recorded = self.on_disk.0.len() > 1;
        let dropped: Vec<_> = self.on_disk.0.keys().filter(|name| !wanted.0.contains_key(*name)).cloned().collect();
        let mut is_touched = false;
        for name in wanted.0.keys().chain(&dropped) {
            let Ok(found) = std::fs::read(self.slurm_dir.join(name)) else { continue };
            let is_in = |files: &SlurmFiles| files.0.get(name).is_some_and(|text| text.as_bytes() == found);
            if !(is_in(&wanted) || is_recorded && is_in(&self.on_disk)) {
                // With the record damaged, a difference is no sign of an edit.
                let damaged_record = Self::store(&self.store_dir).aside_path();
                if !is_recorded && damaged_record.exists() {
                    files::write(format!("{}.{name}", damaged_record.display()), &found, PRIVATE)?;
                } else {
                    self.save_aside(name, &found)?;
                }
                // Slurm may have been reconfigured with it.
                self.in_doubt = true;
                is_touched = true;
            }
        }
        // slurm.conf comes after the files that it names, and before those go that it named.
        let (main, others): (Vec<_>, Vec<_>) = wanted.0.iter().partition(|(name, _)| *name == MAIN_FILE);
        for (name, text) in others.into_iter().chain(main) {
            if files::write(self.slurm_dir.join(name), text, PUBLIC)? && is_recorded {
                self.on_disk.0.insert(name.clone(), text.clone());
                is_touched = true;
            }
        }
        for path in dropped.iter().map(|name| self.slurm_dir.join(name)).filter(|path| path.exists()) {
            std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
        }
        if is_touched || self.on_disk != wanted {
            self.on_disk = wanted;
            self.save()?;
        }
        Ok(())
    }

    /// Each hand edit stays a problem until the administrator has deleted it.
    pub fn hand_edits(&self) -> Vec<String> {
        let problem = |path: &PathBuf| {
            let (name, _) = path.file_name()?.to_str()?.strip_prefix(EDIT_PREFIX)?.rsplit_once('.')?;
            Some(format!(
                "{SLURM_DIR}/{name} was edited by hand, and has been put back. The edit is in {}: move what you need \
                 of it to {CONFIG_DIR}, and delete it",
                path.display()
            ))
        };
        self.saved_edits().iter().filter_map(problem).collect()
    }

    fn saved_edits(&self) -> BTreeSet<PathBuf> {
        let entries = std::fs::read_dir(&self.store_dir).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(EDIT_PREFIX))
            .map(|entry| entry.path())
            .collect()
    }

    /// Saves an edit once only, or a tool that keeps making the same edit would fill the disk.
    fn save_aside(&self, name: &str, content: &[u8]) -> anyhow::Result<()> {
        if !self.saved_edits().iter().any(|path| std::fs::read(path).is_ok_and(|saved| saved == content)) {
            files::write(self.store_dir.join(format!("{EDIT_PREFIX}{name}.{}", clock::wall().0)), content, PRIVATE)?;
        }
        Ok(())
    }

    fn save(&self) -> anyhow::Result<()> {
        Ok(Self::store(&self.store_dir).save(self)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &[&str], text: &str) -> SlurmFiles {
        SlurmFiles(names.iter().map(|name| (name.to_string(), text.to_owned())).collect())
    }

    #[test]
    fn only_an_edit_by_someone_else_is_saved_aside_and_only_once() {
        let slurm = tempfile::tempdir().unwrap();
        let store = tempfile::tempdir().unwrap();
        let load = || FileRecord::load_from(slurm.path(), store.path()).unwrap();
        load().write(set(&[MAIN_FILE, "gres.conf", "prolog-1-a"], "one")).unwrap();
        load().write(set(&[MAIN_FILE, "gres.conf"], "two")).unwrap();
        load().mark_in_force().unwrap();
        assert!(load().hand_edits().is_empty() && !slurm.path().join("prolog-1-a").exists());

        for _ in 0..2 {
            std::fs::write(slurm.path().join(MAIN_FILE), "by hand").unwrap();
            load().write(set(&[MAIN_FILE, "gres.conf"], "two")).unwrap();
        }
        let saved: Vec<_> = load().saved_edits().iter().map(|path| std::fs::read_to_string(path).unwrap()).collect();
        assert_eq!(saved, ["by hand"]);
        assert_eq!(std::fs::read_to_string(slurm.path().join(MAIN_FILE)).unwrap(), "two");
        assert!(!load().is_in_force());
    }
}
