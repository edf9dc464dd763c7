//! Tells `status`, `why`, the dashboard and the log how the cluster stands.

use std::path::Path;

use oneburst_appliance::{LOG_DIR, clock};
use oneburst_model::Problem;
use oneburst_planner::{Plan, Queue};

use super::{Agent, greeting};
use crate::provider::{CloudReading, Provider};
use crate::store::privacy::Privacy;
use crate::store::report::{self, Reading};
use crate::store::{self, attachment, events};

impl<P: Provider> Agent<P> {
    pub(super) fn note_readings(&mut self, queue: &Result<Queue, String>, cloud: &CloudReading) {
        let now = clock::now();
        let slurm = match queue {
            Ok(queue) => Reading { read_at_ms: Some(now.wall_time_of(queue.read_at)), error: None },
            Err(error) => Reading { read_at_ms: self.report.slurm.read_at_ms, error: Some(error.clone()) },
        };
        let read_at_ms = cloud.listing.as_ref().map(|listing| now.wall_time_of(listing.read_at));
        replace_reading("Slurm", &mut self.report.slurm, slurm);
        replace_reading(P::SOURCE, &mut self.report.onegate, Reading { read_at_ms, error: cloud.error.clone() });
    }

    /// Slurm's `PrivateData`. A site's data stay private for as long as its setting is not known.
    pub(super) fn private_data(&self) -> String {
        match self.slurmctld.attached() {
            Some(site) => site.live().map_or("all", |live| live.get("PrivateData").unwrap_or_default()).to_owned(),
            None => self.setup.site().get("PrivateData").unwrap_or_default().to_owned(),
        }
    }

    /// Closes or opens the files that are written as things happen.
    pub(super) fn follow_private_data(&mut self) {
        let private = Privacy::from_setting(&self.private_data());
        self.report.private = private;
        let mut outcome = events::set_private(Path::new(store::DIR), private.events || private.hides_reasons());
        if self.slurmctld.attached().is_none() {
            outcome = outcome.and(private.guard_job_log(Path::new(LOG_DIR)));
        }
        let problem = |error| Problem::new(format!("cannot set who may read the logs of events and jobs: {error:#}"));
        self.problems.extend(outcome.err().map(problem));
    }

    pub(super) fn write_report(&mut self, mut plan: Plan, queue: Option<&Queue>) {
        match &plan.summary {
            Some(summary) => self.report.summary.clone_from(summary),
            None => self.report.summary.ready = false,
        }
        let publication = self.provider.publication();
        self.report.summary.ready &= publication.is_readable;

        let data_warning = self.attend_to_data();
        let mut problems = std::mem::take(&mut self.problems);
        if let Some(site) = self.slurmctld.attached() {
            self.report.summary.ready &= site.is_ready();
            self.report.partitions = self.queue.partitions_with_vms().cloned();
            site.live()
                .and_then(|live| live.get("ClusterName"))
                .inspect(|name| self.report.cluster = (*name).to_owned());
            // With a summary, the plan has named the hold.
            problems.extend(site.hold().filter(|_| plan.summary.is_none()).map(Problem::new));
            let leaving =
                "oneburst is being detached: `oneburst detach` finishes that, and `oneburst attach` takes it back";
            problems.extend(attachment::is_detaching().then(|| Problem::new(leaving)));
        }
        let own = [self.journal.take_error(), publication.refusal, self.dashboard.trouble()];
        problems.extend(own.into_iter().flatten().map(Problem::new));
        problems.extend(self.state_files.reports(true).map(Problem::new));
        problems.extend(self.meter.problems().chain(self.report.spending.problem().map(Problem::new)));
        problems.append(&mut plan.problems);
        let is_new = |problem: &&Problem| self.earlier_problems.iter().all(|old| old.subject != problem.subject);
        problems.iter().filter(is_new).for_each(|problem| tracing::warn!("{}", problem.text));
        self.report.problems = problems.iter().map(|problem| problem.text.clone()).collect();
        self.earlier_problems = problems;
        self.report.warnings = self.setup.ignored.iter().cloned().chain(self.state_files.reports(false)).collect();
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
        if self.slurmctld.attached().is_none()
            && plan.summary.is_some()
            && let Err(error) = greeting::write(&self.setup.config, &self.report.summary.pools, &self.private_data())
        {
            tracing::warn!("{error}");
        }
        self.dashboard.show(&self.setup, &self.report, plan);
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
