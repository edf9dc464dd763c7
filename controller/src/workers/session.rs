//! One VM's connection: puts its reports in the table, and sends it what has changed in its assignment.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ws::{CloseFrame, Message, WebSocket, close_code};
use oneburst_appliance::clock;
use oneburst_appliance::guest::record::UsersAndMounts;
use oneburst_model::{VmId, printable};
use oneburst_protocol::{Assignment, CONNECTION_TIMEOUT, Changes, MAX_ADDRESSES, Report, Role};
use tokio::time::{Instant, sleep_until, timeout};

use super::login_files::LoginFiles;
use super::table::{Connection, Desired, Revision};
use super::{Cluster, Shared};

/// A VM counts as silent after three missed heartbeats. One that is killed may never close its connection.
const SILENCE_TIMEOUT: Duration = Duration::from_millis(1500);
/// WebSocket's limit on the reason in a close frame.
const MAX_REASON_BYTES: usize = 123;

/// Why a session ends.
pub(super) enum End {
    /// The connection is broken, so nothing more can be said on it.
    Lost,
    /// The controller closes it, and gives the VM this reason.
    Refused(String),
}

pub(super) async fn run(shared: Arc<Shared>, vm: VmId, address: Ipv4Addr, mut socket: WebSocket) {
    let connection = Connection::new(vm, address);
    shared.change(|table, _| table.accept(&connection));
    let mut session = Session { shared: &shared, connection: &connection, sent: Sent::default() };
    let Err(end) = session.exchange(&mut socket).await;
    shared.change(|table, now| table.disconnect(&connection, now));
    if let End::Refused(mut reason) = end {
        tracing::debug!("closing the connection of VM {vm}: {reason}");
        while reason.len() > MAX_REASON_BYTES {
            reason.pop();
        }
        let frame = CloseFrame { code: close_code::POLICY, reason: reason.into() };
        timeout(SILENCE_TIMEOUT, socket.send(Message::Close(Some(frame)))).await.ok();
    }
}

struct Session<'a> {
    shared: &'a Shared,
    connection: &'a Connection,
    sent: Sent,
}

/// What the VM has been sent on this connection.
#[derive(Default)]
struct Sent {
    generation: u64,
    role: Option<Role>,
    is_registered: bool,
    may_mount_home: bool,
    probe: BTreeSet<Ipv4Addr>,
    cluster: Option<Arc<Cluster>>,
    services: Option<Arc<UsersAndMounts>>,
    revision: Arc<Revision>,
    files: Arc<LoginFiles>,
}

impl Session<'_> {
    async fn exchange(&mut self, socket: &mut WebSocket) -> Result<Infallible, End> {
        let mut heard_at = Instant::now();
        let mut is_silent = false;
        loop {
            let deadline = heard_at + if is_silent { CONNECTION_TIMEOUT } else { SILENCE_TIMEOUT };
            tokio::select! {
                // Frames come before the deadline, so that a pause of this thread makes no VM silent.
                biased;
                () = self.connection.woken() => self.send_changes(socket).await?,
                frame = socket.recv() => {
                    heard_at = Instant::now();
                    if std::mem::take(&mut is_silent) {
                        self.shared.change(|table, _| table.note_heartbeat(self.connection));
                    }
                    match frame {
                        Some(Ok(Message::Text(json))) => self.take_report(&json).await?,
                        Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                        _ => return Err(End::Lost),
                    }
                }
                () = sleep_until(deadline) => {
                    self.shared.change(|table, now| table.note_silence(self.connection, now));
                    // A parked VM has been suspended. It must not find an old assignment waiting when it wakes.
                    if is_silent || self.sent.role == Some(Role::Parked) {
                        return Err(End::Lost);
                    }
                    is_silent = true;
                }
            }
        }
    }

    async fn take_report(&mut self, json: &str) -> Result<(), End> {
        let unreadable = |error| End::Refused(printable(&format!("the controller cannot read the report: {error}")));
        let mut report: Report = serde_json::from_str(json).map_err(unreadable)?;
        if report.addresses.len() > MAX_ADDRESSES {
            return Err(End::Refused(format!("a VM may report {MAX_ADDRESSES} addresses at most")));
        }
        report.addresses.insert(self.connection.address.into());
        if self.sent.generation == 0 {
            // The VM turns to the directory and to NFS as soon as it has its assignment. A failure here comes again
            // with the next revision, which reports it.
            self.shared.firewall.lock().await.add_members(&report.addresses).ok();
        }
        self.shared.change(|table, now| table.take_report(self.connection, report, now));
        Ok(())
    }

    async fn send_changes(&mut self, socket: &mut WebSocket) -> Result<(), End> {
        let generation = self.sent.generation + 1;
        let desired = self.shared.change(|table, now| table.assign(self.connection, generation, now));
        let Some(assignment) = desired.map_err(End::Refused)?.and_then(|desired| self.difference_to(desired)) else {
            return Ok(());
        };
        let json = serde_json::to_string(&assignment).map_err(|error| End::Refused(error.to_string()))?;
        match timeout(CONNECTION_TIMEOUT, socket.send(Message::text(json))).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(End::Lost),
        }
    }

    /// The next assignment, which is then taken as sent. `None` if the VM has all of it already.
    fn difference_to(&mut self, desired: Desired) -> Option<Assignment> {
        let Desired { mut assignment, cluster, services, revision } = desired;
        let Assignment { role, is_registered, may_mount_home, .. } = assignment;
        let sent = &self.sent;
        let is_active = matches!(role, Role::Compute | Role::Login);
        let files = if role == Role::Login { self.shared.login_files() } else { Arc::clone(&sent.files) };
        assignment.time = clock::wall();
        assignment.hosts = changes(&sent.revision.hosts, &revision.hosts);
        assignment.members = changes(&sent.revision.members, &revision.members);
        assignment.files = changes(&sent.files, &files);
        if is_active && !is_same(&sent.cluster, &cluster) {
            assignment.settings = Some(cluster.settings_of(&assignment.tag.pool));
        }
        if is_active && !is_same(&sent.services, &services) {
            assignment.services = Some(UsersAndMounts::clone(&services));
        }
        let has_news = assignment.register
            || !is_active
            || sent.role != Some(role)
            || sent.is_registered != is_registered
            || sent.may_mount_home != may_mount_home
            || sent.probe != assignment.probe
            || sent.revision.number != revision.number
            || assignment.settings.is_some()
            || assignment.services.is_some()
            || !assignment.files.is_empty();
        if !has_news {
            return None;
        }
        self.sent = Sent {
            generation: assignment.generation,
            role: Some(role),
            is_registered,
            may_mount_home,
            probe: assignment.probe.clone(),
            cluster: is_active.then_some(cluster),
            services: is_active.then_some(services),
            revision,
            files,
        };
        Some(assignment)
    }
}

/// The table makes a new `Arc` only for a value that differs, so the pointers tell.
fn is_same<T>(sent: &Option<Arc<T>>, current: &Arc<T>) -> bool {
    sent.as_ref().is_some_and(|sent| Arc::ptr_eq(sent, current))
}

fn changes<K: Clone + Ord, V: Clone + PartialEq>(old: &BTreeMap<K, V>, new: &BTreeMap<K, V>) -> Changes<K, V> {
    if std::ptr::eq(old, new) { Changes::default() } else { Changes::between(old, new) }
}
