//! The controller's own directory, and its local users.

use std::collections::BTreeSet;

use oneburst_tests::{Lab, wait_until};
use serde_json::Value;
use test_tag::tag;

use crate::logins::{assert_hidden, by_key, by_password, feed, make_key, refusal};
use crate::{ACCOUNTING, DIRECTORY, PASSWORD, input, workers};

fn users(lab: &Lab) -> Vec<Value> {
    serde_json::from_str(&lab.root("oneburst user list --json")).unwrap()
}

#[test]
fn a_new_user_logs_in_and_runs_a_job_on_workers_that_boot_for_it() {
    let lab = Lab::up(&format!("{DIRECTORY}{ACCOUNTING}pools.worker = {{ max = 2, idle_timeout = '2s' }}"));
    lab.wait_for_no_workers();
    make_key(&lab);
    assert!(by_key(&lab, "ada", "id").is_err());
    lab.root("oneburst user add ada --ssh-key /root/key.pub --group physics --group gpu");

    let id = "uid=10000(ada) gid=10000(ada) groups=10000(ada),10001(physics),10002(gpu)";
    assert_eq!(by_key(&lab, "ada", "srun -N2 -J first id").unwrap(), format!("{id}\n{id}"));
    assert_eq!(by_key(&lab, "ada", "stat -c '%n %U %a' $PWD; ls .bashrc").unwrap(), "/home/ada ada 700\n.bashrc");
    let history = || by_key(&lab, "ada", "sacct -nXP -o jobname,user,account,nnodes,state").unwrap();
    wait_until("sacct to show the job", || history() == "first|ada|users|2|COMPLETED");

    feed(&lab, "oneburst user passwd ada", PASSWORD).unwrap();
    assert_eq!(by_password(&lab, "ada", PASSWORD).unwrap(), "ada");
    assert!(by_password(&lab, "ada", "another").is_err());
    lab.root("oneburst user keys ada --none");
    wait_until("the key to stop working", || by_key(&lab, "ada", "id").is_err());
    lab.root("oneburst user remove ada");
    assert!(by_password(&lab, "ada", PASSWORD).is_err());
    assert_eq!(lab.root("sacctmgr -nP list user ada; sacct -anXP -o jobname"), "first");
}

#[test]
fn odd_names_and_passwords_arrive_intact_stay_hidden_and_outlast_a_reboot() {
    let base = r"o=Fish\, Chips & Co, c=GB";
    let file = input("LDAP_DOMAIN", base) + &input("LDAP_ADMIN_PASSWORD", PASSWORD) + DIRECTORY + &workers(1);
    let lab = Lab::up(&file);
    lab.root("oneburst user add ada");
    feed(&lab, "oneburst user passwd ada", &format!("{PASSWORD}\r\n")).unwrap();
    if !Lab::runs_direct() {
        assert_eq!(lab.run(&["attribute", "controller", "LDAP_URL"]), "ldap://10.77.0.2");
    }
    assert_hidden(&lab, PASSWORD);

    lab.act("reboot", "controller");
    wait_until("the user to be back", || feed(&lab, "id ada && oneburst user list && sinfo", "").is_ok());
    assert_eq!(by_password(&lab, "ada", PASSWORD).unwrap(), "ada");
    assert_eq!(lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-D/", "id", "-un"]), "ada");

    let portal = lab.on(lab.workers()[0].id, &format!("ldapsearch -xLLL -H ldap://10.77.0.2 -b 'ou=People,{base}'"));
    assert!(portal.contains("uid: ada") && !portal.contains("userPassword"), "{portal}");
    let as_admin = |options| {
        let ca = "LDAPTLS_CACERT=/etc/ldap/oneburst-ca.pem";
        let script = format!("cat >/root/pw; {ca} ldapwhoami -x {options} -D 'cn=admin,{base}' -y /root/pw");
        feed(&lab, &script, PASSWORD)
    };
    assert!(as_admin("-H ldaps://10.77.0.2").unwrap().starts_with("dn:cn=admin,o=Fish"));
    assert!(as_admin("-H ldap://10.77.0.2").unwrap_err().contains("Confidentiality required"));
}

#[test]
fn ids_are_given_once_and_a_name_is_only_a_name() {
    let lab = Lab::up(&(workers(0) + DIRECTORY));
    let added = lab
        .root("for n in 1 2 3 4 5 6; do oneburst user add u$n --group team & oneburst user add twin 2>&1 & done; wait");
    assert_eq!((added.matches("Added u").count(), added.matches("Added twin").count()), (6, 1), "{added}");
    let ids: BTreeSet<_> = users(&lab).iter().map(|user| user["uid"].as_u64().unwrap()).collect();
    assert_eq!(ids.len(), 7);
    assert_eq!(lab.root("getent group team | cut -d: -f4 | tr , '\\n' | sort | xargs"), "u1 u2 u3 u4 u5 u6");

    lab.root("for n in 2 3 4 5 6; do oneburst user remove u$n --delete-home; done; oneburst user remove u1");
    lab.root("oneburst user remove twin --delete-home");
    assert_eq!(lab.root("ls /home | xargs"), "researcher u1");
    assert!(refusal(&lab, "oneburst user add u1").contains("/home/u1 exists"));
    lab.root("oneburst user add u2");
    assert!(users(&lab)[0]["uid"].as_u64().unwrap() > *ids.last().unwrap());

    for name in ["*", "u2)(uid=*", "x,ou=Groups", "$(touch /ran)", "../root", "-rf", "all", ""] {
        for verb in ["add", "remove", "passwd"] {
            assert!(refusal(&lab, &format!("oneburst user {verb} -- '{name}'")).contains("use up to 32 of"), "{name}");
        }
    }
    assert!(refusal(&lab, "oneburst user add researcher").contains("local user"));
    assert!(refusal(&lab, "oneburst user remove nobody-here").contains("has no user"));
    assert!(refusal(&lab, "oneburst user add x --ssh-key ~researcher/.ssh/id_ed25519").contains("private key"));
    assert!(refusal(&lab, "runuser -u researcher oneburst user add x").contains("only root"));
    assert_eq!(lab.root("oneburst user list | cut -d' ' -f1 | xargs"), "NAME u2");
}

#[test]
fn users_that_come_by_ldapadd_keep_their_ids_and_change_their_own_passwords() {
    let lab = Lab::up(&(workers(0) + DIRECTORY));
    let entry = "dn: uid=old,ou=People,dc=slurm,dc=local\nobjectClass: account\nobjectClass: posixAccount\ncn: old\n\
                 uidNumber: 10000\ngidNumber: 10001\nhomeDirectory: /home/old\nuserPassword: $(slappasswd -s first)";
    lab.root(&format!("ldapadd -Y EXTERNAL -H ldapi:/// <<END\n{entry}\nEND"));
    assert!(lab.root("oneburst user add new").contains("uid 10002"));
    assert_eq!(by_password(&lab, "old", "first").unwrap(), "old");
    feed(&lab, "runuser -u old passwd", "first\nplum-Kettle-93\nplum-Kettle-93\n").unwrap();
    assert_eq!(by_password(&lab, "old", "plum-Kettle-93").unwrap(), "old");
}

#[test]
fn with_no_directory_workers_follow_the_controllers_users_without_asking_onegate() {
    let lab = Lab::on_oneflow(&workers(1), &[]);
    let worker = lab.workers()[0].id;
    wait_until("the worker to report READY", || {
        lab.attempt(&["attribute", &worker.to_string(), "READY"]).status.success()
    });
    let asked = || lab.requests().iter().filter(|request| request["vm"] == worker).count();
    let before = asked();
    assert!(refusal(&lab, "oneburst user add ada").contains("adduser"));
    lab.root("groupadd -g 2000 physics; useradd -m -u 2001 -G physics ada");
    let id = "uid=2001(ada) gid=2001(ada) groups=2001(ada),2000(physics)";
    wait_until("the worker to know the user", || lab.on(worker, "id ada || true") == id);
    assert_eq!(asked(), before);

    lab.run(&["scale", "worker", "2"]);
    lab.wait_for_idle(2);
    let on_both = lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-N2", "-D/", "id", "-un"]);
    assert_eq!(on_both, "ada\nada");

    lab.signal(worker, "KILL", "oneburst-worker run");
    lab.signal("controller", "KILL", "oneburst controller");
    lab.root("userdel ada");
    wait_until("the worker to forget the user", || lab.on(worker, "id ada || true").is_empty());
}

#[tag(not_in_ci)]
#[test]
fn a_class_is_imported_whole_or_not_at_all_and_its_users_can_be_changed_and_locked() {
    let lab = Lab::up(&(workers(1) + DIRECTORY + ACCOUNTING));
    make_key(&lab);
    let key = lab.root("cat /root/key.pub");
    lab.root("oneburst user add tutor --uid 3000 --full-name ' The  Tutor' --shell sh --account Staff --group class");
    assert_eq!(lab.root("getent passwd tutor"), "tutor:*:3000:3000:The Tutor:/home/tutor:/bin/sh");
    let rows = format!(
        "\u{feff}Username;Name;Groups;UID;Account;SSH key;Password\r\nada;Åda Example;class, gpu;;Physics;{key};\r\n\
         bo;;class;10001;;;\"plum;Kettle-93\"\r\n;;;;;;\r\n"
    );
    let said = feed(&lab, "oneburst user import -", &format!("{rows}tutor\r\ncy;;;3000\r\nada\r\n")).unwrap_err();
    for words in ["row 5: there already is a user", "row 6: the id 3000 belongs to tutor", "row 7: ada is there twice"]
    {
        assert!(said.contains(words), "{said}");
    }
    assert_eq!((users(&lab).len(), lab.root("! getent group gpu; ls /home | xargs").as_str()), (1, "researcher tutor"));

    let many: String = (0..150).map(|number| format!("s{number};;class\r\n")).collect();
    assert!(feed(&lab, "oneburst user import -", &(rows + &many)).unwrap().starts_with("Added 152 users."));
    let accounts = |user: &str| lab.root(&format!("sacctmgr -nP list association user={user} format=account"));
    assert_eq!(["tutor", "ada", "s149"].map(accounts), ["staff", "physics", "users"]);
    assert_eq!(
        by_key(&lab, "ada", "srun id -Gn; getent passwd ada | cut -d: -f5").unwrap(),
        "ada class gpu\nÅda Example"
    );
    assert_eq!(by_password(&lab, "bo", "plum;Kettle-93").unwrap(), "bo");
    let greeting = feed(&lab, "ssh -F none -o BatchMode=yes -i /root/key ada@localhost", "").unwrap();
    assert!(["all (default)", "1 node", "2 CPUs", "oneburst why"].iter().all(|it| greeting.contains(it)), "{greeting}");

    lab.root("oneburst user modify bo --group gpu --remove-group class --account biology --shell /bin/sh");
    assert_eq!(accounts("bo"), "biology");
    wait_until("the change", || lab.root("id -Gn bo; getent passwd bo | cut -d: -f7") == "bo gpu\n/bin/sh");
    assert!(refusal(&lab, "oneburst user modify bo --shell fish").contains("/etc/shells has only"));
    assert!(refusal(&lab, "oneburst user modify bo").contains("required"));

    by_key(&lab, "ada", &format!("mkdir -p .ssh; echo '{key}' >.ssh/authorized_keys")).unwrap();
    lab.root("oneburst user modify ada --lock; oneburst user modify bo --lock");
    wait_until("the lock", || by_key(&lab, "ada", "id").is_err() && by_password(&lab, "bo", "plum;Kettle-93").is_err());
    assert_eq!(users(&lab).iter().filter(|user| user["locked"] == true).count(), 2);
    lab.root("oneburst user modify ada --unlock; oneburst user remove bo; oneburst user add bo --uid 10001");
    wait_until("the key to work again", || by_key(&lab, "ada", "id").is_ok());
}
