//! Everything that configures the cluster, and the copy of it that was last accepted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_appliance::files::PRIVATE;
use oneburst_appliance::store::Store;
use oneburst_cluster::{
    CLUSTER_FILE_VARIABLE, Config, changes_between, is_layer_variable, keys_set_in, read_if_present, with_scripts,
};
use oneburst_onegate::Context;
use serde::{Deserialize, Serialize};

use super::file_record::FileRecord;
use super::{CONFIG_DIR, SetupError, SlurmOverrides, ignored};
use crate::mode::{self, SlurmKind};
use crate::store;

const VERSION: u32 = 1;

/// What a setup is made from. This holds passwords.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Inputs {
    variables: BTreeMap<String, String>,
    local_file: Option<String>,
    #[serde(rename = "site")]
    overrides: SlurmOverrides,
}

#[derive(Clone, PartialEq)]
pub struct Setup {
    pub config: Config,
    /// The settings that have no effect, each as a sentence.
    pub ignored: Vec<String>,
    inputs: Inputs,
}

fn accepted_store(dir: impl AsRef<Path>) -> Store<Inputs> {
    Store::new(dir.as_ref().join("accepted.json"), VERSION, PRIVATE)
}

impl Inputs {
    fn config_with(&self, local_text: Option<&str>) -> Result<Config, SetupError> {
        let variables = self.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        Ok(Config::layered_with_text(variables, &Setup::local_file(), local_text)?)
    }

    fn into_setup(self) -> Result<Setup, SetupError> {
        let config = self.config_with(self.local_file.as_deref())?;
        // The local file may well be what mends a context that is wrong.
        let deployed = self.config_with(None).unwrap_or_else(|_| config.clone());
        Ok(Setup { ignored: ignored::warnings(&config, &deployed), config, inputs: self })
    }
}

impl Setup {
    pub fn local_file() -> PathBuf {
        Path::new(CONFIG_DIR).join("config.toml")
    }

    /// What the context and the administrator's files say now.
    pub fn present(context: &Context) -> Result<Self, SetupError> {
        let text = read_if_present(&Self::local_file())?.map(|text| with_scripts(text, Path::new(CONFIG_DIR)));
        Self::with_files(context, text.transpose()?, None)
    }

    /// The setup that there would be with this config.toml, and with the files under `overlay` laid over `/`.
    pub fn with_files(
        context: &Context,
        local_file: Option<String>,
        overlay: Option<&Path>,
    ) -> Result<Self, SetupError> {
        let variables = context.iter().filter(|(name, _)| is_layer_variable(name));
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        let mut setup = Inputs { variables, local_file, overrides: SlurmOverrides::default() }.into_setup()?;
        setup.inputs.overrides = SlurmOverrides::read_with(overlay, Path::new(CONFIG_DIR), &setup.config.slurm)?.0;
        Ok(setup)
    }

    /// The setup that was last accepted. `None` too if Slurm was never configured with it, or this release refuses it.
    pub fn accepted() -> anyhow::Result<Option<Self>> {
        if mode::slurm_kind() == SlurmKind::Managed && !FileRecord::load()?.on_disk().has_main() {
            return Ok(None);
        }
        Self::accepted_in(Path::new(store::DIR))
    }

    fn accepted_in(dir: &Path) -> anyhow::Result<Option<Self>> {
        let store = accepted_store(dir);
        let Some(inputs) = store.load()? else { return Ok(None) };
        let warn = |error: &SetupError| tracing::warn!("cannot use {}: {error}", store.path().display());
        Ok(inputs.into_setup().inspect_err(warn).ok())
    }

    /// The setup that the agent runs on: the accepted one, whatever has been written since.
    pub fn in_force(context: &Context) -> anyhow::Result<Self> {
        Ok(Self::accepted()?.map_or_else(|| Self::present(context), Ok)?)
    }

    pub fn accept(&self) -> oneburst_appliance::Result<()> {
        accepted_store(store::DIR).save(&self.inputs)
    }

    /// Any user can ask this, to tell the controller from other hosts.
    pub fn was_ever_accepted() -> bool {
        accepted_store(store::DIR).path().exists()
    }

    pub fn forget_accepted() -> oneburst_appliance::Result<()> {
        accepted_store(store::DIR).remove()
    }

    pub(crate) fn set_aside_if_damaged() -> oneburst_appliance::Result<()> {
        accepted_store(store::DIR).load_or_set_aside().map(drop)
    }

    /// Every setting, from all the layers, as the text of one cluster file.
    pub fn as_one_file(&self) -> Result<String, SetupError> {
        let variables = self.inputs.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        Ok(Config::layers_as_one_file(variables, &Self::local_file(), self.inputs.local_file.as_deref())?)
    }

    /// The keys that the controller's own file sets.
    pub fn local_keys(&self) -> Vec<String> {
        self.inputs.local_file.as_deref().map(keys_set_in).unwrap_or_default()
    }

    /// The keys to which the controller's own file gives another value than the cluster file in the context does.
    pub fn overridden_keys(&self) -> Vec<String> {
        let Some(local_file) = &self.inputs.local_file else { return Vec::new() };
        let encoded = self.inputs.variables.get(CLUSTER_FILE_VARIABLE).map_or("", |text| text.trim());
        let deployed = URL_SAFE_NO_PAD.decode(encoded).unwrap_or_default();
        let local_keys = keys_set_in(local_file);
        let changes = changes_between(&String::from_utf8_lossy(&deployed), local_file);
        changes.into_iter().map(|change| change.key).filter(|key| local_keys.contains(key)).collect()
    }

    pub fn overrides(&self) -> &SlurmOverrides {
        &self.inputs.overrides
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"variables":{"ONEBURST_POOLS_GPU_MAX":"4"},"local_file":"name = 'two'",
        "site":{"settings":[["KillWait","9"]],"cgroup":[],"files":{},"warnings":[]}}"#;

    #[test]
    fn version_1_opens_and_a_later_one_does_not() {
        let dir = tempfile::tempdir().unwrap();
        let open = |json: &str| {
            std::fs::write(dir.path().join("accepted.json"), json).unwrap();
            Setup::accepted_in(dir.path())
        };
        let setup = open(VERSION_1).unwrap().unwrap();
        assert_eq!((setup.config.name.as_str(), setup.config.pool("gpu").unwrap().max), ("two", Some(4)));
        assert_eq!(setup.overrides().get("killwait"), Some("9"));
        assert!(open(&VERSION_1.replace(":1,", ":2,")).is_err());
    }
}
