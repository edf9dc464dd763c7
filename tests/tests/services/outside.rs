//! A second slapd plays the site's directory. It runs on the controller's VM, on ports of its own.

use oneburst_tests::{Lab, wait_for_words, wait_until};

use crate::logins::{assert_hidden, by_key, by_password, feed, make_key, refusal};
use crate::{PASSWORD, input, workers};

const BASE: &str = r"o=North\, South,c=NO";
const TLS: &str = "TLSCertificateFile /srv/ldap/server.pem\nTLSCertificateKeyFile /srv/ldap/server.key";

/// Only those who log in may read it. It and the user `grace` have the usual password.
fn start_directory(lab: &Lab, tls: &str) {
    make_key(lab);
    let quoted = BASE.replace('\\', r"\\");
    let script = format!(
        r#"mkdir -p /srv/ldap/data; cd /srv/ldap; umask 077; cat >password; hash=$(slappasswd -T password)
new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
for name in ca other; do $new -subj /CN=$name -keyout $name.key -out $name.pem; done
$new -subj /CN=ldap -CA ca.pem -CAkey ca.key -keyout server.key -out server.pem \
    -addext subjectAltName=IP:10.77.0.2 -addext basicConstraints=CA:FALSE
cat >slapd.conf <<'END'
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
attributetype ( 1.3.6.1.4.1.24552.500.1.1.1.13 NAME 'sshPublicKey' SYNTAX 1.3.6.1.4.1.1466.115.121.1.40 )
moduleload back_mdb
pidfile /srv/ldap/pid
{tls}
database mdb
directory /srv/ldap/data
suffix "{quoted}"
access to attrs=userPassword by anonymous auth
access to * by users write
END
slapadd -f slapd.conf <<END
dn: {BASE}
objectClass: organization

dn: cn=the reader,{BASE}
objectClass: person
sn: reader
userPassword: $hash

dn: cn=navy,{BASE}
objectClass: posixGroup
gidNumber: 5000

dn: cn=cobol,{BASE}
objectClass: posixGroup
gidNumber: 5001
memberUid: grace

dn: uid=grace,{BASE}
objectClass: account
objectClass: posixAccount
objectClass: extensibleObject
cn: grace
uidNumber: 5000
gidNumber: 5000
homeDirectory: /home/grace
userPassword: $hash
sshPublicKey: $(cat /root/key.pub)
END
slapd -f slapd.conf -h 'ldap://:3890 {}' >/dev/null 2>&1"#,
        if tls.is_empty() { "" } else { "ldaps://:6360" }
    );
    feed(lab, &script, PASSWORD).unwrap();
}

fn inputs(url: &str, base: &str, password: &str, authority: &str) -> String {
    let all = [
        ("LDAP_URL", url),
        ("LDAP_DOMAIN", base),
        ("LDAP_BIND_USER", &format!("cn=the reader,{BASE}")),
        ("LDAP_BIND_PASSWORD", password),
        ("LDAP_CA", authority),
    ];
    all.map(|(name, value)| input(name, value)).concat()
}

fn reconfigure(lab: &Lab, inputs: &str) {
    feed(lab, "mkdir -p /etc/oneburst; umask 077; cat >/etc/oneburst/config.toml", inputs).unwrap();
    lab.signal("controller", "TERM", "oneburst controller");
}

#[test]
fn its_users_log_in_and_run_jobs_and_each_mistake_has_its_own_message() {
    let lab = Lab::up(&workers(0));
    start_directory(&lab, TLS);
    let (ldaps, ca) = ("ldaps://10.77.0.2:6360", "/srv/ldap/ca.pem");
    for (wrong, words) in [
        (inputs("ldaps://10.77.0.2:1", BASE, PASSWORD, ca), "cannot reach the directory"),
        (inputs(ldaps, BASE, PASSWORD, "/srv/ldap/other.pem"), "is not trusted"),
        (inputs("ldap://10.77.0.2:3890", BASE, PASSWORD, ""), "ldap://10.77.0.2:3890 is not trusted"),
        (inputs(ldaps, "example.org", PASSWORD, ca), "shows no base DN dc=example,dc=org"),
        (inputs(ldaps, BASE, "another", ca), "refuses the password of cn=the reader"),
    ] {
        reconfigure(&lab, &wrong);
        wait_for_words(words, || lab.problems());
    }
    lab.run(&["scale", "worker", "2"]);
    let said = wait_for_words("refuses the password", || lab.log(lab.workers()[0].id));
    assert!(said.contains("takes no jobs") && lab.nodes().is_empty(), "{said}");

    reconfigure(&lab, &inputs("ldap://10.77.0.2:3890", BASE, PASSWORD, ca));
    lab.wait_for_idle(2);
    let id = "uid=5000(grace) gid=5000(navy) groups=5000(navy),5001(cobol)";
    assert_eq!(by_key(&lab, "grace", "pwd; srun -N2 id").unwrap(), format!("/home/grace\n{id}\n{id}"));
    assert_eq!(by_password(&lab, "grace", PASSWORD).unwrap(), "grace");
    assert!(lab.root("oneburst user list").contains("navy,cobol"));
    assert!(refusal(&lab, "oneburst user add ada").contains("outside directory"));
    if !Lab::runs_direct() {
        assert_eq!(lab.run(&["attribute", "controller", "LDAP_URL"]), "ldap://10.77.0.2:3890");
    }
    assert_hidden(&lab, PASSWORD);

    // A worker's assignment has the bind password. A user of the cluster has Munge, and no VM's token.
    let request = "GET /v1/assignments HTTP/1.1\\r\\nHost: c\\r\\nConnection: upgrade\\r\\nUpgrade: websocket\\r\\n\
                   Sec-WebSocket-Version: 13\\r\\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\\r\\n\
                   X-Oneburst-Vm: 2\\r\\nAuthorization: Bearer %s\\r\\n\\r\\n";
    let send = "timeout 20 openssl s_client -quiet -connect 10.77.0.2:6815 2>/dev/null";
    let answer = lab.user(&format!("printf '{request}' $(munge -n) | {send} || true"));
    assert!(answer.starts_with("HTTP/1.1 401"), "{answer}");

    // A directory that hangs stops neither the controller's loop nor those whom the VMs know already.
    lab.root("kill -STOP $(cat /srv/ldap/pid)");
    lab.let_the_controller_look(2);
    assert_eq!(lab.user("srun -N2 id -un"), "researcher\nresearcher");
}

#[test]
fn only_the_members_of_the_allowed_groups_log_in_until_they_expire() {
    let lab = Lab::up(&workers(0));
    start_directory(&lab, TLS);
    let directory = inputs("ldaps://10.77.0.2:6360", BASE, PASSWORD, "/srv/ldap/ca.pem");
    reconfigure(&lab, &(directory.clone() + &input("LDAP_ALLOW_GROUPS", "Domain Admins, cobol")));
    wait_until("a member to log in", || by_key(&lab, "grace", "id -un").as_deref() == Ok("grace"));

    // It does not take the place of the check of expiry.
    let expire = |change: &str| {
        let ldif = format!("dn: uid=grace,{BASE}\nchangetype: modify\n{change}\n");
        let ldapmodify =
            format!("ldapmodify -x -H ldap://localhost:3890 -D 'cn=the reader,{BASE}' -y /srv/ldap/password");
        feed(&lab, &ldapmodify, &ldif).unwrap();
    };
    expire("add: shadowExpire\nshadowExpire: 9");
    wait_until("the expired member to be turned away", || by_key(&lab, "grace", "true").is_err());
    expire("delete: shadowExpire");
    wait_until("the member to be let in again", || by_key(&lab, "grace", "true").is_ok());

    // Nor does the check of expiry take the place of the administrator's own filter.
    lab.root("umask 077; printf '[domain/oneburst]\\nldap_access_filter = (cn=other)\\n' >/etc/sssd/conf.d/own.conf");
    wait_until("the filter to turn the member away", || {
        feed(&lab, "grep -q 'expire, filter' /etc/sssd/sssd.conf; id grace", "").is_ok()
            && by_key(&lab, "grace", "true").is_err()
    });
    lab.root("rm /etc/sssd/conf.d/own.conf");
    wait_until("the member to be let in once more", || by_key(&lab, "grace", "true").is_ok());

    reconfigure(&lab, &(directory + &input("LDAP_ALLOW_GROUPS", "Domain Admins")));
    wait_until("the same user to be turned away", || {
        by_key(&lab, "grace", "true").is_err()
            && feed(&lab, "id grace; ! grep -q cobol /etc/security/oneburst-allowed-groups", "").is_ok()
    });
    assert!(by_key(&lab, "grace", "true").is_err() && by_password(&lab, "grace", PASSWORD).is_err());
    assert_eq!(lab.run(&["ssh", "--", "id", "-un"]), "researcher");
}

#[test]
fn one_without_tls_is_refused_unless_starttls_is_switched_off() {
    let directory = inputs("10.77.0.2:3890", BASE, PASSWORD, "");
    let lab = Lab::up(&(workers(0) + &directory));
    start_directory(&lab, "");
    wait_for_words("does not offer StartTLS", || lab.problems());
    assert!(by_password(&lab, "grace", PASSWORD).is_err());
    assert_eq!(lab.root("grep -E 'start_tls|disable_tls' /etc/sssd/sssd.conf"), "ldap_id_use_start_tls = true");

    reconfigure(&lab, &input("LDAP_STARTTLS", "NO"));
    wait_until("the directory to be used", || feed(&lab, "id grace", "").is_ok());
    lab.run(&["scale", "worker", "1"]);
    lab.wait_for_idle(1);
    assert_eq!(by_password(&lab, "grace", PASSWORD).unwrap(), "grace");

    let worker = lab.workers()[0].id;
    lab.signal(worker, "TERM", "sssd --daemon");
    wait_until("SSSD to be started again", || lab.log(worker).matches("starting sssd").count() == 2);
    wait_until("SSSD to answer", || lab.on(worker, "getent passwd grace || true").contains("grace"));
    assert_eq!(by_key(&lab, "grace", "srun id -un").unwrap(), "grace");
}
