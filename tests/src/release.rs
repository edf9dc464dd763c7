//! What a release promises: the interface that its programs show, and the files that they store.
//!
//! `oneburst-record-release` runs this with a release's programs, and the compatibility test with today's.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::browser::Tunnel;
use crate::{Lab, wait_for_words, wait_until};

pub const CLUSTER: &str = r#"
accounting = true
inputs.ONEAPP_LDAP_ENABLE = "YES"
pools.worker = { min = 1, max = 2, gpus = 1, features = ["fast"], cpu_bind = "core" }
pools.spare = { max = 3, idle_timeout = "2s" }
slurm.TaskPlugin = "task/none"
"#;
/// A cluster that stores all that the direct provider and `[state]` can.
pub const LASTING_CLUSTER: &str = r#"
accounting = true
inputs.ONEAPP_LDAP_ENABLE = "YES"
clouds.home.endpoint = "http://10.77.0.1:2633/RPC2"
state = { home = "2GiB", size = "1GiB" }
pools.worker = { min = 1, max = 2, cpus = 1, memory = "1GiB", price = 3600 }
"#;
pub const PASSWORD: &str = "correct horse";
/// The decisions that [`exercise`] is sure to cause.
const ACTIONS: [&str; 4] = ["grow", "learn", "drain", "terminate"];

/// One line for each thing that a user's program can rely on.
pub type Interface = BTreeSet<String>;

/// Gives a running [`CLUSTER`] a user, a job history, a booking, a waiting job and a setting of its own.
pub fn exercise(lab: &Lab) {
    wait_until("the cluster to be ready", || lab.status()["ready"] == true && lab.workers().len() == 1);
    lab.root(&format!("oneburst user add ada --group physics; echo '{PASSWORD}' | oneburst user passwd ada"));
    lab.run(&["exec", "--user", "ada", "controller", "--", "srun", "-D/", "-J", "released", "true"]);
    wait_for_words("released|ada|COMPLETED", || lab.root("sacct -anXP -o jobname,user,state"));
    lab.root("mkdir -p /etc/oneburst; echo 'slurm.MaxArraySize = 77' >/etc/oneburst/config.toml");
    lab.root("oneburst config apply");
    lab.root("oneburst reserve --pool spare --name class --nodes 1 --start now+9days --duration 5 --users root");
    lab.submit("--hold").why();
}

pub fn interface(lab: &Lab, programs: &Path) -> Interface {
    let mut lines = Interface::new();
    for program in ["oneburst", "oneburst-worker", "oneburst-lab"] {
        add_commands(&programs.join(program), &[], &mut lines);
    }
    add_json_outputs(lab, &mut lines);
    add_routes(lab, &mut lines);
    let worker = lab.workers()[0].id.to_string();
    let published = [
        ("controller", &["READY", "SLURM_MUNGE_KEY", "ONEBURST_CLUSTER", "LDAP_URL", "LDAP_DOMAIN"][..]),
        (&worker, &["READY", "SLURM_NODENAME", "ONEBURST_HARDWARE"]),
    ];
    for (role, (vm, keys)) in ["controller", "worker"].into_iter().zip(published) {
        let is_set = |key: &&&str| lab.attempt(&["attribute", vm, key]).status.success();
        lines.extend(keys.iter().filter(is_set).map(|key| format!("attribute {role} {key}")));
    }
    lines
}

/// Every subcommand and flag that `--help` names.
fn add_commands(program: &Path, words: &[&str], lines: &mut Interface) {
    let help = Command::new(program).args(words).arg("--help").env("COLUMNS", "1000").output().unwrap();
    let name = [&[program.file_name().unwrap().to_str().unwrap()], words].concat().join(" ");
    lines.insert(format!("command {name}"));
    let mut section = "";
    for line in std::str::from_utf8(&help.stdout).unwrap().lines() {
        let indent = line.len() - line.trim_start().len();
        let mut items = line.split_whitespace().map(|item| item.trim_end_matches([',', '.']));
        if indent == 0 && line.ends_with(':') {
            section = line;
        } else if section == "Commands:" && indent == 2 {
            let command = items.next().filter(|command| *command != "help");
            command.into_iter().for_each(|command| add_commands(program, &[words, &[command]].concat(), lines));
        } else if matches!(indent, 2 | 6) && section != "Example:" {
            lines.extend(items.take_while(|item| item.starts_with('-')).map(|flag| format!("flag {name} {flag}")));
        }
    }
}

fn add_json_outputs(lab: &Lab, lines: &mut Interface) {
    let job = lab.root("squeue -h -o %A");
    let booking = "reserve --pool spare --nodes 1 --start now+8days --duration 5 --users root";
    let why = format!("why {job}");
    for command in ["status", &why, "plan", "doctor", "config check", "config apply", "user list", booking] {
        let output = lab.root(&format!("oneburst {command} --json || [ $? = 3 ]"));
        let name: Vec<_> = command.split(' ').take_while(|word| word.starts_with(char::is_alphabetic)).collect();
        add_keys(&format!("json oneburst {} ", name.join(" ")), &serde_json::from_str(&output).unwrap(), lines);
    }
    for command in ["probe", "doctor"] {
        let output = lab.on(lab.workers()[0].id, &format!("oneburst-worker {command} --json || [ $? = 3 ]"));
        add_keys(&format!("json oneburst-worker {command} "), &serde_json::from_str(&output).unwrap(), lines);
    }
    for command in ["vms --all", "service", "requests"] {
        add_keys(&format!("json oneburst-lab {command} "), &lab.json(&Vec::from_iter(command.split(' '))), lines);
    }
    let events: Vec<Value> = serde_json::from_str(&lab.root("oneburst events -n 999 --json")).unwrap();
    for action in ACTIONS {
        let event = events.iter().find(|event| event["action"] == action).unwrap_or(&Value::Null);
        add_keys(&format!("json oneburst events {action} "), event, lines);
    }
    // What a sound cluster has none of, or has only at times.
    lines.retain(|line| {
        !["problems[]", "staleness[]", "steps[]", ".fix ", "warnings[]"].iter().any(|part| line.contains(part))
    });
}

fn add_routes(lab: &Lab, lines: &mut Interface) {
    let tunnel = Tunnel::to(lab);
    wait_for_words("healthy", || tunnel.get("/healthz"));
    for route in ["/", "/api/v1/cluster", "/healthz", "/metrics"] {
        lines.insert(format!("route {route} {}", tunnel.ask(&format!("GET {route}"), "").0));
    }
    let mut cluster: Value = serde_json::from_str(&tunnel.get("/api/v1/cluster")).unwrap();
    cluster["events"].as_array_mut().unwrap().retain(|event| event["action"] == "grow");
    add_keys("json /api/v1/cluster ", &cluster, lines);
    for sample in tunnel.get("/metrics").lines().filter(|line| !line.starts_with('#')) {
        let series = sample.rsplit_once(' ').unwrap().0;
        let is_by_chance =
            series.contains("action=") && !ACTIONS.iter().any(|action| series.contains(&format!("\"{action}\"")));
        lines.extend((!is_by_chance).then(|| format!("metric {series}")));
    }
}

/// The path and type of every value that is not null.
fn add_keys(path: &str, value: &Value, lines: &mut Interface) {
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| add_keys(&format!("{path}[]"), item, lines));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| add_keys(&format!("{path}.{key}"), value, lines));
            "object"
        }
    };
    lines.insert(format!("{} is {kind}", path.trim_end()));
}
