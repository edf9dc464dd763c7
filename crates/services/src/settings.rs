//! The service inputs, parsed once. An empty input is an unset one.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use oneburst_appliance::guest::directory::{Dn, Login, Outside, Own, Rules, Schema};
use oneburst_appliance::guest::infiniband::Subnet;
use oneburst_appliance::guest::storage::{self, Export, Mounts};
use oneburst_cluster::{Config, Mount, SlurmKind};
use oneburst_onegate::Value;

use crate::directory::new_user::NewUser;
use crate::{Error, Result};

const ENABLE: &str = "ONEAPP_LDAP_ENABLE";
const DOMAIN: &str = "ONEAPP_LDAP_DOMAIN";
const URL: &str = "ONEAPP_LDAP_URL";
const CA: &str = "ONEAPP_LDAP_CA";
const START_TLS: &str = "ONEAPP_LDAP_STARTTLS";
const SCHEMA: &str = "ONEAPP_LDAP_SCHEMA";
const ID_MAPPING: &str = "ONEAPP_LDAP_ID_MAPPING";
const ALLOW_GROUPS: &str = "ONEAPP_LDAP_ALLOW_GROUPS";
const ADMIN_USER: &str = "ONEAPP_LDAP_ADMIN_USER";
const BIND_USER: &str = "ONEAPP_LDAP_BIND_USER";
const BIND_PASSWORD: &str = "ONEAPP_LDAP_BIND_PASSWORD";
const HOME: &str = "ONEAPP_SLURM_NFS_HOME";
const SCRATCH: &str = "ONEAPP_SLURM_NFS_SCRATCH";
const SUBNET: &str = "ONEAPP_SLURM_IPOIB_SUBNET";

/// The service inputs, checked. They hold passwords, and so have no `Debug`.
pub struct Settings {
    pub cluster: String,
    pub directory: Directory,
    pub home: Home,
    pub scratch: Option<Export>,
    pub mounts: Vec<Mount>,
    pub infiniband: Option<Subnet>,
    pub accounting: bool,
    pub first_user: Option<NewUser>,
    /// OneSlurm's `LDAP_*` attributes but for the URL.
    attributes: [(&'static str, &'static str, String); 4],
}

pub enum Directory {
    None,
    Own(Own),
    Outside(Outside),
}

#[derive(Debug, PartialEq)]
pub enum Home {
    Controller,
    Outside(Export),
    /// The site shares it by other means, or not at all.
    Untouched,
}

struct Inputs<'a>(&'a Config);

impl Inputs<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.0.inputs.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn parse<T>(&self, name: &'static str, read: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        self.text(name).map(read).transpose().map_err(|problem| Error::input(name, problem))
    }

    fn flag(&self, name: &'static str) -> Result<Option<bool>> {
        self.parse(name, |text| match text.to_ascii_lowercase().as_str() {
            "yes" | "y" | "true" | "on" | "1" => Ok(true),
            "no" | "n" | "false" | "off" | "0" => Ok(false),
            _ => Err(format!("is {text:?}: set it to YES or NO")),
        })
    }

    fn base(&self) -> Result<Dn> {
        Dn::base(self.text(DOMAIN).unwrap_or("slurm.local")).map_err(|problem| Error::input(DOMAIN, problem))
    }

    fn own(&self) -> Result<Own> {
        let base = self.base()?;
        let admin =
            base.user(self.text(ADMIN_USER).unwrap_or("admin")).map_err(|problem| Error::input(ADMIN_USER, problem))?;
        let password =
            self.0.inputs.get("ONEAPP_LDAP_ADMIN_PASSWORD").filter(|password| !password.trim().is_empty()).cloned();
        if password.is_some() && !admin.is_under(&base) {
            return Err(Error::input(ADMIN_USER, format!("is {admin}, which is not under the base DN {base}")));
        }
        Ok(Own { base, admin, password, allowed_groups: self.allowed_groups() })
    }

    fn outside(&self, urls: Vec<String>) -> Result<Outside> {
        let base = self.base()?;
        let rules = self.rules()?;
        let bind_user = |name: &str| match name.contains(['@', '\\']) && !name.contains('=') {
            true if name.contains(char::is_control) => Err("holds a line break or a tab".to_owned()),
            true if rules.schema == Schema::ActiveDirectory => Ok(name.to_owned()),
            _ => base.user(name).map(|dn| dn.to_string()),
        };
        let login = match (self.parse(BIND_USER, bind_user)?, self.text(BIND_PASSWORD)) {
            (None, _) => None,
            // A server may take that for an anonymous login.
            (Some(_), None) => return Err(Error::input(BIND_PASSWORD, "is empty: set it, or leave out the bind user")),
            (_, Some(password)) if password.contains(char::is_control) => {
                return Err(Error::input(BIND_PASSWORD, "holds a line break or a tab, which SSSD cannot take"));
            }
            (Some(user), Some(password)) => Some(Login { user, password: password.to_owned() }),
        };
        let (authority, start_tls) = (self.parse(CA, certificates)?, self.flag(START_TLS)?.unwrap_or(true));
        Ok(Outside { urls, base, login, authority, start_tls, rules })
    }

    fn rules(&self) -> Result<Rules> {
        let schema =
            self.parse(SCHEMA, |text| match text.to_ascii_lowercase().replace([' ', '-', '_'], "").as_str() {
                "rfc2307" => Ok(Schema::Rfc2307),
                "rfc2307bis" => Ok(Schema::Rfc2307bis),
                "ad" | "activedirectory" => Ok(Schema::ActiveDirectory),
                _ => Err(format!("is {text:?}: set it to rfc2307, rfc2307bis or ad")),
            })?;
        let (schema, maps_ids) = (schema.unwrap_or_default(), self.flag(ID_MAPPING)?);
        if maps_ids == Some(true) && schema != Schema::ActiveDirectory {
            return Err(Error::input(ID_MAPPING, format!("is only for an Active Directory: set {SCHEMA}=ad too")));
        }
        let maps_ids = maps_ids.unwrap_or(schema == Schema::ActiveDirectory);
        Ok(Rules { schema, maps_ids, allowed_groups: self.allowed_groups() })
    }

    /// A group's name may hold spaces.
    fn allowed_groups(&self) -> Vec<String> {
        let names = self.text(ALLOW_GROUPS).unwrap_or_default().split([',', '\n']).map(str::trim);
        names.filter(|name| !name.is_empty()).map(str::to_owned).collect()
    }
}

impl Settings {
    pub fn read(config: &Config) -> Result<Self> {
        let inputs = Inputs(config);
        let is_attached = config.slurm_kind() == SlurmKind::Attached;
        let directory = match inputs.flag(ENABLE)? {
            Some(true) if is_attached => {
                let problem = format!("would start a directory on the site's head node: name the site's own in {URL}");
                return Err(Error::input(ENABLE, problem));
            }
            Some(true) => Directory::Own(inputs.own()?),
            _ => match inputs.parse(URL, urls)? {
                Some(urls) => Directory::Outside(inputs.outside(urls)?),
                None => Directory::None,
            },
        };
        if config.first_user.is_some() && !matches!(directory, Directory::Own(_)) {
            return Err(Error::input(ENABLE, "is not YES, and [first_user] needs that directory: take the table out"));
        }
        let home = match inputs.text(HOME) {
            Some(text) if ["none", "no"].contains(&text.to_ascii_lowercase().as_str()) => Home::Untouched,
            None if is_attached || config.mounts.iter().any(|mount| mount.path == Path::new(storage::HOME)) => {
                Home::Untouched
            }
            _ => inputs.parse(HOME, str::parse)?.map_or(Home::Controller, Home::Outside),
        };
        let infiniband = match inputs.flag("ONEAPP_SLURM_INFINIBAND_ENABLE")? {
            Some(true) => Some(inputs.parse(SUBNET, str::parse)?.ok_or_else(|| {
                Error::input(SUBNET, "is empty, and InfiniBand needs it: give a subnet such as 10.20.0.0/16")
            })?),
            _ => None,
        };
        let shown = |value: Option<&str>| value.filter(|_| !matches!(directory, Directory::None)).unwrap_or("").into();
        let (domain, bind_user) = (inputs.base().ok().map(|base| base.as_domain()), inputs.text(BIND_USER));
        let attributes = [
            ("LDAP_DOMAIN", "LDAP_DOMAIN_BASE64URL", shown(domain.as_deref())),
            ("LDAP_ADMIN_USER", "LDAP_ADMIN_USER_BASE64URL", shown(inputs.text(ADMIN_USER).or(Some("admin")))),
            ("LDAP_BIND_USER", "LDAP_BIND_USER_BASE64URL", shown(bind_user)),
            ("LDAP_BIND_PASSWORD", "LDAP_BIND_PASSWORD_BASE64URL", shown(bind_user.and(inputs.text(BIND_PASSWORD)))),
        ];
        let scratch = inputs.parse(SCRATCH, str::parse)?;
        let by_inputs =
            [(HOME, storage::HOME, matches!(home, Home::Outside(_))), (SCRATCH, storage::SCRATCH, scratch.is_some())];
        for (input, place, is_set) in by_inputs {
            if is_set && config.mounts.iter().any(|mount| mount.path == Path::new(place)) {
                return Err(Error::input(input, format!("is set, and [[mounts]] has {place} too: keep one")));
            }
        }
        Ok(Self {
            cluster: config.name.to_lowercase(),
            scratch,
            mounts: config.mounts.clone(),
            accounting: config.accounting,
            first_user: config.first_user.as_ref().map(NewUser::from),
            directory,
            home,
            infiniband,
            attributes,
        })
    }

    /// The hosts that a worker must reach for its users and its files.
    pub fn servers(&self) -> Vec<String> {
        let urls = if let Directory::Outside(outside) = &self.directory { outside.urls.as_slice() } else { &[] };
        let of_users = urls.iter().filter_map(|url| Some(url::Url::parse(url).ok()?.host_str()?.to_owned()));
        of_users.chain(self.shares().all().iter().filter_map(|mount| Some(mount.server()?.to_owned()))).collect()
    }

    /// The mounts from other hosts than the controller.
    pub fn shares(&self) -> Mounts {
        let home = if let Home::Outside(export) = &self.home { Some(export.clone()) } else { None };
        Mounts { controller_home: false, home, scratch: self.scratch.clone(), others: self.mounts.clone() }
    }

    /// What OneSlurm publishes. A value that OneGate cannot keep, such as a DN, goes under a second key, encoded.
    pub fn attributes(&self, controller: std::net::Ipv4Addr) -> Vec<(&'static str, Value)> {
        let url = match &self.directory {
            Directory::None => String::new(),
            Directory::Own(_) => format!("ldap://{controller}"),
            Directory::Outside(outside) => outside.urls.join(" "),
        };
        let url = ("LDAP_URL", "LDAP_URL_BASE64URL", url);
        let publish = |(key, other_key, text): &(_, _, String)| match Value::plain(text) {
            Ok(value) => vec![(*key, value)],
            Err(_) => vec![(*key, Value::base64url(b"")), (*other_key, Value::base64url(text.as_bytes()))],
        };
        [&url].into_iter().chain(&self.attributes).flat_map(publish).collect()
    }
}

fn urls(text: &str) -> Result<Vec<String>, String> {
    let one = |word: &str| {
        let whole = if word.contains("://") { word.to_owned() } else { format!("ldap://{word}") };
        let url = url::Url::parse(&whole).ok().filter(|url| {
            ["ldap", "ldaps"].contains(&url.scheme()) && url.path().len() <= 1 && url.authority().find('@').is_none()
        });
        let url = url.filter(|url| url.host_str().is_some_and(|host| !host.is_empty()));
        // Not quoted, since a URL may hold a password.
        let advice = "must be ldap://host or ldaps://host, with or without a port, and with no user or base DN";
        url.map(|url| format!("{}://{}", url.scheme(), url.authority())).ok_or(advice.to_owned())
    };
    let urls: Vec<_> = text.split([',', ' ']).filter(|word| !word.is_empty()).map(one).collect::<Result<_, _>>()?;
    if urls.is_empty() { Err("names no server".to_owned()) } else { Ok(urls) }
}

/// PEM, the same in base64, or the path of a file with it. A form in a browser turns line breaks into spaces.
fn certificates(text: &str) -> Result<String, String> {
    let squeezed = |text: &str| text.split_whitespace().collect::<String>();
    let pem = match STANDARD.decode(squeezed(text)) {
        _ if text.starts_with('/') => std::fs::read(text).map_err(|cause| format!("names {text}: {cause}"))?,
        Ok(decoded) => decoded,
        Err(_) => text.into(),
    };
    let block = |block: &str| {
        let der = STANDARD.decode(squeezed(block.split_once("-----END CERTIFICATE-----")?.0)).ok()?;
        rustls::RootCertStore::empty().add(der.as_slice().into()).ok()?;
        let body = STANDARD.encode(der);
        let lines: Vec<_> = body.as_bytes().chunks(64).map(String::from_utf8_lossy).collect();
        Some(format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", lines.join("\n")))
    };
    let all: Option<String> =
        String::from_utf8_lossy(&pem).split("-----BEGIN CERTIFICATE-----").skip(1).map(block).collect();
    all.filter(|all| !all.is_empty()).ok_or("is no certificate: give PEM, PEM in base64, or a file's path".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(inputs: &[(&str, &str)]) -> Result<Settings> {
        let inputs = inputs.iter().map(|(name, value)| (format!("ONEAPP_{name}"), value.to_string())).collect();
        Settings::read(&Config { inputs, ..Config::default() })
    }

    fn published(inputs: &[(&str, &str)]) -> Vec<String> {
        let attributes = read(inputs).unwrap().attributes([10, 0, 0, 2].into());
        attributes.iter().map(|(key, value)| format!("{key}={}", value.as_str())).collect()
    }

    #[test]
    fn the_own_directory_wins_over_a_url_and_its_password_is_not_published() {
        let inputs = [("LDAP_ENABLE", " yes "), ("LDAP_URL", "?"), ("LDAP_ADMIN_PASSWORD", "secret")];
        let expected = "LDAP_URL=ldap://10.0.0.2 LDAP_DOMAIN=slurm.local LDAP_ADMIN_USER=admin LDAP_BIND_USER= LDAP_BIND_PASSWORD=";
        assert_eq!(published(&inputs).join(" "), expected);
    }

    #[test]
    fn without_a_directory_every_attribute_is_empty() {
        let inputs = [("LDAP_ENABLE", ""), ("LDAP_BIND_USER", "reader"), ("LDAP_BIND_PASSWORD", "secret")];
        assert!(published(&inputs).iter().all(|attribute| attribute.ends_with('=')));
    }

    #[test]
    fn a_value_that_onegate_cannot_keep_is_published_encoded() {
        let inputs = [("LDAP_URL", "a, LDAPS://b:1/"), ("LDAP_DOMAIN", "o=x")];
        let expected = ["LDAP_URL=ldap://a ldaps://b:1", "LDAP_DOMAIN=", "LDAP_DOMAIN_BASE64URL=bz14"];
        assert_eq!(published(&inputs)[..3], expected);
    }

    #[test]
    fn a_bad_input_is_named_and_no_password_is_quoted() {
        let cases: [(&[(&str, &str)], &str); 10] = [
            (&[("LDAP_URL", "a"), ("LDAP_SCHEMA", "windows")], "LDAP_SCHEMA"),
            (&[("LDAP_URL", "a"), ("LDAP_ID_MAPPING", "yes")], "LDAP_ID_MAPPING"),
            (&[("LDAP_ENABLE", "perhaps")], "LDAP_ENABLE"),
            (&[("LDAP_URL", "ldap://me:secret@host")], "LDAP_URL"),
            (&[("LDAP_URL", "ldap://")], "LDAP_URL"),
            (&[("LDAP_URL", "a"), ("LDAP_BIND_USER", "me")], "LDAP_BIND_PASSWORD"),
            (&[("LDAP_URL", "a"), ("LDAP_BIND_USER", "me"), ("LDAP_BIND_PASSWORD", "secret\nx")], "LDAP_BIND_PASSWORD"),
            (&[("LDAP_URL", "a"), ("LDAP_CA", "secret")], "LDAP_CA"),
            (&[("SLURM_NFS_HOME", "/export")], "SLURM_NFS_HOME"),
            (&[("SLURM_INFINIBAND_ENABLE", "1")], "SLURM_IPOIB_SUBNET"),
        ];
        for (inputs, name) in cases {
            let error = read(inputs).err().unwrap().to_string();
            assert!(error.starts_with(&format!("ONEAPP_{name} ")) && !error.contains("secret"), "{error}");
        }
    }

    #[test]
    fn a_certificate_is_read_on_one_line_and_in_base64() {
        let pem = rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap().cert.pem();
        for typed in [pem.clone(), pem.replace('\n', " "), pem.replace('\n', "\r\n"), STANDARD.encode(&pem)] {
            assert_eq!(certificates(&typed).unwrap(), pem);
        }
    }
}
