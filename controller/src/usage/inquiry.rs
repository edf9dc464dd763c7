//! A question that is answered beside the agent's loop, since a cloud or a directory may be slow.

use std::time::Duration;

use oneburst_model::Moment;
use tokio::sync::oneshot::{self, error::TryRecvError};

/// From one question to the next, at least.
const PAUSE: Duration = Duration::from_secs(5);

pub struct Inquiry<T> {
    awaited: Option<oneshot::Receiver<T>>,
    pub asked_at: Moment,
}

impl<T: 'static> Inquiry<T> {
    pub fn new() -> Self {
        Self { awaited: None, asked_at: Moment::default() }
    }

    pub fn may_ask(&self, now: Moment) -> bool {
        self.awaited.is_none() && now.since(self.asked_at) >= PAUSE
    }

    /// To be called in a `LocalSet`.
    pub fn ask(&mut self, question: impl Future<Output = T> + 'static, now: Moment) {
        let (sender, receiver) = oneshot::channel();
        tokio::task::spawn_local(async move { sender.send(question.await).ok() });
        self.awaited = Some(receiver);
        self.asked_at = now;
    }

    pub fn take_answer(&mut self) -> Option<T> {
        let answer = self.awaited.as_mut()?.try_recv();
        if !matches!(answer, Err(TryRecvError::Empty)) {
            self.awaited = None;
        }
        answer.ok()
    }
}
