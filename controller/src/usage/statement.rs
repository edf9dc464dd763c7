//! Adds the record up for `oneburst usage`, on the controller or for a login node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;
use oneburst_cluster::Zone;
use oneburst_model::{Time, printable};
use serde::{Deserialize, Serialize};

use super::names::{self, Names};
use super::record::{self, OpenFile};
use super::rows::{Item, Rows, Use, start_of_quarter};

/// A record that is further behind than this says so.
const USUAL_DELAY: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Query {
    /// As it was typed.
    pub since: Option<String>,
    pub by: Grouping,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grouping {
    Pool,
    User,
    Account,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Statement {
    pub since: Time,
    /// `since`, in the cluster's time zone.
    pub local_since: String,
    pub until: Time,
    /// The dearest first, and the time that is nobody's last.
    pub rows: Vec<Sum>,
    pub total: Sum,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sum {
    pub name: String,
    /// All but the parked hours.
    pub vm_hours: f64,
    pub busy_hours: f64,
    pub idle_hours: f64,
    pub boot_hours: f64,
    pub parked_hours: f64,
    pub cost: f64,
}

impl Sum {
    fn add(&mut self, item: &Item, seconds: f64) {
        let part = match item.used_for {
            Use::Job { .. } => &mut self.busy_hours,
            Use::Idle => &mut self.idle_hours,
            Use::Boot => &mut self.boot_hours,
            Use::Parked => &mut self.parked_hours,
        };
        *part += seconds / 3600.0;
        self.vm_hours = self.busy_hours + self.idle_hours + self.boot_hours;
        self.cost += item.cost_of(seconds);
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Named(String),
    /// A user whose name the record lacks.
    Uid(u32),
    /// Time that no job had.
    Nobody(Use),
}

impl Group {
    /// `user` is the name that the item's user had at the time.
    fn of(item: &Item, user: Option<&str>, by: Grouping) -> Self {
        match (by, &item.used_for) {
            (Grouping::Pool, _) => Self::Named(item.pool.to_string()),
            (Grouping::User, Use::Job { uid, .. }) => user.map_or(Self::Uid(*uid), |name| Self::Named(name.to_owned())),
            (Grouping::Account, Use::Job { account, .. }) => Self::Named(account.clone()),
            (_, used_for) => Self::Nobody(used_for.clone()),
        }
    }

    fn name(self, found: &names::Found) -> String {
        match self {
            Self::Named(name) if name.is_empty() => "(none)".to_owned(),
            Self::Named(name) => printable(&name),
            Self::Uid(uid) => found.get(&uid).cloned().flatten().unwrap_or_else(|| uid.to_string()),
            Self::Nobody(Use::Boot) => "(boot)".to_owned(),
            Self::Nobody(Use::Parked) => "(parked)".to_owned(),
            Self::Nobody(_) => "(idle)".to_owned(),
        }
    }

    fn rank(&self) -> Option<&Use> {
        if let Self::Nobody(used_for) = self { Some(used_for) } else { None }
    }
}

type Groups = BTreeMap<Group, Sum>;

/// Answers the user with that id from the record in `dir`.
pub async fn draw_up(dir: PathBuf, query: Query, uid: u32, now: Time) -> anyhow::Result<Statement> {
    anyhow::ensure!(
        uid == 0 || !record::is_private(&dir),
        "only root can see the usage, since Slurm's PrivateData is set"
    );
    let (statement, groups) = tokio::task::spawn_blocking(move || add_up(&dir, &query, now)).await??;
    let unnamed = groups.keys().filter_map(|group| if let Group::Uid(uid) = group { Some(*uid) } else { None });
    let unnamed = unnamed.collect();
    let found = names::look_up(unnamed).await;
    let mut groups = Vec::from_iter(groups);
    groups.sort_by(|(a, of_a), (b, of_b)| a.rank().cmp(&b.rank()).then(of_b.cost.total_cmp(&of_a.cost)));
    let rows = groups.into_iter().map(|(group, sum)| Sum { name: group.name(&found), ..sum }).collect();
    Ok(Statement { rows, ..statement })
}

/// The statement but for its rows, and the sums that are to become those.
fn add_up(dir: &Path, query: &Query, now: Time) -> anyhow::Result<(Statement, Groups)> {
    let file = OpenFile::load(dir)?;
    let names = record::load_names(dir)?.unwrap_or_default();
    let zone: Zone = file.time_zone.as_deref().and_then(|name| name.parse().ok()).unwrap_or_default();
    let since = start_of_report(query.since.as_deref(), &zone, now)?;

    let mut groups = Groups::new();
    let mut total = Sum { name: "(total)".to_owned(), ..Sum::default() };
    let mut add = |rows: &Rows| {
        for (item, quarters) in rows.since(since) {
            for (user, seconds) in seconds_by_name(item, quarters, &names) {
                groups.entry(Group::of(item, user, query.by)).or_default().add(item, seconds);
                total.add(item, seconds);
            }
        }
    };
    let mut warnings = record::visit_closed(dir, &file.closed, since, &mut add);
    add(&file.rows);

    let uncounted = file.vms.values().chain(file.gaps.iter().map(|gap| &gap.vm));
    if let Some(oldest) = uncounted.map(|vm| vm.counted_until).min().filter(|at| now.since(*at) > USUAL_DELAY) {
        warnings.push(format!(
            "some VMs' time since {} is not counted yet, since the agent or their cloud is down",
            zone.show(oldest)
        ));
    }
    let until = file.listed_at.unwrap_or(now);
    Ok((Statement { since, local_since: zone.show(since), until, rows: Vec::new(), total, warnings }, groups))
}

/// An item's seconds under each name that its user has had.
fn seconds_by_name<'a, 'n>(
    item: &Item,
    quarters: impl Iterator<Item = (&'a Time, &'a f64)>,
    names: &'n Names,
) -> BTreeMap<Option<&'n str>, f64> {
    let mut by_name = BTreeMap::new();
    for (at, seconds) in quarters {
        *by_name.entry(item.used_for.uid().and_then(|uid| names.at(uid, *at))).or_insert(0.0) += seconds;
    }
    by_name
}

/// The record is by the quarter hour, so a report begins at one.
fn start_of_report(typed: Option<&str>, zone: &Zone, now: Time) -> anyhow::Result<Time> {
    let Some(typed) = typed.map(str::trim) else { return Ok(zone.start_of_month(now)) };
    // In lower case, or `5M` would be five months.
    let ago = || humantime::parse_duration(&typed.to_ascii_lowercase()).ok()?.as_millis().try_into().ok();
    let since = zone.read_time(typed).or_else(|| Some(Time(now.0.saturating_sub(ago()?))));
    let since = since
        .with_context(|| format!("--since {typed:?} is neither a date, as in 2026-03-14, nor a time, as in 7d"))?;
    Ok(start_of_quarter(since))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_begins_on_the_quarter_hour_before_a_date_or_a_time_ago() {
        let zone: Zone = "Europe/Berlin".parse().unwrap();
        let since = |typed| start_of_report(typed, &zone, zone.read_time("2026-07-10T12:20Z").unwrap());
        assert_eq!(since(None).unwrap().to_string(), "2026-06-30T22:00:00Z");
        assert_eq!(since(Some(" 7D ")).unwrap().to_string(), "2026-07-03T12:15:00Z");
        assert_eq!(since(Some("2026-07-02 09:40")).unwrap().to_string(), "2026-07-02T07:30:00Z");
        assert!(since(Some("last week")).unwrap_err().to_string().contains("as in 7d"));
    }
}
