//! A cluster forms by itself, and takes in later workers.

use oneburst_tests::{Lab, wait_for_words, wait_until};
use test_tag::tag;

use crate::fixed;

#[test]
fn workers_join_with_what_they_measure_and_run_a_users_jobs() {
    let lab = Lab::up(
        "[pools.worker]\nmin = 3\ncpus = 2\nmemory = \"4GiB\"\nfeatures = [\"fast\"]\ncpu_bind = \"core\"\n\
         [pools.gpu]\nmin = 1\ncpus = 1\ngpus = 2\n",
    );
    let ssh = |line| lab.run(&["ssh", "--", line]);
    let mut workers: Vec<_> = lab.workers().into_iter().filter(|vm| vm.role == "worker").collect();
    workers.sort_by_key(|vm| vm.hostname.clone());

    assert_eq!(ssh("srun -N3 hostname | sort"), workers.iter().map(|vm| &*vm.hostname).collect::<Vec<_>>().join("\n"));
    assert_eq!(ssh("sbatch --quiet --wait --output=out --wrap 'id -un' && cat out"), "researcher");
    assert_eq!(ssh("srun --gres=gpu:1 printenv CUDA_VISIBLE_DEVICES"), "0");
    let cloud = if Lab::runs_direct() { ",home" } else { "" };
    assert_eq!(
        ssh("sinfo -h -p worker -o '%D %c %m %f %G'"),
        format!("3 2 3888 one,worker,fast{cloud},oneburst_nogpu (null)")
    );
    assert_eq!(ssh("sinfo -h -p gpu -o '%D %c %m %f %G'"), format!("1 1 1920 one,gpu{cloud} gpu:h100:2(S:0)"));
    for vm in &workers {
        assert_eq!(lab.on(vm.id, "ls /etc/slurm/slurm.conf 2>/dev/null | wc -l"), "0");
        if vm.cloud.is_none() {
            assert_eq!(lab.run(&["attribute", &vm.id.to_string(), "SLURM_NODENAME"]), vm.hostname);
        }
        assert!(lab.root(&format!("scontrol show node {}", vm.hostname)).contains("CpuBind=cores"));
    }
    let probe = lab.on(ssh("sinfo -h -p gpu -o %N"), "oneburst-worker probe");
    assert!(probe.contains("Gres=gpu:h100:2\nName=gpu Type=h100 File=/dev/nvidia0 Cores=0\n"), "{probe}");
    assert_eq!(lab.root("oneburst plan"), "Nothing to do.");
}

#[tag(needs_emulator)]
#[test]
fn a_later_worker_runs_a_step_with_an_old_one_even_at_a_dead_vms_address_or_name() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    let old = lab.workers().remove(0).hostname;
    // The step is launched from a worker, which must find its peer with no DNS.
    let runs_a_step_with = |new: &str| {
        assert_eq!(lab.wait_for_idle(2).iter().filter(|node| **node == old || *node == new).count(), 2);
        let mut hosts: Vec<_> = lab
            .user("sbatch -Q --wait -N2 -o out --wrap 'srun hostname' && cat out")
            .lines()
            .map(str::to_owned)
            .collect();
        hosts.sort_by_key(|host| *host != old);
        assert_eq!(hosts, [&old, new]);
        for from in [&old, new] {
            assert_eq!(lab.on(from, "cd /; srun -N2 true && echo ran"), "ran");
        }
    };
    let add = |name: &str| {
        lab.run(&["resize", "worker", "--vm-name", name]);
        lab.run(&["scale", "worker", "2"]);
        wait_until("the new node", || lab.nodes().iter().any(|node| node.name == name));
        lab.vm_of(name)
    };
    let first = add("x1");
    runs_a_step_with("x1");

    lab.act("kill", first.id);
    let second = add("x2");
    assert_eq!(second.ip, first.ip);
    runs_a_step_with("x2");

    // With the controller's agent stopped, the dead VM's record is still there when its name is asked for again.
    lab.signal("controller", "STOP", "oneburst controller");
    lab.act("kill", second.id);
    let third = add("x2");
    wait_for_words("no usable answer from the controller's agent", || lab.log(third.id));
    lab.signal("controller", "CONT", "oneburst controller");
    wait_for_words("joined as x2", || lab.log(third.id));
    runs_a_step_with("x2");

    lab.act("poweroff --hard", third.id);
    lab.act("readdress", third.id);
    lab.act("resume", third.id);
    assert_ne!(lab.vm_of("x2").ip, third.ip);
    wait_until("the second join", || lab.log(third.id).matches("joined as x2").count() == 2);
    runs_a_step_with("x2");
}

#[test]
fn two_living_vms_that_ask_for_one_name_both_join() {
    let lab = Lab::on_oneflow(&fixed(1), &[]);
    let first = lab.workers().remove(0);
    lab.run(&["resize", "worker", "--vm-name", &first.hostname]);
    lab.run(&["scale", "worker", "2"]);
    assert_eq!(lab.wait_for_idle(2), [first.hostname, format!("worker-{}", first.id + 1)]);
}

#[test]
fn the_sites_settings_and_partitions_reach_slurm() {
    let file =
        "[slurm]\nschedulerparameters = \"bf_window=600\"\n[partitions.debug]\npools = [\"worker\"]\nMaxTime = 30\n";
    let lab = Lab::up(&(fixed(1) + file));
    assert!(lab.root("scontrol show config").contains("bf_window=600,batch_sched_delay=0"));
    assert_eq!(lab.root("sinfo -h -p debug -o '%l %D'"), "30:00 1");

    lab.root("mkdir -p /etc/oneburst; printf '[slurm]\\nNoSuchKey = 1\\n' >/etc/oneburst/config.toml");
    lab.signal("controller", "TERM", "oneburst controller");
    wait_for_words("NoSuchKey", || lab.status_text());
    assert_eq!(lab.user("srun -p debug echo still here"), "still here");
}

#[test]
fn a_lab_that_was_killed_is_cleaned_up_and_down_leaves_nothing() {
    let lab = Lab::up(&fixed(1));
    let find = |lab: &Lab| {
        let name = lab.command().get_envs().find(|(key, _)| *key == "ONEBURST_LAB")?.1?.to_str()?.to_owned();
        lab.json::<Vec<serde_json::Value>>(&["list"]).into_iter().find(|it| it["name"] == *name)?["pid"].as_u64()
    };
    let processes_in = |namespace: &str| {
        let same = |entry: &std::fs::DirEntry| {
            entry.path().join("ns/pid").read_link().is_ok_and(|it| it.as_os_str() == namespace)
        };
        std::fs::read_dir("/proc").unwrap().flatten().filter(same).count()
    };
    let namespace = lab.root("readlink /proc/self/ns/pid");
    assert!(processes_in(&namespace) > 3);
    let daemon = find(&lab).unwrap();
    // Held open, so that no other lab gets its number.
    let in_lab = |entry: &std::fs::DirEntry| {
        entry.path().join("ns/pid").read_link().is_ok_and(|it| it.as_os_str() == &*namespace)
    };
    let _held = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter(in_lab)
        .find_map(|it| std::fs::File::open(it.path().join("ns/pid")).ok());

    assert!(std::process::Command::new("kill").args(["-KILL", &daemon.to_string()]).status().unwrap().success());
    wait_until("its processes to end", || processes_in(&namespace) == 0);
    lab.run(&["up"]);
    assert_eq!(lab.wait_for_idle(3).len(), 3);
    lab.run(&["down"]);
    assert_eq!(find(&lab), None);
}
