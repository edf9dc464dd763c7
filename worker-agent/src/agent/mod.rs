//! `oneburst-worker run`: the agent, which does what the controller assigns and reports how that went.
//!
//! [`State`] is the VM's life. Beside it run a few tasks, on the same thread, so that a step which takes minutes holds
//! up neither the heartbeat nor another VM's join. At rest none of them starts a process or asks Slurm or OneGate.

mod preparing;
mod running;
mod state;

use std::convert::Infallible;
use std::time::Duration;

use oneburst_appliance::backoff::Backoff;
use oneburst_appliance::clock::next_tick;
use oneburst_appliance::{ContextSource, process, software};
use oneburst_model::host_name;
use oneburst_model::job_hooks::SCRATCH_VARIABLE;
use oneburst_model::persistent_state::HOST_KEY_VARIABLE;
use oneburst_protocol::Role;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use self::running::Node;
use self::state::State;
use crate::connection::Connection;
use crate::connection::bootstrap::Bootstrap;
use crate::jobs::{self, LocalJobs};
use crate::membership::{self, Membership};
use crate::obstacle::{ErrorLog, Obstacle};
use crate::shared::Shared;
use crate::{attributes, gpu_drain, key, login, network, reset, role, ssh_access, users_and_mounts, witness};

/// How soon a daemon that has ended is noticed.
const TICK: Duration = Duration::from_secs(1);
const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(3);

pub async fn run(source: &ContextSource) -> anyhow::Result<()> {
    let _lock = process::become_the_agent()?;
    let context = source.context()?;
    anyhow::ensure!(!role::has_opted_out(&context), "the context has ONEBURST_ROLE=none, so this VM is no worker");
    // An agent that is started after a `leave` is meant to join.
    membership::forget_leaving()?;
    if let Some(seed) = context.get(HOST_KEY_VARIABLE) {
        login::install_host_key(seed).await?;
    }
    oneburst_appliance::guest::node_logins::allow()?;
    let bootstrap = Bootstrap::of_this_vm(source)?;
    // A package upgrade waits for this notice, and must not wait for a controller that is down.
    process::report_alive("starting");

    let state = match Membership::load() {
        Some(member) => {
            // The package may have been upgraded, and the program be at another path.
            ssh_access::restrict()?;
            State::Running(Node::already_started(member))
        }
        None => State::Unassigned,
    };
    let shared = Shared { scratch_disk: context.get(SCRATCH_VARIABLE).map(str::to_owned), ..Shared::default() };
    shared.update_status(|status| {
        status.name = context.get("SET_HOSTNAME").and_then(host_name).and_then(|name| name.parse().ok());
        status.addresses = network::own_addresses();
        status.boot_id = login::boot_id();
        status.jobs = LocalJobs::scan();
        state.describe(status);
    });
    let (network_updates, network_receiver) = mpsc::unbounded_channel();
    let never = tokio::select! {
        // The state's step comes first, so that munged is already starting while the others do their part of a join.
        biased;
        never = live(state, &shared) => never,
        never = network::follow(network_receiver, &shared) => never,
        never = users_and_mounts::follow(&shared) => never,
        never = Connection::new(&bootstrap, &shared, network_updates).keep_open() => never,
        never = attributes::keep_published(&bootstrap, &shared) => never,
        never = jobs::keep_reported(&shared) => never,
        never = gpu_drain::drain_on_fault(&shared) => never,
        never = witness::probe_when_asked(&shared) => never,
        never = reset::reset_when_fenced(&shared) => never,
    };
    match never {}
}

/// Takes the state's next step whenever there is news, and at least once a tick.
async fn live(mut state: State, shared: &Shared) -> Infallible {
    let new_backoff = || Backoff::new(FIRST_RETRY, LONGEST_RETRY);
    let mut backoff = new_backoff();
    let mut log = ErrorLog::default();
    let mut orders = shared.orders.subscribe();
    let mut status = shared.status.subscribe();
    loop {
        orders.mark_unchanged();
        let before = status.borrow().clone();
        let outcome = step(&mut state, shared).await;
        let obstacle = outcome.as_ref().err().and_then(|obstacle| log.obstacle(obstacle));
        let next_step = match outcome {
            Ok(next) => {
                backoff = new_backoff();
                log.clear();
                let next_step = if next.is_some() { Instant::now() } else { next_tick(TICK) };
                state = next.unwrap_or(state);
                next_step
            }
            Err(_) => Instant::now() + backoff.next_pause(),
        };
        shared.update_status(|status| {
            status.obstacle = obstacle;
            state.describe(status);
        });
        process::report_alive(log.last().unwrap_or(&state.to_string()));
        tokio::select! {
            () = sleep_until(next_step) => {}
            _ = orders.changed() => {}
            _ = status.wait_for(|now| now.users_and_mounts != before.users_and_mounts || now.network != before.network) => {}
        }
    }
}

/// Does the work of the present state, and returns the next one if it is time for that. Each step is safe to repeat.
async fn step(state: &mut State, shared: &Shared) -> Result<Option<State>, Obstacle> {
    let role = shared.orders.borrow().role;
    match (state, shared.assigned()) {
        (State::Leaving, _) => Ok(None),
        _ if membership::is_leaving() => Ok(Some(State::Leaving)),
        (State::StandingBy, None) => Ok(None),
        (_, None) if role == Some(Role::Parked) => stand_by().await.map(Some),
        (State::StandingBy, Some(_)) => {
            shared.controller_clock.get().map(|clock| clock.set_local_clock()).transpose()?;
            Ok(Some(State::Unassigned))
        }
        (State::Unassigned, Some(assigned)) => {
            shared.update_status(|status| status.name = Some(assigned.name.clone()));
            Ok(Some(State::Preparing { hardware: None }))
        }
        (State::Preparing { hardware }, Some(assigned)) => match assigned.role {
            Role::Login => preparing::prepare_login_node(&assigned, shared).await,
            _ => preparing::prepare_compute_node(&assigned, hardware, shared).await,
        },
        (State::Running(node), assigned) => node.supervise(assigned, shared).await.map(|()| None),
        (State::ServingLogins, Some(assigned)) => Ok(key::install(&assigned).await.map(|_| None)?),
        (State::Unassigned | State::Preparing { .. } | State::ServingLogins, None) => Ok(None),
    }
}

/// Gives up all that this VM has of the cluster. It may be suspended at any time from now on, and for months.
async fn stand_by() -> Result<State, Obstacle> {
    tracing::info!("this VM is being parked, and stays out of the cluster until it is woken");
    if let Some(member) = Membership::load() {
        member.slurmd().stop().await?;
    }
    Membership::forget()?;
    // If it is powered off, it loses whatever the script has mounted, loaded or started.
    software::repeat_setup_after_a_boot()?;
    // Suspending a VM writes its memory to the host's disk.
    key::forget().await?;
    Ok(State::StandingBy)
}
