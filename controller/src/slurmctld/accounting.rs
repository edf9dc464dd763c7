//! Reads the associations and QOS of the waiting jobs. A site may have thousands of others.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use oneburst_appliance::clock;
use oneburst_model::Moment;
use oneburst_slurm::{AccountingLimits, Partition, QosOptions, Request, Result, Scheduling, Slurm};

const OPTIONS_MAX_AGE: Duration = Duration::from_secs(10);
/// Only slurmdbd has a QOS's options. While it is down or frozen, the last ones that were read stand.
const DATABASE_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct AccountingReader {
    /// The last reading, which tells the accounts above the jobs' own.
    last: AccountingLimits,
    qos_options: BTreeMap<String, QosOptions>,
    options_due: Moment,
}

impl AccountingReader {
    pub async fn read(
        &mut self,
        slurm: &Slurm,
        waiting: &[&Request],
        partitions: &[Partition],
        scheduling: &Scheduling,
    ) -> Result<AccountingLimits> {
        let own_qos = waiting.iter().flat_map(|request| request.owner.qos.split_terminator(','));
        let mut qos: BTreeSet<&str> = own_qos.collect();
        // Without a database no job has a QOS.
        if qos.is_empty() {
            return Ok(AccountingLimits::default());
        }
        self.read_options(slurm).await;
        let goes_by_account = partitions.iter().any(|partition| !partition.access.accounts.is_open());
        if scheduling.enforces_limits || (scheduling.enforces_associations && goes_by_account) {
            qos.extend(partitions.iter().filter_map(|partition| partition.qos.as_deref()));
            let accounts = waiting.iter().map(|request| request.owner.account.as_str()).collect();
            self.read_limits(slurm, &accounts, &qos).await?;
        } else {
            self.last = AccountingLimits::default();
        }
        let mut limits = self.last.clone();
        limits.qos_options.clone_from(&self.qos_options);
        Ok(limits)
    }

    /// Reads once more if the first reading shows accounts above these that it did not ask for.
    async fn read_limits(&mut self, slurm: &Slurm, accounts: &BTreeSet<&str>, qos: &BTreeSet<&str>) -> Result<()> {
        let with_parents = |limits: &AccountingLimits| -> BTreeSet<String> {
            let names = accounts.iter().flat_map(|account| limits.lineage(account));
            names.chain(["root"]).filter(|name| !name.is_empty()).map(str::to_owned).collect()
        };
        let asked = with_parents(&self.last);
        self.last = slurm.accounting_limits(&asked, qos).await?;
        let needed = with_parents(&self.last);
        if !needed.is_subset(&asked) {
            self.last = slurm.accounting_limits(&needed, qos).await?;
        }
        Ok(())
    }

    async fn read_options(&mut self, slurm: &Slurm) {
        if clock::steady() < self.options_due {
            return;
        }
        let pause = match slurm.with_limit(DATABASE_TIMEOUT).qos_options().await {
            Ok(options) => {
                self.qos_options = options;
                OPTIONS_MAX_AGE
            }
            Err(error) => {
                tracing::debug!("cannot read the flags of the QOS: {error}");
                PAUSE_AFTER_A_FAILURE
            }
        };
        self.options_due = clock::steady() + pause;
    }
}
