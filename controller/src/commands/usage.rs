//! `oneburst usage`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use clap::ValueEnum;
use comfy_table::{CellAlignment, Table, presets};
use oneburst_appliance::clock;
use oneburst_cluster::Zone;
use oneburst_model::{Time, printable};
use serde::Serialize;
use serde_json::json;

use super::Format;
use crate::config::Setup;
use crate::usage::record::{self, OpenFile, QUARTER_MS, Row, Use};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(after_help = "Example:\n  oneburst usage --since 2026-03-01 --by user --csv")]
pub struct Args {
    /// A date, as in 2026-03, 2026-03-14 or "2026-03-14 09:30", or how long ago, as in 7d. By default the month's start
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// What to have a row for
    #[arg(long, value_enum, default_value_t = Grouping::Pool, ignore_case = true)]
    by: Grouping,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Grouping {
    Pool,
    User,
    Account,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Group {
    Named(String),
    User(u32),
    Idle,
    Boot,
}

#[derive(Default, Serialize)]
struct Sum {
    name: String,
    vm_hours: f64,
    busy_hours: f64,
    idle_hours: f64,
    boot_hours: f64,
    cost: f64,
}

impl Sum {
    fn add(&mut self, row: &Row) {
        let part = match row.used_for {
            Use::Job { .. } => &mut self.busy_hours,
            Use::Idle => &mut self.idle_hours,
            Use::Boot => &mut self.boot_hours,
        };
        *part += row.seconds / 3600.0;
        self.vm_hours += row.seconds / 3600.0;
        self.cost += row.cost;
    }

    fn cells(&self, decimals: usize) -> Vec<String> {
        let figures = [self.vm_hours, self.busy_hours, self.idle_hours, self.boot_hours, self.cost];
        [self.name.clone()].into_iter().chain(figures.map(|figure| format!("{figure:.decimals$}"))).collect()
    }
}

impl Grouping {
    fn group_of(self, row: &Row) -> Group {
        match (self, &row.used_for) {
            (Self::Pool, _) => Group::Named(row.pool.to_string()),
            (Self::User, Use::Job { uid, .. }) => Group::User(*uid),
            (Self::Account, Use::Job { account, .. }) => Group::Named(account.clone()),
            (_, Use::Idle) => Group::Idle,
            (_, Use::Boot) => Group::Boot,
        }
    }

    fn heading(self) -> &'static str {
        match self {
            Self::Pool => "pool",
            Self::User => "user",
            Self::Account => "account",
        }
    }
}

pub async fn show(args: Args) -> anyhow::Result<()> {
    anyhow::ensure!(Setup::was_ever_accepted(), "this is not the controller VM");
    let dir = Path::new(record::DIR);
    let is_closed = std::fs::read_dir(dir).is_err_and(|error| error.kind() == std::io::ErrorKind::PermissionDenied);
    anyhow::ensure!(!is_closed, "only root can see the usage, since Slurm's PrivateData is set");
    let file = OpenFile::load(dir)?;
    let zone: Zone = file.time_zone.as_deref().and_then(|name| name.parse().ok()).unwrap_or_default();
    let since = start_of_report(args.since.as_deref(), &zone, clock::wall())?;

    let mut groups = BTreeMap::<_, Sum>::new();
    let mut total = Sum { name: "(total)".to_owned(), ..Sum::default() };
    let mut add = |row: &Row| {
        groups.entry(args.by.group_of(row)).or_default().add(row);
        total.add(row);
    };
    file.rows.iter().filter(|row| row.at >= since).for_each(&mut add);
    record::visit_closed(dir, &file.closed, since, add)
        .iter()
        .for_each(|error| eprintln!("oneburst: warning: {error}"));
    let rows = named(groups).await;
    if args.csv {
        return super::print(csv(args.by, &rows)?.trim_end()).map(drop);
    }
    let until = file.listed_at.unwrap_or_else(clock::wall).to_string();
    let json = json!({ "since": since.to_string(), "until": until, "by": args.by, "rows": rows, "total": total });
    args.format.print(&json, || format!("Since {}:\n\n{}", zone.show(since), table(args.by, &rows, &total)))
}

/// The record is by the quarter hour, so a report begins at one.
fn start_of_report(typed: Option<&str>, zone: &Zone, now: Time) -> anyhow::Result<Time> {
    let Some(typed) = typed.map(str::trim) else { return Ok(zone.start_of_month(now)) };
    // In lower case, or `5M` would be five months.
    let ago = || humantime::parse_duration(&typed.to_ascii_lowercase()).ok()?.as_millis().try_into().ok();
    let since = zone.read_time(typed).or_else(|| Some(Time(now.0.saturating_sub(ago()?))));
    let since = since
        .with_context(|| format!("--since {typed:?} is neither a date, as in 2026-03-14, nor a time, as in 7d"))?;
    Ok(Time(since.0 - since.0 % QUARTER_MS))
}

/// The dearest first, and the time that is nobody's last.
async fn named(groups: BTreeMap<Group, Sum>) -> Vec<Sum> {
    let uids = groups.keys().filter_map(|group| if let Group::User(uid) = group { Some(*uid) } else { None });
    let users = user_names(uids.collect()).await;
    let mut groups = Vec::from_iter(groups);
    let rank = |group: &Group| (*group == Group::Boot, *group == Group::Idle);
    groups.sort_by(|(a, of_a), (b, of_b)| rank(a).cmp(&rank(b)).then(of_b.cost.total_cmp(&of_a.cost)));
    let name = |group| match group {
        Group::Named(name) if name.is_empty() => "(none)".to_owned(),
        Group::Named(name) => printable(&name),
        Group::User(uid) => users.get(&uid).cloned().unwrap_or_else(|| uid.to_string()),
        Group::Idle => "(idle)".to_owned(),
        Group::Boot => "(boot)".to_owned(),
    };
    groups.into_iter().map(|(group, sum)| Sum { name: name(group), ..sum }).collect()
}

/// Leaves out users who have been removed. A directory may hang, so another program asks it.
async fn user_names(uids: BTreeSet<u32>) -> BTreeMap<u32, String> {
    let mut names = BTreeMap::new();
    for uid in uids {
        let mut id = oneburst_model::program::command("id");
        match oneburst_model::program::run(id.args(["--user", "--name", &uid.to_string()]), LOOKUP_TIMEOUT).await {
            Ok(name) => drop(names.insert(uid, printable(&name))),
            Err(oneburst_model::program::Error::TimedOut(_)) => break,
            Err(_) => {}
        }
    }
    names
}

fn table(by: Grouping, rows: &[Sum], total: &Sum) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header([&by.heading().to_uppercase(), "VM-HOURS", "BUSY", "IDLE", "BOOT", "COST"]);
    table.add_rows(rows.iter().chain([total]).map(|sum| sum.cells(2)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index == 0 { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}

fn csv(by: Grouping, rows: &[Sum]) -> anyhow::Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([by.heading(), "vm_hours", "busy_hours", "idle_hours", "boot_hours", "cost"])?;
    for mut cells in rows.iter().map(|sum| sum.cells(6)) {
        // Without accounting a user can name any account, and a spreadsheet would run one that looks like a formula.
        if cells[0].starts_with(['=', '+', '-', '@']) {
            cells[0].insert(0, '\'');
        }
        writer.write_record(cells)?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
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

    #[test]
    fn an_account_s_name_stays_text_in_a_spreadsheet() {
        let rows = [Sum { name: "=SUM(1,2)".to_owned(), cost: 1.5, ..Sum::default() }];
        let text = csv(Grouping::Account, &rows).unwrap();
        assert_eq!(text.lines().nth(1), Some("\"'=SUM(1,2)\",0.000000,0.000000,0.000000,0.000000,1.500000"));
    }
}
