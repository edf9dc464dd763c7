//! Who may log in to this VM, by any means: sshd asks PAM's account stack also of those who come with a key.
//!
//! A VM with nobody to turn away is left as its image made it, which costs a worker's join nothing.

use std::collections::BTreeSet;
use std::path::Path;

use crate::files::{self, PUBLIC};
use crate::guest::{Error, Result, system};

/// One name a line. On the controller, oneburst's `job_submit.lua` reads it too.
const DENIED_USERS: &str = "/etc/security/oneburst-denied-users";
const ALLOWED_GROUPS: &str = "/etc/security/oneburst-allowed-groups";
/// The stack that every service includes: Debian's, and that of Red Hat's family.
const ACCOUNT_STACKS: [&str; 2] = ["/etc/pam.d/common-account", "/etc/pam.d/password-auth"];

/// Turns these users away, and no others.
pub fn deny_users(names: &BTreeSet<String>) -> Result<()> {
    let rule = format!("account requisite pam_listfile.so item=user sense=deny file={DENIED_USERS} onerr=succeed\n");
    enforce(DENIED_USERS, names.iter(), &rule)
}

/// Admits only local users and the members of these groups. With no group, it admits everyone.
pub fn allow_only_groups(names: &[String]) -> Result<()> {
    let rule = format!(
        "account [success=1 default=ignore] pam_localuser.so\n\
         account requisite pam_listfile.so item=group sense=allow file={ALLOWED_GROUPS} onerr=succeed\n"
    );
    enforce(ALLOWED_GROUPS, names.iter(), &rule)
}

/// The `rule` stays once it is there, since it does nothing while its list is missing.
fn enforce<'a>(list: &str, names: impl Iterator<Item = &'a String>, rule: &str) -> Result<()> {
    let lines: String = names.filter(|name| !name.contains(char::is_control)).map(|name| format!("{name}\n")).collect();
    if lines.is_empty() {
        return system::remove(list);
    }
    files::write(list, lines, PUBLIC)?;
    let stack = ACCOUNT_STACKS.iter().map(Path::new).find(|stack| stack.exists());
    let stack = stack.ok_or_else(|| Error::failed("restrict logins")(format!("{} is missing", ACCOUNT_STACKS[0])))?;
    let text = system::read(stack);
    if text.contains(list) {
        return Ok(());
    }
    // At the top it comes before any `sufficient` line, and outside the block that pam-auth-update rewrites.
    system::rewrite(stack, &format!("# Added by oneburst.\n{rule}{text}"))
}
