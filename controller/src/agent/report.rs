//! Tells `status`, `why`, the dashboard and the log how the cluster stands.

use std::path::Path;

use oneburst_appliance::{LOG_DIR, clock};
use oneburst_model::Problem;
use oneburst_planner::{Plan, Queue};

use super::observe::Observation;
use super::{Agent, boot_notice, greeting};
use crate::provider::Provider;
use crate::store::privacy::Privacy;
use crate::store::report::{self, Reading};
use crate::store::{self, damage, events};

impl<P: Provider> Agent<P> {
    /// Notes when Slurm and the cloud were last read, and why either cannot be.
    pub(super) fn note_readings(&mut self, observation: &Observation) {
        let now = clock::now();
        let slurm = match observation.queue() {
            Ok(queue) => Reading { read_at_ms: Some(now.wall_time_of(queue.read_at)), error: None },
            Err(error) => Reading { read_at_ms: self.report.slurm.read_at_ms, error: Some(error.to_owned()) },
        };
        let read_at_ms = observation.snapshot.cloud.as_ref().map(|listing| now.wall_time_of(listing.read_at));
        replace_reading("Slurm", &mut self.report.slurm, slurm);
        replace_reading(
            P::SOURCE,
            &mut self.report.onegate,
            Reading { read_at_ms, error: observation.cloud_error.clone() },
        );
    }

    /// Makes the logs of events and jobs private or public, as Slurm's `PrivateData` calls for.
    pub(super) fn follow_private_data(&mut self) {
        let private = Privacy::from_setting(&self.slurmctld().private_data);
        self.report.private = private;
        let mut outcome = events::set_private(Path::new(store::DIR), private.events || private.hides_reasons());
        if self.mode.owns_host() {
            outcome = outcome.and(private.guard_job_log(Path::new(LOG_DIR)));
        }
        let problem = |error| Problem::new(format!("cannot set who may read the logs of events and jobs: {error:#}"));
        self.problems.extend(outcome.err().map(problem));
    }

    /// Ends a turn: publishes its summary, problems and warnings.
    pub(super) fn write_report(&mut self, mut plan: Plan, queue: Option<&Queue>) {
        match &plan.summary {
            Some(summary) => self.report.summary.clone_from(summary),
            None => self.report.summary.ready = false,
        }
        let slurmctld = self.applier.slurmctld.state();
        self.report.summary.ready &=
            self.provider.publication().is_readable && self.workers.is_listening() && slurmctld.is_ready;
        self.report.cluster.clone_from(&slurmctld.cluster_name);
        self.report.partitions = self.queue.partitions_with_vms().cloned();

        let data_warning = self.keep_data_copies();
        let former_controllers = self.report_standby();
        let damage = damage::find();
        self.report_problems(&mut plan, damage.problems);
        let setup = self.configuration.accepted();
        self.report.warnings = [setup.ignored.clone(), damage.warnings, former_controllers].concat();
        self.report.warnings.extend(self.report.spending.warning());
        self.report.warnings.extend(data_warning);
        self.report.warnings.extend(oneburst_appliance::daemon::crashes::recent());
        self.report.warnings.extend(self.firewall_warning());

        self.report.written_at_ms = clock::wall();
        let jobs = queue.map_or(&[][..], |queue| &queue.jobs);
        let save_explanations = |()| report::save_explanations(&plan.explanations, jobs, self.report.private);
        if let Err(error) = self.report.save().and_then(save_explanations) {
            tracing::warn!("{error:#}");
        }
        let private_data = &self.slurmctld().private_data;
        if self.mode.owns_host()
            && let Some(summary) = &plan.summary
            && let Err(error) = greeting::write(&setup.config, &summary.pools, private_data).and(boot_notice::write(
                &setup.config,
                &summary.pools,
                self.is_closed(),
                private_data,
            ))
        {
            tracing::warn!("{error}");
        }
        self.workers.share_files();
        self.dashboard.show(setup, &self.report, plan);
    }

    /// Puts this turn's problems in the report, and logs those that are new.
    fn report_problems(&mut self, plan: &mut Plan, damaged_files: Vec<String>) {
        let mut problems = std::mem::take(&mut self.problems);
        // A plan that has a summary names the hold itself.
        if plan.summary.is_none() {
            problems.extend(self.slurmctld().hold.clone().map(Problem::new));
        }
        let errors = [self.applier.take_journal_error(), self.provider.publication().refusal, self.dashboard.trouble()];
        problems.extend(errors.into_iter().flatten().chain(damaged_files).map(Problem::new));
        problems.extend(self.meter.problems().chain(self.report.spending.problem().map(Problem::new)));
        problems.append(&mut plan.problems);

        let is_new = |problem: &&Problem| self.earlier_problems.iter().all(|old| old.subject != problem.subject);
        problems.iter().filter(is_new).for_each(|problem| tracing::warn!("{}", problem.text));
        self.report.problems = problems.iter().map(|problem| problem.text.clone()).collect();
        self.earlier_problems = problems;
    }
}

/// Logs when a source stops or starts answering.
fn replace_reading(source: &str, reading: &mut Reading, new: Reading) {
    match (&reading.error, &new.error) {
        (None, Some(error)) if new.read_at_ms.is_some() => tracing::warn!("the view of {source} is stale: {error}"),
        (old, Some(error)) if new.read_at_ms.is_none() && *old != new.error => tracing::info!("waiting: {error}"),
        (Some(_), None) => tracing::info!("{source} answers"),
        _ => {}
    }
    *reading = new;
}
