//! The site's slurm.conf with the files that it includes, as they are on the disk.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use oneburst_model::site_slurm::is_auth_slurm;
use oneburst_slurm::{ConfLine, hostlist};

use crate::config::{Pair, conf_file};

/// The one file that oneburst writes, beside slurm.conf.
pub const OWN_FILE: &str = "oneburst.conf";
/// Configless serves an included file only if its name has no `/`.
pub const INCLUDE_LINE: &str = "Include oneburst.conf";

const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 1000;
const MAX_DEPTH: usize = 16;
/// The keys that begin a line about nodes or partitions. Any other line has settings of the whole cluster.
const RECORDS: [&str; 5] = ["NodeName", "NodeSet", "PartitionName", "DownNodes", "FrontendName"];

#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    pub file: PathBuf,
    pub pairs: Vec<Pair>,
}

impl Line {
    pub fn get(&self, key: &str) -> Option<&str> {
        self.pairs.iter().rfind(|(known, _)| known.eq_ignore_ascii_case(key)).map(|(_, value)| value.as_str())
    }

    pub fn is(&self, kind: &str) -> bool {
        self.pairs[0].0.eq_ignore_ascii_case(kind)
    }

    /// The value of its first key, which for a record is its name.
    pub fn name(&self) -> &str {
        &self.pairs[0].1
    }

    /// The names in a value that is a hostlist.
    pub fn hosts(&self, key: &str) -> Vec<String> {
        hostlist::expand(self.get(key).unwrap_or_default()).unwrap_or_default()
    }

    pub fn to_conf_line(&self) -> ConfLine {
        self.pairs.iter().fold(ConfLine::default(), |line, (key, value)| line.with(key, value))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteConf {
    pub path: PathBuf,
    /// With includes put in line, but for that of oneburst's file.
    pub lines: Vec<Line>,
    /// Each file that was read, and its text.
    pub files: Vec<(PathBuf, String)>,
}

/// The bytes of a plain file. Opening a pipe would wait for ever.
pub fn read_plain(path: &Path, most_bytes: u64) -> anyhow::Result<Vec<u8>> {
    let read = || {
        ensure!(path.metadata()?.is_file(), "it is not a plain file");
        let mut bytes = Vec::new();
        std::fs::File::open(path)?.take(most_bytes + 1).read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= most_bytes, "with it, the files are over their limit");
        Ok(bytes)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

impl SiteConf {
    /// Any file in the syntax of slurm.conf can be read so.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let mut conf = Self { path: path.to_owned(), ..Self::default() };
        conf.add(path, 0).map(|()| conf)
    }

    fn add(&mut self, file: &Path, depth: usize) -> anyhow::Result<()> {
        ensure!(
            depth <= MAX_DEPTH && self.files.len() < MAX_FILES,
            "at {}, includes go more than {MAX_DEPTH} deep or number more than {MAX_FILES}; does a file include itself?",
            file.display()
        );
        let room = MAX_BYTES.saturating_sub(self.files.iter().map(|(_, text)| text.len() as u64).sum());
        let text = String::from_utf8_lossy(&read_plain(file, room)?).into_owned();
        let lines = conf_file::parse(&text).map_err(|problem| anyhow::anyhow!("{}, {problem}", file.display()))?;
        self.files.push((file.to_owned(), text));
        for line in lines.into_iter().map(|pairs| Line { file: file.to_owned(), pairs }) {
            let included =
                line.is("Include").then(|| self.path.with_file_name("").join(self.with_cluster(line.name())));
            match included.filter(|path| *path != self.own_file()) {
                Some(path) => self.add(&path, depth + 1)?,
                None => self.lines.push(line),
            }
        }
        Ok(())
    }

    fn with_cluster(&self, name: &str) -> String {
        name.replace("%c", &self.get("ClusterName").unwrap_or_default().to_lowercase())
    }

    pub fn own_file(&self) -> PathBuf {
        self.path.with_file_name(OWN_FILE)
    }

    /// The lines that include oneburst's file.
    pub fn own_includes(&self) -> impl Iterator<Item = &Line> {
        self.lines.iter().filter(|line| line.is("Include"))
    }

    /// The settings of the whole cluster, in their order, each with its file.
    pub fn settings(&self) -> impl Iterator<Item = (&str, &str, &Path)> {
        let lines = self.lines.iter().filter(|line| !RECORDS.iter().chain(&["Include"]).any(|kind| line.is(kind)));
        lines.flat_map(|line| line.pairs.iter().map(|(key, value)| (key.as_str(), value.as_str(), line.file.as_path())))
    }

    pub fn all(&self, key: &str) -> impl Iterator<Item = &str> {
        self.settings().filter(move |(known, ..)| known.eq_ignore_ascii_case(key)).map(|(_, value, _)| value)
    }

    /// Of a key that is given twice the last holds.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.all(key).last()
    }

    pub fn has_option(&self, key: &str, option: &str) -> bool {
        self.get(key).unwrap_or_default().split(',').any(|known| known.trim().eq_ignore_ascii_case(option))
    }

    pub fn uses_auth_slurm(&self) -> bool {
        self.get("AuthType").is_some_and(is_auth_slurm)
    }

    /// The socket of munged, if the site names one.
    pub fn munge_socket(&self) -> Option<&str> {
        let mut options = self.get("AuthInfo")?.split(',');
        options.find_map(|option| option.strip_prefix("socket=").or(option.starts_with('/').then_some(option)))
    }

    /// The file that sets a key, or else slurm.conf.
    pub fn file_of(&self, key: &str) -> &Path {
        self.settings()
            .filter(|(known, ..)| known.eq_ignore_ascii_case(key))
            .last()
            .map_or(&self.path, |setting| setting.2)
    }

    pub fn records(&self, kind: &str) -> Vec<Line> {
        with_defaults(self.lines.iter(), kind)
    }

    /// What the `DEFAULT` lines of that kind set, for the lines of oneburst's file too.
    pub fn defaults(&self, kind: &str) -> impl Iterator<Item = &Pair> {
        let before = self.lines.iter().take_while(|line| !line.is("Include"));
        before.filter(move |line| line.is(kind) && is_default(line)).flat_map(|line| &line.pairs[1..])
    }

    /// The partitions as slurmctld reads them, given the text of oneburst's file.
    pub fn partitions_with(&self, own_text: &str) -> Vec<Line> {
        let own = conf_file::parse(own_text).unwrap_or_default().into_iter();
        let own: Vec<_> = own.map(|pairs| Line { file: self.own_file(), pairs }).collect();
        let lines =
            self.lines.iter().flat_map(|line| if line.is("Include") { &own } else { std::slice::from_ref(line) });
        with_defaults(lines, "PartitionName")
    }

    pub fn node_names(&self) -> BTreeSet<String> {
        self.records("NodeName").iter().flat_map(|line| line.hosts("NodeName")).collect()
    }

    /// The name of each slurmctld's host, and what Slurm resolves to reach it. The primary comes first.
    pub fn controllers(&self) -> Vec<(String, String)> {
        let host = |value: &str| match value.strip_suffix(')').and_then(|rest| rest.split_once('(')) {
            Some((name, address)) => (name.to_owned(), address.to_owned()),
            None => (value.to_owned(), value.to_owned()),
        };
        let of_old_keys = [("ControlMachine", "ControlAddr"), ("BackupController", "BackupAddr")].into_iter();
        let of_old_keys = of_old_keys.filter_map(|(name, address)| {
            let name = self.get(name)?;
            Some((name.to_owned(), self.get(address).unwrap_or(name).to_owned()))
        });
        self.all("SlurmctldHost").map(host).chain(of_old_keys).collect()
    }
}

fn is_default(line: &Line) -> bool {
    line.name().eq_ignore_ascii_case("DEFAULT")
}

fn with_defaults<'a>(lines: impl Iterator<Item = &'a Line>, kind: &str) -> Vec<Line> {
    let mut defaults = Vec::new();
    let mut records = Vec::new();
    for line in lines.filter(|line| line.is(kind)) {
        if is_default(line) {
            defaults.extend_from_slice(&line.pairs[1..]);
        } else {
            records.push(Line { pairs: [&line.pairs[..1], &defaults, &line.pairs[1..]].concat(), ..line.clone() });
        }
    }
    records
}

#[cfg(test)]
pub(super) mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The first file is slurm.conf.
    pub fn read(files: &[(&str, &str)]) -> (tempfile::TempDir, anyhow::Result<SiteConf>) {
        let dir = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
        let conf = SiteConf::read(&dir.path().join(files[0].0));
        (dir, conf)
    }

    #[test]
    fn includes_and_defaults_are_followed_and_oneburst_s_file_is_not() {
        let main = "clustername=North\r\nSlurmctldHost=a(10.0.0.1)\nSlurmctldHost=b\nKillWait=1\ninclude %c.conf\n\
                    PartitionName=DEFAULT MaxTime=5\nInclude oneburst.conf\nPartitionName=DEFAULT MaxTime=6\n\
                    PartitionName=p";
        let conf = read(&[("slurm.conf", main), ("north.conf", "killwait=2\nNodeName=n[1-2] CPUs=2")]).1.unwrap();
        assert_eq!((conf.get("KillWait"), conf.get("CPUs"), conf.node_names().len()), (Some("2"), None, 2));
        assert!(conf.file_of("KillWait").ends_with("north.conf"));
        assert_eq!(conf.controllers(), [("a".into(), "10.0.0.1".into()), ("b".into(), "b".into())]);
        let partitions = conf.partitions_with("PartitionName=cloud");
        let limits: Vec<_> = partitions.iter().map(|line| (line.name(), line.get("MaxTime").unwrap())).collect();
        assert_eq!(limits, [("cloud", "5"), ("p", "6")]);
    }

    #[test]
    fn a_file_that_cannot_be_read_is_named_with_the_cause() {
        for (text, cause) in [("Include slurm.conf", "itself"), ("Include /dev/zero", "plain"), ("\nx", "line 2")] {
            let problem = format!("{:#}", read(&[("slurm.conf", text)]).1.unwrap_err());
            assert!(problem.contains(cause), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

        #[test]
        fn a_setting_reads_back_whatever_its_spacing_case_and_line_ending(
            value in "[a-z0-9/,=]{1,12}", gap in " {0,3}", end in "(\n|\r\n| # why\n|)", key in "(?i-u)tmpfs",
        ) {
            let text = format!("{gap}{key}{gap}={gap}{value}{gap}{end}");
            let conf = read(&[("slurm.conf", &text)]).1.unwrap();
            prop_assert_eq!(conf.get("TmpFS"), Some(value.as_str()));
        }
    }
}
