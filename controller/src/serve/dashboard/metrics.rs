//! The cluster in figures for Prometheus. No label names a job, a node or a reservation.

use std::sync::atomic::AtomicU64;

use oneburst_model::Time;
use oneburst_planner::PoolSummary;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::data::DashboardData;
use crate::health::Status;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

struct Metrics(Registry);

impl Metrics {
    fn gauge(&mut self, name: &str, help: &str, value: f64) {
        let gauge = Gauge::<f64, AtomicU64>::default();
        gauge.set(value);
        self.0.register(name, help, gauge);
    }

    fn gauges(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).set(value);
        }
        self.0.register(name, help, family);
    }

    fn counters(&mut self, name: &str, help: &str, values: impl IntoIterator<Item = (Labels, f64)>) {
        let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
        for (labels, value) in values {
            family.get_or_create(&labels).inc_by(value);
        }
        self.0.register(name, help, family);
    }
}

pub fn render(data: &DashboardData, now: Time) -> Result<String, std::fmt::Error> {
    let status = Status::of(data.report.clone(), now);
    let report = &data.report;
    let summary = &data.report.summary;
    let mut metrics = Metrics(Registry::with_prefix("oneburst"));
    let label = |name, value: &str| vec![(name, value.to_owned())];
    metrics.gauge("healthy", "1 if the cluster is ready, current and has no problem", status.healthy.into());
    metrics.gauge("problems", "Problems that `oneburst status` names", report.problems.len() as f64);
    let views = [
        ("agent", Some(report.written_at_ms)),
        ("onegate", report.onegate.read_at_ms),
        ("slurm", report.slurm.read_at_ms),
    ];
    let ages = views.map(|(view, at)| (label("view", view), now.since(at.unwrap_or_default()).as_secs_f64()));
    metrics.gauges("view_age_seconds", "Time since the agent's last turn, or its last good reading", ages);
    let state = summary.service_state.iter().map(|state| (label("state", state), 1.0));
    metrics.gauges("service_state", "1 for the state that OneFlow is in", state);
    let jobs = [("running", summary.running_jobs), ("waiting", summary.pending_jobs)];
    metrics.gauges("jobs", "Jobs in the queue", jobs.map(|(state, jobs)| (label("state", state), jobs as f64)));
    let missing = summary
        .bookings
        .iter()
        .filter(|booking| booking.start_ms <= now)
        .map(|booking| booking.nodes - booking.ready)
        .sum::<u32>();
    metrics.gauge("booked_nodes_missing", "Nodes that bookings which have begun do not have", missing.into());
    if let Some(standby) = &report.standby {
        metrics.gauge("standby_ready", "1 while the controller's standby could take over", standby.is_ready().into());
    }
    add_pools(&mut metrics, &summary.pools);
    metrics.gauge("month_cost", "What the workers have cost in this calendar month", report.spending.month_cost);
    metrics.gauges(
        "monthly_budget",
        "The most that they may cost",
        report.spending.monthly_budget.map(|budget| (vec![], budget)),
    );
    metrics.gauge("over_budget", "1 while the month's budget is spent", report.spending.over_budget.into());

    let seconds = data.history.totals.iter().flat_map(|(pool, used)| {
        [("busy", used.busy), ("idle", used.vms.saturating_sub(used.busy))]
            .map(|(kind, millis)| (vec![("pool", pool.to_string()), ("use", kind.to_owned())], millis as f64 / 1000.0))
    });
    metrics.counters("vm_seconds", "Time that VMs have had a job, or have not", seconds);
    let decisions = data.decisions.iter().map(|(action, times)| (label("action", action), *times as f64));
    metrics.counters("decisions", "Steps that the controller has decided on", decisions);
    let outcomes = data.outcomes.iter().map(|((action, outcome), times)| {
        (vec![("action", action.clone()), ("outcome", (*outcome).to_owned())], *times as f64)
    });
    metrics.counters("step_outcomes", "Attempts at steps, by what came of them", outcomes);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &metrics.0).map(|()| text)
}

fn add_pools(metrics: &mut Metrics, pools: &[PoolSummary]) {
    let vms = pools.iter().flat_map(|pool| {
        let PoolSummary { busy, idle, booting, leaving, parked, unavailable, .. } = *pool;
        [
            ("busy", busy),
            ("idle", idle),
            ("booting", booting),
            ("leaving", leaving),
            ("parked", parked),
            ("unavailable", unavailable),
        ]
        .map(|(state, vms)| (vec![("pool", pool.name.to_string()), ("state", state.to_owned())], vms.into()))
    });
    metrics.gauges("pool_vms", "A pool's VMs", vms);
    let mut add = |name, help, value: fn(&PoolSummary) -> Option<u32>| {
        let sample = |pool: &PoolSummary| Some((vec![("pool", pool.name.to_string())], value(pool)?.into()));
        metrics.gauges(name, help, pools.iter().filter_map(sample));
    };
    add("pool_min", "VMs that a pool keeps running", |pool| Some(pool.min));
    add("pool_max", "The most VMs of a pool that scales by itself", |pool| pool.max);
    add("pool_demand", "VMs that jobs have or could be given, up to max", |pool| Some(pool.demand));
    add("pool_paused", "1 if a pool's scaling is paused", |pool| Some(pool.paused.into()));
    add("pool_backing_off", "1 if a pool asks for no VM after a failure", |pool| Some(pool.backing_off.into()));
}
