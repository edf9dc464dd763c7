//! The lab as oned's hypervisor and monitoring drivers.
//!
//! oned starts this program for each, and writes lines of `ACTION STATUS ID PAYLOAD` to it. That program only
//! [`pass_on`] the lines to the daemon, which answers in the same form.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use oneburst_emulator::{Disk, Fault, HostCommand, HostEvent, VmInfo, VmSpec};
use oneburst_model::VmId;
use oneburst_onegate::Context;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};

use super::{Faults, records, servers};
use crate::daemon::{cloud, lock};
use crate::registry::Lab;

/// The faults that these drivers make.
pub const FAULTS: [Fault; 3] = [Fault::BootFailure, Fault::ShutdownIgnored, Fault::TerminateFails];
const FAILURE_DELAY: Duration = Duration::from_secs(2);

fn socket(lab: &Lab) -> PathBuf {
    lab.socket().with_file_name("drivers.sock")
}

/// Joins this process's input and output to the daemon, until either ends.
pub fn pass_on(lab: &Lab) -> Result<()> {
    let mut answers = std::os::unix::net::UnixStream::connect(socket(lab))?;
    let mut requests = answers.try_clone()?;
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut std::io::stdin(), &mut requests);
        requests.shutdown(std::net::Shutdown::Both)
    });
    Ok(std::io::copy(&mut answers, &mut std::io::stdout()).map(drop)?)
}

type Lines = mpsc::UnboundedSender<String>;

#[derive(Default)]
struct Guest {
    /// What it last booted with, for a reboot.
    spec: Option<VmSpec>,
    runs: bool,
    is_terminated: bool,
    /// The action that waits for the next event. A later action takes its place, as oned cancels the earlier.
    waiting: Option<oneshot::Sender<HostEvent>>,
}

pub struct Drivers {
    /// Where oned writes each VM's context and token.
    vm_files: PathBuf,
    host: mpsc::UnboundedSender<HostCommand>,
    faults: Faults,
    /// How many hosts oned has. The lab stands for them all.
    pub hosts: u32,
    guests: Mutex<BTreeMap<VmId, Guest>>,
    monitoring: Mutex<Option<Lines>>,
}

impl Drivers {
    pub fn listen(lab: &Lab, faults: Faults, hosts: u32) -> Result<(Arc<Self>, mpsc::UnboundedReceiver<HostCommand>)> {
        let listener = UnixListener::bind(socket(lab)).context("cannot open the socket for oned's drivers")?;
        let (host, commands) = mpsc::unbounded_channel();
        let vm_files = servers::location(lab).join("var/vms");
        let drivers =
            Arc::new(Self { vm_files, host, faults, hosts, guests: Mutex::default(), monitoring: Mutex::default() });
        let serving = drivers.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(serving.clone().converse(stream));
            }
        });
        Ok((drivers, commands))
    }

    async fn converse(self: Arc<Self>, stream: UnixStream) {
        let (reader, mut writer) = stream.into_split();
        let (answers, mut outbox) = mpsc::unbounded_channel::<String>();
        tokio::spawn(async move {
            while let Some(line) = outbox.recv().await
                && writer.write_all((line + "\n").as_bytes()).await.is_ok()
            {}
        });
        let mut lines = BufReader::new(reader).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            let words: Vec<_> = line.split_whitespace().collect();
            match words[..] {
                ["INIT", ..] => drop(answers.send("INIT SUCCESS - -".to_owned())),
                ["FINALIZE", ..] => return,
                // Only the monitoring driver is told this.
                ["RAFT_STATUS", ..] => *lock(&self.monitoring) = Some(answers.clone()),
                ["HOST_LIST" | "UPDATE_HOST" | "DEL_HOST" | "START_MONITOR" | "STOP_MONITOR", ..] => {}
                // Of a marketplace, which the lab leaves unread.
                ["MONITOR", ..] => {}
                [action, .., payload] if words.len() > 2 && action != "DRIVER_CANCEL" => {
                    let decoded = STANDARD.decode(payload).unwrap_or_default();
                    match records::vms(&String::from_utf8_lossy(&decoded)).map(|mut vms| vms.pop()) {
                        Ok(Some(vm)) => drop(tokio::spawn(self.clone().answer(action.to_owned(), vm, answers.clone()))),
                        _ => eprintln!("oned's {action} names no VM that the lab can read"),
                    }
                }
                _ => {}
            }
        }
    }

    async fn answer(self: Arc<Self>, action: String, vm: VmInfo, answers: Lines) {
        let id = vm.id;
        let line = match self.carry_out(&action, vm).await {
            Ok(Outcome::Done) => format!("{action} SUCCESS {id} lab-{id}"),
            Ok(Outcome::Superseded) => return,
            Err(error) => format!("{action} FAILURE {id} {}", format!("{error:#}").replace('\n', " ")),
        };
        // It fails only when oned has ended.
        let _ = answers.send(line);
    }

    async fn carry_out(self: &Arc<Self>, action: &str, vm: VmInfo) -> Result<Outcome> {
        let id = vm.id;
        let terminates = vm.state_name == "SHUTDOWN";
        let affects = |fault| cloud::affects(&self.faults.borrow(), fault, &vm.role);
        let failure = match action {
            "DEPLOY" | "RESTORE" if affects(Fault::BootFailure) => Some("the hypervisor failed to start the VM"),
            "SHUTDOWN" | "CANCEL" if terminates && affects(Fault::TerminateFails) => Some("the host does not answer"),
            "SHUTDOWN" if affects(Fault::ShutdownIgnored) => Some("the guest did not shut down in time"),
            "REBOOT" if affects(Fault::ShutdownIgnored) => return Ok(Outcome::Done),
            _ => None,
        };
        if let Some(failure) = failure {
            let superseded = self.await_event(id);
            if tokio::time::timeout(FAILURE_DELAY, superseded).await.is_ok_and(|event| event.is_err()) {
                return Ok(Outcome::Superseded);
            }
            bail!(failure);
        }
        lock(&self.guests).entry(id).or_default().is_terminated = terminates;
        match action {
            "DEPLOY" | "RESTORE" => self.boot(self.spec(vm)?).await,
            "SHUTDOWN" => self.stop(HostCommand::Shutdown(id), id).await,
            "CANCEL" | "CLEANUP" | "SAVE" => self.stop(HostCommand::Destroy(id), id).await,
            "REBOOT" => Ok(self.begin_reboot(HostCommand::Shutdown(id), id)),
            "RESET" => Ok(self.begin_reboot(HostCommand::Destroy(id), id)),
            "UPDATECONF" => {
                let spec = self.spec(vm)?;
                lock(&self.guests).entry(id).or_default().spec = Some(spec.clone());
                self.host.send(HostCommand::Reconfigure(spec)).ok().context("the lab is ending")?;
                Ok(Outcome::Done)
            }
            // The lab's disks are folders, with no size.
            "RESIZEDISK" => Ok(Outcome::Done),
            "ATTACHNIC" | "DETACHNIC" if !self.runs(id) => Ok(Outcome::Done),
            _ => bail!("the lab's hypervisor cannot do that"),
        }
    }

    fn spec(&self, vm: VmInfo) -> Result<VmSpec> {
        let files = self.vm_files.join(vm.id.to_string());
        let token = std::fs::read_to_string(files.join("token.txt")).ok();
        let VmInfo { id, role, name, address, size, images, .. } = vm;
        // The dummy storage driver copies nothing.
        let disks = images.into_iter().map(|image| Disk { image, persistent_mib: None, is_copied: false }).collect();
        Ok(VmSpec {
            id,
            role,
            name,
            address,
            size,
            context: Context::load(&files)?,
            token,
            disks,
            volatile_mib: Vec::new(),
        })
    }

    fn await_event(&self, id: VmId) -> oneshot::Receiver<HostEvent> {
        let (waiting, event) = oneshot::channel();
        lock(&self.guests).entry(id).or_default().waiting = Some(waiting);
        event
    }

    async fn order(&self, command: HostCommand, id: VmId, wanted: HostEvent) -> Result<Outcome> {
        let event = self.await_event(id);
        self.host.send(command).ok().context("the lab is ending")?;
        match event.await {
            Ok(event) if event == wanted => Ok(Outcome::Done),
            Ok(HostEvent::Lost) => bail!("the host does not answer"),
            Ok(_) => bail!("the guest did not start: see `oneburst-lab logs {id}`"),
            Err(_) => Ok(Outcome::Superseded),
        }
    }

    async fn boot(&self, spec: VmSpec) -> Result<Outcome> {
        let id = spec.id;
        let guest = |edit: &dyn Fn(&mut Guest)| edit(lock(&self.guests).entry(id).or_default());
        guest(&|guest| (guest.spec, guest.runs) = (Some(spec.clone()), true));
        self.order(HostCommand::Boot(spec), id, HostEvent::Running).await
    }

    fn runs(&self, id: VmId) -> bool {
        lock(&self.guests).get(&id).is_some_and(|guest| guest.runs)
    }

    async fn stop(&self, command: HostCommand, id: VmId) -> Result<Outcome> {
        if self.runs(id) {
            return self.order(command, id, HostEvent::Stopped).await;
        }
        Ok(Outcome::Done)
    }

    /// As with a real hypervisor, oned is answered at once and shows the VM as running throughout.
    fn begin_reboot(self: &Arc<Self>, stop: HostCommand, id: VmId) -> Outcome {
        let drivers = self.clone();
        tokio::spawn(async move {
            let spec = lock(&drivers.guests).get(&id).and_then(|guest| guest.spec.clone());
            if let (Ok(Outcome::Done), Some(spec)) = (drivers.stop(stop, id).await, spec)
                && drivers.boot(spec).await.is_err()
            {
                drivers.report_missing(id, "POWEROFF");
            }
        });
        Outcome::Done
    }

    pub fn report(&self, id: VmId, event: HostEvent) {
        let waiting = lock(&self.guests).get_mut(&id).and_then(|guest| {
            guest.runs = event == HostEvent::Running;
            guest.waiting.take()
        });
        let was_awaited = waiting.is_some_and(|waiting| waiting.send(event).is_ok());
        match event {
            HostEvent::Lost => self.report_missing(id, "UNKNOWN"),
            HostEvent::Stopped if !was_awaited => self.report_missing(id, "POWEROFF"),
            _ => {}
        }
    }

    pub fn is_terminated(&self, id: VmId) -> bool {
        lock(&self.guests).get(&id).is_some_and(|guest| guest.is_terminated && !guest.runs)
    }

    /// Lists the host's VMs without this one. oned ignores a plain report of a state for 30 s after a boot.
    fn report_missing(&self, id: VmId, state: &str) {
        let guests = lock(&self.guests);
        let others = guests.iter().filter(|(other, guest)| **other != id && !guest.is_terminated);
        let listed: String = others.map(|(other, _)| format!("VM=[ID={other}]\n")).collect();
        if let Err(error) =
            self.tell_monitoring("VM_STATE", &format!("SYNC_STATE=yes\nMISSING_STATE={state}\n{listed}"))
        {
            eprintln!("{error:#}");
        }
    }

    /// `hardware` is in template syntax.
    pub fn describe_host(&self, hardware: &str) -> Result<()> {
        self.tell_monitoring("HOST_SYSTEM", hardware)
    }

    fn tell_monitoring(&self, kind: &str, payload: &str) -> Result<()> {
        let mut compressor = ZlibEncoder::new(Vec::new(), Compression::fast());
        compressor.write_all(payload.as_bytes())?;
        let payload = STANDARD.encode(compressor.finish()?);
        let send =
            |lines: &Lines| (0..self.hosts).try_for_each(|host| lines.send(format!("{kind} SUCCESS {host} {payload}")));
        let sent = lock(&self.monitoring).as_ref().and_then(|lines| send(lines).ok());
        sent.context("oned has not started the lab's monitoring driver: see `logs oned`")
    }
}

enum Outcome {
    Done,
    /// oned has sent another action for the VM meanwhile, and expects no answer to this one.
    Superseded,
}
