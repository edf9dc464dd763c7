//! Keys and passwords, as people hand them over.

use std::io::{BufRead, IsTerminal, Read, stdin};
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};
use oneburst_appliance::named_files;

use crate::{Error, Result};

const LONGEST_KEY_FILE: u64 = 1 << 20;

pub fn ssh_keys(files: &[PathBuf]) -> Result<Vec<String>> {
    let mut keys = Vec::new();
    for path in files {
        let mut text = String::new();
        let source = named_files::input_name(path);
        let read = named_files::open_input(path).and_then(|file| file.take(LONGEST_KEY_FILE).read_to_string(&mut text));
        read.map_err(Error::on("read", &source))?;
        keys.extend(keys_in(&text).map_err(|problem| Error::Refused(format!("{source} {problem}")))?);
    }
    Ok(keys)
}

pub fn keys_in(text: &str) -> Result<Vec<String>, &'static str> {
    if text.contains("PRIVATE KEY") {
        return Err("is a private key: give the public one, whose name ends in .pub");
    }
    // A key's data begins with its own type, after four bytes of length.
    let is_key = |line: &str| {
        line.split_whitespace().collect::<Vec<_>>().windows(2).any(|pair| {
            STANDARD
                .decode(pair[1])
                .is_ok_and(|data| data.get(4..).is_some_and(|it| it.starts_with(pair[0].as_bytes())))
        })
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let keys: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(String::from).collect();
    if !keys.is_empty() && keys.iter().all(|key| is_key(key)) {
        Ok(keys)
    } else {
        Err("is not a list of OpenSSH public keys, one a line; `ssh-keygen -i` converts other formats")
    }
}

/// Asked for twice at a terminal. Otherwise the first line of the input.
pub fn password() -> Result<String> {
    let password = if stdin().is_terminal() {
        let first = ask("New password: ")?;
        if ask("Again: ")? != first {
            return Err(Error::Refused("the two passwords differ; nothing has changed".to_owned()));
        }
        first
    } else {
        read_line()?
    };
    if password.is_empty() {
        Err(Error::Refused("the password is empty; nothing has changed".to_owned()))
    } else {
        Ok(password)
    }
}

fn ask(prompt: &str) -> Result<String> {
    let usual = tcgetattr(stdin()).map_err(Error::failed("read the terminal's settings"))?;
    let mut silent = usual.clone();
    silent.local_flags = (usual.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
    tcsetattr(stdin(), SetArg::TCSANOW, &silent).map_err(Error::failed("hide what is typed"))?;
    eprint!("{prompt}");
    let line = read_line();
    tcsetattr(stdin(), SetArg::TCSANOW, &usual).map_err(Error::failed("reset the terminal"))?;
    line
}

fn read_line() -> Result<String> {
    stdin().lock().lines().next().unwrap_or(Ok(String::new())).map_err(Error::failed("read the password"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_read_as_windows_saves_them_and_nothing_else_is() {
        let key = format!("ssh-ed25519 {} a laptop", STANDARD.encode(b"\0\0\0\x0bssh-ed25519 and the rest"));
        let file = format!("\u{feff}# mine\r\n{key} \r\n\r\nfrom=\"10.*\" {key}\r\n");
        assert_eq!(keys_in(&file).unwrap(), [key.clone(), format!("from=\"10.*\" {key}")]);
        assert!(keys_in("-----BEGIN OPENSSH PRIVATE KEY-----").unwrap_err().contains("private"));
        assert!(keys_in("").is_err() && keys_in("ssh-rsa AAAA").is_err() && keys_in(&format!("{key}\nx")).is_err());
    }
}
