//! `packages` and `setup`: what a VM installs before it is used.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::io::{ErrorKind, Read};
use std::path::Path;
use std::time::Duration;

use oneburst_model::software::Package;
use serde::Deserialize;
use toml::{Table, Value};

use crate::error::ConfigError;

const MAX_SCRIPT_BYTES: u64 = 32 * 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct SoftwareSettings {
    pub packages: Vec<Package>,
    /// The name of a script.
    pub setup: Option<String>,
    /// For the packages and the script together.
    pub setup_timeout: Duration,
}

impl Default for SoftwareSettings {
    fn default() -> Self {
        Self { packages: Vec::new(), setup: None, setup_timeout: Duration::from_secs(15 * 60) }
    }
}

/// `[scripts.NAME]`. It may hold a licence key.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Script {
    pub text: String,
}

/// The text of a cluster file, with a table for each script that it names and `folder` has. That text can be kept or
/// sent on without the folder. Whatever else is wrong with it is left for its reader to report.
pub fn with_scripts(mut text: String, folder: &Path) -> Result<String, ConfigError> {
    let Ok(file) = text.parse::<Table>() else { return Ok(text) };
    let pools = file.get("pools").and_then(Value::as_table).into_iter().flat_map(Table::values);
    let tables = pools.chain(["controller", "login"].into_iter().filter_map(|key| file.get(key)));
    let names: BTreeSet<_> = tables.filter_map(|table| Some(table.get("setup")?.as_str()?.trim())).collect();
    let is_there = |name: &str| file.get("scripts").is_some_and(|scripts| scripts.get(name).is_some());
    for name in names.into_iter().filter(|name| !name.is_empty() && !is_there(name)) {
        let (path, mut script) = (folder.join(name), String::new());
        match std::fs::File::open(&path).and_then(|file| file.take(MAX_SCRIPT_BYTES + 1).read_to_string(&mut script)) {
            // An earlier layer may have it.
            Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
            Err(cause) => return Err(ConfigError::Unreadable { path, cause }),
            Ok(bytes) if bytes as u64 > MAX_SCRIPT_BYTES => {
                let problem = format!("it is larger than {} KiB; have it fetch the rest", MAX_SCRIPT_BYTES / 1024);
                return Err(ConfigError::invalid(&path.display().to_string(), problem));
            }
            Ok(_) => {}
        }
        let [name, script] = [name, &script].map(Value::from);
        write!(text, "\n[scripts.{name}]\ntext = {script}\n").expect("a string takes any text");
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use crate::ClusterFile;

    fn load(keys: &str, script: &str) -> Result<ClusterFile, String> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("set up.sh"), script).unwrap();
        std::fs::write(dir.path().join("cluster.toml"), format!("[pools.w]\n{keys}")).unwrap();
        ClusterFile::load(dir.path().join("cluster.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_script_travels_in_the_file_s_text_and_loses_only_the_marks_of_windows() {
        let script = "#!/bin/sh\necho \"\"\" ''' \\n $HOME é\n[pools.x]\n";
        let typed = format!("\u{feff}{}", script.replace('\n', "\r\n"));
        let file = load("setup = ' set up.sh'\npackages = 'g++, r-base=4.5~1'", &typed).unwrap();
        let config = ClusterFile::parse(file.text()).unwrap().config;
        let software = config.software(&config.pool("w").unwrap().software()).unwrap();
        assert_eq!((software.script.as_deref(), software.packages.len(), config.pools.len()), (Some(script), 2, 1));
        assert_eq!(config.software(&config.controller.software()), None);
    }

    #[test]
    fn what_could_not_be_installed_is_refused_with_the_cause() {
        for (keys, script, cause) in [
            ("setup = 'other.sh'", "", "no such file"),
            ("setup = 'set up.sh'", "echo", "#!/bin/sh"),
            ("setup = 'set up.sh'", &"#!".repeat(20_000), "larger than 32 KiB"),
            ("packages = ['-oAPT::x=y']", "", "cannot name a package"),
            ("packages = ['slurmd-']", "", "cannot name a package"),
            ("packages = ['a;b']", "", "cannot name a package"),
        ] {
            let problem = load(keys, script).err().unwrap();
            assert!(problem.contains(cause), "{problem}");
        }
    }
}
