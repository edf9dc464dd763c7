//! Carries out a plan. It makes no choices and repeats no step: the next plan hears what failed, and asks again.
//!
//! The handles that change Slurm and the cloud are private to this module, so no other part of the agent can.

mod journal;
mod saving;
mod steps;
mod supervisor;

use std::path::Path;
use std::rc::Rc;

use oneburst_appliance::clock;
use oneburst_model::{Moment, Now, Problem};
use oneburst_planner::{Action, Plan, StepResult, plan_roll_call};

use super::Agent;
use crate::config::Setup;
use crate::mode::Mode;
use crate::provider::{Executor, Provider};
use crate::serve::dashboard::Dashboard;
use crate::store::{self, state};
use journal::Journal;
use saving::SavePrompt;
use supervisor::{Started, Supervisor, Wanted};

pub struct Applier<P> {
    pub slurmctld: Supervisor,
    executor: Rc<Executor<P>>,
    journal: Journal,
    save_prompt: SavePrompt,
    /// What came of steps that the next plan has yet to hear of.
    results: Vec<StepResult>,
}

impl<P: Provider> Applier<P> {
    pub fn new(mode: Mode, setup: &Setup, provider: &Rc<P>) -> anyhow::Result<Self> {
        Ok(Self {
            slurmctld: Supervisor::new(mode, setup)?,
            executor: Executor::new(Rc::clone(provider)),
            journal: Journal::new(store::DIR),
            save_prompt: SavePrompt::default(),
            results: Vec::new(),
        })
    }

    /// The steps that go on in the background.
    pub fn under_way(&self) -> Vec<Action> {
        self.executor.under_way().into_iter().chain(self.slurmctld.under_way().cloned()).collect()
    }

    /// What has come of steps since the last call.
    pub fn take_results(&mut self, dashboard: &Dashboard) -> Vec<StepResult> {
        let background = [self.executor.take_results(), self.slurmctld.take_results()].concat();
        self.record_results(background, dashboard);
        std::mem::take(&mut self.results)
    }

    /// Takes a whole plan's word on earlier steps. It comes before that plan is applied.
    pub fn review(&mut self, plan: &Plan, now: Moment) {
        self.executor.review(&plan.withdrawn);
        // A plan leaves out the reconfigures that are under way, and asks again at once for one that has failed.
        let wanted = plan.steps.iter().map(|step| &step.action).chain(self.slurmctld.under_way());
        self.journal.keep_only(&wanted.collect(), now);
    }

    /// Why events could not be written since the last call.
    pub fn take_journal_error(&mut self) -> Option<String> {
        self.journal.take_error()
    }

    fn record_results(&mut self, results: Vec<StepResult>, dashboard: &Dashboard) {
        self.journal.record_results(&results);
        results.iter().for_each(|result| dashboard.count_outcome(result));
        self.results.extend(results);
    }
}

impl<P: Provider> Agent<P> {
    /// Takes over the plan's memory and carries out its steps. Says whether any step is new since the last plan.
    pub(super) async fn apply(&mut self, plan: &mut Plan, now: Now) -> bool {
        if !self.holds_the_lease() {
            return false;
        }
        // The memory is stored first, since it holds what must be known if the agent dies during the steps.
        self.memory = std::mem::take(&mut plan.memory);
        self.problems.extend(state::save(Path::new(store::DIR), &self.memory, now).err().map(Problem::from_error));
        let new_steps = self.applier.journal.record_steps(&plan.steps, now);
        new_steps.iter().for_each(|step| self.dashboard.count_decision(step));
        if new_steps.iter().any(|step| matches!(step.action, Action::Grow { .. })) {
            self.pace.note_request_for_vms();
        }

        let outcomes = self.carry_out(&plan.steps, now.steady).await;
        let ended_at = clock::steady();
        let results = outcomes.into_iter().map(|(action, outcome)| StepResult {
            action: action.clone(),
            outcome,
            planned_at: now.steady,
            ended_at,
        });
        self.applier.record_results(results.collect(), &self.dashboard);
        !new_steps.is_empty()
    }

    /// Has slurmctld run with the wanted setup, and with the pools and shapes that plans have chosen.
    pub(super) async fn keep_slurmctld(&mut self) {
        let service_settings = self.services.slurm_settings();
        let commit = self.follow_upgrade_commit();
        let setup = Rc::clone(self.configuration.wanted());
        let wanted = Wanted {
            context: self.context.current(),
            setup: &setup,
            is_accepted: self.configuration.has_accepted(),
            service_settings: service_settings.as_deref(),
            may_run: commit.is_ok() && !self.is_upgrade_uncommitted() && !self.upgrade_check.is_trying(),
        };
        let started = self.applier.slurmctld.start(wanted).await;
        if started == Started::Recovered {
            self.begin_roll_call().await;
        }
        match started {
            Started::Running | Started::Recovered => self.applier.slurmctld.configure(&setup).await,
            Started::FilesOnly => self.step_upgrade_check(),
            Started::NotYet => {}
        }
        if let Some(identity) = &self.slurmctld().identity {
            self.services.set_addresses(&identity.addresses);
        }
        self.problems.extend(commit.err().map(|error| Problem::from_error(format!("{error:#}"))));
        self.problems.extend(self.applier.slurmctld.problems());
    }

    /// slurmctld starts jobs within moments of its own start, so this does not wait for a whole reading. If it fails,
    /// the next plan takes the roll call up.
    async fn begin_roll_call(&mut self) {
        let Ok(nodes) = self.slurmctld().slurm.nodes().await else { return };
        let now = clock::now();
        let mut plan = plan_roll_call(&nodes, self.slurmctld().status, &self.memory, now);
        self.apply(&mut plan, now).await;
    }
}
