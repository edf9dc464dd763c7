//! The support archive. Only chosen files go in, and every secret that this VM knows is struck out of those as well.

use std::io::{Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use flate2::write::GzEncoder;
use oneburst_model::program::{command, run};
use oneburst_onegate::Context;

use crate::files::PRIVATE;
use crate::munge::{self, MungeKey};
use crate::{ContextSource, Error, LOG_DIR, Result, named_files};

const MOST_OF_A_FILE: u64 = 1 << 20;
const PROGRAM_LIMIT: Duration = Duration::from_secs(10);
const HIDDEN: &str = "[hidden]";
/// The others may hold logins, or the names and commands of jobs.
const LOGS: [&str; 4] = ["munged.log", "slurmctld.log", "slurmd.log", "slurmdbd.log"];
/// The values of all other context variables are left out, since anyone can add one of any name.
const HARMLESS: [&str; 8] =
    ["ETH", "NETWORK", "ONEGATE_ENDPOINT", "ONEBURST_POOLS_", "REPORT_READY", "ROLE_NAME", "SET_HOSTNAME", "VMID"];
const SECRET_NAMES: [&str; 5] = ["PASS", "TOKEN", "SECRET", "KEY", "CLUSTER_FILE"];

#[derive(Default)]
pub struct Bundle {
    files: Vec<(String, String)>,
    secrets: Vec<String>,
}

impl Bundle {
    /// Starts a bundle with the files and logs that every VM has.
    pub async fn of_this_vm(source: &ContextSource) -> Self {
        let mut bundle = Self::default();
        bundle.add("version.txt", format!("oneburst {}\n", env!("CARGO_PKG_VERSION")));
        if let Ok(dir) = source.dir() {
            bundle.hide(&std::fs::read_to_string(dir.join("token.txt")).unwrap_or_default());
            bundle.add_context(&Context::load(&dir).unwrap_or_default());
        }
        if let Ok(key) = MungeKey::from_file(munge::key_file()) {
            bundle.hide(key.to_attribute().as_str());
        }
        for log in LOGS {
            bundle.add_file(Path::new(LOG_DIR).join(log));
        }
        for file in ["/etc/os-release", "/etc/hosts", "/proc/meminfo"] {
            bundle.add_file(file);
        }
        bundle.add_output("journal.txt", &["journalctl", "--no-pager", "--lines=5000", "--unit=oneburst*"]).await;
        bundle.add_output("addresses.txt", &["ip", "address"]).await;
        bundle.add_output("disks.txt", &["df", "--local", "--human-readable"]).await;
        bundle
    }

    fn add_context(&mut self, context: &Context) {
        let mut lines = String::new();
        for (name, value) in context.iter() {
            let is_switch = ["", "YES", "NO"].contains(&value.to_ascii_uppercase().as_str());
            if !is_switch {
                self.hide_if_secret(name, value);
            }
            let is_shown = is_switch || HARMLESS.iter().any(|start| name.starts_with(start));
            lines += &format!("{name}={}\n", if is_shown { value } else { HIDDEN });
        }
        self.add("context.txt", lines);
    }

    pub fn hide(&mut self, secret: &str) {
        // A log may quote it as JSON does.
        let quoted = serde_json::json!(secret.trim()).to_string();
        let forms = [secret.trim(), &quoted[1..quoted.len() - 1]];
        self.secrets.extend(forms.into_iter().filter(|form| !form.is_empty()).map(str::to_owned));
    }

    /// Judges a setting or a variable by its name.
    pub fn hide_if_secret(&mut self, name: &str, value: &str) {
        if SECRET_NAMES.iter().any(|word| name.to_ascii_uppercase().contains(word)) {
            self.hide(value);
        }
    }

    pub fn add(&mut self, name: &str, text: String) {
        self.files.push((name.to_owned(), text));
    }

    /// The end of a file, if it is there.
    pub fn add_file(&mut self, path: impl AsRef<Path>) {
        let (path, mut tail) = (path.as_ref(), Vec::new());
        let Ok(mut file) = std::fs::File::open(path) else { return };
        let was_cut = file.seek(SeekFrom::End(-(MOST_OF_A_FILE as i64))).is_ok_and(|at| at > 0);
        file.take(MOST_OF_A_FILE).read_to_end(&mut tail).ok();
        let text = String::from_utf8_lossy(&tail);
        // Half a secret would not be recognised.
        let whole_lines = if was_cut { text.split_once('\n').map_or("", |(_, rest)| rest) } else { &text };
        self.add(&path.file_name().unwrap_or_default().to_string_lossy(), whole_lines.to_owned());
    }

    /// What a program prints, or why it fails.
    pub async fn add_output(&mut self, name: &str, words: &[&str]) {
        let output = run(command(words[0]).args(&words[1..]), PROGRAM_LIMIT).await.map_err(Error::running(words[0]));
        self.add(name, output.unwrap_or_else(|error| error.to_string()));
    }

    pub(super) fn write(mut self, path: &Path) -> Result<()> {
        // Or a short one that is part of a long one would leave the rest of that in sight.
        self.secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let pack = |output: &mut dyn Write| {
            let mut archive = tar::Builder::new(GzEncoder::new(output, flate2::Compression::default()));
            for (name, text) in &self.files {
                let text = self.secrets.iter().fold(text.clone(), |text, secret| text.replace(secret, HIDDEN));
                let mut header = tar::Header::new_gnu();
                header.set_size(text.len() as u64);
                header.set_mode(PRIVATE.mode);
                header.set_mtime(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs());
                archive.append_data(&mut header, Path::new("oneburst-support").join(name), text.as_bytes())?;
            }
            archive.into_inner()?.finish().map(drop)
        };
        named_files::write_archive(path, pack).map_err(Error::on("write", named_files::output_name(path)))
    }
}
