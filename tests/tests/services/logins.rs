//! Logging in through the controller's sshd, as people do.

use std::io::Write;
use std::process::Stdio;

use oneburst_tests::Lab;

const SSH: &str = "ssh -F none -o LogLevel=ERROR -o NumberOfPasswordPrompts=1";

/// Runs a shell line as root on the controller, with an input that thereby stays off every command line.
#[track_caller]
pub fn feed(lab: &Lab, script: &str, input: &str) -> Result<String, String> {
    let mut command = lab.command();
    command.args(["exec", "controller", "--", "timeout", "100", "sh", "-ec", script]);
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// What a shell line says as it fails.
#[track_caller]
pub fn refusal(lab: &Lab, script: &str) -> String {
    feed(lab, script, "").expect_err(script)
}

/// Makes `/root/key` and `/root/key.pub`.
pub fn make_key(lab: &Lab) {
    lab.root("ssh-keygen -q -t ed25519 -N '' -f /root/key");
}

#[track_caller]
pub fn by_key(lab: &Lab, user: &str, script: &str) -> Result<String, String> {
    feed(lab, &format!("{SSH} -o BatchMode=yes -i /root/key {user}@localhost sh -e"), script)
}

#[track_caller]
pub fn by_password(lab: &Lab, user: &str, password: &str) -> Result<String, String> {
    let script = format!(
        "cd /root; umask 077; cat >typed; printf '#!/bin/sh\\ncat /root/typed' >ask; chmod +x ask
         SSH_ASKPASS=/root/ask SSH_ASKPASS_REQUIRE=force {SSH} -o PubkeyAuthentication=no {user}@localhost id -un"
    );
    feed(lab, &script, password)
}

/// Requires that the password is in no log or command line of any VM, and in nothing that a job can read.
#[track_caller]
pub fn assert_hidden(lab: &Lab, password: &str) {
    let logs = "cat /var/log/oneburst/* /var/log/sssd/* /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null; true";
    let files = "set +e; find /etc /run /var /tmp -type f -newer /etc/debian_version -mmin -9 -size -999k \
                 ! -path \"/var/lib/dpkg/*\" -exec cat {} + 2>/dev/null; true";
    let mut seen = vec![lab.user(files), lab.user(&format!("srun sh -c '{files}; env'"))];
    assert!(seen.iter().all(|text| text.contains("slurm-one-controller")), "the search does read files");
    for vm in ["controller".to_owned()].into_iter().chain(lab.workers().iter().map(|vm| vm.id.to_string())) {
        seen.extend([lab.log(&vm), lab.on(&vm, &format!("set +e; {logs}"))]);
    }
    // The part that no quoting changes.
    let part = password.split(['"', '\'', '\\']).next().unwrap();
    assert_eq!(seen.iter().position(|text| text.contains(part)), None);
}
