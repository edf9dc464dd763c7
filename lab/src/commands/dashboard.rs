//! `dashboard`: a tunnel from the host's loopback to the controller's, as SSH would make.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, setns};
use oneburst_cluster::Dashboard;
use oneburst_model::CONTROLLER_ROLE;
use tokio::net::{TcpListener, TcpStream};

use super::report;
use crate::protocol::{Location, Request};
use crate::registry::Lab;

/// Runs until it is interrupted, or the lab ends.
pub fn tunnel(lab: &Lab, port: u16) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await;
        let listener = listener.with_context(|| format!("cannot listen on port {port}; choose another with --port"))?;
        enter_controller(lab)?;
        report::print(&format!("http://{}/\n", listener.local_addr()?))?;
        loop {
            let (mut visitor, _) = listener.accept().await?;
            // A controller that has rebooted has a new namespace.
            enter_controller(lab)?;
            tokio::spawn(async move {
                let mut dashboard = TcpStream::connect(Dashboard::DEFAULT_ADDRESS).await?;
                tokio::io::copy_bidirectional(&mut visitor, &mut dashboard).await
            });
        }
    })
}

fn enter_controller(lab: &Lab) -> Result<()> {
    let location: Location = lab.ask(Request::Locate { vm: CONTROLLER_ROLE.to_owned() })?;
    let pid = location.pid.context("the controller is not running")?;
    let network = File::open(lab.seen_from_host(Path::new(&format!("/proc/{pid}/ns/net")))?)?;
    setns(network, CloneFlags::CLONE_NEWNET).context("cannot enter the controller's network")
}
