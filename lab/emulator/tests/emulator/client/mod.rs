//! The client over real HTTP on loopback. The clock runs, because a paused one would jump ahead of the sockets.

mod emulated;
mod scripted;

use std::{fs, net::SocketAddr, time::Duration};

use axum::Router;
use oneburst_onegate::{Client, Context, ContextError};
use tokio::net::TcpListener;

/// No test waits this long unless it is about to fail.
const AMPLE: Duration = Duration::from_secs(60);
/// Only for requests that are never answered.
const BRIEF: Duration = Duration::from_millis(50);

pub async fn serve(router: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

fn from_disk(context: &str, token: Option<&str>) -> Result<Client, ContextError> {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("context.sh"), context).unwrap();
    if let Some(token) = token {
        fs::write(dir.path().join("token.txt"), token).unwrap();
    }
    Client::from_context(&Context::load(dir.path())?, dir.path())
}

/// The client of VM 1, which tries each request once.
pub fn client(gate: SocketAddr, token: &str) -> Client {
    from_disk(&format!("ONEGATE_ENDPOINT='http://{gate}'\nVMID='1'\n"), Some(token)).unwrap().with_patience(AMPLE, 0)
}

#[test]
fn an_unusable_context_says_what_to_do_and_quotes_no_secret() {
    let good = "ONEGATE_ENDPOINT='http://127.0.0.1:5030'\nVMID='1'";
    let cases = [
        ("VMID='1'", Some("s3cret"), "no ONEGATE_ENDPOINT: set TOKEN=YES"),
        (good, None, "set TOKEN=YES"),
        (good, Some("\n"), "no OneGate token"),
        (good, Some("s3cret\nmore"), "one short line"),
        ("ONEGATE_ENDPOINT='http://a:s3cret@127.0.0.1'\nVMID='1'", Some("t"), "plain http://"),
        ("ONEGATE_ENDPOINT='http://127.0.0.1'\nVMID='s3cret'", Some("t"), "VMID is not a number"),
        ("A='1'\nPASSWORD='s3cret\n\n", Some("t"), "line 2 of context.sh opens a quote"),
    ];
    for (context, token, advice) in cases {
        let message = from_disk(context, token).unwrap_err().to_string();
        assert!(message.contains(advice) && !message.contains("s3cret"), "{message}");
    }
    assert!(!format!("{:?}", from_disk(good, Some("s3cret")).unwrap()).contains("s3cret"));
}
