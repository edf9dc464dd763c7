//! Visits a lab's dashboard by hand, and that or any other page with real Chromium.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Lab, wait_until};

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
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let mut reply = String::new();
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
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

/// Chromium with one page open, driven by its DevTools protocol.
pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    /// Names the tab in each command.
    session: Value,
    last_id: u64,
    _profile: TempDir,
}

impl Browser {
    pub fn open(tunnel: &Tunnel) -> Self {
        // The tunnel is in the controller's network, from which there is no route out.
        let mut chromium = crate::command_in_own_session("nsenter");
        chromium.arg(format!("--net=/proc/{}/ns/net", tunnel.process.id()));
        let mut browser = Self::start(chromium);
        browser.visit("/");
        browser
    }

    /// The browser gets an empty network of its own.
    pub fn open_file(page: &Path) -> Self {
        let mut chromium = crate::command_in_own_session("unshare");
        chromium.arg("--net");
        let mut browser = Self::start(chromium);
        browser.call("Page.navigate", json!({ "url": format!("file://{}", page.display()) }));
        browser.wait_for("location.protocol == 'file:' && document.readyState == 'complete'");
        browser
    }

    /// `chromium` enters a network, and runs the words that are added to it.
    fn start(mut chromium: Command) -> Self {
        let profile = tempfile::tempdir().unwrap();
        // The protocol goes over descriptors 3 and 4, and Chromium ends when they close.
        chromium.args(["sh", "-c", "exec timeout 600 chromium \"$@\" 3<&0 4>&1 </dev/null >/dev/null 2>&1", "sh"]);
        chromium.args(["--remote-debugging-pipe", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"]);
        chromium.args(["--disable-sync", "--disable-background-networking", "--disable-component-update"]);
        // A lab needs root, and as root Chromium does not start with its sandbox.
        chromium.args(["--no-sandbox", "--no-proxy-server", "--hide-scrollbars", "--window-size=1200,1100"]);
        chromium.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process = chromium.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self { process, replies, session: Value::Null, last_id: 0, _profile: profile };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        browser.session =
            browser.call("Target.attachToTarget", json!({ "targetId": tab, "flatten": true }))["sessionId"].take();
        browser
    }

    /// Returns null if the command fails, as while a page is being replaced.
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        write!(self.process.stdin.as_ref().unwrap(), "{command}\0").unwrap();
        loop {
            let mut message = Vec::new();
            self.replies.read_until(0, &mut message).unwrap();
            assert_eq!(message.pop(), Some(0), "Chromium has ended");
            let mut message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == self.last_id {
                return message["result"].take();
            }
        }
    }

    pub fn visit(&mut self, path: &str) {
        self.evaluate("window.isLeft = true");
        self.call("Page.navigate", json!({ "url": format!("http://127.0.0.1:8817{path}") }));
        self.wait_for("!window.isLeft && location.port == 8817 && document.readyState == 'complete'");
    }

    /// The value of a JavaScript expression in the page.
    pub fn evaluate(&mut self, script: &str) -> Value {
        self.call("Runtime.evaluate", json!({ "expression": script, "returnByValue": true }))["result"]["value"].take()
    }

    #[track_caller]
    pub fn wait_for(&mut self, condition: &str) {
        wait_until(condition, || self.evaluate(condition) == true);
    }

    /// What a reader sees in the first element that the CSS selector matches.
    pub fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({}).innerText", json!(selector)));
        text.as_str().unwrap_or_default().to_owned()
    }

    /// Returns when the page's script has refreshed it once more.
    #[track_caller]
    pub fn wait_for_a_refresh(&mut self) {
        let refreshes = "performance.getEntriesByType('resource').filter(it => it.initiatorType == 'fetch').length";
        let before = self.evaluate(refreshes);
        self.wait_for(&format!("{refreshes} > {before}"));
    }

    pub fn set_width(&mut self, width: u32) {
        let metrics = json!({ "width": width, "height": 1100, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", metrics);
    }

    /// A picture of the whole page in the colour scheme `light` or `dark`, as PNG.
    pub fn picture(&mut self, scheme: &str) -> Vec<u8> {
        let preference = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        self.call("Emulation.setEmulatedMedia", preference);
        let size =
            self.evaluate("(it => ({ width: it.scrollWidth, height: it.scrollHeight }))(document.documentElement)");
        let whole = json!({ "x": 0, "y": 0, "width": size["width"], "height": size["height"], "scale": 1 });
        let options = json!({ "clip": whole, "captureBeyondViewport": true });
        STANDARD.decode(self.call("Page.captureScreenshot", options)["data"].as_str().unwrap()).unwrap()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        drop(self.process.stdin.take());
        self.process.wait().ok();
    }
}
