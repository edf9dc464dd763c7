//! The hosts of `up --site`. They boot as VMs do, but no cloud knows of them.

use std::net::Ipv4Addr;

use anyhow::Result;
use oneburst_emulator::VmSpec;
use oneburst_model::{CONTROLLER_ROLE, VmId};

use super::front_end;
use crate::net;
use crate::protocol::{Plan, SitePlan};
use crate::vm::hardware::DEFAULT_SIZE;
use crate::vm::site_host::{HEAD_NODE, STATIC_NODE, SiteHost};

/// Above the id of any VM of the first cloud.
const FIRST_ID: u32 = 90_000;

pub fn is_site_host(id: VmId) -> bool {
    (FIRST_ID..FIRST_ID + 1000).contains(&id.0)
}

/// The head node first. They have the addresses that follow the bridge's.
pub fn specs(plan: &Plan) -> Vec<VmSpec> {
    let spec = |nth: u32| VmSpec {
        id: VmId(FIRST_ID + nth),
        role: if nth == 0 { CONTROLLER_ROLE } else { STATIC_NODE }.to_owned(),
        name: if nth == 0 { HEAD_NODE.to_owned() } else { format!("site{nth}") },
        address: Ipv4Addr::from_bits(net::GATE.to_bits() + 1 + nth),
        context: Default::default(),
        token: None,
        size: DEFAULT_SIZE,
        disks: Vec::new(),
        volatile_mib: Vec::new(),
    };
    plan.site.iter().flat_map(|site| 0..=site.nodes).map(spec).collect()
}

pub fn find(plan: &Plan, typed: &str) -> Option<VmSpec> {
    specs(plan).into_iter().find(|spec| spec.name == typed)
}

pub fn describe(plan: &Plan, site: &SitePlan, spec: &VmSpec) -> Result<SiteHost> {
    let mut private_files = Vec::new();
    if spec.role == CONTROLLER_ROLE {
        private_files.push(("/etc/oneburst/config.toml".to_owned(), plan.cluster_file.clone().unwrap_or_default()));
        private_files.push(("/root/.one/one_auth".to_owned(), std::fs::read_to_string(plan.lab.credentials())?));
    }
    Ok(SiteHost {
        name: spec.name.clone(),
        addresses: specs(plan).into_iter().map(|spec| (spec.name, spec.address)).collect(),
        munge_key: site.munge_key.clone(),
        slurm_lines: site.slurm_lines.clone(),
        private_files,
    })
}

/// What an administrator of the first cloud has in the environment.
pub fn variable() -> (&'static str, String) {
    ("ONE_XMLRPC", front_end::endpoint(0))
}
