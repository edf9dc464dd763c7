//! Who runs `init`: their name, and their SSH key.

use std::path::Path;

use oneburst_cluster::SshKey;
use oneburst_model::check_user_name;
use oneburst_opennebula::{Cloud, User};

use crate::cli::Init;
use crate::template::read_ssh_key;
use crate::{Console, Error};

/// Those that `ssh` tries by itself.
const USUAL_KEYS: [&str; 3] = [".ssh/id_ed25519.pub", ".ssh/id_ecdsa.pub", ".ssh/id_rsa.pub"];
/// These name an office, and not a person. A user's own group of such a name would also be let in to the controller.
const NO_PERSONS: [&str; 5] = ["root", "admin", "oneadmin", "sudo", "wheel"];

pub struct Person {
    pub name: String,
    pub key: SshKey,
}

impl Person {
    pub fn find(cloud: &Cloud, user: &User, options: &Init, console: &mut Console<'_>) -> Result<Self, Error> {
        let own_key = || {
            let home = std::env::home_dir()?;
            USUAL_KEYS.iter().find_map(|file| read_ssh_key(&home.join(file)).ok())
        };
        let key = match (&options.ssh_key, own_key().or_else(|| user.ssh_keys().next())) {
            (Some(file), _) => read_ssh_key(file)?,
            (None, Some(key)) => key,
            (None, None) => {
                let question = "Which file has your public SSH key? `ssh-keygen` makes one.";
                read_ssh_key(Path::new(&options.answer(question, "--ssh-key", console)?))?
            }
        };
        let own_names = ["SUDO_USER", "USER"].map(|variable| std::env::var(variable).unwrap_or_default());
        let usual = || usual_name(own_names.iter().map(String::as_str).chain([cloud.user_name()]));
        Ok(Self { name: options.user.clone().unwrap_or_else(usual), key })
    }
}

/// The first of these that can name a researcher, less any domain.
fn usual_name<'a>(names: impl Iterator<Item = &'a str>) -> String {
    let mut plain = names.filter_map(|name| name.split('@').next()).map(str::to_lowercase);
    let fit = plain.find(|name| check_user_name(name).is_ok() && !NO_PERSONS.contains(&name.as_str()));
    fit.unwrap_or_else(|| "researcher".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_user_is_never_root_and_has_a_name_that_the_directory_takes() {
        assert_eq!(usual_name(["", "root", "Ada.Example@example.org"].into_iter()), "ada.example");
        assert_eq!(usual_name(["DOMAIN\\ada", "oneadmin"].into_iter()), "researcher");
    }
}
