//! Login nodes.

use oneburst_tests::{Lab, wait_for, wait_for_words, wait_until};
use test_tag::tag;

use crate::{DIRECT, Site, WORKERS};

const SSH: &str = "ssh -F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
                   -o GlobalKnownHostsFile=/dev/null -o LogLevel=ERROR -i /root/key";

/// What `script` prints for ada on that host.
fn as_ada(lab: &Lab, address: &str, script: &str) -> String {
    lab.root(&format!("{SSH} ada@{address} '{script}' 2>&1 || true"))
}

fn login_nodes_serve_researchers_and_are_replaced(clouds: &str) {
    let workers = WORKERS.replace("cpus = 1", "cpus = 2");
    let site =
        Site::new(&format!("inputs.ONEAPP_LDAP_ENABLE = 'yes'\n{clouds}{workers}[login]\ncount = 2\ncpus = 1\n"));
    let lab = &site.lab;
    let said = site.deploy();
    let (nodes, controller) = (site.vms("login"), site.controller().ip.unwrap());
    let addresses: Vec<_> = nodes.iter().map(|vm| vm.ip.clone().unwrap()).collect();
    assert!(said.contains(&format!("Researchers log in to {}", addresses.join(" or "))), "{said}");
    lab.root("ssh-keygen -q -t ed25519 -N '' -f /root/key; printf 'user,key\\nada,%s' \"$(cat /root/key.pub)\" | oneburst user import -");

    wait_for_words("worker", || as_ada(lab, &addresses[0], "srun hostname"));
    let why = as_ada(lab, &addresses[0], "oneburst why $(sbatch --hold --parsable --wrap true)");
    assert!(why.starts_with("Held"), "{why}");
    wait_for_words("Login nodes: 2 of 2 running", || as_ada(lab, &addresses[1], "oneburst status"));
    assert!(as_ada(lab, &addresses[1], "cat /run/motd.d/oneburst; sinfo -h -o %P").ends_with("all*\nworker"));
    assert!(as_ada(lab, &controller, "id").contains("Permission denied"));

    let key_at =
        |address: &str| lab.root(&format!("ssh-keyscan {address} 2>/dev/null | grep -v '#' | cut -d' ' -f2- || true"));
    let key = key_at(&addresses[0]);
    assert!(key.starts_with("ssh-ed25519") && key == key_at(&addresses[1]) && key != key_at(&controller));
    let seed = lab.on(nodes[0].id, ". $ONEBURST_CONTEXT_DIR/context.sh; echo $LOGIN_HOST_KEY");
    let worker = site.vms("worker")[0].id;
    assert!(seed.len() == 64 && !lab.on(worker, "cat $ONEBURST_CONTEXT_DIR/* /run/oneburst/*.json").contains(&seed));

    let start_srun = |address: &str, name: &str| {
        as_ada(lab, address, &format!("srun -J {name} --mem=100 sleep 999 </dev/null >/dev/null 2>&1 &"));
        wait_for_words("RUNNING", || lab.root(&format!("squeue -h -n {name} -o %T")));
    };
    let running = || lab.root("squeue -h -t running -S j -o %j | xargs");
    start_srun(&addresses[0], "lost");
    start_srun(&addresses[1], "kept");
    as_ada(lab, &addresses[0], "salloc -J allocation --mem=100 --no-shell");
    assert_eq!(running(), "allocation kept lost");
    lab.act("kill", nodes[0].id);
    wait_until("the job of the lost srun to end", || !running().contains("lost"));
    assert_eq!(running(), "allocation kept");
    lab.root("scancel -n allocation; ! grep getaddrinfo /var/log/oneburst/slurmctld.log");
    let new = wait_for("another login node", || {
        site.vms("login").into_iter().find(|vm| vm.id > nodes[1].id && vm.ip.is_some())
    });
    assert!(clouds.is_empty() || new.ip == nodes[0].ip);
    wait_until("it to have the key", || key_at(new.ip.as_deref().unwrap()) == key);
    wait_for_words("worker", || as_ada(lab, new.ip.as_deref().unwrap(), "srun hostname"));

    lab.reboot_controller("reboot");
    wait_for_words("is healthy", || as_ada(lab, &addresses[1], "oneburst status"));
    assert_eq!(lab.workers_ever().iter().filter(|vm| vm.role == "login").count(), 3);
    assert_eq!(lab.usage("")["rows"].as_array().unwrap().len(), 1);
    lab.root("oneburst pool refresh login");
    wait_for_words("2 of 2 running; 1 outdated, to be replaced when nobody", || lab.status_text());
    lab.let_the_controller_look(3);
    assert!(site.vms("login")[0].id == nodes[1].id && running() == "kept", "the one in use stays");
    lab.root("scancel -n kept");
    wait_until("both to be replaced", || site.vms("login").iter().filter(|vm| vm.id > new.id).count() == 2);
    assert!(!site.run("destroy --yes --delete-data").contains("kept"));
}

#[tag(not_in_ci)]
#[test]
fn with_oneflow_login_nodes_serve_researchers_and_are_replaced() {
    login_nodes_serve_researchers_and_are_replaced("");
}

#[test]
fn with_clouds_login_nodes_serve_researchers_and_are_replaced() {
    login_nodes_serve_researchers_and_are_replaced(DIRECT);
}

#[test]
fn while_the_controller_is_away_a_user_who_is_new_to_a_login_node_logs_in_and_a_locked_one_does_not() {
    let site = Site::new(&format!("inputs.ONEAPP_LDAP_ENABLE = 'yes'\n{DIRECT}{WORKERS}[login]\ncpus = 1\n"));
    let lab = &site.lab;
    wait_for_words("Login nodes: 1 of 1 running", || lab.status_text());
    let login = site.vms("login")[0].id;
    let key = lab.on(login, "ssh-keygen -q -t ed25519 -N '' -f /root/key; cat /root/key.pub");
    lab.root(&format!(
        "printf 'user,key\nada,{key}\nbob,{key}' | oneburst user import -; oneburst user modify bob --lock"
    ));
    // Listing looks nobody up by name.
    wait_for_words("ada:", || lab.on(login, "getent passwd"));
    wait_for_words("bob", || lab.on(login, "getent group | grep ^oneburst-locked || true"));

    lab.cut_off("controller");
    let log_in = |user: &str| lab.on(login, &format!("{SSH} {user}@localhost id -un 2>&1 || true"));
    assert_eq!(log_in("ada"), "ada");
    assert!(log_in("bob").contains("Permission denied"));
    lab.reconnect("controller");
    wait_until("the cluster to be healthy", || lab.problems().is_empty());
}

#[test]
fn without_the_table_a_pool_called_login_takes_jobs() {
    let lab = Lab::up("pools.login.max = 1\n");
    assert!(lab.user("srun --partition=login hostname 2>/dev/null").starts_with("login"));
}
