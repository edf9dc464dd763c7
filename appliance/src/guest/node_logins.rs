//! Lets a user `ssh` to a node with no key to set up. The node still admits only those who have a job there.

use std::path::Path;

use crate::Result;
use crate::files::{self, PUBLIC};

const CLIENT_FOLDER: &str = "/etc/ssh/ssh_config.d";
const KEY_SCRIPT: &str = "/etc/ssh/oneburst-node-key";

/// Does nothing where there is no ssh.
pub fn allow() -> Result<()> {
    if !Path::new(CLIENT_FOLDER).is_dir() {
        return Ok(());
    }
    // Naming one key takes the usual ones off ssh's list, and nodes' names and addresses pass from one VM to the next.
    let settings = format!(
        "# Written by oneburst.\n\
         Match localuser *,!root exec \"sh {KEY_SCRIPT} '%h'\"\n    \
             IdentityFile ~/.ssh/id_oneburst\n    \
             IdentityFile ~/.ssh/id_ed25519\n    \
             IdentityFile ~/.ssh/id_ecdsa\n    \
             IdentityFile ~/.ssh/id_rsa\n    \
             StrictHostKeyChecking no\n    \
             UserKnownHostsFile /dev/null\n    \
             LogLevel ERROR\n"
    );
    files::write(KEY_SCRIPT, include_str!("node_key.sh"), PUBLIC)?;
    files::write(Path::new(CLIENT_FOLDER).join("oneburst-nodes.conf"), settings, PUBLIC).map(drop)
}
