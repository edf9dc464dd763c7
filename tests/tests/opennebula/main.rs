//! What only real OpenNebula servers can show. `make test-opennebula` runs this, and the other scenarios that apply.

mod image;

use oneburst_tests::{Lab, Workstation, wait_for_words, wait_until};

fn prefix() -> String {
    std::env::var("ONEBURST_LAB_OPENNEBULA").expect("run `make test-opennebula OPENNEBULA=PREFIX`")
}

/// Runs OpenNebula's own commands, as the ordinary user who owns the cluster.
#[track_caller]
fn as_the_owner(here: &Workstation, script: &str) -> String {
    here.run(&format!("export ONE_LOCATION='{0}' RUBYLIB='{0}/lib/ruby' PATH='{0}/bin':\"$PATH\"; {script}", prefix()))
}

#[track_caller]
fn assert_nothing_is_left(here: &Workstation) {
    for list in ["onevm list", "onetemplate list", "oneflow list", "oneflow-template list"] {
        assert_eq!(as_the_owner(here, &format!("{list} --no-header")), "", "{list}");
    }
    assert_eq!(as_the_owner(here, "onevnet list --csv --no-header --list NAME,LEASES"), "private,0");
}

#[test]
fn an_ordinary_user_deploys_runs_a_job_through_a_killed_vm_and_leaves_nothing() {
    let here = Workstation::new(&["--opennebula", &prefix()]);
    assert_eq!(as_the_owner(&here, "oneuser list --csv --no-header --list NAME,GROUP"), "user,users");
    here.write("cluster.toml", "[pools.worker]\nmax = 4\ncpus = 1\nidle_timeout = \"3s\"\n");
    let login = here.deploy("--yes");
    let lab = &here.lab;
    here.wait_for_shapes();
    lab.wait_for_no_workers();
    assert_eq!(here.ssh(&login, "srun -N3 hostname 2>/dev/null | sort -u | wc -l"), "3");

    let job = lab.submit("-N3");
    let victim = lab.vm_of(&job.wait_for_start(1));
    as_the_owner(&here, &format!("onevm terminate --hard {}", victim.id));
    assert_ne!(job.wait_for_start(2), victim.hostname);
    job.completes(2);

    lab.wait_for_no_workers();
    wait_until("OneFlow to count no worker", || {
        lab.json::<serde_json::Value>(&["service"])["roles"][1]["cardinality"] == 0 && lab.service_state() == "RUNNING"
    });
    wait_for_words("No check failed.", || here.ssh(&login, "oneburst doctor || true"));
    here.run("oneburst destroy cluster.toml --yes --delete-data");
    assert_nothing_is_left(&here);
}

#[test]
fn an_ordinary_user_needs_only_oned_for_a_job_a_killed_vm_a_quota_and_a_new_pool() {
    let file = "[clouds.home]\n[pools.worker]\nmax = 4\ncpus = 1\nidle_timeout = \"3s\"\n";
    let here = Workstation::beside(Lab::up_with(file, &["--opennebula", &prefix()]));
    let lab = &here.lab;
    assert_eq!(as_the_owner(&here, "oneuser list --csv --no-header --list NAME,GROUP"), "user,users");
    assert_eq!(
        here.run("cat /proc/net/tcp | grep -cE ':(09AA|13A6) ' || true"),
        "0",
        "neither OneFlow nor OneGate listens"
    );
    lab.wait_for_no_workers();
    let job = lab.submit("-N3");
    let victim = lab.vm_of(&job.wait_for_start(1));
    as_the_owner(&here, &format!("onevm terminate --hard {}", victim.id));
    assert_ne!(job.wait_for_start(2), victim.hostname);
    job.completes(2);
    lab.wait_for_no_workers();

    lab.fault("no-quota on --room 1");
    let job = lab.submit("-N2");
    wait_for_words("the account has a quota of 2 for VMS", || job.why());
    lab.fault("no-quota off");
    job.wait_for_start(1);

    let file = file.to_owned() + "[pools.gpu]\nmax = 1\ncpus = 1\ngpus = 1\n";
    lab.deploy("--yes", &file);
    wait_for_words("gpu-", || lab.user("srun --gres=gpu:1 hostname 2>&1 || true"));
    job.completes(1);
    wait_for_words("No check failed.", || lab.root("oneburst doctor || true"));

    assert!(lab.on_the_workstation("destroy --yes --delete-data", &file).status.success());
    for list in
        ["onevm list --no-header", "onetemplate list --no-header", "oneuser show -x | grep TOKEN.oneburst || true"]
    {
        assert_eq!(as_the_owner(&here, list), "", "{list}");
    }
}

#[test]
fn doctors_advice_mends_a_cluster_from_the_templates_of_release_0_1() {
    let here = Workstation::new(&["--opennebula", &prefix()]);
    here.instantiate_elastic("tests/fixtures/released");
    let lab = &here.lab;
    let doctor = || lab.root("oneburst doctor || true");
    lab.wait_for_no_workers();
    let job = lab.submit("");
    job.wait_for_start(1);
    wait_for_words("ROLE_NAME is in the context of 1 worker", doctor);

    as_the_owner(&here, "sed -i '/ROLE_NAME/d; /^NAME/d' vm.tmpl; onetemplate update 0 vm.tmpl");
    lab.root("oneburst pool refresh worker");
    job.completes(1);
    lab.wait_for_no_workers();
    let job = lab.submit("");
    let node = job.wait_for_start(1);
    wait_for_words("no mistake shows", doctor);
    wait_until("the scale to end", || lab.service_state() == "RUNNING");
    lab.root("oneburst pool pause worker");
    lab.act("kill", node);
    wait_until("the watchdog to notice", || {
        lab.json::<serde_json::Value>(&["service"])["roles"][1]["cardinality"] == 0
    });
}

#[test]
fn the_owner_may_do_what_the_advice_gives_to_the_owner_and_no_more() {
    let here = Workstation::new(&["--opennebula", &prefix()]);
    here.write("cluster.toml", "[pools.worker]\nmax = 2\ncpus = 1\nidle_timeout = \"3s\"\n");
    here.deploy("--yes");
    let lab = &here.lab;
    here.wait_for_shapes();
    lab.wait_for_no_workers();

    lab.fault("no-lease on");
    let job = lab.submit("");
    wait_for_words("`oneflow recover 1`, which the service's owner may", || job.why());
    lab.fault("no-lease off");
    as_the_owner(&here, "oneflow recover 1");

    let vm = lab.vm_of(&job.wait_for_start(1)).id;
    wait_until("the scale to end", || lab.service_state() == "RUNNING");
    lab.act("crash", vm);
    wait_for_words(&format!("the cloud's administrator must run `onevm recover --recreate {vm}`"), || job.why());
    assert!(as_the_owner(&here, &format!("onevm recover --recreate {vm} 2>&1 || true")).contains("Not authorized"));
    assert!(as_the_owner(&here, "oneflow recover 1 2>&1 || true").contains("cannot be recovered in state: WARNING"));
}

#[test]
fn a_fault_that_real_servers_cannot_have_says_so() {
    let here = Workstation::new(&["--opennebula", &prefix()]);
    let refusal = here.lab.attempt(&["fault", "no-capacity", "on", "--pool", "worker"]);
    assert!(String::from_utf8_lossy(&refusal.stderr).contains("on real servers no-capacity cannot be limited"));
}
