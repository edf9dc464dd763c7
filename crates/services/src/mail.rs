//! Slurm's `MailProg`, which hands the mail of `--mail-type` to the administrator's relay.

use std::ffi::OsString;
use std::time::Duration;

use lettre::message::header::ContentType;
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::extension::ClientId;
use lettre::{Message, SmtpTransport, Transport};
use oneburst_appliance::files::{self, Access, PRIVATE, PUBLIC_DIR};
use oneburst_appliance::guest::STATE_DIR;
use oneburst_appliance::guest::system::{self, in_state};
use oneburst_cluster::Mail;
use oneburst_model::printable;

use crate::output_pattern::output_file;
use crate::{Error, Result};

/// Slurm takes no arguments in `MailProg`, so this script adds one.
pub const PROGRAM: &str = "/var/lib/oneburst/site/send-mail";
const THROUGH_THE_RELAY: &str = "exec /usr/bin/oneburst mail \"$@\"\n";
/// Slurm's own default, for an administrator who has installed a mailer and has no `[mail]`.
const THROUGH_THE_SYSTEM: &str = "[ -x /usr/bin/mail ] && exec /usr/bin/mail \"$@\"\n";
/// How the subject of a mail about all of an array's tasks begins.
const ARRAY_SUMMARY: &str = "Slurm Array Summary";
const SETTINGS: &str = "mail.json";
const LIMIT: Duration = Duration::from_secs(30);
const TLS_PORT: u16 = 465;
const SUBMISSION_PORT: u16 = 587;
const MOST_RECIPIENTS: usize = 10;
/// The lines of a mail, and the variable in which Slurm gives each.
const FACTS: [(&str, &str); 7] = [
    ("Cluster", "SLURM_CLUSTER_NAME"),
    ("Job", "SLURM_JOB_ID"),
    ("Name", "SLURM_JOB_NAME"),
    ("State", "SLURM_JOB_STATE"),
    ("Nodes", "SLURM_JOB_NODELIST"),
    ("Run time", "SLURM_JOB_RUN_TIME"),
    ("Folder", "SLURM_JOB_WORK_DIR"),
];

/// The arguments that Slurm gives its `MailProg`. The subject has the job's name, which may be any bytes.
#[derive(clap::Args)]
pub struct Args {
    #[arg(short, allow_hyphen_values = true)]
    subject: OsString,
    /// Addresses or users' names, separated by commas
    #[arg(allow_hyphen_values = true)]
    recipients: String,
}

/// The program is there without `[mail]` too, since slurmctld logs an error at each start if it has none.
pub fn reconcile(mail: Option<&Mail>) -> Result<()> {
    files::make_dir(STATE_DIR, PUBLIC_DIR)?;
    let script = match mail {
        Some(mail) => {
            files::write(in_state(SETTINGS), serde_json::json!(mail).to_string(), PRIVATE.owned_by("slurm"))?;
            format!("#!/bin/sh\n{THROUGH_THE_RELAY}")
        }
        None => {
            system::remove(in_state(SETTINGS))?;
            format!("#!/bin/sh\n{THROUGH_THE_SYSTEM}{THROUGH_THE_RELAY}")
        }
    };
    Ok(files::write(PROGRAM, script, Access { mode: 0o755, owner: None }).map(drop)?)
}

pub fn send(args: &Args) -> Result<String> {
    let refusal = if in_state(SETTINGS).exists() {
        "only root and slurm can send mail"
    } else {
        "no mail is sent, since the cluster file has no [mail]"
    };
    let mail: Mail = system::load(in_state(SETTINGS)).ok_or_else(|| Error::Refused(refusal.to_owned()))?;
    let message = compose(&mail, args, |name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))?;
    let doing = format!("hand mail to {}", mail.relay);
    transport(&mail).and_then(|relay| relay.send(&message)).map_err(Error::failed(doing))?;
    Ok(format!("{} has taken the mail.", mail.relay))
}

fn compose(mail: &Mail, args: &Args, variable: impl Fn(&str) -> Option<String>) -> Result<Message> {
    let mailbox = |typed: &str| {
        let address = if typed.contains('@') { typed.to_owned() } else { format!("{typed}@{}", mail.domain()) };
        let address =
            address.parse::<lettre::Address>().map_err(Error::failed(format!("mail {:?}", printable(typed))))?;
        Ok::<_, Error>(address.into())
    };
    let recipients: Vec<_> = args.recipients.split(',').map(str::trim).filter(|it| !it.is_empty()).collect();
    if recipients.len() > MOST_RECIPIENTS {
        return Err(Error::Refused(format!("a job's mail goes to {MOST_RECIPIENTS} addresses at most")));
    }
    let subject = printable(&args.subject.to_string_lossy());
    let output = output_file(&variable, subject.starts_with(ARRAY_SUMMARY));
    let mut message = Message::builder().from(mailbox(&mail.from)?).subject(subject);
    for recipient in recipients {
        message = message.to(mailbox(recipient)?);
    }
    let facts = FACTS.iter().map(|(label, name)| (*label, variable(name))).chain([("Output", output)]);
    let body: String = facts.filter_map(|(label, value)| Some(format!("{label}: {}\n", printable(&value?)))).collect();
    let mut unique = [0; 16];
    getrandom::fill(&mut unique).map_err(Error::failed("make a message's id"))?;
    let id = format!("<{}@{}>", hex::encode(unique), mail.domain());
    message.message_id(Some(id)).header(ContentType::TEXT_PLAIN).body(body).map_err(Error::failed("write the mail"))
}

/// A password is never sent without TLS.
fn transport(mail: &Mail) -> Result<SmtpTransport, lettre::transport::smtp::Error> {
    let (host, port) = mail.host_and_port().unwrap_or_default();
    let login = mail.user.clone().zip(mail.password.clone());
    let mut relay = match port {
        TLS_PORT => SmtpTransport::relay(host)?,
        _ if port == SUBMISSION_PORT || login.is_some() => SmtpTransport::starttls_relay(host)?,
        _ => SmtpTransport::builder_dangerous(host),
    };
    if let Some((user, password)) = login {
        relay = relay.credentials(Credentials::new(user, password));
    }
    Ok(relay.port(port).hello_name(ClientId::Domain(mail.domain().to_owned())).timeout(Some(LIMIT)).build())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_user_names_a_job_or_a_recipient_adds_no_header() {
        let mail = Mail { from: "slurm@example.org".to_owned(), ..Mail::default() };
        let written = |subject: &str, recipients: &str| {
            let args = Args { subject: subject.into(), recipients: recipients.to_owned() };
            compose(&mail, &args, |_| Some("x".to_owned())).map(|it| String::from_utf8(it.formatted()).unwrap())
        };
        let text = written("a\r\nBcc: b@c", "ada, grace@example.net").unwrap();
        assert!(text.contains("To: ada@example.org, grace@example.net") && !text.contains("\nBcc"), "{text}");
        assert!(written("a", "b@c\r\nBcc: d@e").is_err() && written("a", &"b,".repeat(11)).is_err());
    }
}
