//! `[mail]`, with a relay on the controller's loopback that keeps what it is told.

use oneburst_tests::{Lab, wait_for_words};

use crate::logins::{assert_hidden, refusal};
use crate::{PASSWORD, workers};

const RELAY: &str = r#"use IO::Socket::INET;
my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:2525", Listen => 5) or die;
fork and exit;
$| = 1;
while (my $caller = $server->accept) {
    print $caller "220 relay\r\n";
    while (<$caller>) {
        print;
        if (/^DATA/) {
            print $caller "354 go on\r\n";
            while (<$caller>) { print; last if /^[.]\r/ }
        }
        print $caller "250 fine\r\n";
    }
}"#;

#[test]
fn a_job_s_mail_reaches_the_relay_and_a_password_never_goes_there_in_the_clear() {
    let lab = Lab::up(&(workers(1) + "mail = { relay = '127.0.0.1:2525', from = 'slurm@example.org' }\n"));
    lab.put("relay.pl", RELAY);
    lab.root("setsid perl /etc/oneburst/relay.pl >/root/heard 2>&1");
    lab.user("sbatch --mail-type=END --job-name='-a $(b)' --output=run.%3j.%N.txt --wrap true");
    let heard = wait_for_words("QUIT", || lab.root("cat /root/heard"));
    for words in ["MAIL FROM:<slurm@example.org>", "RCPT TO:<researcher@example.org>", "Name: -a $(b)", "Ended"] {
        assert!(heard.contains(words), "{heard}");
    }
    assert!(heard.contains(&format!("Output: {}\r", lab.user("ls $PWD/run.001.*"))), "{heard}");
    // A name in Latin-1.
    lab.user(r"sbatch --mail-type=END --mail-user=ada --job-name=$(printf 'caf\351') --wrap true");
    wait_for_words("Name: caf=EF=BF=BD", || lab.root("cat /root/heard"));

    lab.configure(&format!("[mail]\nuser = 'slurm'\npassword = {}", serde_json::json!(PASSWORD)));
    assert!(lab.root("chmod 600 /etc/oneburst/config.toml; oneburst config apply").contains("mail.password changes"));
    wait_for_words("STARTTLS", || refusal(&lab, "oneburst mail -s Test ada 2>&1 >/dev/null | cat >&2; false"));
    assert!(!lab.root("cat /root/heard").contains("AUTH"));
    assert_hidden(&lab, PASSWORD);
}
