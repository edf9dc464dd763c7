//! What the administrator adds to Slurm's configuration: settings, with includes put in line, and files for workers.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use oneburst_cluster::SlurmSettings;
use serde::{Deserialize, Serialize};

use super::conf_file::{self, Pair};
use super::{SetupError, is_one_of, items};

/// slurmctld sends every file to every worker at each reconfigure.
const MAX_BYTES: usize = 1 << 20;
const MAX_FILES: usize = 64;

/// The scripts that Slurm can send to workers. Each of these keys may stand more than once.
pub const SERVED_SCRIPTS: [&str; 2] = ["Prolog", "Epilog"];

/// Slurm looks for these beside slurm.conf.
const COMPANIONS: [&str; 10] = [
    "acct_gather.conf",
    "burst_buffer.conf",
    "burst_buffer.lua",
    "cli_filter.lua",
    "helpers.conf",
    "job_container.conf",
    "job_submit.lua",
    "mpi.conf",
    "oci.conf",
    "plugstack.conf",
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmOverrides {
    pub settings: Vec<Pair>,
    pub cgroup: Vec<Pair>,
    /// By their names beside slurm.conf.
    pub files: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// The files among those read that not every user may read. A check refuses them, but a backup still takes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub private_files: Vec<PathBuf>,
}

impl SlurmOverrides {
    /// Relative paths start from `dir`.
    #[cfg(test)]
    pub fn read(dir: &Path, slurm: &SlurmSettings) -> Result<Self, SetupError> {
        Self::read_with(None, dir, slurm).map(|(overrides, _)| overrides)
    }

    /// Relative paths start from `dir`, and a file under `overlay` stands in for the one at its path from `/`. Also
    /// returns the files that were read.
    pub fn read_with(
        overlay: Option<&Path>,
        dir: &Path,
        slurm: &SlurmSettings,
    ) -> Result<(Self, Vec<PathBuf>), SetupError> {
        let mut reader = Reader { overlay, dir, overrides: Self::default(), files: Vec::new(), bytes: 0 };
        let mut pairs = Vec::new();
        for file in items(slurm.get("Include").unwrap_or_default()) {
            pairs.extend(reader.include(file)?);
        }
        let own = slurm.iter().filter(|(key, _)| !key.eq_ignore_ascii_case("Include"));
        for (key, value) in pairs.into_iter().chain(own.map(|(key, value)| (key.to_owned(), value.to_owned()))) {
            if is_one_of(&key, &SERVED_SCRIPTS) {
                items(&value).try_for_each(|pattern| reader.scripts(&key, pattern))?;
            } else {
                replace(&mut reader.overrides.settings, (key, value));
            }
        }
        if reader.locate(&dir.join("cgroup.conf")).exists() {
            reader.include("cgroup.conf")?.into_iter().for_each(|pair| replace(&mut reader.overrides.cgroup, pair));
        }
        for (name, path) in COMPANIONS.map(|name| (name, dir.join(name))) {
            if reader.locate(&path).exists() {
                let text = reader.text(&path)?;
                reader.overrides.files.insert(name.to_owned(), text);
            }
        }
        Ok((reader.overrides, reader.files))
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.settings.iter().find(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
    }

    pub fn can_repeat(key: &str) -> bool {
        is_one_of(key, &SERVED_SCRIPTS)
    }
}

fn replace(pairs: &mut Vec<Pair>, pair: Pair) {
    pairs.retain(|(key, _)| !key.eq_ignore_ascii_case(&pair.0));
    pairs.push(pair);
}

struct Reader<'a> {
    overlay: Option<&'a Path>,
    dir: &'a Path,
    overrides: SlurmOverrides,
    files: Vec<PathBuf>,
    bytes: usize,
}

impl Reader<'_> {
    fn in_overlay(&self, path: &Path) -> Option<PathBuf> {
        Some(self.overlay?.join(path.strip_prefix("/").ok()?))
    }

    /// Where the content of the file with this path is.
    fn locate(&self, path: &Path) -> PathBuf {
        self.in_overlay(path).filter(|copy| copy.exists()).unwrap_or_else(|| path.to_owned())
    }

    /// The files that a pattern matches. A plain path stands for itself, whether or not it exists.
    fn expand(&self, pattern: &str) -> Result<Vec<PathBuf>, SetupError> {
        let path = self.dir.join(pattern);
        if !pattern.contains(['*', '?', '[']) {
            return Ok(vec![path]);
        }
        let visible = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        let mut found = BTreeSet::new();
        for pattern in self.in_overlay(&path).iter().chain([&path]) {
            let matches = glob::glob_with(&pattern.to_string_lossy(), visible)
                .map_err(|error| SetupError::in_file(&path, error))?;
            let from_the_root = |found: PathBuf| match self.overlay.and_then(|overlay| found.strip_prefix(overlay).ok())
            {
                Some(within) => Path::new("/").join(within),
                None => found,
            };
            found.extend(matches.flatten().filter(|found| found.is_file()).take(MAX_FILES + 1).map(from_the_root));
        }
        Ok(found.into_iter().collect())
    }

    fn include(&mut self, pattern: &str) -> Result<Vec<Pair>, SetupError> {
        let mut pairs = Vec::new();
        for path in self.expand(pattern)? {
            let lines = conf_file::parse(&self.text(&path)?).map_err(|problem| SetupError::in_file(&path, problem))?;
            for (key, value) in lines.concat() {
                if key.eq_ignore_ascii_case("Include") {
                    pairs.extend(self.include(&value)?);
                } else {
                    pairs.push((key, value));
                }
            }
        }
        Ok(pairs)
    }

    fn scripts(&mut self, key: &str, pattern: &str) -> Result<(), SetupError> {
        let mut paths = self.expand(pattern)?;
        paths.retain(|path| self.locate(path).exists());
        if paths.is_empty() {
            let path = self.dir.join(pattern);
            if path.starts_with(self.dir) {
                self.overrides.warnings.push(format!("{key} {} is missing, and is left out", path.display()));
            } else {
                self.leave_to_workers(key, &path, "is missing on the controller");
            }
        }
        // Slurm runs the matches of a pattern from the last to the first.
        paths.iter().rev().try_for_each(|path| self.script(key, path))
    }

    fn script(&mut self, key: &str, path: &Path) -> Result<(), SetupError> {
        let mut magic = [0; 4];
        let file = self.locate(path);
        let opened = file.is_file().then(|| std::fs::File::open(file)?.read_exact(&mut magic));
        if matches!(opened, Some(Ok(()))) && magic == *b"\x7fELF" {
            self.leave_to_workers(key, path, "is a compiled program, which Slurm cannot send");
            return Ok(());
        }
        let text = self.text(path)?;
        if !text.starts_with("#!") {
            let problem =
                format!("as {key} it would fail and drain every node: begin it with a line such as #!/bin/sh");
            return Err(SetupError::in_file(path, problem));
        }
        let own_name = path.file_name().unwrap_or_default().to_string_lossy();
        let plain: String = own_name.chars().filter(|c| c.is_ascii_alphanumeric() || "._-".contains(*c)).collect();
        let position = self.overrides.settings.iter().filter(|(known, _)| known.eq_ignore_ascii_case(key)).count() + 1;
        // Slurm sends the scripts that slurm.conf names without a folder.
        let name = format!("{}-{position}-{plain:.64}", key.to_ascii_lowercase());
        self.overrides.settings.push((key.to_owned(), name.clone()));
        self.overrides.files.insert(name, text);
        Ok(())
    }

    fn leave_to_workers(&mut self, key: &str, path: &Path, why: &str) {
        let path = path.display().to_string();
        self.overrides.warnings.push(format!("{key} {path} {why}: a worker that lacks it will be drained"));
        self.overrides.settings.push((key.to_owned(), path));
    }

    /// Reads a file, less any carriage returns and byte order mark, since either breaks a `#!` line.
    fn text(&mut self, path: &Path) -> Result<String, SetupError> {
        let wrong = |problem: &str| SetupError::in_file(path, problem);
        let mut bytes = Vec::new();
        // Opening a pipe would wait for ever.
        let file = self.locate(path);
        let read = file.metadata().and_then(|about| {
            if about.is_file() {
                std::fs::File::open(&file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)
            } else {
                Err(std::io::Error::other("it is not a plain file"))
            }
        });
        self.bytes += read.map_err(|error| match error.kind() {
            ErrorKind::NotFound => wrong("there is no such file"),
            _ => wrong(&error.to_string()),
        })?;
        // Nobody can change the mode of a file in a backup, so that is judged once it has been restored.
        if file == path && file.metadata().is_ok_and(|about| about.permissions().mode() & 0o004 == 0) {
            self.overrides.private_files.push(path.to_owned());
        }
        self.files.push(path.to_owned());
        if self.files.len() > MAX_FILES {
            return Err(wrong(&format!(
                "the configuration can have {MAX_FILES} files at most; does one include itself?"
            )));
        } else if self.bytes > MAX_BYTES {
            return Err(wrong(&format!(
                "with it, the configuration's files are over their limit of {} MiB",
                MAX_BYTES >> 20
            )));
        }
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| wrong("it is not UTF-8 text; save it as such"))?;
        Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
    }
}

#[cfg(test)]
mod tests {
    use oneburst_cluster::ClusterFile;

    use super::*;

    fn overrides(slurm: &str, files: &[(&str, &str)]) -> Result<SlurmOverrides, String> {
        let dir = tempfile::tempdir().unwrap();
        for (name, text) in files {
            std::fs::write(dir.path().join(name), text).unwrap();
            std::fs::set_permissions(dir.path().join(name), PermissionsExt::from_mode(0o644)).unwrap();
        }
        let config = ClusterFile::parse(&format!("[slurm]\n{slurm}")).unwrap().config;
        SlurmOverrides::read(dir.path(), &config.slurm).map_err(|error| error.to_string())
    }

    #[test]
    fn the_cluster_file_beats_an_include_and_a_later_include_an_earlier_one() {
        let files =
            [("a.inc", "KillWait=1\nMinJobAge=1\nInclude deep"), ("b.inc", "minjobage=2"), ("deep", "WaitTime=4")];
        let overrides = overrides("include = '*.inc'\nkillwait = 3", &files).unwrap();
        assert_eq!(["KillWait", "MinJobAge", "WaitTime"].map(|key| overrides.get(key).unwrap()), ["3", "2", "4"]);
        assert_eq!(overrides.settings.len(), 3);
    }

    #[test]
    fn scripts_saved_on_windows_are_served_in_slurms_order() {
        let files = [("10 a.sh", "\u{feff}#!/bin/sh\r\ntrue\r\n"), ("20.sh", "#!/bin/sh\n")];
        let overrides = overrides("Prolog = '*.sh'", &files).unwrap();
        let names: Vec<_> = overrides.settings.iter().map(|(_, name)| name).collect();
        assert_eq!(names, ["prolog-1-20.sh", "prolog-2-10a.sh"]);
        assert_eq!(overrides.files["prolog-2-10a.sh"], "#!/bin/sh\ntrue\n");
    }

    #[test]
    fn a_missing_script_is_a_warning_and_is_kept_only_if_workers_may_have_it() {
        let overrides = overrides("Prolog = 'gone'\nEpilog = '/opt/only/on/workers'", &[]).unwrap();
        assert_eq!(overrides.settings, [("Epilog".to_owned(), "/opt/only/on/workers".to_owned())]);
        assert_eq!(overrides.warnings.len(), 2);
    }

    #[test]
    fn a_file_that_cannot_work_is_refused_with_the_cause() {
        let huge = "#".repeat(MAX_BYTES + 1);
        for (slurm, text, cause) in [
            ("Include = 'other'", "", "no such file"),
            ("Include = 'file'", "Include file", "include itself"),
            ("Include = 'file'", &huge, "limit of 1 MiB"),
            ("Include = 'file'", "K\0i\0", "not UTF-8"),
            ("Include = '/dev/zero'", "", "not a plain file"),
            ("Prolog = 'file'", "echo", "#!/bin/sh"),
        ] {
            let problem = overrides(slurm, &[("file", text)]).unwrap_err();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
