//! How long a worker takes to be an idle node: beside the released image, beside a minimal Debian, and when it is woken.

use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use oneburst_emulator::{VmAction, VmInfo};
use oneburst_model::VmState;
use oneburst_vm_tests::{Cloud, Login, wait_for};

/// In `target/image`.
const IMAGES: [&str; 3] = ["oneburst", "released", "minimal"];
const MINIMAL: u32 = 2;
const DEPLOY: &str = "deploy --yes --timeout=30m --ssh-key=key.pub --controller-cpus=1 --controller-memory=1GiB";
/// The usual limits are for real CPUs.
const PARKING: &str = "slurm = { MessageTimeout = 60, BatchStartTimeout = 120 }\n[clouds.home]\n\
                       [pools.worker]\nmax = 1\nparked = 1\ncpus = 1\nmemory = '1GiB'\nidle_timeout = '5s'\n";
/// Long enough to show in the clock of a guest that nothing has set.
const TIME_PARKED: Duration = Duration::from_secs(20);

fn main() -> ExitCode {
    let boots = std::env::args().nth(1).and_then(|count| count.parse().ok()).map_or(3, NonZeroUsize::get);
    // Each cloud moves its thread to a network of its own.
    let [ours, released, minimal] = std::thread::spawn(move || first_boots(boots)).join().unwrap();
    let wake = std::thread::spawn(move || wakes(boots)).join().unwrap();
    let ratios = [
        ("Power-on to an idle node, against the released image", ours, released, 0.4),
        ("The same, against a minimal Debian's listening sshd", ours, minimal, 1.3),
        ("A suspended VM's wake to an idle node, against a first boot", wake, ours, 0.25),
    ];
    let misses = ratios.map(|(what, seconds, baseline, target)| {
        let ratio = seconds / baseline;
        println!("{what}: {seconds:.1} s against {baseline:.1} s, {ratio:.2}x (target: at most {target}x)");
        ratio > target
    });
    if misses.contains(&true) { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// The images take turns, beside one controller.
fn first_boots(boots: usize) -> [f64; 3] {
    let cloud = Cloud::deploy_with("boot", &IMAGES, 0);
    let controller = cloud.login(&cloud.controller());
    let mut samples = IMAGES.map(|_| Vec::new());
    for image in (0..boots).flat_map(|_| 0..IMAGES.len()) {
        let seconds = first_boot(&cloud, &controller, image as u32);
        println!("{}: {seconds:.1} s", IMAGES[image]);
        samples[image].push(seconds);
    }
    samples.map(median)
}

fn first_boot(cloud: &Cloud, controller: &Login, image: u32) -> f64 {
    let earlier = cloud.emulator.vms().len();
    cloud.boot_new_vms_from(image);
    cloud.scale(1);
    let vm = wait_for("a new VM", || {
        let is_new = cloud.emulator.vms().len() > earlier;
        cloud.running("worker").pop().filter(|_| is_new).ok_or_else(|| "none".to_owned())
    });
    let took = if image == MINIMAL { until_sshd_listens(cloud, &vm) } else { until_idle(cloud, controller, &vm) };
    cloud.emulator.act(vm.id, VmAction::TerminateHard).unwrap();
    controller.until("sinfo -h -N -p all -o %N", str::is_empty);
    took.as_secs_f64()
}

fn until_sshd_listens(cloud: &Cloud, vm: &VmInfo) -> Duration {
    let connect = || TcpStream::connect_timeout(&SocketAddr::from((vm.address, 22)), Duration::from_millis(50));
    wait_for("sshd", || connect().map_err(|error| error.to_string()));
    cloud.powered_on(vm.id).elapsed()
}

/// A worker publishes its name just after its node turns idle. Asking Slurm over and over instead would take a whole
/// host CPU from the boot that is being timed.
fn until_idle(cloud: &Cloud, controller: &Login, vm: &VmInfo) -> Duration {
    let name = || cloud.emulator.vm(vm.id).unwrap().attributes.remove("SLURM_NODENAME");
    let node = wait_for("the worker to join", || name().ok_or_else(|| "no name".to_owned()));
    let took = cloud.powered_on(vm.id).elapsed();
    assert_eq!(controller.run(&format!("sinfo -h -p all -n {node} -o %T")), "idle");
    cloud.login(vm);
    cloud.save_journals(&node);
    took
}

fn wakes(times: usize) -> f64 {
    let cloud = Cloud::empty("wake", &IMAGES[..1]);
    cloud.workstation(DEPLOY, PARKING).unwrap();
    let controller = cloud.login(&cloud.controller());
    let wake = |_| {
        let is_parked = |vm: &VmInfo| vm.state == VmState::Parked;
        let vm =
            wait_for("a suspended VM", || cloud.emulator.vms().into_iter().find(is_parked).ok_or("none".to_owned()));
        std::thread::sleep(TIME_PARKED);
        // On a worker, root has no rights in `/home`.
        controller.run(
            "rm -rf /home/job; mkdir -m 777 /home/job
             sbatch -Q -D /home/job -o clock --wrap 'date +%s; touch now; stat -c %Y now'
             { tail -n 0 -F /var/log/oneburst/slurmctld.log 2>&1 & } | grep -m 1 'state set to IDLE'",
        );
        let seconds = cloud.powered_on(vm.id).elapsed().as_secs_f64();
        // The second time is the NFS server's.
        let times = controller.until("cat /home/job/clock", |times| times.lines().count() == 2);
        let skew = times.lines().map(|time| time.parse::<u64>().unwrap()).reduce(u64::abs_diff).unwrap();
        assert!(skew < TIME_PARKED.as_secs() / 4, "the woken VM's clock is off: {times}");
        println!("woken: {seconds:.1} s");
        seconds
    };
    median((0..times).map(wake).collect())
}
