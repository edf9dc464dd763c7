//! Opens the nodes of joining workers, as many as are waiting with one command.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use oneburst_model::{CpuBind, Mark};
use oneburst_slurm::{NodeChange, NodeName, Slurm};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep};

const COMMAND_LIMIT: Duration = Duration::from_secs(5);
const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const PAUSE_AFTER_A_FAILURE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Opener {
    waiting: Mutex<HashMap<NodeName, Request>>,
    arrived: Notify,
}

struct Request {
    cpu_bind: Option<CpuBind>,
    made_at: Instant,
    opened: oneshot::Sender<()>,
}

impl Opener {
    /// How long a request stands. Its worker then sees to the node itself.
    pub const PATIENCE: Duration = Duration::from_secs(5);

    fn waiting(&self) -> MutexGuard<'_, HashMap<NodeName, Request>> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The answer comes once the node has registered and been opened.
    pub fn request(&self, node: &NodeName, cpu_bind: Option<CpuBind>) -> oneshot::Receiver<()> {
        let (opened, answer) = oneshot::channel();
        self.waiting().insert(node.clone(), Request { cpu_bind, made_at: Instant::now(), opened });
        self.arrived.notify_one();
        answer
    }

    /// Never returns.
    pub async fn run(&self) {
        let slurm = Slurm::local().with_limit(COMMAND_LIMIT);
        loop {
            self.arrived.notified().await;
            while self.has_requests() {
                let began = Instant::now();
                // The busier this machine is, the more nodes share a command.
                let pause = self.open_registered(&slurm).await.map_or(PAUSE_AFTER_A_FAILURE, |()| began.elapsed());
                sleep(pause.max(SHORTEST_PAUSE)).await;
            }
        }
    }

    fn has_requests(&self) -> bool {
        let mut waiting = self.waiting();
        waiting.retain(|_, request| request.made_at.elapsed() < Self::PATIENCE);
        !waiting.is_empty()
    }

    async fn open_registered(&self, slurm: &Slurm) -> oneburst_slurm::Result<()> {
        let mut batches: HashMap<_, Vec<_>> = HashMap::new();
        for node in slurm.nodes_drained_for(Mark::Joining.reason()).await? {
            if let Some(request) = self.waiting().remove(&node) {
                batches.entry(request.cpu_bind).or_default().push((node, request.opened));
            }
        }
        for (cpu_bind, batch) in batches {
            let nodes: Vec<_> = batch.iter().map(|(node, _)| node).collect();
            slurm.change(&nodes, NodeChange::Open { cpu_bind: cpu_bind.map(CpuBind::as_str) }).await?;
            batch.into_iter().for_each(|(_, opened)| _ = opened.send(()));
        }
        Ok(())
    }
}
