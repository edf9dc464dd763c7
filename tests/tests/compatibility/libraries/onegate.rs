//! The public items of `oneburst-onegate` 0.1.0, as rustdoc lists them.

use oneburst_onegate as lib;

use super::any;

fn action_variants() {
    let _ = lib::Action::Terminate;
    let _ = lib::Action::TerminateHard;
    let _ = lib::Action::Resume;
    let _ = lib::Action::Poweroff;
    let _ = lib::Action::Suspend;
}
fn action_traits(
    it: lib::Action,
) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::fmt::Display {
    it
}
fn client_from_context(
    context: &'static lib::Context,
    dir: &'static std::path::Path,
) -> lib::Result<lib::Client, lib::ContextError> {
    lib::Client::from_context(context, dir)
}
fn client_vm_id(this: &'static lib::Client) -> lib::VmId {
    lib::Client::vm_id(this)
}
fn client_endpoint(this: &'static lib::Client) -> &'static str {
    lib::Client::endpoint(this)
}
fn client_with_patience(this: &'static lib::Client, timeout: std::time::Duration, retries: usize) -> lib::Client {
    lib::Client::with_patience(this, timeout, retries)
}
async fn client_clock(this: &'static lib::Client) -> Option<std::time::SystemTime> {
    lib::Client::clock(this).await
}
async fn client_service(this: &'static lib::Client) -> lib::Result<lib::Service> {
    lib::Client::service(this).await
}
async fn client_service_extended(this: &'static lib::Client) -> lib::Result<lib::Service> {
    lib::Client::service_extended(this).await
}
async fn client_vm(this: &'static lib::Client, id: lib::VmId) -> lib::Result<lib::Vm> {
    lib::Client::vm(this, id).await
}
async fn client_publish(
    this: &'static lib::Client,
    id: lib::VmId,
    attributes: &'static [(&'static str, lib::Value)],
) -> lib::Result<()> {
    lib::Client::publish(this, id, attributes).await
}
async fn client_scale(this: &'static lib::Client, role: &'static str, cardinality: u32) -> lib::Result<()> {
    lib::Client::scale(this, role, cardinality).await
}
async fn client_act(this: &'static lib::Client, id: lib::VmId, action: lib::Action) -> lib::Result<()> {
    lib::Client::act(this, id, action).await
}
fn client_traits(it: lib::Client) -> impl Clone + Send + Sync + std::fmt::Debug {
    it
}
fn context_load(dir: &'static std::path::Path) -> Result<lib::Context, lib::ContextError> {
    lib::Context::load(dir)
}
fn context_parse(text: &'static str) -> Result<lib::Context, lib::ContextError> {
    lib::Context::parse(text)
}
fn context_get(this: &'static lib::Context, key: &'static str) -> Option<&'static str> {
    lib::Context::get(this, key)
}
fn context_iter(this: &'static lib::Context) -> impl Iterator<Item = (&'static str, &'static str)> {
    lib::Context::iter(this)
}
fn context_render(this: &'static lib::Context) -> String {
    lib::Context::render(this)
}
fn context_ipv4_nics(this: &'static lib::Context) -> Vec<(std::net::Ipv4Addr, Option<std::net::Ipv4Addr>)> {
    lib::Context::ipv4_nics(this)
}
fn context_traits(it: lib::Context) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn contexterror_variants() {
    let _ = lib::ContextError::Unreadable { path: any::<std::path::PathBuf>(), cause: any::<std::io::Error>() };
    let _ = lib::ContextError::TooLarge;
    let _ = lib::ContextError::Syntax { line: any::<usize>(), problem: any::<&'static str>() };
    let _ = lib::ContextError::Missing(any::<&'static str>());
    let _ = lib::ContextError::NoToken { path: any::<std::path::PathBuf>() };
    let _ = lib::ContextError::Invalid { what: any::<&'static str>(), expected: any::<&'static str>() };
    let _ = lib::ContextError::Http(any::<String>());
}
fn contexterror_traits(
    it: lib::ContextError,
) -> impl Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn error_variants() {
    let _ = lib::Error::Gone { vm: any::<lib::VmId>() };
    let _ = lib::Error::Unknown { request: any::<String>(), cause: any::<String>() };
    let _ = lib::Error::Refused { request: any::<String>(), cause: any::<String>() };
}
fn error_is_gone(this: &'static lib::Error) -> bool {
    lib::Error::is_gone(this)
}
fn error_is_unknown(this: &'static lib::Error) -> bool {
    lib::Error::is_unknown(this)
}
fn error_is_refused(this: &'static lib::Error) -> bool {
    lib::Error::is_refused(this)
}
fn error_traits(
    it: lib::Error,
) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn member_fields(it: lib::Member) {
    let _: lib::VmId = it.id;
    let _: Option<String> = it.name;
    let _: Option<lib::Vm> = it.vm;
}
fn member_traits(it: lib::Member) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
type ResultAlias = lib::Result<()>;
fn role_fields(it: lib::Role) {
    let _: String = it.name;
    let _: u32 = it.cardinality;
    let _: lib::ServiceState = it.state;
    let _: Vec<lib::Member> = it.members;
    let _: usize = it.unreadable;
}
fn role_traits(it: lib::Role) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn service_fields(it: lib::Service) {
    let _: lib::ServiceId = it.id;
    let _: String = it.name;
    let _: lib::ServiceState = it.state;
    let _: Vec<lib::Role> = it.roles;
}
fn service_role(this: &'static lib::Service, name: &'static str) -> Option<&'static lib::Role> {
    lib::Service::role(this, name)
}
fn service_traits(it: lib::Service) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn serviceid_fields(it: lib::ServiceId) {
    let _: u32 = it.0;
}
fn serviceid_traits(
    it: lib::ServiceId,
) -> impl Clone
+ Copy
+ Eq
+ Ord
+ PartialEq
+ PartialOrd
+ Send
+ Sync
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash
+ std::str::FromStr<Err = std::num::ParseIntError> {
    it
}
fn servicestate_variants() {
    let _ = lib::ServiceState::Pending;
    let _ = lib::ServiceState::Deploying;
    let _ = lib::ServiceState::Running;
    let _ = lib::ServiceState::Undeploying;
    let _ = lib::ServiceState::Warning;
    let _ = lib::ServiceState::Done;
    let _ = lib::ServiceState::FailedUndeploying;
    let _ = lib::ServiceState::FailedDeploying;
    let _ = lib::ServiceState::Scaling;
    let _ = lib::ServiceState::FailedScaling;
    let _ = lib::ServiceState::Cooldown;
    let _ = lib::ServiceState::Hold;
    let _ = lib::ServiceState::Other(any::<i64>());
}
fn servicestate_from_code(code: i64) -> lib::ServiceState {
    lib::ServiceState::from_code(code)
}
fn servicestate_code(this: lib::ServiceState) -> i64 {
    lib::ServiceState::code(this)
}
fn servicestate_traits(
    it: lib::ServiceState,
) -> impl Clone
+ Copy
+ Eq
+ PartialEq
+ Send
+ Sync
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash {
    it
}
fn value_plain(text: &'static str) -> Result<lib::Value, lib::ValueError> {
    lib::Value::plain(text)
}
fn value_base64url(bytes: &'static [u8]) -> lib::Value {
    lib::Value::base64url(bytes)
}
fn value_base64(bytes: &'static [u8]) -> lib::Value {
    lib::Value::base64(bytes)
}
fn value_as_str(this: &'static lib::Value) -> &'static str {
    lib::Value::as_str(this)
}
fn value_traits(it: lib::Value) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn valueerror_traits(
    it: lib::ValueError,
) -> impl Clone + Eq + PartialEq + Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn vm_fields(it: lib::Vm) {
    let _: lib::VmId = it.id;
    let _: String = it.name;
    let _: lib::VmState = it.state;
    let _: Vec<std::net::IpAddr> = it.addresses;
    let _: std::collections::BTreeMap<String, String> = it.attributes;
}
fn vm_attribute(this: &'static lib::Vm, key: &'static str) -> Option<&'static str> {
    lib::Vm::attribute(this, key)
}
fn vm_is_ready(this: &'static lib::Vm) -> bool {
    lib::Vm::is_ready(this)
}
fn vm_scheduler_message(this: &'static lib::Vm) -> Option<&'static str> {
    lib::Vm::scheduler_message(this)
}
fn vm_traits(it: lib::Vm) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn vmid_fields(it: lib::VmId) {
    let _: u32 = it.0;
}
fn vmid_traits(
    it: lib::VmId,
) -> impl Clone
+ Copy
+ Eq
+ Ord
+ PartialEq
+ PartialOrd
+ Send
+ Sync
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash
+ std::str::FromStr<Err = std::num::ParseIntError> {
    it
}
fn vmstate_variants() {
    let _ = lib::VmState::Pending;
    let _ = lib::VmState::Booting;
    let _ = lib::VmState::Running;
    let _ = lib::VmState::ShuttingDown;
    let _ = lib::VmState::BootFailure;
    let _ = lib::VmState::Lost;
    let _ = lib::VmState::PoweredOff;
    let _ = lib::VmState::Parked;
    let _ = lib::VmState::Done;
    let _ = lib::VmState::Other;
}
fn vmstate_from_codes(state: i64, lcm_state: i64) -> lib::VmState {
    lib::VmState::from_codes(state, lcm_state)
}
fn vmstate_traits(
    it: lib::VmState,
) -> impl Clone
+ Copy
+ Eq
+ PartialEq
+ Send
+ Sync
+ serde::Serialize
+ serde::de::DeserializeOwned
+ std::fmt::Debug
+ std::fmt::Display
+ std::hash::Hash {
    it
}
