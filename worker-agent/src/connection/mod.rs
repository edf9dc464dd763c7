//! This VM's one connection to the controller: assignments come down it, and reports and a heartbeat go up.
//!
//! Losing it changes nothing on the VM. The agent calls again until the controller is back, and meanwhile looks now and
//! then whether it has moved.

pub mod bootstrap;
pub mod dial;
mod quarantine;
mod session;
mod succession;
mod usage_relay;

use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::backoff::{Backoff, jittered};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use self::bootstrap::{Bootstrap, Endpoint};
use self::session::Session;
pub use self::session::saved_assignment;
use crate::network;
use crate::obstacle::{ErrorLog, Obstacle};
use crate::shared::Shared;

const FIRST_REDIAL: Duration = Duration::from_millis(75);
/// Short, since a worker that joins waits for this one to have its name.
const LONGEST_REDIAL: Duration = Duration::from_millis(1500);
const FIRST_LOOK_UP_RETRY: Duration = Duration::from_millis(250);
/// A controller's agent that restarts is back sooner than this, and is no problem to report.
const OUTAGE_GRACE: Duration = Duration::from_secs(3);

pub struct Connection<'a> {
    bootstrap: &'a Bootstrap,
    shared: &'a Shared,
    network_updates: mpsc::UnboundedSender<network::Update>,
    /// How many assignments have arrived, over all sessions.
    assignments: u64,
    log: ErrorLog,
}

impl<'a> Connection<'a> {
    pub fn new(
        bootstrap: &'a Bootstrap,
        shared: &'a Shared,
        network_updates: mpsc::UnboundedSender<network::Update>,
    ) -> Self {
        Self { bootstrap, shared, network_updates, assignments: 0, log: ErrorLog::default() }
    }

    pub async fn keep_open(self) -> Infallible {
        let relay = usage_relay::serve(self.bootstrap, self.shared);
        let quarantine = quarantine::shut_out_a_silent_primary(self.shared);
        tokio::select! {
            biased;
            never = self.run_sessions() => never,
            never = relay => never,
            never = quarantine => never,
        }
    }

    async fn run_sessions(mut self) -> Infallible {
        let mut endpoint = match self.bootstrap.remembered() {
            Some(endpoint) => endpoint,
            None => self.find_the_controller().await,
        };
        loop {
            let bootstrap = self.bootstrap;
            let session = tokio::select! {
                session = self.dial_until_assigned(&endpoint) => session,
                moved = wait_for_a_move(bootstrap, &endpoint) => {
                    endpoint = moved;
                    continue;
                }
            };
            let ending = session.run(&mut self).await;
            tracing::info!("the connection has ended, and this VM carries on as it is: {ending}");
            self.shared.update_orders(|orders| {
                orders.is_connected = false;
                orders.must_register = false;
                orders.probe.clear();
            });
            // Or a session that fails at once would be opened again without a pause.
            sleep(jittered(FIRST_REDIAL)).await;
        }
    }

    async fn find_the_controller(&mut self) -> Endpoint {
        let mut backoff = Backoff::new(FIRST_LOOK_UP_RETRY, Duration::from_secs(60));
        loop {
            match self.bootstrap.look_up().await {
                Ok(endpoint) => return endpoint,
                Err(obstacle) => self.report(&obstacle),
            }
            sleep(backoff.next_pause().min(jittered(self.bootstrap.interval()))).await;
        }
    }

    async fn dial_until_assigned(&mut self, endpoint: &Endpoint) -> Session {
        let began = Instant::now();
        let mut backoff = Backoff::new(FIRST_REDIAL, LONGEST_REDIAL);
        loop {
            match Session::open(endpoint, self).await {
                Ok(session) => {
                    self.log.clear();
                    self.shared.update_status(|status| status.connection_error = None);
                    return session;
                }
                Err(Obstacle::Unreachable { .. }) if began.elapsed() < OUTAGE_GRACE => {}
                Err(obstacle) => self.report(&obstacle),
            }
            backoff.wait().await;
        }
    }

    fn report(&mut self, obstacle: &Obstacle) {
        let problem = self.log.obstacle(obstacle);
        self.shared.update_status(|status| status.connection_error = problem);
    }
}

/// Returns once the controller has another address or authority than the `known` ones.
async fn wait_for_a_move(bootstrap: &Bootstrap, known: &Endpoint) -> Endpoint {
    loop {
        sleep(jittered(bootstrap.interval())).await;
        match bootstrap.look_up().await {
            Ok(endpoint) if endpoint != *known => return endpoint,
            Ok(_) => {}
            Err(obstacle) => tracing::debug!("{obstacle}"),
        }
    }
}
