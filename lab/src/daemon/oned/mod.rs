//! One cloud's oned, emulated or real, as the direct provider meets it: through a [`relay`], and under the faults of an
//! account. The lab makes those with oned's own calls.

mod relay;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use dxr::Value;
use oneburst_model::{CONTROLLER_ROLE, VmId, VmState};
use tokio::net::TcpListener;

use super::cloud::Cloud;
use super::opennebula::api::{self, Account, number, text};
use super::{front_end, lock};
use crate::fault::{OnedFault, ScopedFault};
use crate::protocol::RequestsReport;

pub type Calls = Arc<Mutex<RequestsReport>>;

/// The user's own, from the first to the last, but for those that are DONE.
const OWN_LIVE_VMS: [Value; 4] = [Value::Integer(-3), Value::Integer(-1), Value::Integer(-1), Value::Integer(-1)];
const MANAGE_LOCK: u32 = 2;
const UNLIMITED: i64 = -2;

pub struct Oned {
    nth: usize,
    name: Option<String>,
    cloud: Arc<dyn Cloud>,
    administrator: Account,
    user: Account,
    user_id: u32,
    http: reqwest::Client,
    calls: Calls,
    faults: Mutex<BTreeSet<OnedFault>>,
    locked: Mutex<Vec<VmId>>,
    strangers: Mutex<Vec<VmId>>,
}

impl Oned {
    pub async fn serve(
        nth: usize,
        name: Option<String>,
        cloud: Arc<dyn Cloud>,
        [administrator, user]: [Account; 2],
        user_id: u32,
        calls: Calls,
    ) -> Result<Arc<Self>> {
        let (faults, locked, strangers) = Default::default();
        let http = api::http_client()?;
        let oned =
            Arc::new(Self { nth, name, cloud, administrator, user, user_id, http, calls, faults, locked, strangers });
        relay::serve(TcpListener::bind(front_end::relay_address(nth)).await?, oned.clone());
        Ok(oned)
    }

    fn has(&self, fault: OnedFault) -> bool {
        lock(&self.faults).contains(&fault)
    }

    /// `home` is the cloud that has the controller.
    pub async fn start_fault(&self, fault: OnedFault, scope: &ScopedFault, home: &Self) -> Result<()> {
        ensure!(
            scope.room == 0 || fault == OnedFault::NoQuota,
            "--room goes only with no-capacity, no-lease and no-quota"
        );
        ensure!(
            scope.role.is_none() || fault == OnedFault::Locked,
            "that fault is the whole account's: leave out --pool"
        );
        match fault {
            OnedFault::NoQuota => {
                let vms = self.user.read("one.vmpool.info", &OWN_LIVE_VMS).await?.matches("<VM>").count();
                self.set_quota(vms as i64 + i64::from(scope.room)).await?;
            }
            OnedFault::Locked => self.lock_vms(scope.role.as_deref()).await?,
            OnedFault::TokensRevoked => {
                self.user
                    .call("one.user.login", &[text(self.user.name), text(""), number(0), Value::Integer(-1)])
                    .await?;
            }
            OnedFault::Strangers => self.add_strangers(&home.cluster_id().await?).await?,
            OnedFault::RequestLate | OnedFault::ShortTokens => {}
        }
        lock(&self.faults).insert(fault);
        Ok(())
    }

    pub async fn end_fault(&self, fault: OnedFault) -> Result<()> {
        lock(&self.faults).remove(&fault);
        match fault {
            OnedFault::NoQuota => self.set_quota(UNLIMITED).await?,
            OnedFault::Locked => {
                let locked = std::mem::take(&mut *lock(&self.locked));
                for id in locked {
                    self.user.call("one.vm.unlock", &[number(id.0)]).await?;
                }
            }
            OnedFault::Strangers => self.remove_strangers().await?,
            OnedFault::RequestLate | OnedFault::ShortTokens | OnedFault::TokensRevoked => {}
        }
        Ok(())
    }

    async fn set_quota(&self, vms: i64) -> Result<()> {
        self.administrator
            .call("one.user.quota", &[number(self.user_id), text(format!("VM=[VMS={vms}]"))])
            .await
            .map(drop)
    }

    async fn lock_vms(&self, role: Option<&str>) -> Result<()> {
        for vm in self.cloud.vms().await?.iter().filter(|vm| vm.state != VmState::Done && !vm.role.is_empty()) {
            if role.map_or(vm.role != CONTROLLER_ROLE, |role| role == vm.role) {
                self.user.call("one.vm.lock", &[number(vm.id.0), number(MANAGE_LOCK), Value::Boolean(false)]).await?;
                lock(&self.locked).push(vm.id);
            }
        }
        Ok(())
    }

    async fn cluster_id(&self) -> Result<String> {
        let listing = self.user.read("one.vmpool.info", &OWN_LIVE_VMS).await?;
        let id = listing
            .split("oneburst-")
            .filter_map(|rest| rest.split_once('-'))
            .find(|(id, _)| id.parse::<u32>().is_ok());
        Ok(id.context("the lab has no VM of the direct provider")?.0.to_owned())
    }

    /// The strangers' VMs stay on hold. Another user has one with the very name of a worker.
    async fn add_strangers(&self, cluster: &str) -> Result<()> {
        let own = ["worker-1".to_owned(), format!("oneburst-{cluster}0-worker-1"), format!("oneburst-{cluster}-notes")];
        let others = (self.user_id != 0).then(|| (&self.administrator, format!("oneburst-{cluster}-worker-1")));
        for (owner, name) in own.map(|name| (&self.user, name)).into_iter().chain(others) {
            let template = text(format!("NAME=\"{name}\"\nCPU=1\nMEMORY=64"));
            if let Value::Integer(id) = owner.call("one.vm.allocate", &[template, Value::Boolean(true)]).await? {
                lock(&self.strangers).push(VmId(id as u32));
            }
        }
        Ok(())
    }

    async fn remove_strangers(&self) -> Result<()> {
        let strangers = std::mem::take(&mut *lock(&self.strangers));
        for id in strangers {
            let vm = self.cloud.vm(id).await?;
            ensure!(
                vm.state_name == "HOLD" && vm.attributes.is_empty(),
                "the stranger {}, VM {id}, was touched",
                vm.name
            );
            self.cloud.vanish(id).await?;
        }
        Ok(())
    }
}
