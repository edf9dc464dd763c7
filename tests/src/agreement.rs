//! The check that ends every scenario: `doctor` and `status` tell the same story.
//!
//! Many scenarios end with a fault in force, so neither command has to pass. `doctor` looks for itself and `status` has
//! what the agent has seen, so one may learn of a change later than the other. They must agree in the end.

use std::time::Instant;

use serde_json::Value;

use crate::{LONGEST_POLL_INTERVAL, Lab, WAIT_TIMEOUT};

/// Prints nothing where there is no status, as on a controller whose agent has never run.
const BOTH_REPORTS: &str = "oneburst status --json || [ $? = 3 ] || exit; timeout 100 oneburst doctor --json";
/// These checks find mistakes that have done no harm yet: in OneFlow's templates, and in a file that is not in force.
const LOOKING_AHEAD: [&str; 2] = ["template", "config"];

impl Lab {
    /// Waits for the two commands to agree. If they never do, says how they differ.
    pub(crate) fn lasting_disagreement(&self) -> Option<String> {
        let began = Instant::now();
        loop {
            let found = self.disagreement()?;
            if began.elapsed() > WAIT_TIMEOUT {
                return Some(found);
            }
            std::thread::sleep(LONGEST_POLL_INTERVAL);
        }
    }

    fn disagreement(&self) -> Option<String> {
        let output = self.attempt(&["exec", "controller", "--", "sh", "-c", BOTH_REPORTS]);
        let mut reports = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
        let status = reports.next()?;
        match reports.next() {
            Some(doctor) => compare(&status, &doctor),
            None => Some(format!("doctor gives no report: {}", String::from_utf8_lossy(&output.stderr))),
        }
    }
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A cluster that is only not ready yet may have any findings.
fn compare(status: &Value, doctor: &Value) -> Option<String> {
    let findings = list(&doctor["checks"]);
    let mut failures = findings.iter().filter(|finding| finding["verdict"] == "failed");
    if let Some(problem) = list(&status["problems"]).iter().chain(list(&status["staleness"])).next() {
        return failures.next().is_none().then(|| format!("no check of doctor fails, and status says {problem}"));
    }
    if status["healthy"] != true {
        return None;
    }
    // doctor may warn of a VM that status shows as being on its way, or out of service.
    let is_at_rest = |pool: &Value| ["booting", "leaving", "unavailable"].iter().all(|state| pool[state] == 0);
    let all_are_at_rest = list(&status["pools"]).iter().chain(status.get("login")).all(is_at_rest);
    let warning = findings.iter().find(|finding| finding["check"] == "workers" && finding["verdict"] == "warning");
    let failure = failures.find(|finding| LOOKING_AHEAD.iter().all(|check| finding["check"] != *check));
    let finding = failure.or(warning.filter(|_| all_are_at_rest))?;
    Some(format!("status is healthy, and doctor says {finding}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_healthy_cluster_passes_and_one_with_a_problem_fails() {
        let agree = |healthy: bool, problems: &[&str], booting: u32, verdict: &str| {
            let pool = json!({ "booting": booting, "leaving": 0, "unavailable": 0 });
            let status = json!({ "healthy": healthy, "problems": problems, "pools": [pool] });
            compare(&status, &json!({ "checks": [{ "check": "workers", "verdict": verdict }] })).is_none()
        };
        let verdicts = ["ok", "warning", "failed"];
        assert_eq!(verdicts.map(|verdict| agree(true, &[], 0, verdict)), [true, false, false]);
        assert_eq!(verdicts.map(|verdict| agree(true, &[], 1, verdict)), [true, true, false]);
        assert_eq!(verdicts.map(|verdict| agree(false, &["a problem"], 0, verdict)), [false, false, true]);
        assert_eq!(verdicts.map(|verdict| agree(false, &[], 0, verdict)), [true; 3]);
    }
}
