//! What researchers have that takes a real kernel: a `scratch` disk, Apptainer's mounts and X11. `make test-vm` runs this.

use oneburst_vm_tests::{Cloud, Watched};

const DEPLOY: &str = "deploy --yes --timeout=30m --ssh-key=key.pub --controller-cpus=1 --controller-memory=1GiB";
/// The boot disks have 16 GiB.
const CLUSTER: &str = "slurm = { MessageTimeout = 60, BatchStartTimeout = 120 }\nstate.keep = false\n[clouds.home]\n\
                       [pools.worker]\nmin = 1\ncpus = 1\nmemory = '1GiB'\nscratch = '50GiB'\nboot_timeout = '30m'\n\
                       silence_timeout = '10m'\n";

#[test]
fn a_job_has_its_tmp_on_the_scratch_disk_runs_a_container_and_reaches_its_users_display() {
    let Watched(cloud) = &Watched(Cloud::empty("scratch", &["oneburst"]));
    cloud.workstation(DEPLOY, CLUSTER).unwrap();
    let controller = cloud.login(&cloud.controller());
    controller.run("useradd --create-home grace");
    let as_grace = |line: &str| controller.until(&format!("runuser -l grace -c '{line}'"), |_| true);
    let sources = as_grace("srun --immediate=60 --tmp=45G df --output=source /tmp /var/tmp");
    assert_eq!(sources.matches("/dev/vdb").count(), 2, "{sources}");
    assert!(!controller.attempt("srun --immediate=60 --tmp=60G true").succeeded);

    // Apptainer names the user only in a container that has these two files.
    let make = "mkdir -p box/{bin,etc,lib,lib64,usr}; touch box/etc/{passwd,group}; ln -sf /usr/bin/sh box/bin; \
                apptainer build -F box.sif box";
    let run = "srun apptainer exec --bind /usr,/lib,/lib64 box.sif /usr/bin/id -un";
    assert!(as_grace(&format!("bash -c \"{make}\" && {run}")).ends_with("grace"));

    // This stands for the display that `ssh -X` makes.
    let display = "import socket; s = socket.create_server(('127.0.0.1', 6042)); s.accept()[0].sendall(b'a window')";
    let client = "import os, socket; port = 6000 + int(os.environ['DISPLAY'].split(':')[1].split('.')[0]); \
                  print(socket.create_connection(('127.0.0.1', port)).recv(8).decode())";
    let script = format!(
        "export DISPLAY=localhost:42; touch .Xauthority; xauth add $(hostname)/unix:42 . $(mcookie); \
         python3 -c \"{display}\" & srun --x11 python3 -c \"{client}\""
    );
    let said = controller.feed("runuser -l grace -c 'bash -e'", script.as_bytes());
    assert!(said.ends_with("a window"), "{said}");
}
