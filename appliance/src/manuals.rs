//! Man pages and shell completions, made from a program's own description of its command line.

use std::fs;
use std::path::Path;

use clap_complete::Shell;

use crate::{Error, Result};

/// Writes them under `dir`, laid out as Debian lays out `/usr/share`.
pub fn write(mut command: clap::Command, dir: &Path) -> Result<()> {
    let name = command.get_name().to_owned();
    let pages = dir.join("man/man1");
    fs::create_dir_all(&pages)
        .and_then(|()| clap_mangen::generate_to(command.clone(), &pages))
        .map_err(Error::on("write man pages to", &pages))?;
    for (shell, folder, file) in [
        (Shell::Bash, "bash-completion/completions", name.clone()),
        (Shell::Zsh, "zsh/vendor-completions", format!("_{name}")),
        (Shell::Fish, "fish/vendor_completions.d", format!("{name}.fish")),
    ] {
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut command, &name, &mut script);
        let folder = dir.join(folder);
        fs::create_dir_all(&folder)
            .and_then(|()| fs::write(folder.join(&file), script))
            .map_err(Error::on("write", folder.join(&file)))?;
    }
    Ok(())
}
