//! Reading a cluster file, and the controller's layers: defaults, the file carried in the context, context
//! variables, and the controller's own file.

use std::io::{ErrorKind, Read};
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use figment::Figment;
use figment::providers::{Format, Serialized, Toml};
use figment::value::{Dict, Value};
use oneburst_model::CloudName;

use crate::config::{Config, Pool};
use crate::error::{ConfigError, nearest};
use crate::secrets::{holds_secret, restrict_to_owner};
use crate::software::with_scripts;

/// The context variable that carries the cluster file, in unpadded base64url.
pub const CLUSTER_FILE_VARIABLE: &str = "ONEBURST_CLUSTER_FILE";

/// The context variable that says which agent a VM runs.
pub const ROLE_VARIABLE: &str = "ONEBURST_ROLE";
/// The value of [`ROLE_VARIABLE`] for a VM that boots our image and is to run neither agent.
pub const NO_ROLE: &str = "none";

pub const MAX_FILE_BYTES: usize = 64 * 1024;

/// Tables whose key `b` in `[a]` is set by the context variable `ONEBURST_A_B`.
const PLAIN_TABLES: [&str; 5] = ["dashboard", "budget", "controller", "mail", "firewall"];

/// A cluster file: its text, to hand to a controller, and what it says.
#[derive(Clone)]
pub struct ClusterFile {
    text: String,
    pub config: Config,
}

impl ClusterFile {
    pub fn load(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let origin = path.display().to_string();
        let file = Self::from_text(with_scripts(read(path)?, path.parent().unwrap_or(path))?, &origin)?;
        match file.config.ambiguous_hours().into_iter().next() {
            Some(problem) => Err(ConfigError::invalid(&origin, problem)),
            None => Ok(file),
        }
    }

    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::from_text(text.to_owned(), "the cluster file")
    }

    fn from_text(text: String, origin: &str) -> Result<Self, ConfigError> {
        let mut layers = Layers::default();
        layers.add_toml(origin, &text)?;
        Ok(Self { text, config: layers.finish()? })
    }

    /// The configuration if each of these dotted keys had that value instead.
    pub fn with_settings(&self, settings: &[(&str, &str)]) -> Result<Config, ConfigError> {
        let mut layers = Layers::default();
        layers.add_toml("the cluster file", &self.text)?;
        for (key, value) in settings {
            layers.add(&format!("{key}={value}"), &Figment::from(Serialized::default(key, value)))?;
        }
        layers.finish()
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    /// The name and value of the context variable that carries this file to the controller.
    pub fn context_variable(&self) -> (&'static str, String) {
        (CLUSTER_FILE_VARIABLE, URL_SAFE_NO_PAD.encode(&self.text))
    }
}

impl Config {
    /// The controller's configuration, given the `text` of `local_file` if there is one.
    pub fn layered_with_text<'a>(
        context: impl IntoIterator<Item = (&'a str, &'a str)>,
        local_file: &Path,
        text: Option<&str>,
    ) -> Result<Self, ConfigError> {
        Layers::of_a_controller(context, local_file, text)?.finish()
    }

    /// The same layers as the text of one cluster file, which has every key that any of them sets.
    pub fn layers_as_one_file<'a>(
        context: impl IntoIterator<Item = (&'a str, &'a str)>,
        local_file: &Path,
        text: Option<&str>,
    ) -> Result<String, ConfigError> {
        let layers = Layers::of_a_controller(context, local_file, text)?;
        let mut file = toml::Table::try_from(&layers.merged)
            .map_err(|error| ConfigError::invalid("the layers", error.to_string()))?;
        // The clouds' order is that of preference.
        if let Some(toml::Value::Table(clouds)) = file.get_mut("clouds") {
            let mut in_order: Vec<_> = std::mem::take(clouds).into_iter().collect();
            in_order.sort_by_key(|(name, _)| layers.cloud_order.iter().position(|it| it.eq_ignore_ascii_case(name)));
            clouds.extend(in_order);
        }
        Ok(file.to_string())
    }
}

impl Layers {
    fn of_a_controller<'a>(
        context: impl IntoIterator<Item = (&'a str, &'a str)>,
        local_file: &Path,
        text: Option<&str>,
    ) -> Result<Self, ConfigError> {
        let variables: Vec<_> = context.into_iter().filter(|(_, value)| !value.trim().is_empty()).collect();
        let mut layers = Layers::default();
        if let Some((_, encoded)) = variables.iter().find(|(name, _)| *name == CLUSTER_FILE_VARIABLE) {
            let origin = format!("the cluster file in the context ({CLUSTER_FILE_VARIABLE})");
            let bytes = URL_SAFE_NO_PAD.decode(encoded.trim().trim_end_matches('=')).ok();
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            let text = text.ok_or_else(|| ConfigError::invalid(&origin, "it is not UTF-8 text in base64url"))?;
            layers.add_toml(&origin, &text)?;
        }
        for (name, value) in variables {
            let origin = format!("the context variable {name}");
            if let Some(key) = key_of(name).map_err(|problem| ConfigError::invalid(&origin, problem))? {
                // A string value is never parsed again, so a password `007` or `[a,b]` stays as typed.
                layers.add(&origin, &Figment::from(Serialized::default(&key, value)))?;
            }
        }
        if let Some(text) = text {
            layers.add_toml(&local_file.display().to_string(), text)?;
        }
        Ok(layers)
    }
}

/// Whether a context variable is one of the layers.
pub fn is_layer_variable(name: &str) -> bool {
    name.starts_with("ONEAPP_") || name.starts_with("ONEBURST_")
}

/// The text of a cluster file, or as much as shows that it is too large.
pub fn read_if_present(path: &Path) -> Result<Option<String>, ConfigError> {
    match read(path) {
        Err(ConfigError::Unreadable { cause, .. }) if cause.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some),
    }
}

fn read(path: &Path) -> Result<String, ConfigError> {
    let unreadable = |cause| ConfigError::Unreadable { path: path.to_owned(), cause };
    let file = std::fs::File::open(path).map_err(unreadable)?;
    let mut text = String::new();
    (&file).take(MAX_FILE_BYTES as u64 + 1).read_to_string(&mut text).map_err(unreadable)?;
    if holds_secret(&text) {
        restrict_to_owner(&file, path).map_err(ConfigError::Exposed)?;
    }
    Ok(text)
}

/// The dotted key that a context variable sets, if it is one of ours.
fn key_of(variable: &str) -> Result<Option<String>, String> {
    if variable.starts_with("ONEAPP_") {
        return Ok(Some(format!("inputs.{variable}")));
    }
    let is_no_key = [CLUSTER_FILE_VARIABLE, ROLE_VARIABLE].contains(&variable);
    let Some(rest) = variable.strip_prefix("ONEBURST_").filter(|_| !is_no_key) else { return Ok(None) };
    let lower = rest.to_ascii_lowercase();
    if let Some(pool_and_key) = lower.strip_prefix("pools_") {
        let split = |key: &&str| Some(format!("pools.{}.{key}", pool_and_key.strip_suffix(key)?.strip_suffix('_')?));
        // The longest key that fits, since `parked_price` ends in `price`.
        let mut keys = Pool::KEYS;
        keys.sort_by_key(|key| std::cmp::Reverse(key.len()));
        return keys.iter().find_map(split).map(Some).ok_or_else(|| {
            let typed = pool_and_key.split_once('_').map_or(pool_and_key, |(_, key)| key);
            format!("it ends in no key of a pool; the nearest known key is `{}`", nearest(typed, &Pool::KEYS))
        });
    }
    Ok(Some(if let Some(keyword) = rest.strip_prefix("SLURM_") {
        format!("slurm.{keyword}")
    } else if let Some((table, key)) = lower.split_once('_').filter(|(table, _)| PLAIN_TABLES.contains(table)) {
        format!("{table}.{key}")
    } else if let Some((partition, keyword)) = lower.strip_prefix("partitions_").and_then(|it| it.rsplit_once('_')) {
        format!("partitions.{partition}.{keyword}")
    } else {
        lower
    }))
}

#[derive(Default)]
struct Layers {
    merged: Dict,
    origins: Vec<String>,
    /// The names of the clouds as they were written, since `merged` sorts its keys.
    cloud_order: Vec<String>,
}

impl Layers {
    fn add_toml(&mut self, origin: &str, text: &str) -> Result<(), ConfigError> {
        if text.len() > MAX_FILE_BYTES {
            return Err(ConfigError::TooLarge { origin: origin.to_owned() });
        }
        // The parser's own message quotes the line, which may hold a password.
        let table = text.parse::<toml::Table>().map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = before.iter().filter(|byte| **byte == b'\n').count() + 1;
            ConfigError::invalid(origin, format!("line {line}: {}", error.message().replace('\n', ": ")))
        })?;
        self.cloud_order
            .extend(table.get("clouds").and_then(toml::Value::as_table).into_iter().flat_map(|it| it.keys().cloned()));
        self.add(origin, &Figment::from(Toml::string(text)))
    }

    /// Each layer is read as it is added, so that an error names the layer at fault.
    fn add(&mut self, origin: &str, layer: &Figment) -> Result<(), ConfigError> {
        let blame = |error| ConfigError::from_figment(origin, &error);
        layer.extract::<Config>().map_err(blame)?;
        let layer = respell(layer.extract().map_err(blame)?, &self.merged);
        let merged = Figment::from(Serialized::defaults(&self.merged)).merge(Serialized::defaults(layer));
        self.merged = merged.extract().map_err(blame)?;
        self.origins.push(origin.to_owned());
        self.drop_removed().map_err(|error| blame(*error))
    }

    /// Takes out the pools and clouds that have `remove = true`, and every mention of such a cloud in a pool.
    fn drop_removed(&mut self) -> Result<(), Box<figment::Error>> {
        let config: Config = Figment::from(Serialized::defaults(&self.merged)).extract()?;
        for (name, pool) in &config.pools {
            if pool.remove {
                table(&mut self.merged, "pools").map(|pools| pools.remove(name.as_str()));
            }
        }
        for (cloud, _) in config.clouds.iter().filter(|(_, cloud)| cloud.remove) {
            table(&mut self.merged, "clouds").map(|clouds| clouds.remove(cloud.as_str()));
            for (name, pool) in &config.pools {
                let Some(keys) = table(&mut self.merged, "pools").and_then(|it| table(it, name.as_str())) else {
                    continue;
                };
                table(keys, "in").map(|settings| settings.remove(cloud.as_str()));
                let is_kept = |it: &&CloudName| config.clouds.get(it).is_none_or(|it| !it.remove);
                let kept: Vec<_> = pool.clouds.iter().filter(is_kept).map(CloudName::as_str).collect();
                // A pool that had no other cloud still names this one, and is refused for it.
                if !kept.is_empty() {
                    keys.insert("clouds".to_owned(), kept.join(",").into());
                }
            }
        }
        Ok(())
    }

    fn finish(self) -> Result<Config, ConfigError> {
        let origin = if let [only] = self.origins.as_slice() { only } else { "the configuration" };
        let figment = Figment::from(Serialized::defaults(&self.merged));
        let mut config: Config = figment.extract().map_err(|error| ConfigError::from_figment(origin, &error))?;
        let place = |name: &CloudName| self.cloud_order.iter().position(|it| it.eq_ignore_ascii_case(name.as_str()));
        config.clouds.0.sort_by_key(|(name, _)| place(name));
        config.add_login_pool().map_err(|problem| ConfigError::invalid(origin, problem))?;
        config.complete_pools();
        config.check().map_err(|problem| ConfigError::invalid(origin, problem))?;
        Ok(config)
    }
}

fn table<'a>(within: &'a mut Dict, key: &str) -> Option<&'a mut Dict> {
    if let Value::Dict(_, inner) = within.get_mut(key)? { Some(inner) } else { None }
}

/// Gives each key the letter case that it has in the earlier layers, so that it replaces its twin there.
fn respell(layer: Dict, earlier: &Dict) -> Dict {
    let respelt = layer.into_iter().map(|(key, value)| {
        match (earlier.iter().find(|(known, _)| known.eq_ignore_ascii_case(&key)), value) {
            (Some((known, Value::Dict(_, below))), Value::Dict(tag, inner)) => {
                (known.clone(), Value::Dict(tag, respell(inner, below)))
            }
            (Some((known, _)), value) => (known.clone(), value),
            (None, value) => (key, value),
        }
    });
    respelt.collect()
}
