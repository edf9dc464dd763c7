//! Catches what Slurm lets through, by what the installed Slurm holds.
//!
//! Only workers load some plugins, and an unknown option in a list is passed over in silence. Slurm finds an option
//! by searching the list for its name, so each name that it knows is a string in one of its programs.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::path::PathBuf;

use oneburst_appliance::process::find_program;

use super::{SlurmOverrides, is_one_of, items};

const PROGRAMS: [&str; 6] = ["slurmctld", "slurmd", "slurmstepd", "srun", "sbatch", "salloc"];
const PLUGIN_DIRS: [&str; 4] = ["/usr/local/lib*/slurm", "/usr/lib*/slurm", "/usr/lib/*/slurm", "/usr/lib/*/slurm-wlm"];

const MAX_HINTS: usize = 3;

/// Each key that names plugins, and their kind.
const PLUGIN_KEYS: [(&str, &str); 20] = [
    ("AcctGatherEnergyType", "acct_gather_energy"),
    ("AcctGatherFilesystemType", "acct_gather_filesystem"),
    ("AcctGatherInterconnectType", "acct_gather_interconnect"),
    ("AcctGatherProfileType", "acct_gather_profile"),
    ("BurstBufferType", "burst_buffer"),
    ("CliFilterPlugins", "cli_filter"),
    ("JobAcctGatherType", "jobacct_gather"),
    ("JobCompType", "jobcomp"),
    ("JobContainerType", "job_container"),
    ("JobSubmitPlugins", "job_submit"),
    ("MCSPlugin", "mcs"),
    ("MpiDefault", "mpi"),
    ("NodeFeaturesPlugins", "node_features"),
    ("PreemptType", "preempt"),
    ("PrEpPlugins", "prep"),
    ("PriorityType", "priority"),
    ("ProctrackType", "proctrack"),
    ("SchedulerType", "sched"),
    ("SwitchType", "switch"),
    ("TaskPlugin", "task"),
];

const OPTION_KEYS: [&str; 7] = [
    "CommunicationParameters",
    "DependencyParameters",
    "LaunchParameters",
    "PreemptParameters",
    "SchedulerParameters",
    "SlurmctldParameters",
    "SlurmdParameters",
];

pub struct Installation {
    /// Slurm's library is among them.
    plugins: Vec<PathBuf>,
    programs: Vec<PathBuf>,
    words: OnceCell<BTreeSet<String>>,
}

impl Installation {
    /// `None` if Slurm's plugins are in no usual place.
    pub fn find(overrides: &SlurmOverrides) -> Option<Self> {
        let within = |dir: &str| glob::glob(&format!("{dir}/*.so")).into_iter().flatten().flatten().collect::<Vec<_>>();
        let plugins = match overrides.get("PluginDir") {
            Some(dirs) => dirs.split(':').flat_map(within).collect(),
            None => PLUGIN_DIRS.into_iter().map(within).find(|found| !found.is_empty())?,
        };
        let programs = PROGRAMS.into_iter().filter_map(|name| find_program(name, None)).collect();
        Some(Self { plugins, programs, words: OnceCell::new() })
    }

    pub fn refusals(&self, overrides: &SlurmOverrides) -> Vec<String> {
        let mut refusals = Vec::new();
        for (key, value) in &overrides.settings {
            refusals.extend(self.missing_plugins(key, value));
            if is_one_of(key, &OPTION_KEYS) {
                refusals.extend(items(value).filter_map(|option| lacks_option(self.words(), key, option)));
            }
        }
        refusals
    }

    pub fn lacks_a_plugin_for(&self, key: &str, value: &str) -> bool {
        !self.missing_plugins(key, value).is_empty()
    }

    fn missing_plugins(&self, key: &str, value: &str) -> Vec<String> {
        let kinds = PLUGIN_KEYS.iter().filter(|(known, _)| known.eq_ignore_ascii_case(key));
        kinds.flat_map(|(_, kind)| items(value).filter_map(|plugin| self.lacks_plugin(key, kind, plugin))).collect()
    }

    /// Words of Slurm's that may be the keyword that was meant, the likeliest first.
    pub fn keywords_near(&self, typed: &str) -> Vec<String> {
        let is_keyword = |word: &&String| {
            word.starts_with(|c: char| c.is_ascii_uppercase()) && !word.contains('_') && **word != word.to_uppercase()
        };
        words_near(typed, self.words().iter().filter(is_keyword)).into_iter().take(MAX_HINTS).cloned().collect()
    }

    fn lacks_plugin(&self, key: &str, kind: &str, plugin: &str) -> Option<String> {
        let of_kind = self.plugins.iter().filter_map(|path| path.file_stem()?.to_str()?.strip_prefix(kind));
        let installed: BTreeSet<_> = of_kind.filter_map(|name| name.strip_prefix('_')).chain(["none"]).collect();
        let name = plugin.strip_prefix(kind).and_then(|name| name.strip_prefix('/')).unwrap_or(plugin);
        (!installed.contains(name)).then(|| {
            let choice: Vec<_> = installed.iter().map(|name| format!("{kind}/{name}")).collect();
            format!("{key}: the installed Slurm has no plugin {plugin}; it has {}", choice.join(", "))
        })
    }

    /// The words that end a string, or come before an `=`.
    fn words(&self) -> &BTreeSet<String> {
        self.words.get_or_init(|| self.read_words())
    }

    fn read_words(&self) -> BTreeSet<String> {
        let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
        let mut words = BTreeSet::new();
        for bytes in self.programs.iter().chain(&self.plugins).filter_map(|path| std::fs::read(path).ok()) {
            for string in bytes.split(|byte| matches!(byte, 0 | b'=')).filter(|string| string.len() > 3) {
                let word = string.rsplit(|byte| !is_in_word(byte)).next().unwrap_or_default();
                words.extend(str::from_utf8(word).ok().filter(|word| word.len() > 3).map(str::to_owned));
            }
        }
        words
    }
}

fn lacks_option(words: &BTreeSet<String>, key: &str, option: &str) -> Option<String> {
    let name = option.split('=').next().unwrap_or_default().trim();
    // A linker keeps a string that is the end of another only as that.
    let ends_in_it =
        |word: &String| word.len().checked_sub(name.len()).is_some_and(|at| word[at..].eq_ignore_ascii_case(name));
    if words.iter().any(ends_in_it) {
        return None;
    }
    let options = words.iter().filter(|word| word.contains('_') == name.contains('_'));
    let hint = words_near(name, options).first().map(|option| format!("; the nearest is {option}")).unwrap_or_default();
    Some(format!("{key}: the installed Slurm has no option {name}{hint}"))
}

/// The words that a slip or two of the fingers would make `typed` of, the nearest first.
fn words_near<'a>(typed: &str, words: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let (typed, most_slips) = (typed.to_lowercase(), 1 + typed.len() / 8);
    let words = words.filter(|word| word.len().abs_diff(typed.len()) <= most_slips);
    let mut near: Vec<_> = words.map(|word| (strsim::osa_distance(&typed, &word.to_lowercase()), word)).collect();
    near.retain(|(slips, _)| (1..=most_slips).contains(slips));
    near.sort();
    near.into_iter().map(|(_, word)| word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refused(key: &str, value: &str) -> String {
        let dir = tempfile::tempdir().unwrap();
        let plugin = dir.path().join("task_affinity.so");
        std::fs::write(&plugin, b"\x7fELF\xffbf_window=\0bf_continue\0no_defer\0").unwrap();
        let overrides =
            SlurmOverrides { settings: vec![(key.to_owned(), value.to_owned())], ..SlurmOverrides::default() };
        Installation { plugins: vec![plugin], programs: Vec::new(), words: OnceCell::new() }
            .refusals(&overrides)
            .join("\n")
    }

    #[test]
    fn a_plugin_may_be_named_with_or_without_its_kind() {
        assert_eq!(refused("taskplugin", "affinity, task/affinity,task/none"), "");
        assert!(refused("TaskPlugin", "task/bogus").ends_with("no plugin task/bogus; it has task/affinity, task/none"));
    }

    #[test]
    fn a_misspelt_option_is_named_with_the_nearest() {
        assert_eq!(refused("SchedulerParameters", "BF_window=60,bf_continue,defer"), "");
        assert!(refused("SchedulerParameters", "bf_widnow=60").ends_with("bf_widnow; the nearest is bf_window"));
        assert!(refused("SchedulerParameters", "be_quick").ends_with("has no option be_quick"));
    }
}
