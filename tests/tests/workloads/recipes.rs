//! The researchers' recipes, run as the manual has them, on a login node of a cluster with no worker.

use oneburst_tests::{Lab, wait_for, wait_for_words};

const PAGE: &str = include_str!("../../../docs/researchers/recipes.md");
const SSH: &str = "ssh -F none -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
                   -o GlobalKnownHostsFile=/dev/null -o LogLevel=ERROR -i /root/key";

/// The shell examples under that heading.
fn recipes(heading: &str) -> Vec<&'static str> {
    let section = PAGE.split("\n## ").find(|section| section.starts_with(heading)).expect("the page has that heading");
    section.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next()).collect()
}

/// The controller stands for the researcher's laptop.
struct Cluster {
    lab: Lab,
    login_node: String,
}

impl Cluster {
    fn new() -> Self {
        let file = "inputs.ONEAPP_LDAP_ENABLE = 'yes'\n[clouds.home]\nendpoint = 'http://10.77.0.1:2633/RPC2'\n\
                    [login]\n[pools.worker]\nmax = 2\nidle_timeout = '5s'\n";
        let lab = Lab::up_with(file, &["--layer", concat!(env!("CARGO_TARGET_TMPDIR"), "/recipes")]);
        lab.root("ssh-keygen -q -t ed25519 -N '' -f /root/key; oneburst user add ada --ssh-key /root/key.pub");
        let login_node = wait_for("the login node", || lab.workers().into_iter().find(|vm| vm.role == "login")?.ip);
        wait_for_words("ada", || lab.root(&format!("{SSH} ada@{login_node} id -un || true")));
        wait_for("the pool to be empty", || (lab.status()["pools"][0]["vms"] == 0).then_some(()));
        Self { lab, login_node }
    }

    /// The command with which the laptop runs that script, with further options of ssh.
    fn command(&self, options: &str, script: &str) -> String {
        self.lab.root(&format!("cat >/home/ada/script <<'END-OF-FILE'\n{script}\nEND-OF-FILE"));
        format!("{SSH} {options} ada@{} bash -e script", self.login_node)
    }

    #[track_caller]
    fn run(&self, script: &str) -> String {
        self.lab.root(&self.command("", script))
    }
}

#[test]
fn a_venv_runs_in_a_job_and_jupyter_is_reached_through_the_login_node() {
    let cluster = Cluster::new();
    let lab = &cluster.lab;
    assert_eq!(cluster.run(recipes("Python")[0]).lines().last(), Some("10"));
    cluster.run("echo '#include <Python.h>' | cc -fsyntax-only $(python3-config --includes) -x c -");

    let [on_the_login_node, on_the_laptop] = recipes("Jupyter")[..] else { panic!("the recipe has two parts") };
    lab.root(&format!("{} >/root/jupyter 2>&1 &", cluster.command("", on_the_login_node)));
    let address =
        wait_for_words("token=", || lab.root("grep -m1 -o 'http://worker.*token=[0-9a-f]*' /root/jupyter || true"));
    let (node, token) = (address[7..].split(':').next().unwrap(), address.rsplit('=').next().unwrap());
    let tunnel = on_the_laptop.trim().replacen("ssh", SSH, 1).replace("worker-7", node);
    lab.root(&format!("{} >/dev/null 2>&1 &", tunnel.replace("login.example.org", &cluster.login_node)));
    let status_with = |token: &str| {
        lab.root(&format!("curl -s -o /dev/null -w %{{http_code}} localhost:8888/api/contents?token={token} || true"))
    };
    wait_for_words("200", || status_with(token));
    assert_eq!(status_with("0"), "403");
}

#[test]
fn a_container_runs_as_its_user_from_a_sif_file_or_an_archive_and_with_mpi_on_two_nodes() {
    let cluster = Cluster::new();
    cluster.run(&format!(
        "cat >all_reduce.c <<'END'\n{}END\n{}",
        include_str!("all_reduce.c"),
        include_str!("make-container")
    ));
    assert_eq!(cluster.run(recipes("A container")[0]).lines().last(), Some("NAME=tool"));
    assert_eq!(cluster.run("srun apptainer exec oci-archive:tool.tar id -u"), "10000");
    let sums = cluster.run(recipes("MPI in a container")[0]);
    let nodes: std::collections::BTreeSet<_> = sums.lines().filter(|line| line.ends_with("has the sum 3")).collect();
    assert_eq!(nodes.len(), 2, "{sums}");
    assert_eq!(cluster.run("find .apptainer -type f -size +100k"), "");
    assert_eq!(cluster.lab.root("find /usr -path '*apptainer*' -type f -perm /6000"), "");
}

#[test]
fn a_shell_is_had_beside_a_job_and_a_cold_srun_says_what_it_waits_for() {
    let cluster = Cluster::new();
    let said = cluster.run(&format!("exec 2>&1\n{}", recipes("Room for temporary data")[0]));
    assert!(said.contains("so VMs boot for it, which usually takes") && said.ends_with("/tmp"), "{said}");

    let job = cluster.run("sbatch --parsable --wrap 'sleep 999'");
    wait_for_words("RUNNING", || cluster.lab.root("squeue -h -o %T"));
    let beside = cluster.command("-tt", &format!("job={job}\n{}", recipes("A shell beside a job")[0]));
    let said = cluster.lab.root(&beside);
    assert_eq!(said.split_whitespace().filter(|word| word.parse::<u32>().is_ok()).count(), 2, "{said}");
}
