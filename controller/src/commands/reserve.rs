//! `oneburst reserve`: an ordinary Slurm reservation, on nodes that do not exist yet.

use std::collections::BTreeSet;

use anyhow::{Context, bail, ensure};
use clap::ArgGroup;
use oneburst_model::{PoolName, Time};
use oneburst_slurm::{Reservation, Slurm, SlurmWriter};
use serde_json::json;

use super::pool::find_pool;
use super::{Format, require_root};
use crate::store::attachment;

/// Flags that make no sense on nodes that are yet to be booted, and what to do instead.
const REFUSED: [(&str, &str); 6] = [
    ("maint", "maintenance boots nothing; use `scontrol create reservation flags=maint nodes=ALL`"),
    ("time_float", "it would never begin, and so never have a VM"),
    ("replace", "a booking's dead nodes are replaced anyway, and Slurm replaces only nodes that it chose itself"),
    ("any_nodes", "a reservation without nodes needs no VM; use `scontrol create reservation`"),
    ("license_only", "a reservation without nodes needs no VM; use `scontrol create reservation`"),
    ("part_nodes", "a partition's nodes come and go; give their number with --nodes"),
];

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("owners").required(true).multiple(true),
    after_help = "Example:\n  sudo oneburst reserve --pool worker --nodes 2 --start now+2hours --duration 5m --users root"
)]
pub struct Args {
    /// A pool that has a max
    #[arg(long)]
    pool: String,
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    nodes: u32,
    /// As Slurm spells it: now+2hours, noon, 2027-02-06T16:00
    #[arg(long, default_value = "now")]
    start: String,
    /// As Slurm spells it (90, 1:30:00, 2-0, UNLIMITED), or with units (5m, 2h)
    #[arg(long)]
    duration: String,
    /// Who may use it, with commas between. A name after `-` may not
    #[arg(long, group = "owners", allow_hyphen_values = true)]
    users: Option<String>,
    /// The accounts that may use it
    #[arg(long, group = "owners", allow_hyphen_values = true)]
    accounts: Option<String>,
    /// [default: Slurm makes one up]
    #[arg(long)]
    name: Option<String>,
    /// Slurm's flags, with commas between: daily, weekly, flex, magnetic, overlap, purge_comp=5
    #[arg(long, default_value = "")]
    flags: String,
    #[command(flatten)]
    format: Format,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    require_root("make a reservation")?;
    let pool = find_pool(&args.pool)?;
    let name = &pool.name;
    let max = pool.max.with_context(|| {
        format!("pool {name} is scaled by hand, so nothing would boot its VMs; use `scontrol create reservation`")
    })?;
    ensure!(
        args.nodes <= max,
        "pool {name} has a max of {max}, so it cannot hold {}",
        oneburst_model::count(args.nodes, "node")
    );
    ensure!(pool.shape.is_some(), "pool {name} has yet to boot its first VM; see `oneburst status`");
    let flags = without_spaces(&args.flags).to_ascii_lowercase();
    if let Some((flag, why)) = REFUSED.iter().find(|(flag, _)| flags.split(',').any(|given| given.starts_with(flag))) {
        bail!("a booking cannot have the flag {flag}: {why}");
    }

    let slurm = SlurmWriter::new(attachment::slurm()?);
    let start = without_spaces(&args.start);
    let duration = minutes(&args.duration);
    let times = [("starttime", start.as_str()), ("duration", duration.as_str())];
    let mut wanted = read_times(&slurm, name, times).await?;
    wanted.flags = flags.split(',').map(str::to_ascii_uppercase).collect();
    let nodes = choose_nodes(&slurm, name, max, args.nodes, &wanted).await?.join(",");
    let [users, accounts] = [&args.users, &args.accounts].map(|names| without_spaces(names.as_deref().unwrap_or("")));
    let own = [
        ("nodes", nodes.as_str()),
        ("users", &users),
        ("accounts", &accounts),
        ("flags", &flags),
        ("reservationname", args.name.as_deref().unwrap_or("").trim()),
    ];
    let settings: Vec<_> = times.into_iter().chain(own).filter(|(_, value)| !value.is_empty()).collect();
    let made = slurm.reserve(&settings).await.context("Slurm refuses the reservation")?;

    let start = Time::from_secs(wanted.start);
    let end = Time::from_secs(wanted.end);
    let answer = json!({ "name": made, "pool": name, "nodes": args.nodes, "start_ms": start, "end_ms": end });
    args.format.print(&answer, || {
        format!(
            "Booked {} of pool {name} from {start} to {end}. Their VMs boot ahead of that.\n\
             Use it with `sbatch --reservation={made}`. Cancel it with `scontrol delete reservation={made}`.",
            oneburst_model::count(args.nodes, "node")
        )
    })
}

fn without_spaces(text: &str) -> String {
    text.split_whitespace().collect()
}

/// A length with units in minutes, and any other as it is.
fn minutes(duration: &str) -> String {
    let with_units = humantime::parse_duration(&duration.trim().to_ascii_lowercase());
    with_units.map_or_else(|_| without_spaces(duration), |length| length.as_secs().div_ceil(60).to_string())
}

/// Has Slurm read the times, through a moment's reservation for maintenance: that may overlap any other, and boots
/// nothing.
async fn read_times(slurm: &SlurmWriter, pool: &PoolName, times: [(&str, &str); 2]) -> anyhow::Result<Reservation> {
    let name = format!("oneburst-trial-{}", std::process::id());
    let node = pool.placeholder(1);
    let trial = [("reservationname", name.as_str()), ("nodes", &node), ("users", "root"), ("flags", "maint")];
    slurm.reserve(&[&trial[..], &times].concat()).await.context("Slurm refuses --start or --duration")?;
    let all = slurm.reservations().await;
    slurm.cancel_reservation(&name).await?;
    all?.into_iter()
        .find(|reservation| reservation.name == name)
        .context("the reservation would be over before it is made")
}

/// The first placeholders that are free at that time, so that bookings at different times share them.
async fn choose_nodes(
    slurm: &Slurm,
    pool: &PoolName,
    max: u32,
    count: u32,
    wanted: &Reservation,
) -> anyhow::Result<Vec<String>> {
    let placeholders: Vec<_> = (1..=max).map(|number| pool.placeholder(number)).collect();
    let workers = slurm.nodes().await?.into_iter().filter(|node| node.tag().is_some_and(|tag| tag.pool == *pool));
    let in_pool: BTreeSet<_> = workers.map(|node| node.name.to_string()).chain(placeholders.iter().cloned()).collect();
    let others = slurm.reservations().await?;
    let clashing = others.iter().filter(|other| !other.is_blanket() && other.meets(wanted));
    let taken: BTreeSet<_> = clashing.flat_map(|other| other.nodes.intersection(&in_pool)).collect();
    let free =
        placeholders.iter().filter(|name| !taken.contains(name)).take((max as usize).saturating_sub(taken.len()));
    let shared = taken.iter().copied().filter(|_| wanted.has("OVERLAP"));
    let nodes: Vec<_> = shared.chain(free).take(count as usize).cloned().collect();
    ensure!(
        nodes.len() == count as usize,
        "pool {pool} has a max of {max}, and other reservations hold {} of that at the time",
        taken.len()
    );
    Ok(nodes)
}
