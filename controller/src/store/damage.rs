//! Reports the damaged files that have been set aside, until the administrator deletes them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use oneburst_appliance::guest::root_keys;
use oneburst_appliance::store::DAMAGED_PREFIX;

/// The folders of durable files, below [`super::DIR`].
const FOLDERS: [&str; 6] = ["", "attached", "direct", "site", "site/directory", "usage"];

#[derive(Clone, Copy, PartialEq)]
enum Severity {
    /// The administrator may have something to mend.
    Problem,
    Warning,
}

/// How each durable file's name ends, and what it means to lose the file.
const LOSSES: [(&str, Severity, &str); 18] = [
    ("accepted.json", Severity::Problem, "the files in /etc/oneburst were checked and taken as they are"),
    (
        "slurm-files.json",
        Severity::Problem,
        "Slurm's files were written anew, and any that differed are kept beside it",
    ),
    (".refresh", Severity::Problem, "that pool's refresh has stopped"),
    (
        "open.json",
        Severity::Problem,
        "the latest usage is not counted, neither by `oneburst usage` nor against the budget",
    ),
    ("names.json", Severity::Problem, "`oneburst usage` shows users who have been removed by their ids"),
    (
        "ledger.json",
        Severity::Problem,
        "the VMs were taken from the clouds' listings, and new ones have higher numbers",
    ),
    (
        "tokens.json",
        Severity::Problem,
        "the controller has lost its own tokens, which stay valid until they are revoked",
    ),
    ("channel.json", Severity::Problem, "the VMs' credentials were made anew, so the VMs of before are replaced"),
    (
        "authority.json",
        Severity::Problem,
        "the cluster has a new certificate authority, so VMs that were made with the old one are replaced",
    ),
    (
        "workers.json",
        Severity::Warning,
        "the table of workers was made again from the cloud's listing and their reports",
    ),
    (
        "oneburst-keys.json",
        Severity::Problem,
        "it is not known which of root's SSH keys were withdrawn, so look through root's authorized_keys",
    ),
    ("user-journal.json", Severity::Problem, "a user whom `oneburst user` had half added or removed may be left so"),
    ("layout.json", Severity::Warning, "the directory was taken to be for the domain that the inputs give"),
    ("slurm.json", Severity::Warning, "the agent may ask you for one more `scontrol reconfigure`"),
    ("attachment.json", Severity::Warning, "the site's Slurm was looked for again"),
    ("state.json", Severity::Warning, "back-offs and boot times are forgotten"),
    ("history.json", Severity::Warning, "the dashboard's charts start again"),
    ("last-backup.json", Severity::Warning, "the time of the data disks' last copy was taken from their schedule"),
];

/// One sentence for each file that was damaged.
#[derive(Debug, Default)]
pub struct Damage {
    pub problems: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn find() -> Damage {
    let folders = FOLDERS.map(|folder| Path::new(super::DIR).join(folder));
    find_in(folders.iter().map(PathBuf::as_path).chain([Path::new(root_keys::DIR)]))
}

pub(crate) fn find_in<'a>(folders: impl IntoIterator<Item = &'a Path>) -> Damage {
    let mut copies_by_file: BTreeMap<PathBuf, Vec<String>> = BTreeMap::new();
    let entries = folders.into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    for entry in entries {
        if let Some(name) = original_name(&entry.file_name().to_string_lossy()) {
            let copy = entry.path();
            copies_by_file.entry(copy.with_file_name(name)).or_default().push(copy.display().to_string());
        }
    }
    let mut damage = Damage::default();
    for (file, mut copies) in copies_by_file {
        let file = file.display().to_string();
        let (severity, loss) = match LOSSES.iter().find(|(ending, ..)| file.ends_with(ending)) {
            Some((_, severity, loss)) => (*severity, *loss),
            None => (Severity::Problem, "the controller went on without it"),
        };
        copies.sort();
        let sentences = if severity == Severity::Problem { &mut damage.problems } else { &mut damage.warnings };
        sentences.push(format!("{file} was damaged: {loss}. Delete {} when you have seen this", copies.join(" and ")));
    }
    damage
}

/// The file that a copy was set aside from. A copy's name is the prefix, that file's name, and perhaps a suffix.
fn original_name(copy: &str) -> Option<&str> {
    let name = copy.strip_prefix(DAMAGED_PREFIX)?;
    let end = [".json", ".refresh"].iter().find_map(|ending| Some(name.find(ending)? + ending.len()))?;
    Some(&name[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_damaged_file_is_reported_once_with_all_its_copies() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("direct")).unwrap();
        // The last two belong to a pool that is called `damaged`.
        for name in [
            "direct/damaged.tokens.json",
            "direct/damaged.tokens.json.17",
            "damaged.state.json",
            "damaged.refresh",
            "damaged.paused",
        ] {
            std::fs::write(dir.path().join(name), "").unwrap();
        }
        let Damage { problems, warnings } = find_in([dir.path(), &dir.path().join("direct")]);
        assert_eq!((problems.len(), warnings.len()), (1, 1), "{problems:?} {warnings:?}");
        assert!(problems[0].contains("/direct/tokens.json was damaged: the controller has lost its own tokens"));
        assert!(
            problems[0].contains("damaged.tokens.json and ") && problems[0].contains("damaged.tokens.json.17 when")
        );
        assert!(warnings[0].contains("/state.json was damaged"));
    }
}
