//! One WebSocket to the controller, from its first report until it fails.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{SinkExt, StreamExt};
use oneburst_appliance::clock::next_tick;
use oneburst_appliance::guest::{self, system};
use oneburst_model::printable;
use oneburst_protocol::{Assignment, CONNECTION_TIMEOUT, HEARTBEAT, Report, Role, WorkerState};
use tokio::time::{Interval, MissedTickBehavior, timeout};
use tokio_tungstenite::tungstenite::{self, Message};

use super::Connection;
use super::bootstrap::Endpoint;
use super::dial::{self, Socket};
use super::succession::Succession;
use crate::clock::ControllerClock;
use crate::network;
use crate::obstacle::Obstacle;
use crate::shared::{Assigned, Progress, Route, Shared};

/// A copy of what this VM has been assigned, less the Munge key, for `doctor`.
const ASSIGNMENT_FILE: &str = "assignment.json";
/// How long the controller may be quiet before it is asked for a sign of life.
const PING_AFTER: Duration = Duration::from_secs(3);

pub fn saved_assignment() -> Option<Assigned> {
    system::load(system::in_run(ASSIGNMENT_FILE))
}

fn save_assignment(assigned: Option<&Assigned>) -> guest::Result<()> {
    let path = system::in_run(ASSIGNMENT_FILE);
    let Some(mut copy) = assigned.cloned() else { return system::remove(path) };
    copy.settings.munge_key.clear();
    system::save(path, &copy)
}

pub struct Session {
    socket: Socket,
    endpoint: Endpoint,
    route: Route,
    succession: Option<Succession>,
    /// How many assignments earlier sessions had. Each session counts its generations from 1.
    earlier_assignments: u64,
    last_report: Option<Report>,
    heartbeat: Interval,
    dialled_at: Instant,
    last_heard_at: Instant,
    /// When the latest ping that has been answered was sent. Whatever arrives after that answer is newer.
    answered_ping_at: Instant,
}

impl Session {
    /// Returns once the first assignment has arrived.
    pub async fn open(endpoint: &Endpoint, connection: &mut Connection<'_>) -> Result<Self, Obstacle> {
        let in_use = saved_assignment().map(|assigned| assigned.route.controller);
        let dialled_at = Instant::now();
        let (socket, route) = dial::open(endpoint, in_use).await?;
        let mut heartbeat = tokio::time::interval_at(next_tick(HEARTBEAT), HEARTBEAT);
        heartbeat.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut session = Self {
            socket,
            endpoint: endpoint.clone(),
            route,
            succession: Succession::load(),
            earlier_assignments: connection.assignments,
            last_report: None,
            heartbeat,
            dialled_at,
            last_heard_at: Instant::now(),
            answered_ping_at: dialled_at,
        };
        let first = session.next_assignment(connection.shared).await?;
        session.pass_on(first, connection)?;
        Ok(session)
    }

    /// Returns why the session has ended.
    pub async fn run(mut self, connection: &mut Connection<'_>) -> Obstacle {
        loop {
            let assignment = self.next_assignment(connection.shared).await;
            if let Err(ending) = assignment.and_then(|assignment| self.pass_on(assignment, connection)) {
                return ending;
            }
        }
    }

    /// Sends reports and heartbeats while it waits.
    async fn next_assignment(&mut self, shared: &Shared) -> Result<Assignment, Obstacle> {
        let mut status = shared.status.subscribe();
        self.report_if_changed(shared).await?;
        loop {
            tokio::select! {
                // An agent that has itself been held up must read what has come before it gives the controller up.
                biased;
                message = self.socket.next() => {
                    let message = message.unwrap_or(Err(tungstenite::Error::ConnectionClosed));
                    if let Some(assignment) = self.receive(message.map_err(|error| self.failure(error))?)? {
                        return Ok(assignment);
                    }
                }
                _ = status.changed() => self.report_if_changed(shared).await?,
                _ = self.heartbeat.tick() => self.send_heartbeat().await?,
            }
        }
    }

    fn receive(&mut self, message: Message) -> Result<Option<Assignment>, Obstacle> {
        self.last_heard_at = Instant::now();
        match message {
            Message::Text(json) => match serde_json::from_str(&json) {
                Ok(assignment) => Ok(Some(assignment)),
                // The parser's own words could quote a secret.
                Err(_) => Err(Obstacle::Refused(
                    "this agent cannot read its assignment; give the pool the controller's image".to_owned(),
                )),
            },
            Message::Pong(echo) => {
                let sent_after = echo[..].try_into().map_or(0, u64::from_be_bytes);
                self.answered_ping_at =
                    self.dialled_at + Duration::from_millis(sent_after).min(self.dialled_at.elapsed());
                Ok(None)
            }
            Message::Close(Some(frame)) if !frame.reason.is_empty() => Err(Obstacle::Refused(printable(&frame.reason))),
            _ => Ok(None),
        }
    }

    /// A ping holds the time at which it was sent, which the pong gives back.
    async fn send_heartbeat(&mut self) -> Result<(), Obstacle> {
        if self.last_heard_at.elapsed() > CONNECTION_TIMEOUT {
            return Err(self.timed_out());
        }
        // An unasked pong is WebSocket's heartbeat that needs no answer, which would wake this agent a second time.
        let needs_no_answer = self.last_heard_at.elapsed() < PING_AFTER && self.answered_ping_at.elapsed() < PING_AFTER;
        let sent_after = self.dialled_at.elapsed().as_millis() as u64;
        let payload = sent_after.to_be_bytes().to_vec().into();
        self.send(if needs_no_answer { Message::Pong(payload) } else { Message::Ping(payload) }).await
    }

    async fn report_if_changed(&mut self, shared: &Shared) -> Result<(), Obstacle> {
        let report = self.report(shared);
        if self.last_report.as_ref() != Some(&report) {
            self.send(Message::text(serde_json::to_string(&report).expect("its keys are addresses"))).await?;
            self.last_report = Some(report);
        }
        Ok(())
    }

    fn report(&self, shared: &Shared) -> Report {
        let status = shared.status.borrow();
        // The controller suspends a VM that stands by, so this one must not say so once it has been told to wake.
        let is_waking = status.state == WorkerState::StandingBy && shared.orders.borrow().role != Some(Role::Parked);
        Report {
            generation: status.applied_assignments.saturating_sub(self.earlier_assignments),
            state: if is_waking { WorkerState::Preparing } else { status.state },
            name: status.name.clone(),
            addresses: status.addresses.clone(),
            hardware: status.hardware.clone(),
            problem: status.problem(),
            is_healthy: !status.has_gpu_fault && !matches!(status.network, Progress::Failed(_)),
            jobs_with_steps: status.jobs.with_steps.clone(),
            jobs_without_script: status.jobs.without_script.clone(),
            runs_job_script: status.jobs.runs_script,
            is_in_use: status.jobs.is_vm_in_use,
            boot_id: status.boot_id,
            probes: status.probes.clone(),
        }
    }

    async fn send(&mut self, message: Message) -> Result<(), Obstacle> {
        match timeout(CONNECTION_TIMEOUT, self.socket.send(message)).await {
            Ok(sent) => sent.map_err(|error| self.failure(error)),
            Err(_) => Err(self.timed_out()),
        }
    }

    fn failure(&self, error: tungstenite::Error) -> Obstacle {
        dial::explain(&self.endpoint, self.route, error)
    }

    fn timed_out(&self) -> Obstacle {
        self.failure(std::io::Error::from(std::io::ErrorKind::TimedOut).into())
    }

    /// Gives each task its part of an assignment.
    fn pass_on(&mut self, assignment: Assignment, connection: &mut Connection<'_>) -> Result<(), Obstacle> {
        let succession = Succession::after(self.succession, assignment.controllers, self.route.controller)?;
        if succession != self.succession {
            succession.iter().for_each(Succession::save);
            self.succession = succession;
        }
        let redirect = succession.map(|succession| succession.redirect);
        let route = Route { controller: redirect.map_or(self.route.controller, |it| it.known), ..self.route };

        let Assignment { role, tag, cloud, name, settings, services, .. } = assignment;
        let shared = connection.shared;
        let earlier = shared.assigned();
        let settings = settings.or_else(|| Some(earlier.as_ref()?.settings.clone()));
        let services = services.or_else(|| Some(earlier.as_ref()?.services.clone()));
        let assigned = match (role, settings, services) {
            (Role::Compute | Role::Login, Some(settings), Some(services)) => {
                Some(Assigned { role, tag, cloud, name, route, settings, services })
            }
            _ => None,
        };
        let has_changed = assigned.as_ref() != earlier.as_deref();
        if (has_changed || assigned.is_none())
            && let Err(error) = save_assignment(assigned.as_ref())
        {
            tracing::warn!("{error}");
        }

        shared.controller_clock.set(Some(ControllerClock::new(assignment.time, self.answered_ping_at)));
        shared.update_orders(|orders| {
            orders.is_connected = true;
            orders.role = Some(role);
            orders.must_register = (orders.must_register || assignment.register) && role == Role::Compute;
            orders.is_registered = assignment.is_registered;
            orders.may_mount_home = assignment.may_mount_home;
            orders.probe = assignment.probe;
            if has_changed {
                orders.assigned = assigned.map(Arc::new);
            }
        });

        let is_whole = connection.assignments == self.earlier_assignments;
        connection.assignments = self.earlier_assignments + assignment.generation;
        let Assignment { firewall, hosts, members, files, .. } = assignment;
        let update =
            network::Update { number: connection.assignments, is_whole, firewall, redirect, hosts, members, files };
        connection.network_updates.send(update).ok();
        Ok(())
    }
}
