//! `oneburst restore`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::time::{sleep, timeout};

use crate::serve::socket::{self, Request};

const HANDOVER_LIMIT: Duration = Duration::from_secs(360);
/// The agent answers when it has started afresh and loaded the directory and the database, which grow with the site.
const RESTORE_LIMIT: Duration = Duration::from_secs(3600);
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

pub async fn run(file: &Path, force: bool) -> anyhow::Result<()> {
    oneburst_site::stage_restore(file, force).await?;
    let answer = async { socket::ask(&socket::path(), Request::FinishRestore).await.answer(ANSWER_LIMIT).await };
    let is_never_taken_up = async {
        sleep(HANDOVER_LIMIT).await;
        oneburst_site::is_restore_staged()
    };
    let troubles: Vec<String> = tokio::select! {
        answer = timeout(RESTORE_LIMIT, answer) => {
            answer.ok().flatten().context("the restored services have not started; see `oneburst status`")?
        }
        true = is_never_taken_up => bail!("the agent does not take the backup, and restores it when it next starts"),
    };
    oneburst_site::confirm_restore(&troubles).await?;
    troubles.iter().for_each(|trouble| eprintln!("oneburst: warning: {trouble}"));
    super::print(&format!("Restored {}. Its settings are now in /etc/oneburst/config.toml.", file.display())).map(drop)
}
