//! Caches the answer of a resolver or a directory. Either can be slow, so each lookup has a thread.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{Instant, timeout};

const MAX_AGE: Duration = Duration::from_secs(600);
/// Most resolvers answer for thousands of names in this time. The caller goes on without a slower one's answer.
const WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct CachedLookup<Question, Answer> {
    asked: Option<(Question, Instant)>,
    awaited: Option<oneshot::Receiver<Answer>>,
    answer: Answer,
}

impl<Question, Answer> CachedLookup<Question, Answer>
where
    Question: Clone + PartialEq + Send + 'static,
    Answer: Clone + Default + Send + 'static,
{
    /// The latest answer. If that is old or was to another question, `look_up` is given the question and that answer.
    pub async fn get(&mut self, question: Question, look_up: fn(Question, Answer) -> Answer) -> &Answer {
        let is_due = self.asked.as_ref().is_none_or(|(asked, at)| *asked != question || at.elapsed() > MAX_AGE);
        let mut time_to_wait = Duration::ZERO;
        if is_due && self.awaited.is_none() {
            let (sender, receiver) = oneshot::channel();
            let earlier = self.answer.clone();
            self.asked = Some((question.clone(), Instant::now()));
            std::thread::spawn(move || sender.send(look_up(question, earlier)).ok());
            self.awaited = Some(receiver);
            time_to_wait = WAIT;
        }
        if let Some(awaited) = &mut self.awaited
            && let Ok(answer) = timeout(time_to_wait, awaited).await
        {
            self.answer = answer.unwrap_or_default();
            self.awaited = None;
        }
        &self.answer
    }
}
