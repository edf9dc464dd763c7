//! From an empty cloud to a job, with `oneburst deploy` and with templates.

use oneburst_tests::{Vm, Workstation, wait_for_words, wait_until};
use serde_json::{Value, json};

const CLUSTER: &str = "
name = 'physics'
inputs.ONEAPP_LDAP_BIND_PASSWORD = 'a${b.c}\\'

[pools.fixed]
min = 1
cpus = 1

[pools.gpu]
max = 2
cpus = 1
gpus = 2
";

#[test]
fn deploy_starts_a_cluster_that_runs_a_job_once_only_and_destroy_ends_it() {
    let here = Workstation::new(&[]);
    here.write("cluster.toml", CLUSTER);
    let login = here.deploy("--yes --timeout 100s");
    let ssh = |command: &str| here.ssh(&login, command);
    here.wait_for_shapes();
    assert_eq!(ssh("srun -p fixed hostname"), "fixed-0--service-1");
    assert!(ssh("srun --gres=gpu:2 hostname").starts_with("gpu-"));
    // Unlike `status`, this reads the context.
    ssh("oneburst config check");
    assert!(
        ssh("scontrol show config").lines().any(|line| line.starts_with("ClusterName") && line.ends_with("physics"))
    );

    let ids = || here.lab.json::<Vec<Vm>>(&["vms", "--all"]).iter().map(|vm| vm.id).collect::<Vec<_>>();
    let before = ids();
    let again: Value = serde_json::from_str(&here.run("oneburst deploy cluster.toml --json")).unwrap();
    let seen = ["service", "created", "differs", "ssh"].map(|key| &again[key]);
    assert_eq!(json!(seen), json!([1, false, false, login]));
    assert_eq!(ids(), before);

    assert_eq!(here.run("echo no | oneburst destroy cluster.toml || echo kept"), "kept");
    assert_eq!(here.run("echo yes | oneburst destroy cluster.toml"), "Cluster physics is destroyed.");
    assert_eq!(here.lab.json::<Vec<Vm>>(&["vms"]).len(), 0);
}

#[test]
fn deploy_adds_a_pool_to_a_oneflow_service_resizes_another_and_removes_an_empty_one() {
    let here = Workstation::new(&[]);
    let pool = |name: &str, cpus: u32| format!("[pools.{name}]\nmax = 2\ncpus = {cpus}\nidle_timeout = '2s'\n");
    here.write("cluster.toml", pool("first", 1) + &pool("unused", 1));
    here.deploy("--yes");
    let lab = &here.lab;
    here.wait_for_shapes();
    lab.wait_for_no_workers();
    let job = lab.submit("-p first");
    job.wait_for_start(1);

    let file = pool("first", 2) + &pool("second", 1);
    assert!(lab.deploy("--yes", &file).contains("The change is in force"));
    assert!(!lab.deploy("", &file).contains("differ"));
    assert_eq!(
        json!(
            lab.json::<Value>(&["service"])["roles"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| &it["name"])
                .collect::<Vec<_>>()
        ),
        json!(["controller", "first", "second"])
    );
    wait_for_words("second-", || lab.user("srun -p second hostname 2>&1 || true"));
    wait_for_words("2", || lab.user("srun -p first --exclusive printenv SLURM_CPUS_ON_NODE 2>/dev/null || true"));
    job.completes(1);
}

#[test]
fn the_ready_made_elastic_templates_start_a_cluster_that_grows_for_a_job() {
    let here = Workstation::new(&[]);
    here.instantiate_elastic("templates");
    here.lab.submit("--cpus-per-task=4").completes(1);
    wait_for_words("no mistake shows", || here.lab.root("oneburst doctor || true"));
}

#[test]
fn doctor_names_the_fault_in_the_templates_of_release_0_1_and_how_to_mend_it() {
    let here = Workstation::new(&[]);
    here.instantiate_elastic("tests/fixtures/released");
    let lab = &here.lab;
    let template_check =
        || lab.root("oneburst doctor | grep -A6 -E '^[a-zA-Z]+ +template' | xargs -0 | tr -s ' \n' ' '");
    wait_until("the VM that measured the pool to go", || lab.workers().is_empty());
    wait_for_words("template the cluster was deployed with ROLE_NAME in the context", template_check);

    let job = lab.submit("");
    job.wait_for_start(1);
    let finding = wait_for_words("FAILED template ROLE_NAME is in the context of 1 worker", template_check);
    assert!(finding.contains("`onetemplate update`") && finding.contains("`oneburst pool refresh"), "{finding}");
    job.completes(1);
}

/// There is no cluster file and no role in the context, and one-context reports READY before the key is published, so
/// that workers boot beside the controller.
#[test]
fn a_service_template_in_oneslurms_shape_works() {
    let here = Workstation::new(&[]);
    let vm_template = |role: &str| {
        let context = r#"NETWORK="YES", TOKEN="YES", REPORT_READY="YES", SET_HOSTNAME="$NAME""#;
        here.write(role, format!("NAME=\"{role}\"\nCPU=1\nMEMORY=2048\nDISK=[IMAGE_ID=0]\nCONTEXT=[{context}]\n"))
    };
    let contents = json!({ "NIC": [{ "NAME": "NIC0", "NETWORK_ID": "$Service" }] });
    let service = json!({
        "name": "OneSlurm",
        "deployment": "straight",
        "ready_status_gate": true,
        "networks": { "Service": "M|network|Service| |id:" },
        "user_inputs": {
            "ONEAPP_LDAP_ENABLE": "O|boolean|LDAP| |NO",
            "ONEAPP_LDAP_DOMAIN": "O|text|Domain| |slurm.local",
            "ONEAPP_LDAP_ADMIN_PASSWORD": "O|password|Password| |",
            "ONEAPP_SLURM_NFS_HOME": "O|text|Homes| |",
            "ONEAPP_SLURM_INFINIBAND_ENABLE": "O|boolean|InfiniBand| |NO",
        },
        "roles": [
            { "name": "controller", "type": "vm", "template_id": 0, "cardinality": 1, "template_contents": contents },
            {
                "name": "worker", "type": "vm", "template_id": 1, "cardinality": 2, "template_contents": contents,
                "parents": ["controller"], "min_vms": 1, "max_vms": 100, "cooldown": 0,
            },
        ],
    });
    let lab = &here.lab;
    lab.run(&["instantiate", &here.write("service.json", service), &vm_template("controller"), &vm_template("worker")]);

    wait_until("the Munge key", || lab.attempt(&["attribute", "controller", "SLURM_MUNGE_KEY"]).status.success());
    let nodes = lab.wait_for_idle(2);
    assert_eq!(nodes, ["worker-0--service-1", "worker-1--service-1"]);
    assert_eq!(lab.user("srun -N2 --constraint=one hostname | sort"), nodes.join("\n"));

    lab.run(&["scale", "worker", "3"]);
    lab.wait_for_idle(3);
}
