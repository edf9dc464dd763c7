//! The guests' firewall. The outsider is the lab's workstation, which is on the cluster's own network.

use oneburst_tests::attached::CLOUD_POOL;
use oneburst_tests::{Lab, Workstation, wait_for_words, wait_until};

/// Stands for any program that listens, as a job's may. It takes IPv4 and IPv6.
const LISTEN: &str = "mkdir -p /run/sshd; /usr/sbin/sshd -p 7000 -p 8888 -o PidFile=none";
const LIST_MEMBERS: &str = "/usr/sbin/nft list set inet oneburst members4";

fn connect(address: &str, port: u16, seconds: u32) -> String {
    format!("timeout {seconds} bash -c 'exec 3<>/dev/tcp/{address}/{port}'")
}

/// The addresses and ports among these at which the outsider gets an answer, be it a refusal.
fn answering(lab: &Lab, places: &[(&str, u16)]) -> Vec<String> {
    let probe = |(address, port): &(&str, u16)| {
        format!("({} 2>/dev/null; [ $? = 124 ] || echo {address}:{port}) &\n", connect(address, *port, 2))
    };
    let script = places.iter().map(probe).collect::<String>() + "wait";
    let mut found: Vec<_> = lab.run(&["workstation", "--", "sh", "-c", &script]).lines().map(str::to_owned).collect();
    found.sort();
    found
}

#[track_caller]
fn wait_for_answers(lab: &Lab, places: &[(&str, u16)]) {
    wait_until(&format!("answers from {places:?}"), || answering(lab, places).len() == places.len());
}

fn words(text: &str) -> Vec<&str> {
    text.split([' ', ',', '\n', '\t']).collect()
}

#[test]
fn outsiders_reach_only_ssh_what_a_worker_joins_by_and_what_the_file_opens() {
    let lab = Lab::up(
        "inputs.ONEAPP_LDAP_ENABLE = 'yes'\n[clouds.home]\n[login]\n\
         [pools.worker]\nmax = 2\nidle_timeout = '1h'\n",
    );
    let at_first_instant =
        lab.root(&format!("srun -N2 -D /tmp sh -c '{LIST_MEMBERS} | tr -d \"\\n\"; echo' 2>/dev/null"));
    let vms = lab.workers();
    let of_role = |role: &str| {
        Vec::from_iter(vms.iter().filter(|vm| vm.role == role).map(|vm| (vm.id, vm.ip.as_deref().unwrap())))
    };
    let [(first, worker), (second, other_worker)] = of_role("worker")[..] else { panic!("there are not two workers") };
    let [(login_vm, login)] = of_role("login")[..] else { panic!("there is not one login node") };
    let controller = &lab.root("getent ahostsv4 slurm-one-controller | head -n 1 | cut -d' ' -f1");
    assert_eq!(at_first_instant.lines().count(), 2);
    for members in at_first_instant.lines().map(words) {
        assert!([controller, worker, other_worker].iter().all(|vm| members.contains(vm)), "{members:?}");
    }

    // Addresses that OpenNebula does not know, as DHCP, SLAAC or another NIC gives them.
    lab.run(&["workstation", "--", "ip", "address", "add", "fd77::1/64", "dev", "lab0", "nodad"]);
    lab.on(first, &format!("ip address add fd77::11/64 dev eth0 nodad; {LISTEN}"));
    lab.on(second, "ip address add fd77::12/64 dev eth0 nodad");
    lab.on(login_vm, LISTEN);
    lab.root(LISTEN);
    let reaches =
        |from: u32, address: &str| lab.on(from, &format!("{} && echo yes || true", connect(address, 7000, 2))) == "yes";
    wait_until("the VMs to reach each other", || {
        [worker, "fd77::11", login, controller].iter().all(|address| reaches(second, address))
            && reaches(login_vm, worker)
    });

    let to_join = [(controller.as_str(), 6815), (controller, 6817)];
    wait_for_answers(&lab, &[&to_join[..], &[(controller, 22), (login, 22), (worker, 22), ("fd77::11", 22)]].concat());
    let on_every_vm = |port| [controller.as_str(), login, worker, "fd77::11"].map(|address| (address, port));
    let daemons = [
        (controller.as_str(), 389),
        (controller, 636),
        (controller, 2049),
        (controller, 6816),
        (controller, 6819),
        (worker, 6818),
    ];
    assert_eq!(answering(&lab, &[&daemons[..], &on_every_vm(7000), &on_every_vm(8888)].concat()), [""; 0]);

    // The rules follow the file, and come back after another program has flushed them.
    lab.configure("[firewall]\nallow = [8888]");
    assert!(lab.root("oneburst config apply").contains("firewall.allow"));
    wait_for_answers(&lab, &on_every_vm(8888));
    lab.root("/usr/sbin/nft flush ruleset");
    lab.on(first, "/usr/sbin/nft flush ruleset");
    wait_until("the rules to be back", || answering(&lab, &on_every_vm(7000)).is_empty());
    assert_eq!(lab.user("srun -N2 hostname | wc -l"), "2");

    // Another machine may get a dead VM's address.
    lab.configure("pools.worker.max = 1");
    lab.root("oneburst config apply");
    lab.act("kill", second);
    wait_until("the dead VM's address to be shut out", || {
        [lab.root(LIST_MEMBERS), lab.on(login_vm, LIST_MEMBERS)]
            .iter()
            .all(|members| !words(members).contains(&other_worker))
    });

    lab.configure("[firewall]\nallow = 'all'");
    lab.root("oneburst config apply");
    wait_for_answers(&lab, &[(controller, 389), (login, 7000)]);
}

#[test]
fn a_cluster_from_before_the_firewall_gets_one_under_a_running_job_when_its_file_asks() {
    let workstation = Workstation::new(&[]);
    workstation.write("cluster.toml", "state.keep = false\npools.worker = { min = 2, cpus = 1 }\n");
    workstation.deploy("--yes");
    let lab = workstation.lab;
    lab.wait_for_idle(2);
    let vm = lab.workers().remove(0);
    let slurmd = [(vm.ip.as_deref().unwrap(), 6818)];
    assert_eq!(answering(&lab, &slurmd), [""; 0]);
    lab.root("rm /var/lib/oneburst/firewall-by-default");
    wait_for_words("[firewall]", || lab.status()["warnings"].to_string());
    wait_for_answers(&lab, &slurmd);

    let job = lab.submit_doing("-N2", "until [ -e go ]; do sleep 0.2; done; srun hostname >said.new; mv said.new said");
    job.wait_for_start(1);
    lab.configure("[firewall]");
    lab.root("oneburst config apply");
    wait_until("the firewall", || answering(&lab, &slurmd).is_empty());
    lab.user("touch go");
    wait_for_words("2", || lab.user("cat said 2>/dev/null | wc -l"));
    job.completes(1);

    // A VM that cannot load the rules takes no jobs, and says why.
    lab.on(vm.id, "mv /usr/sbin/nft /usr/sbin/nft.away");
    lab.act("reboot", vm.id);
    wait_for_words("install the package nftables", || lab.status_text());
    lab.on(vm.id, "mv /usr/sbin/nft.away /usr/sbin/nft");
    lab.wait_for_idle(2);
}

#[test]
fn on_a_site_the_vms_let_its_hosts_in_and_keep_its_limits_and_privacy() {
    let limits = "PrivateData=jobs\n";
    let lab = Lab::site(CLOUD_POOL, limits, &[]);
    lab.root("sed -i 's/^PartitionName=batch/& AllowGroups=researcher/' /etc/slurm/slurm.conf; scontrol reconfigure");
    let agreed = lab.refusal("oneburst attach </dev/null");
    assert!(agreed.contains("are not encrypted") && agreed.contains("Nothing was changed"), "{agreed}");
    lab.attach();
    assert!(lab.root("scontrol show partition cloud").contains("AllowGroups=researcher "));

    let job = lab.submit("--partition=cloud");
    let vm = lab.vm_of(&job.wait_for_start(1));
    let address = vm.ip.as_deref().unwrap();
    lab.on(vm.id, LISTEN);
    for host in ["controller", "site1"] {
        lab.on(host, &connect(address, 7000, 60));
        assert_eq!(lab.on(host, "/usr/sbin/nft list tables"), "");
    }
    assert_eq!(answering(&lab, &[(address, 7000)]), [""; 0]);
    // A login host of the site is in no file, and its `srun` calls slurmd.
    wait_for_answers(&lab, &[(address, 6818)]);

    assert!(lab.submit("--partition=cloud --hold").why().starts_with("Held"));
    assert!(!lab.user("oneburst status || true; cat /run/oneburst/why.json").contains("Held"));
    assert!(lab.user("oneburst events 2>&1 || true").contains("only root"));
    job.completes(1);
}
