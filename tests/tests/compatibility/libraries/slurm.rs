//! The public items of `oneburst-slurm` 0.1.0, as rustdoc lists them.

use oneburst_slurm as lib;

use super::any;

fn arraytasks_fields(it: lib::ArrayTasks) {
    let _: lib::JobId = it.array;
    let _: u32 = it.first;
    let _: u32 = it.count;
    let _: Option<u32> = it.throttle;
}
fn arraytasks_traits(it: lib::ArrayTasks) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
const _: u16 = lib::CONTROLLER_PORT;
fn confline_new(key: &'static str, value: impl ToString) -> lib::ConfLine {
    lib::ConfLine::new(key, value)
}
fn confline_with(this: lib::ConfLine, key: &'static str, value: impl ToString) -> lib::ConfLine {
    lib::ConfLine::with(this, key, value)
}
fn confline_traits(it: lib::ConfLine) -> impl Clone + Default + Send + Sync + std::fmt::Debug + std::fmt::Display {
    it
}
fn constraint_variants() {
    let _ = lib::Constraint::None;
    let _ = lib::Constraint::Feature(any::<String>());
    let _ = lib::Constraint::All(any::<Vec<lib::Constraint>>());
    let _ = lib::Constraint::Any(any::<Vec<lib::Constraint>>());
    let _ = lib::Constraint::Matching(any::<Vec<lib::Constraint>>());
    let _ = lib::Constraint::Counted(any::<Box<lib::Constraint>>(), any::<u32>());
}
fn constraint_parse(text: &'static str) -> Option<lib::Constraint> {
    lib::Constraint::parse(text)
}
fn constraint_allows(this: &'static lib::Constraint, features: &'static [String]) -> bool {
    lib::Constraint::allows(this, features)
}
fn constraint_matching(this: &'static lib::Constraint) -> &'static [lib::Constraint] {
    lib::Constraint::matching(this)
}
fn constraint_counted(this: &'static lib::Constraint) -> Vec<(&'static lib::Constraint, u32)> {
    lib::Constraint::counted(this)
}
fn constraint_traits(
    it: lib::Constraint,
) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug + std::hash::Hash {
    it
}
fn error_variants() {
    let _ = lib::Error::Missing { program: any::<&'static str>(), cause: any::<std::io::Error>() };
    let _ = lib::Error::TimedOut { program: any::<&'static str>(), limit: any::<std::time::Duration>() };
    let _ = lib::Error::Failed { program: any::<&'static str>(), said: any::<String>() };
    let _ = lib::Error::Unreadable { what: any::<&'static str>(), problem: any::<String>() };
}
fn error_says(this: &'static lib::Error, words: &'static str) -> bool {
    lib::Error::says(this, words)
}
fn error_traits(it: lib::Error) -> impl Send + Sync + std::error::Error + std::fmt::Debug + std::fmt::Display {
    it
}
fn gpurequest_fields(it: lib::GpuRequest) {
    let _: Option<lib::GpuType> = it.kind;
    let _: u32 = it.per_job;
    let _: u32 = it.per_node;
    let _: u32 = it.per_task;
    let _: u32 = it.cpus_per_gpu;
}
fn gpurequest_any(this: &'static lib::GpuRequest) -> bool {
    lib::GpuRequest::any(this)
}
fn gpurequest_traits(it: lib::GpuRequest) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn gputype_as_str(this: &'static lib::GpuType) -> &'static str {
    lib::GpuType::as_str(this)
}
fn gputype_traits(
    it: lib::GpuType,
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
+ std::str::FromStr<Err = lib::Error> {
    it
}
fn job_fields(it: lib::Job) {
    let _: lib::JobId = it.id;
    let _: lib::JobState = it.state;
    let _: u32 = it.priority;
    let _: Option<lib::ArrayTasks> = it.array;
    let _: Option<lib::JobId> = it.leader;
    let _: Vec<String> = it.nodes;
    let _: u64 = it.submitted;
    let _: Option<u64> = it.eligible;
    let _: Option<u64> = it.ends;
    let _: u32 = it.restarts;
    let _: Option<String> = it.dependency;
    let _: std::sync::Arc<str> = it.reason;
    let _: std::sync::Arc<lib::Request> = it.request;
}
fn job_format(end: &'static str) -> String {
    lib::Job::format(end)
}
fn job_parse_all(rows: &'static str, end: &'static str) -> lib::Result<Vec<lib::Job>> {
    lib::Job::parse_all(rows, end)
}
fn job_handle(this: &'static lib::Job) -> String {
    lib::Job::handle(this)
}
fn job_traits(it: lib::Job) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn jobid_fields(it: lib::JobId) {
    let _: u32 = it.0;
}
fn jobid_traits(
    it: lib::JobId,
) -> impl Clone
+ Copy
+ Default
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
+ std::hash::Hash {
    it
}
fn joblabel_fields(it: lib::JobLabel) {
    let _: String = it.id;
    let _: String = it.user;
    let _: String = it.name;
}
fn joblabel_traits(it: lib::JobLabel) -> impl Clone + PartialEq + Send + Sync + serde::Serialize + std::fmt::Debug {
    it
}
fn jobstate_variants() {
    let _ = lib::JobState::Pending;
    let _ = lib::JobState::Running;
    let _ = lib::JobState::Suspended;
    let _ = lib::JobState::Passing;
}
fn jobstate_traits(it: lib::JobState) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn licence_fields(it: lib::Licence) {
    let _: String = it.name;
    let _: u32 = it.free;
    let _: u32 = it.reserved;
}
fn licence_traits(
    it: lib::Licence,
) -> impl Clone + Eq + PartialEq + Send + Sync + serde::de::DeserializeOwned + std::fmt::Debug {
    it
}
fn memory_variants() {
    let _ = lib::Memory::PerNode(any::<u64>());
    let _ = lib::Memory::PerCpu(any::<u64>());
    let _ = lib::Memory::PerGpu(any::<u64>());
    let _ = lib::Memory::WholeNode;
}
fn memory_traits(it: lib::Memory) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn node_fields(it: lib::Node) {
    let _: lib::NodeName = it.name;
    let _: String = it.address;
    let _: lib::NodeState = it.state;
    let _: String = it.reason;
    let _: String = it.reason_by;
    let _: String = it.extra;
    let _: lib::Shape = it.shape;
    let _: Vec<String> = it.features;
    let _: lib::Resources = it.allocated;
    let _: u64 = it.last_busy;
    let _: u64 = it.slurmd_started;
}
fn node_faulted_by_slurm(this: &'static lib::Node) -> bool {
    lib::Node::faulted_by_slurm(this)
}
fn node_is_abandoned(this: &'static lib::Node) -> bool {
    lib::Node::is_abandoned(this)
}
fn node_parse_all(json: &'static str) -> lib::Result<Vec<lib::Node>> {
    lib::Node::parse_all(json)
}
fn node_traits(it: lib::Node) -> impl Clone + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn nodechange_variants() {
    let _ = lib::NodeChange::Drain { reason: any::<&'static str>() };
    let _ = lib::NodeChange::Down { reason: any::<&'static str>() };
    let _ = lib::NodeChange::Abandon { reason: any::<&'static str>() };
    let _ = lib::NodeChange::Resume;
    let _ = lib::NodeChange::Open { cpu_bind: any::<Option<&'static str>>() };
    let _ = lib::NodeChange::Future;
    let _ = lib::NodeChange::Delete;
}
fn nodechange_traits(
    it: lib::NodeChange<'static>,
) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn nodename_as_str(this: &'static lib::NodeName) -> &'static str {
    lib::NodeName::as_str(this)
}
fn nodename_traits(
    it: lib::NodeName,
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
+ std::str::FromStr<Err = lib::Error> {
    it
}
fn nodestate_fields(it: lib::NodeState) {
    let _: bool = it.down;
    let _: bool = it.drain;
    let _: bool = it.silent;
    let _: bool = it.summoned;
    let _: bool = it.invalid;
    let _: bool = it.future;
    let _: bool = it.reserved;
    let _: bool = it.completing;
}
fn nodestate_traits(
    it: lib::NodeState,
) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn partition_fields(it: lib::Partition) {
    let _: String = it.name;
    let _: bool = it.up;
    let _: Vec<String> = it.node_sets;
    let _: Option<u64> = it.max_minutes;
    let _: u32 = it.min_nodes;
    let _: Option<u32> = it.max_nodes;
}
fn partition_parse_all(lines: &'static str) -> lib::Result<Vec<lib::Partition>> {
    lib::Partition::parse_all(lines)
}
fn partition_traits(it: lib::Partition) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
async fn queuereader_read(
    this: &'static mut lib::QueueReader,
    slurm: &'static lib::Slurm,
) -> lib::Result<Vec<lib::Job>> {
    lib::QueueReader::read(this, slurm).await
}
fn queuereader_traits(it: lib::QueueReader) -> impl Default + Send + Sync {
    it
}
fn request_fields(it: lib::Request) {
    let _: Vec<String> = it.partitions;
    let _: u32 = it.min_nodes;
    let _: Option<u32> = it.max_nodes;
    let _: u32 = it.tasks;
    let _: u32 = it.cpus_per_task;
    let _: Option<u32> = it.tasks_per_node;
    let _: u32 = it.min_cpus_per_node;
    let _: bool = it.one_thread_per_core;
    let _: lib::Memory = it.memory;
    let _: lib::GpuRequest = it.gpus;
    let _: bool = it.exclusive;
    let _: Option<lib::Constraint> = it.constraint;
    let _: Vec<(String, u32)> = it.licences;
    let _: Option<String> = it.reservation;
    let _: Vec<String> = it.required_nodes;
    let _: Vec<String> = it.excluded_nodes;
    let _: Option<u64> = it.minutes;
}
fn request_traits(it: lib::Request) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn reservation_fields(it: lib::Reservation) {
    let _: String = it.name;
    let _: u64 = it.start;
    let _: u64 = it.end;
    let _: std::collections::BTreeSet<String> = it.nodes;
    let _: bool = it.by_core;
    let _: String = it.partition;
    let _: std::collections::BTreeSet<String> = it.flags;
}
fn reservation_has(this: &'static lib::Reservation, flag: &'static str) -> bool {
    lib::Reservation::has(this, flag)
}
fn reservation_is_blanket(this: &'static lib::Reservation) -> bool {
    lib::Reservation::is_blanket(this)
}
fn reservation_is_movable(this: &'static lib::Reservation) -> bool {
    lib::Reservation::is_movable(this)
}
fn reservation_meets(this: &'static lib::Reservation, other: &'static lib::Reservation) -> bool {
    lib::Reservation::meets(this, other)
}
fn reservation_parse_all(json: &'static str) -> lib::Result<Vec<lib::Reservation>> {
    lib::Reservation::parse_all(json)
}
fn reservation_traits(it: lib::Reservation) -> impl Clone + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
fn resources_fields(it: lib::Resources) {
    let _: u32 = it.cpus;
    let _: u64 = it.memory_mib;
    let _: u32 = it.gpus;
}
fn resources_covers(this: lib::Resources, need: lib::Resources) -> bool {
    lib::Resources::covers(this, need)
}
fn resources_less(this: lib::Resources, taken: lib::Resources) -> lib::Resources {
    lib::Resources::less(this, taken)
}
fn resources_traits(
    it: lib::Resources,
) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
type ResultAlias = lib::Result<()>;
fn shape_fields(it: lib::Shape) {
    let _: u32 = it.sockets;
    let _: u32 = it.cores_per_socket;
    let _: u32 = it.threads_per_core;
    let _: u64 = it.memory_mib;
    let _: Vec<(Option<lib::GpuType>, u32)> = it.gpus;
}
fn shape_cpus(this: &'static lib::Shape) -> u32 {
    lib::Shape::cpus(this)
}
fn shape_gpu_count(this: &'static lib::Shape, of: Option<&'static lib::GpuType>) -> u32 {
    lib::Shape::gpu_count(this, of)
}
fn shape_resources(this: &'static lib::Shape) -> lib::Resources {
    lib::Shape::resources(this)
}
fn shape_weight(this: &'static lib::Shape) -> u32 {
    lib::Shape::weight(this)
}
fn shape_summary(this: &'static lib::Shape) -> String {
    lib::Shape::summary(this)
}
fn shape_traits(
    it: lib::Shape,
) -> impl Clone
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
+ std::str::FromStr<Err = lib::Error> {
    it
}
fn slurm_local() -> lib::Slurm {
    lib::Slurm::local()
}
fn slurm_served_by(host: &'static str) -> lib::Slurm {
    lib::Slurm::served_by(host)
}
fn slurm_with_limit(this: &'static lib::Slurm, limit: std::time::Duration) -> lib::Slurm {
    lib::Slurm::with_limit(this, limit)
}
async fn slurm_change(
    this: &'static lib::Slurm,
    nodes: &'static [&'static lib::NodeName],
    change: lib::NodeChange<'static>,
) -> lib::Result<()> {
    lib::Slurm::change(this, nodes, change).await
}
async fn slurm_create_stand_in(this: &'static lib::Slurm, name: &'static lib::NodeName) -> lib::Result<()> {
    lib::Slurm::create_stand_in(this, name).await
}
async fn slurm_hasten(this: &'static lib::Slurm, jobs: &'static [String]) -> lib::Result<()> {
    lib::Slurm::hasten(this, jobs).await
}
async fn slurm_release(this: &'static lib::Slurm, jobs: &'static [String]) -> lib::Result<()> {
    lib::Slurm::release(this, jobs).await
}
async fn slurm_reconfigure(this: &'static lib::Slurm) -> lib::Result<()> {
    lib::Slurm::reconfigure(this).await
}
async fn slurm_ping(this: &'static lib::Slurm) -> lib::Result<()> {
    lib::Slurm::ping(this).await
}
async fn slurm_check_syntax(this: &'static lib::Slurm, file: &'static std::path::Path) -> lib::Result<()> {
    lib::Slurm::check_syntax(this, file).await
}
async fn slurm_public_labels(
    this: &'static lib::Slurm,
    jobs: &'static [lib::JobId],
) -> lib::Result<std::collections::HashMap<lib::JobId, lib::JobLabel>> {
    lib::Slurm::public_labels(this, jobs).await
}
async fn slurm_partitions(this: &'static lib::Slurm) -> lib::Result<Vec<lib::Partition>> {
    lib::Slurm::partitions(this).await
}
async fn slurm_licences(this: &'static lib::Slurm) -> lib::Result<Vec<lib::Licence>> {
    lib::Slurm::licences(this).await
}
async fn slurm_nodes(this: &'static lib::Slurm) -> lib::Result<Vec<lib::Node>> {
    lib::Slurm::nodes(this).await
}
async fn slurm_unexpected_node(
    this: &'static lib::Slurm,
    name: &'static lib::NodeName,
) -> lib::Result<Option<lib::Node>> {
    lib::Slurm::unexpected_node(this, name).await
}
async fn slurm_node(this: &'static lib::Slurm, name: &'static lib::NodeName) -> lib::Result<Option<lib::Node>> {
    lib::Slurm::node(this, name).await
}
async fn slurm_jobs(this: &'static lib::Slurm, selection: Option<&'static str>) -> lib::Result<Vec<lib::Job>> {
    lib::Slurm::jobs(this, selection).await
}
async fn slurm_jobs_on(
    this: &'static lib::Slurm,
    node: &'static lib::NodeName,
) -> lib::Result<std::collections::BTreeSet<lib::JobId>> {
    lib::Slurm::jobs_on(this, node).await
}
async fn slurm_nodes_given_to(
    this: &'static lib::Slurm,
    jobs: &'static [lib::JobId],
) -> lib::Result<std::collections::BTreeSet<lib::NodeName>> {
    lib::Slurm::nodes_given_to(this, jobs).await
}
async fn slurm_reservations(this: &'static lib::Slurm) -> lib::Result<Vec<lib::Reservation>> {
    lib::Slurm::reservations(this).await
}
async fn slurm_has_booking_on(this: &'static lib::Slurm, prefix: &'static str) -> lib::Result<bool> {
    lib::Slurm::has_booking_on(this, prefix).await
}
async fn slurm_reserve(
    this: &'static lib::Slurm,
    settings: &'static [(&'static str, &'static str)],
) -> lib::Result<String> {
    lib::Slurm::reserve(this, settings).await
}
async fn slurm_move_reservation(
    this: &'static lib::Slurm,
    name: &'static str,
    nodes: &'static [String],
) -> lib::Result<()> {
    lib::Slurm::move_reservation(this, name, nodes).await
}
async fn slurm_cancel_reservation(this: &'static lib::Slurm, name: &'static str) -> lib::Result<()> {
    lib::Slurm::cancel_reservation(this, name).await
}
async fn slurm_in_use(this: &'static lib::Slurm) -> lib::Result<lib::validate::InUse> {
    lib::Slurm::in_use(this).await
}
async fn slurm_controller_version(this: &'static lib::Slurm) -> lib::Result<lib::Version> {
    lib::Slurm::controller_version(this).await
}
fn slurm_traits(it: lib::Slurm) -> impl Clone + Send + Sync + std::fmt::Debug {
    it
}
const _: lib::Version = lib::Version::OLDEST;
async fn version_installed(daemon: &'static str) -> lib::Result<lib::Version> {
    lib::Version::installed(daemon).await
}
fn version_traits(
    it: lib::Version,
) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + std::fmt::Debug + std::fmt::Display {
    it
}
const _: u16 = lib::WORKER_PORT;
fn hostlist_expand(list: &'static str) -> lib::Result<Vec<String>> {
    lib::hostlist::expand(list)
}
fn validate_inuse_fields(it: lib::validate::InUse) {
    let _: std::collections::BTreeSet<String> = it.partitions;
    let _: usize = it.started_jobs;
}
fn validate_inuse_traits(it: lib::validate::InUse) -> impl Default + Send + Sync + std::fmt::Debug {
    it
}
fn validate_trial_variants() {
    let _ = lib::validate::Trial::Ran(any::<Vec<String>>());
    let _ = lib::validate::Trial::Failed(any::<Vec<String>>());
    let _ = lib::validate::Trial::Impossible(any::<String>());
}
fn validate_trial_traits(it: lib::validate::Trial) -> impl Eq + PartialEq + Send + Sync + std::fmt::Debug {
    it
}
async fn validate_try_controller(
    slurmctld: &'static std::path::Path,
    conf: &'static std::path::Path,
) -> lib::Result<lib::validate::Trial> {
    lib::validate::try_controller(slurmctld, conf).await
}
