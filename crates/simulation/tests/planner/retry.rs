//! What ends a back-off before its time.

use std::time::Duration;

use oneburst_simulation::cloud::Fault;

use crate::cluster::Cluster;
use crate::events::{Event, Submission};

/// The pool `cpu` has failed often enough to try one VM at a time, and has minutes of its pause left.
fn mended_and_backing_off() -> Cluster {
    let mut cluster = Cluster::settled("clouds.home = {}\npools.cpu.max = 3\npools.other = { max = 1, cpus = 1 }");
    cluster.undergo(&Event::Start(Fault::BootFailure));
    cluster.undergo(&Event::Submit(Submission { nodes: 3, cpus: 4, ..Submission::default() }));
    cluster.run(260);
    cluster.undergo(&Event::End(Fault::BootFailure));
    assert!(cluster.problems().contains("Once that is mended, run `oneburst pool retry cpu`"));
    cluster
}

fn change_pool(cluster: &mut Cluster, name: &str) {
    let (_, pool) = cluster.config.pools.iter_mut().find(|(known, _)| known.as_str() == name).unwrap();
    pool.boot_timeout += Duration::from_secs(1);
}

#[test]
fn a_retry_or_a_change_of_the_pool_has_it_ask_for_all_its_vms_at_once() {
    let remedies: [fn(&mut Cluster); 2] =
        [|cluster| cluster.undergo(&Event::Retry(0)), |cluster| change_pool(cluster, "cpu")];
    for remedy in remedies {
        let mut cluster = mended_and_backing_off();
        cluster.undergo(&Event::Retry(1));
        change_pool(&mut cluster, "other");
        assert_eq!(cluster.run(20), ["end the back-off of pool other"]);
        remedy(&mut cluster);
        cluster.run(3);
        assert_eq!((cluster.vms("cpu"), cluster.problems()), (3, String::new()));
    }
}

#[test]
fn a_vm_that_hangs_on_the_settings_that_failed_is_replaced_as_soon_as_they_change() {
    let mut cluster = Cluster::settled("clouds.home = {}\npools.cpu.max = 1");
    cluster.undergo(&Event::Start(Fault::BootHang));
    cluster.undergo(&Event::Submit(Submission { seconds: 600, ..Submission::default() }));
    cluster.run(700);
    assert_eq!((cluster.vms("cpu"), cluster.slurm.running.len()), (1, 0));
    [Event::End(Fault::BootHang), Event::ChangeSettings(0)].iter().for_each(|event| cluster.undergo(event));
    cluster.run(30);
    assert_eq!(cluster.slurm.running.len(), 1);
}
