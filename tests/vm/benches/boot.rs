//! What joining adds to a worker's boot: power-on to an idle node, against power-on to a listening sshd.

use std::net::{SocketAddr, TcpStream};
use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Duration;

use oneburst_onegate::emulator::VmAction;
use oneburst_vm_tests::{Cloud, wait_for};

const TARGET: f64 = 1.25;

fn main() -> ExitCode {
    let boots = std::env::args().nth(1).and_then(|count| count.parse().ok()).map_or(3, NonZeroUsize::get);
    let cloud = Cloud::deploy("boot", 0);
    let controller = cloud.login(&cloud.controller());
    let mut ratios = Vec::new();
    for _ in 0..boots {
        let earlier = cloud.emulator.vms().len();
        cloud.scale(1);
        let vm = wait_for("a new VM", || {
            let is_new = cloud.emulator.vms().len() > earlier;
            cloud.running("worker").pop().filter(|_| is_new).ok_or_else(|| "none".to_owned())
        });
        let powered_on = cloud.powered_on(vm.id);
        let now = || (powered_on.elapsed(), cloud.cpu_time(vm.id));

        let ((sshd, sshd_cpu), (ready, ready_cpu), node) = std::thread::scope(|scope| {
            let sshd = scope.spawn(|| {
                let port = SocketAddr::from((vm.address, 22));
                let connect = || TcpStream::connect_timeout(&port, Duration::from_millis(50));
                wait_for("sshd", || connect().map_err(|error| error.to_string()));
                now()
            });
            // A worker publishes its name just after its node turns idle. Asking Slurm over and over instead would
            // take a whole host CPU from the boot that is being timed.
            let name = || cloud.emulator.vm(vm.id).unwrap().attributes.remove("SLURM_NODENAME");
            let node = wait_for("the worker to join", || name().ok_or_else(|| "no name".to_owned()));
            let ready = now();
            (sshd.join().unwrap(), ready, node)
        });
        assert_eq!(controller.run(&format!("sinfo -h -p all -n {node} -o %T")), "idle");

        let ratio = ready.div_duration_f64(sshd);
        println!("sshd listens after {sshd:.1?}, the node is idle after {ready:.1?}: {ratio:.2}x");
        // On a busy host this is the steadier figure, though it leaves out any time spent waiting.
        println!(
            "  in QEMU's CPU time, {sshd_cpu:.1?} and {ready_cpu:.1?}: {:.2}x",
            ready_cpu.div_duration_f64(sshd_cpu)
        );
        ratios.push(ratio);
        cloud.save_journals(&node);
        cloud.emulator.act(vm.id, VmAction::TerminateHard).unwrap();
        controller.until("sinfo -h -N -p all -o %N", str::is_empty);
    }
    ratios.sort_by(f64::total_cmp);
    let median = ratios[boots / 2];
    println!("Median of {boots} first boots: {median:.2}x. The target is {TARGET}x at most.");
    if median <= TARGET { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
