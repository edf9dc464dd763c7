//! `up --site`: a plain Slurm cluster, whose head node has oneburst's programs and has not run them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use oneburst_cluster::ClusterFile;
use toml::Table;

use super::direct;
use crate::protocol::SitePlan;
use crate::registry::Lab;
use crate::vm::site_host::HEAD_NODE;
use crate::{host, process};

const DEFAULT_FILE: &str = "[pools.cloud]\nmax = 4\n";

/// The head node's `config.toml`: the file as it is, with the tables that it lacks, and with the lab's own endpoints.
pub fn cluster_file(path: Option<&Path>) -> Result<ClusterFile> {
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let mut text = path.map_or(Ok(DEFAULT_FILE.to_owned()), read)?;
    let given: Table = text.parse()?;
    for (key, table) in [("clouds", "[clouds.home]"), ("attach", "[attach]")] {
        if !given.contains_key(key) {
            text += &format!("\n{table}\n");
        }
    }
    let file = ClusterFile::parse(&text)?;
    let clouds: Vec<_> = file.config.clouds.iter().map(|(_, cloud)| cloud).collect();
    match clouds[..] {
        [cloud] if cloud.endpoint.is_none() && cloud.auth.is_none() && cloud.ca.is_none() => Ok(file),
        _ => Ok(ClusterFile::parse(&direct::with_lab_endpoints(&file)?.to_string())?),
    }
}

pub fn plan(nodes: u32, slurm_lines: Option<&Path>) -> Result<SitePlan> {
    let slurm_lines = slurm_lines.map(std::fs::read_to_string).transpose().context("cannot read --site-conf")?;
    Ok(SitePlan { nodes, munge_key: host::random::<64>()?.to_vec(), slurm_lines: slurm_lines.unwrap_or_default() })
}

pub fn until_idle(lab: &Lab, nodes: u32, limit: Duration) -> Result<()> {
    let are_idle = || {
        let mut sinfo = process::own_program();
        sinfo.arg(format!("--name={lab}")).args(["exec", HEAD_NODE, "--", "sinfo", "--noheader", "--Node"]);
        sinfo.args(["--format=%N %T", &format!("--nodes=site[1-{nodes}]")]);
        let states = String::from_utf8_lossy(&process::output(&mut sinfo, limit)?.stdout).into_owned();
        Ok((1..=nodes).all(|nth| states.lines().any(|line| line == format!("site{nth} idle"))).then_some(()))
    };
    ensure!(
        process::poll_until(limit, Duration::from_millis(200), are_idle)?.is_some(),
        "the site's nodes are not idle after {} s; see `oneburst-lab logs --name {lab} controller --daemons`",
        limit.as_secs()
    );
    Ok(())
}
