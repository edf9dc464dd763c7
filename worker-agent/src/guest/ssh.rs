//! The host keys that sshd needs before it starts.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context as _;
use oneburst_model::program::{USUAL_LIMIT, command, run};

const SSH_DIR: &str = "/etc/ssh";
/// An RSA key would take seconds to make.
const HOST_KEY_TYPES: [&str; 2] = ["ed25519", "ecdsa"];

/// A login node's agent may install its key meanwhile, so no file is ever replaced.
pub async fn make_host_keys() -> anyhow::Result<()> {
    for kind in HOST_KEY_TYPES {
        let name = format!("ssh_host_{kind}_key");
        if Path::new(SSH_DIR).join(&name).exists() {
            continue;
        }
        let draft = tempfile::tempdir_in(SSH_DIR)?;
        let mut keygen = command("ssh-keygen");
        keygen.args(["-q", "-t", kind, "-N", "", "-f"]).arg(draft.path().join(&name));
        run(&mut keygen, USUAL_LIMIT).await.context("ssh-keygen")?;
        let link = |file: &String| {
            std::fs::File::open(draft.path().join(file))?.sync_all()?;
            std::fs::hard_link(draft.path().join(file), Path::new(SSH_DIR).join(file))
        };
        match [name.clone(), format!("{name}.pub")].iter().try_for_each(link) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            linked => linked.with_context(|| format!("cannot write {name}"))?,
        }
    }
    Ok(())
}
