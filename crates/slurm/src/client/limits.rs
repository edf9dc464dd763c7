//! Reads the limits of associations and QOS.

use std::collections::{BTreeMap, BTreeSet};

use super::Slurm;
use crate::{AccountingLimits, QosOptions, Result};

impl Slurm {
    /// These accounts with their users, and these QOS. Neither set may be empty.
    pub async fn accounting_limits(
        &self,
        accounts: &BTreeSet<String>,
        qos: &BTreeSet<&str>,
    ) -> Result<AccountingLimits> {
        let accounts = format!("accounts={}", accounts.iter().map(String::as_str).collect::<Vec<_>>().join(","));
        let qos = format!("qos={}", qos.iter().copied().collect::<Vec<_>>().join(","));
        let text = self.run("scontrol", ["show", "assoc_mgr", "flags=assoc,qos", &accounts, &qos]).await?;
        Ok(AccountingLimits::parse(&text))
    }

    /// This asks slurmdbd, since scontrol prints none of a QOS's flags and factors.
    pub async fn qos_options(&self) -> Result<BTreeMap<String, QosOptions>> {
        let args = ["--noheader", "--parsable2", "show", "qos", "format=Name,Flags,UsageFactor,LimitFactor"];
        Ok(QosOptions::parse_all(&self.run("sacctmgr", args).await?))
    }
}
