//! How the lab's processes talk: a line of JSON over a Unix socket, answered by another.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt};

fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
}

/// `None` once the other side has gone. The parser's message could quote a secret, so it is left out.
fn decode<T: DeserializeOwned>(line: &str) -> Result<Option<T>> {
    let mismatch = |_| anyhow!("the lab was started by another version of oneburst-lab: take it down and up again");
    line.ends_with('\n').then(|| serde_json::from_str(line).map_err(mismatch)).transpose()
}

fn outcome<T>(answer: Option<Result<T, String>>) -> Result<T> {
    answer.context("it ended before it answered")?.map_err(|problem| anyhow!(problem))
}

/// Sides take turns, so nothing waits in the buffer while the socket is polled.
pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn from_stdin() -> Result<Self> {
        Ok(Self::new(std::io::stdin().as_fd().try_clone_to_owned()?.into()))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        self.0.read_line(&mut line).context("no answer came from the lab")?;
        decode(&line)
    }

    pub fn answer(&mut self, result: Result<impl Serialize, &anyhow::Error>) -> Result<()> {
        Ok(self.0.get_mut().write_all(&encode(&result.map_err(|error| format!("{error:#}")))?)?)
    }

    pub fn ask<T: DeserializeOwned>(&mut self, question: &impl Serialize, limit: Duration) -> Result<T> {
        let stream = self.0.get_mut();
        stream.set_read_timeout(Some(limit))?;
        stream.set_write_timeout(Some(limit))?;
        stream.write_all(&encode(question)?)?;
        outcome(self.receive()?)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

/// The daemon's end of a [`Channel`].
pub struct AsyncChannel(tokio::io::BufReader<tokio::net::UnixStream>);

impl AsyncChannel {
    const LIMIT: Duration = Duration::from_secs(120);

    pub fn new(stream: tokio::net::UnixStream) -> Self {
        Self(tokio::io::BufReader::new(stream))
    }

    pub async fn send(&mut self, message: &impl Serialize) -> Result<()> {
        Ok(tokio::time::timeout(Self::LIMIT, self.0.write_all(&encode(message)?)).await??)
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        tokio::time::timeout(Self::LIMIT, self.0.read_line(&mut line)).await??;
        decode(&line)
    }

    pub async fn ask(&mut self, question: &impl Serialize) -> Result<()> {
        self.send(question).await?;
        outcome(self.receive().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_reaches_the_asker_with_its_causes() {
        let (near, far) = UnixStream::pair().unwrap();
        let mut far = Channel::new(far);
        far.answer(Err::<(), _>(&anyhow!("no lease").context("cannot scale"))).unwrap();
        let error = Channel::new(near).ask::<()>(&"two\nlines", Duration::from_secs(30)).unwrap_err();
        assert_eq!(error.to_string(), "cannot scale: no lease");
        assert_eq!(far.receive::<String>().unwrap().as_deref(), Some("two\nlines"));
    }

    #[test]
    fn a_line_that_was_cut_short_is_no_message() {
        assert_eq!(decode::<u32>("12").unwrap(), None);
    }
}
