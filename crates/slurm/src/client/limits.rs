//! Reads the limits of associations and QOS.

use super::Slurm;
use crate::{AccountingLimit, Result};

impl Slurm {
    pub async fn accounting_limits(&self) -> Result<Vec<AccountingLimit>> {
        Ok(AccountingLimit::parse_all(&self.run("scontrol", ["show", "assoc_mgr", "flags=assoc,qos"]).await?))
    }
}
