//! The public items of `oneburst-cluster` 0.1.0, as rustdoc lists them.

use oneburst_cluster as lib;

use super::any;

const _: &'static str = lib::CLUSTER_FILE_VARIABLE;
const _: &'static str = lib::CONTROLLER_ROLE;
fn clusterfile_fields(it: lib::ClusterFile) {
    let _: lib::Config = it.config;
}
fn clusterfile_load(path: impl AsRef<std::path::Path>) -> Result<lib::ClusterFile, lib::ConfigError> {
    lib::ClusterFile::load(path)
}
fn clusterfile_parse(text: &'static str) -> Result<lib::ClusterFile, lib::ConfigError> {
    lib::ClusterFile::parse(text)
}
fn clusterfile_context_variable(this: &'static lib::ClusterFile) -> (&'static str, String) {
    lib::ClusterFile::context_variable(this)
}
fn clusterfile_traits(it: lib::ClusterFile) -> impl Clone + Send + Sync {
    it
}
fn config_fields(it: lib::Config) {
    let _: String = it.name;
    let _: bool = it.accounting;
    let _: std::collections::BTreeMap<lib::PoolName, lib::Pool> = it.pools;
    let _: std::collections::BTreeMap<String, String> = it.inputs;
    let _: lib::Settings = it.slurm;
    let _: std::collections::BTreeMap<String, lib::Partition> = it.partitions;
    let _: lib::Dashboard = it.dashboard;
}
fn config_pool(this: &'static lib::Config, role: &'static str) -> Option<&'static lib::Pool> {
    lib::Config::pool(this, role)
}
fn config_layered(
    context: impl IntoIterator<Item = (&'static str, &'static str)>,
    local_file: &'static std::path::Path,
) -> Result<lib::Config, lib::ConfigError> {
    lib::Config::layered(context, local_file)
}
fn config_layered_with_text(
    context: impl IntoIterator<Item = (&'static str, &'static str)>,
    local_file: &'static std::path::Path,
    text: Option<&'static str>,
) -> Result<lib::Config, lib::ConfigError> {
    lib::Config::layered_with_text(context, local_file, text)
}
fn config_traits(
    it: lib::Config,
) -> impl Clone + Default + PartialEq + Send + Sync + serde::de::DeserializeOwned + std::fmt::Debug {
    it
}
fn configerror_variants() {
    let _ = lib::ConfigError::Unreadable { path: any::<std::path::PathBuf>(), cause: any::<std::io::Error>() };
    let _ = lib::ConfigError::TooLarge { origin: any::<String>() };
    let _ = lib::ConfigError::Invalid { origin: any::<String>(), problem: any::<String>() };
}
fn configerror_traits(
    it: lib::ConfigError,
) -> impl Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn cpubind_variants() {
    let _ = lib::CpuBind::None;
    let _ = lib::CpuBind::Socket;
    let _ = lib::CpuBind::Ldom;
    let _ = lib::CpuBind::Core;
    let _ = lib::CpuBind::Thread;
}
fn cpubind_as_str(this: lib::CpuBind) -> &'static str {
    lib::CpuBind::as_str(this)
}
fn cpubind_traits(
    it: lib::CpuBind,
) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + serde::Serialize + serde::de::DeserializeOwned + std::fmt::Debug
{
    it
}
fn dashboard_fields(it: lib::Dashboard) {
    let _: Option<std::net::SocketAddr> = it.listen;
    let _: Option<String> = it.token;
}
const _: std::net::SocketAddr = lib::Dashboard::DEFAULT_ADDRESS;
fn dashboard_place(this: &'static lib::Dashboard) -> String {
    lib::Dashboard::place(this)
}
fn dashboard_traits(
    it: lib::Dashboard,
) -> impl Clone + Default + PartialEq + Send + Sync + serde::de::DeserializeOwned {
    it
}
fn feature_as_str(this: &'static lib::Feature) -> &'static str {
    lib::Feature::as_str(this)
}
fn feature_traits(
    it: lib::Feature,
) -> impl Clone
+ Eq
+ Ord
+ PartialEq
+ PartialOrd
+ Send
+ Sync
+ TryFrom<String>
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash
+ std::str::FromStr<Err = lib::NameError> {
    it
}
const _: usize = lib::MAX_FILE_BYTES;
fn nameerror_traits(it: lib::NameError) -> impl Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn partition_fields(it: lib::Partition) {
    let _: Vec<lib::PoolName> = it.pools;
    let _: lib::Settings = it.settings;
}
fn partition_traits(
    it: lib::Partition,
) -> impl Clone + Default + PartialEq + Send + Sync + serde::de::DeserializeOwned + std::fmt::Debug {
    it
}
fn pool_fields(it: lib::Pool) {
    let _: u32 = it.min;
    let _: Option<u32> = it.max;
    let _: std::time::Duration = it.idle_timeout;
    let _: std::time::Duration = it.boot_timeout;
    let _: Option<u32> = it.cpus;
    let _: Option<lib::Size> = it.memory;
    let _: u32 = it.gpus;
    let _: Vec<lib::Feature> = it.features;
    let _: Option<lib::CpuBind> = it.cpu_bind;
    let _: Option<String> = it.template;
}
fn pool_traits(
    it: lib::Pool,
) -> impl Clone + Default + PartialEq + Send + Sync + serde::de::DeserializeOwned + std::fmt::Debug {
    it
}
fn poolname_as_str(this: &'static lib::PoolName) -> &'static str {
    lib::PoolName::as_str(this)
}
fn poolname_traits(
    it: lib::PoolName,
) -> impl Clone
+ Eq
+ Ord
+ PartialEq
+ PartialOrd
+ Send
+ Sync
+ TryFrom<String>
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash
+ std::str::FromStr<Err = lib::NameError> {
    it
}
const _: &'static str = lib::ROLE_VARIABLE;
fn settings_get(this: &'static lib::Settings, key: &'static str) -> Option<&'static str> {
    lib::Settings::get(this, key)
}
fn settings_iter(this: &'static lib::Settings) -> impl Iterator<Item = (&'static str, &'static str)> {
    lib::Settings::iter(this)
}
fn settings_traits(
    it: lib::Settings,
) -> impl Clone + Default + PartialEq + Send + Sync + serde::de::DeserializeOwned + std::fmt::Debug {
    it
}
fn size_from_mib(mib: u64) -> lib::Size {
    lib::Size::from_mib(mib)
}
fn size_mib(this: lib::Size) -> u64 {
    lib::Size::mib(this)
}
fn size_traits(
    it: lib::Size,
) -> impl Clone
+ Copy
+ Eq
+ Ord
+ PartialEq
+ PartialOrd
+ Send
+ Sync
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::str::FromStr<Err = String> {
    it
}
fn host_name(asked: &'static str) -> Option<String> {
    lib::host_name(asked)
}
fn is_layer_variable(name: &'static str) -> bool {
    lib::is_layer_variable(name)
}
fn nearest(typed: &'static str, known: &'static [&'static str]) -> &'static str {
    lib::nearest(typed, known)
}
fn read_if_present(path: &'static std::path::Path) -> Result<Option<String>, lib::ConfigError> {
    lib::read_if_present(path)
}
