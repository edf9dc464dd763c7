//! The keys that sshd needs before it starts.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::Context as _;
use oneburst_appliance::files::{self, PRIVATE, PRIVATE_DIR};
use oneburst_onegate::Context;
use oneburst_program::{USUAL_LIMIT, command, run};

use super::value;

const SSH_DIR: &str = "/etc/ssh";
/// An RSA key would take seconds to make.
const HOST_KEY_TYPES: [&str; 2] = ["ed25519", "ecdsa"];
/// The last is cloud-init's name.
const KEY_VARIABLES: [&str; 3] = ["SSH_PUBLIC_KEY", "EC2_PUBLIC_KEY", "SSH_KEY"];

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

/// Adds the context's keys to those that are there.
pub fn authorise(context: &Context, dir: &Path) -> anyhow::Result<()> {
    let file = dir.join("authorized_keys");
    let known = match std::fs::read_to_string(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
        known => known.with_context(|| format!("cannot read {}", file.display()))?,
    };
    let mut lines: Vec<_> = known.lines().collect();
    let known_lines = lines.len();
    for key in KEY_VARIABLES.iter().filter_map(|name| value(context, name)).flat_map(str::lines).map(str::trim) {
        if !key.is_empty() && !lines.contains(&key) {
            lines.push(key);
        }
    }
    if lines.len() > known_lines {
        files::make_dir(dir, PRIVATE_DIR)?;
        files::write(file, lines.join("\n") + "\n", PRIVATE)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_is_added_once_beside_those_that_root_has() {
        let dir = tempfile::tempdir().unwrap();
        let file = dir.path().join("authorized_keys");
        std::fs::write(&file, "own").unwrap();
        let context = Context::parse("SSH_PUBLIC_KEY=' first\r\n\r\nsecond '\nEC2_PUBLIC_KEY=first").unwrap();
        (0..2).for_each(|_| authorise(&context, dir.path()).unwrap());
        assert_eq!(std::fs::read_to_string(file).unwrap(), "own\nfirst\nsecond\n");
    }
}
