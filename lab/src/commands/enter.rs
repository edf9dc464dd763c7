//! `exec` and `ssh`: running a command inside a VM.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::setsid;
use oneburst_model::CONTROLLER_ROLE;

use crate::process;
use crate::protocol::{Location, Request};
use crate::registry::Lab;
use crate::vm::{Environment, LAB_KEY, isolation};

pub fn exec(lab: &Lab, vm: &str, user: &str, words: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = words.split_first().context("give a command after `--`")?;
    let mut environment = enter(lab, vm)?.environment;
    environment.extend(std::env::var("TERM").map(|term| ("TERM".to_owned(), term)));
    if user == "root" {
        return run_in_foreground(Command::new(program).args(arguments).current_dir("/root"), &environment);
    }
    // Only the VM's own programs can look a user up the way that the VM does.
    let mut getent = Command::new("/usr/bin/getent");
    let found = process::output(getent.env_clear().args(["passwd", "--", user]), Duration::from_secs(30))?;
    let found = String::from_utf8_lossy(&found.stdout);
    let account = Account::parse(&found).with_context(|| format!("VM {vm} has no user {user}"))?;
    let own = [("HOME", account.home), ("USER", account.name), ("LOGNAME", account.name)];
    environment.extend(own.map(|(name, value)| (name.to_owned(), value.to_owned())));
    let mut command = Command::new("/usr/bin/setpriv");
    command.args(["--reuid", account.uid, "--regid", account.gid, "--init-groups", "--pdeathsig", "keep", "--"]);
    command.args(words).current_dir(if Path::new(account.home).is_dir() { account.home } else { "/" });
    run_in_foreground(&mut command, &environment)
}

/// The client runs on the controller too, because nothing outside the lab can reach its network.
pub fn ssh(lab: &Lab, user: &str, words: &[String]) -> Result<ExitCode> {
    let controller = enter(lab, CONTROLLER_ROLE)?;
    let mut command = Command::new("/usr/bin/ssh");
    // A controller that has only just booted may not be listening yet.
    command.args(["-o", "ConnectionAttempts=5", "-o", "ConnectTimeout=30", "-o", "LogLevel=ERROR"]);
    command.args(["-i", LAB_KEY, "-l", user, "--"]).arg(controller.ip.to_string());
    command.args(remote_line(words)?);
    run_in_foreground(&mut command, &std::env::var("TERM").map(|term| ("TERM".to_owned(), term)).into_iter().collect())
}

/// One word is a line for the user's shell. Several are a command and its arguments, which arrive as they are.
fn remote_line(words: &[String]) -> Result<Option<String>> {
    Ok(match words {
        [] => None,
        [line] => Some(line.clone()),
        _ => Some(shlex::try_join(words.iter().map(String::as_str))?),
    })
}

fn enter(lab: &Lab, vm: &str) -> Result<Location> {
    let location: Location = lab.ask(Request::Locate { vm: vm.to_owned() })?;
    let pid = location.pid.with_context(|| format!("VM {vm} is not running; `vms --all` shows its state"))?;
    let process = lab.seen_from_host(&Path::new("/proc").join(pid.to_string()))?;
    isolation::enter(&process).with_context(|| format!("cannot enter VM {vm}, which may just have stopped"))?;
    Ok(location)
}

/// Runs the command for as long as it takes, which is the caller's to limit: it is hung up on when this process ends.
fn run_in_foreground(command: &mut Command, environment: &Environment) -> Result<ExitCode> {
    let on_terminal = std::io::stdin().is_terminal();
    if on_terminal {
        // The terminal sends these to the command too, which decides what they mean.
        SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    }
    let prepare = move || {
        if !on_terminal {
            // Start a new session, so that a signal to the command's process group cannot reach the host's processes.
            setsid()?;
        }
        process::withhold_descriptors();
        SigSet::empty().thread_set_mask()?;
        Ok(prctl::set_pdeathsig(Signal::SIGHUP)?)
    };
    // SAFETY: the closure makes system calls only.
    unsafe { command.env_clear().envs(environment).pre_exec(prepare) };
    match command.status() {
        Ok(status) => {
            Ok(ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8))
        }
        Err(error) => {
            eprintln!("oneburst-lab: cannot run {} in the VM: {error}", command.get_program().display());
            Ok(ExitCode::from(if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }))
        }
    }
}

#[derive(Debug, PartialEq)]
struct Account<'a> {
    name: &'a str,
    uid: &'a str,
    gid: &'a str,
    home: &'a str,
}

impl<'a> Account<'a> {
    fn parse(passwd: &'a str) -> Option<Self> {
        match passwd.split(':').collect::<Vec<_>>()[..] {
            [name, _, uid, gid, _, home, _] => Some(Self { name, uid, gid, home }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_survive_the_remote_shell_and_a_single_line_is_left_to_it() {
        let line = |words: &[&str]| remote_line(&words.iter().map(ToString::to_string).collect::<Vec<_>>()).unwrap();
        let words = ["sbatch", "--wrap", "echo $HOME; it's"];
        assert_eq!(shlex::split(&line(&words).unwrap()).unwrap(), words);
        assert_eq!(line(&["sinfo | wc -l"]).unwrap(), "sinfo | wc -l");
        assert_eq!(line(&[]), None);
    }

    #[test]
    fn an_account_is_read_from_its_passwd_line() {
        let account = Account::parse("ada:x:1001:100:Ada L.:/home/ada:/bin/bash\n");
        assert_eq!(account, Some(Account { name: "ada", uid: "1001", gid: "100", home: "/home/ada" }));
        assert_eq!(Account::parse(""), None);
    }
}
