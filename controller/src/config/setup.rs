//! Everything that configures the cluster, and the copy of it that was last accepted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use oneburst_appliance::files::{self, PRIVATE};
use oneburst_cluster::{
    CLUSTER_FILE_VARIABLE, Config, changes_between, has_attach_table, is_layer_variable, keys_set_in, read_if_present,
    with_scripts,
};
use oneburst_onegate::Context;
use serde::{Deserialize, Serialize};

use super::file_record::FileRecord;
use super::{SITE_DIR, SetupError, Site, ignored};
use crate::store::{self, attachment};

const VERSION: u32 = 1;

/// What a setup is made from. This holds passwords.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Inputs {
    version: u32,
    variables: BTreeMap<String, String>,
    local_file: Option<String>,
    site: Site,
}

#[derive(Clone, PartialEq)]
pub struct Setup {
    pub config: Config,
    /// The settings that have no effect, each as a sentence.
    pub ignored: Vec<String>,
    inputs: Inputs,
}

fn accepted_file() -> PathBuf {
    Path::new(store::DIR).join(Setup::FILE)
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
    pub const FILE: &str = "accepted.json";

    pub fn local_file() -> PathBuf {
        Path::new(SITE_DIR).join("config.toml")
    }

    /// Whether this host's file has `[attach]`, whatever else is wrong with it.
    pub fn is_for_a_site() -> bool {
        read_if_present(&Self::local_file()).ok().flatten().is_some_and(|text| has_attach_table(&text))
    }

    pub fn is_whole(json: &[u8]) -> bool {
        serde_json::from_slice::<Inputs>(json).is_ok()
    }

    /// What the context and the site's files say now.
    pub fn present(context: &Context) -> Result<Self, SetupError> {
        let text = read_if_present(&Self::local_file())?.map(|text| with_scripts(text, Path::new(SITE_DIR)));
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
        let mut setup = Inputs { version: VERSION, variables, local_file, site: Site::default() }.into_setup()?;
        setup.inputs.site = Site::read_with(overlay, Path::new(SITE_DIR), &setup.config.slurm)?.0;
        Ok(setup)
    }

    /// The setup that was last accepted. `None` too if Slurm was never configured with it.
    pub fn accepted(record: &FileRecord) -> Option<Self> {
        let json =
            std::fs::read(accepted_file()).ok().filter(|_| record.on_disk().has_main() || attachment::is_attached())?;
        let unusable = |problem: &String| tracing::warn!("cannot use {}: {problem}", accepted_file().display());
        Self::from_json(&json).inspect_err(unusable).ok()
    }

    fn from_json(json: &[u8]) -> Result<Self, String> {
        // The parser's own message could quote a password.
        let inputs = serde_json::from_slice::<Inputs>(json).ok().filter(|inputs| inputs.version == VERSION);
        let inputs = inputs.ok_or("it is damaged, or from a later release")?;
        inputs.into_setup().map_err(|error| error.to_string())
    }

    pub fn accept(&self) -> oneburst_appliance::Result<()> {
        let json = serde_json::to_vec(&self.inputs).expect("its maps have text for keys");
        files::write(accepted_file(), json, PRIVATE).map(drop)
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

    pub fn site(&self) -> &Site {
        &self.inputs.site
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VERSION_1: &str = r#"{"version":1,"variables":{"ONEBURST_POOLS_GPU_MAX":"4"},"local_file":"name = 'two'",
        "site":{"settings":[["KillWait","9"]],"cgroup":[],"files":{},"warnings":[]}}"#;

    #[test]
    fn version_1_opens_and_a_later_one_does_not() {
        let setup = Setup::from_json(VERSION_1.as_bytes()).unwrap();
        assert_eq!((setup.config.name.as_str(), setup.config.pool("gpu").unwrap().max), ("two", Some(4)));
        assert_eq!(setup.site().get("killwait"), Some("9"));
        assert!(Setup::from_json(VERSION_1.replace(":1,", ":2,").as_bytes()).is_err());
    }
}
