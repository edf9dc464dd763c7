//! Reads when VMs were made and ended. oned keeps a VM's record after it is DONE, until an administrator purges it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use oneburst_model::{CloudName, Time, channel};
use oneburst_opennebula::VmRecord;
use oneburst_opennebula::xml::number;

use super::state::State;
use crate::provider::{CloudVm, Lifetime, Lifetimes};

/// How many whole records are asked for in one call. Each takes about 5 KB.
const RECORDS_AT_ONCE: usize = 200;
/// oned rounds its times down to the second.
const MEAN_ROUNDING: Duration = Duration::from_millis(500);

impl State {
    pub async fn lifetimes(&self, vms: &BTreeSet<CloudVm>) -> Lifetimes {
        let mut by_cloud = BTreeMap::<_, Vec<_>>::new();
        for vm in vms {
            by_cloud.entry(&vm.cloud).or_default().push(vm);
        }
        let answers = join_all(by_cloud.iter().map(|(cloud, vms)| self.lifetimes_in(cloud, vms))).await;
        answers.into_iter().flatten().collect()
    }

    /// A failure needs no report here, since the listings fail alike.
    async fn lifetimes_in(&self, cloud: &CloudName, vms: &[&CloudVm]) -> Lifetimes {
        let Some(cloud) = self.cloud(cloud) else { return vms.iter().map(|vm| ((*vm).clone(), None)).collect() };
        let mut lifetimes = Lifetimes::new();
        for batch in vms.chunks(RECORDS_AT_ONCE) {
            let Ok(login) = cloud.login() else { break };
            let ids: Vec<_> = batch.iter().map(|vm| vm.id).collect();
            let Ok(records) = login.client.vm_records(&ids).await else { break };
            for &vm in batch {
                lifetimes.insert(vm.clone(), records.iter().find(|record| is_of(record, vm)).and_then(lifetime));
            }
        }
        lifetimes
    }
}

/// The cloud's name may stand for another oned by now, where the same id is another VM's.
fn is_of(record: &VmRecord, vm: &CloudVm) -> bool {
    record.vm.id == vm.id && record.context_variable(channel::VM) == Some(vm.number.to_string().as_str())
}

fn lifetime(record: &VmRecord) -> Option<Lifetime> {
    let time = |key: &str| {
        let seconds = number::<u64>(&record.tree()[key]).filter(|seconds| *seconds > 0)?;
        Some(Time::from_secs(seconds) + MEAN_ROUNDING)
    };
    Some(Lifetime { made_at: time("STIME")?, ended_at: time("ETIME") })
}
