//! Visits a lab's dashboard, by hand and with real Chromium.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::Lab;

/// `oneburst-lab dashboard`, until it is dropped.
pub struct Tunnel {
    process: Child,
    address: String,
}

impl Tunnel {
    pub fn to(lab: &Lab) -> Self {
        let mut process = lab.command().args(["dashboard", "--port", "0"]).stdout(Stdio::piped()).spawn().unwrap();
        let url = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self { process, address: url.trim_start_matches("http://").trim_end_matches('/').to_owned() }
    }

    /// The status and the body. The status is 0 if there is no answer.
    pub fn ask(&self, request: &str, headers: &str) -> (u16, String) {
        let (mut stream, mut reply) = (TcpStream::connect(&self.address).unwrap(), String::new());
        let host = if headers.contains("Host:") { "" } else { "Host: localhost\r\n" };
        // A refusal may come, and close the connection, before all is sent.
        stream.write_all(format!("{request} HTTP/1.1\r\n{host}{headers}\r\n").as_bytes()).ok();
        stream.read_to_string(&mut reply).ok();
        let status = reply.split(' ').nth(1).and_then(|status| status.parse().ok());
        (status.unwrap_or(0), reply.split_once("\r\n\r\n").unwrap_or_default().1.to_owned())
    }

    pub fn get(&self, path: &str) -> String {
        self.ask(&format!("GET {path}"), "").1
    }

    /// The page's DOM once its script has refreshed it. A picture of it is left in `screenshot`.
    pub fn browse(&self, is_dark: bool, screenshot: &Path) -> String {
        let profile = tempfile::tempdir().unwrap();
        // The tunnel is in the controller's network, from which there is no route out.
        let mut chromium = Command::new("nsenter");
        chromium.arg(format!("--net=/proc/{}/ns/net", self.process.id())).args(["timeout", "100", "chromium"]);
        chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        chromium.args(["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]);
        // A lab needs root, and as root Chromium does not start with its sandbox.
        chromium.args(["--no-sandbox", "--hide-scrollbars", "--window-size=1200,1100", "--virtual-time-budget=6000"]);
        chromium.arg(format!("--blink-settings=preferredColorScheme={}", u8::from(!is_dark)));
        chromium.arg(format!("--user-data-dir={}", profile.path().display()));
        chromium.arg(format!("--screenshot={}", screenshot.display())).args(["--dump-dom", "http://127.0.0.1:8817/"]);
        let output = chromium.stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
