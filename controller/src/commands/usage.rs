//! `oneburst usage`.

use std::path::Path;

use anyhow::Context;
use comfy_table::{CellAlignment, Table, presets};
use oneburst_appliance::clock;
use oneburst_model::printable;
use oneburst_protocol::usage::{ANSWER_TIMEOUT, socket_path};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::Format;
use crate::config::Setup;
use crate::usage::record;
use crate::usage::statement::{self, Grouping, Query, Statement, Sum};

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

pub async fn show(args: Args) -> anyhow::Result<()> {
    let query = Query { since: args.since, by: args.by };
    let statement = if socket_path().exists() { ask_the_controller(&query).await? } else { read_here(query).await? };
    let Statement { since, local_since, until, rows, total, warnings } = statement;
    warnings.iter().for_each(|warning| eprintln!("oneburst: warning: {warning}"));
    let has_parked = total.parked_hours > 0.0;
    if args.csv {
        return super::print(csv(args.by, &rows, has_parked)?.trim_end()).map(drop);
    }
    let json =
        json!({ "since": since.to_string(), "until": until.to_string(), "by": args.by, "rows": rows, "total": total });
    args.format.print(&json, || format!("Since {local_since}:\n\n{}", table(args.by, &rows, &total, has_parked)))
}

/// The record needs no agent, and outlasts `detach`.
async fn read_here(query: Query) -> anyhow::Result<Statement> {
    let dir = Path::new(record::DIR);
    anyhow::ensure!(
        dir.exists() || Setup::was_ever_accepted(),
        "this host has no usage record: it is not the controller VM, nor a login node that has joined"
    );
    statement::draw_up(dir.to_owned(), query, nix::unistd::geteuid().as_raw(), clock::wall()).await
}

/// On a login node, whose agent passes the query on.
async fn ask_the_controller(query: &Query) -> anyhow::Result<Statement> {
    let line = serde_json::to_string(query)? + "\n";
    let exchange = async {
        let mut stream = UnixStream::connect(socket_path()).await?;
        stream.write_all(line.as_bytes()).await?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer).await?;
        Ok::<_, std::io::Error>(answer)
    };
    // The agent answers one caller at a time, so another's query may come first.
    let answer = timeout(2 * ANSWER_TIMEOUT, exchange).await.map_err(std::io::Error::from).flatten();
    let answer = answer.context("this login node's agent does not answer: see `systemctl status oneburst-worker`")?;
    let answer: Result<Statement, String> =
        serde_json::from_str(&answer).context("the controller's answer was cut off, or is from another release")?;
    answer.map_err(|cause| anyhow::anyhow!(printable(&cause)))
}

/// A column of figures: its headings in the table and in CSV, and its figure.
type Column = (&'static str, &'static str, fn(&Sum) -> f64);

const HOURS: [Column; 4] = [
    ("VM-HOURS", "vm_hours", |sum| sum.vm_hours),
    ("BUSY", "busy_hours", |sum| sum.busy_hours),
    ("IDLE", "idle_hours", |sum| sum.idle_hours),
    ("BOOT", "boot_hours", |sum| sum.boot_hours),
];
const PARKED: Column = ("PARKED", "parked_hours", |sum| sum.parked_hours);
const COST: Column = ("COST", "cost", |sum| sum.cost);

fn heading(by: Grouping) -> &'static str {
    match by {
        Grouping::Pool => "pool",
        Grouping::User => "user",
        Grouping::Account => "account",
    }
}

fn cells(sum: &Sum, columns: &[Column], decimals: usize) -> Vec<String> {
    let figures = columns.iter().map(|(_, _, figure)| format!("{:.decimals$}", figure(sum)));
    [sum.name.clone()].into_iter().chain(figures).collect()
}

fn table(by: Grouping, rows: &[Sum], total: &Sum, has_parked: bool) -> String {
    let columns: Vec<_> = HOURS.into_iter().chain(has_parked.then_some(PARKED)).chain([COST]).collect();
    let first_heading = heading(by).to_uppercase();
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(Vec::from_iter([first_heading.as_str()].into_iter().chain(columns.iter().map(|column| column.0))));
    table.add_rows(rows.iter().chain([total]).map(|sum| cells(sum, &columns, 2)));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if index == 0 { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}

/// The parked hours come last, so that the other columns are always in the same places.
fn csv(by: Grouping, rows: &[Sum], has_parked: bool) -> anyhow::Result<String> {
    let columns: Vec<_> = HOURS.into_iter().chain([COST]).chain(has_parked.then_some(PARKED)).collect();
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record([heading(by)].into_iter().chain(columns.iter().map(|column| column.1)))?;
    for mut cells in rows.iter().map(|sum| cells(sum, &columns, 6)) {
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
    fn an_account_s_name_stays_text_in_a_spreadsheet() {
        let rows = [Sum { name: "=SUM(1,2)".to_owned(), cost: 1.5, ..Sum::default() }];
        let text = csv(Grouping::Account, &rows, false).unwrap();
        assert_eq!(text.lines().nth(1), Some("\"'=SUM(1,2)\",0.000000,0.000000,0.000000,0.000000,1.500000"));
    }

    #[test]
    fn parked_hours_move_no_other_column_of_the_csv() {
        let rows = [Sum { name: "w".to_owned(), parked_hours: 2.0, cost: 1.5, ..Sum::default() }];
        assert_eq!(
            csv(Grouping::Pool, &rows, true).unwrap(),
            "pool,vm_hours,busy_hours,idle_hours,boot_hours,cost,parked_hours\n\
             w,0.000000,0.000000,0.000000,0.000000,1.500000,2.000000\n"
        );
    }
}
