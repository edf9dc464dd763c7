//! Recognises the answers of a highly available front-end that has no working leader.
//!
//! They have the form of any refusal, but say nothing about the request, which will be taken once there is a leader.

use dxr::{MethodResponse, Value};

const INTERNAL: i32 = 0x2000;
const REPLICATION: i32 = 0x10000;
/// No such answer is longer, and a listing should not be parsed twice.
const LONGEST_ANSWER: usize = 4096;

/// What a server says when it has not begun to carry the request out.
const NOT_BEGUN: [&str; 3] = ["no leader found", "oned cluster in election mode", "oned cluster is replicating log"];
/// What a follower says when it has passed the request to a leader that did not answer.
const NOT_ANSWERED: [&str; 3] = ["RPC call timed out", "Unable to transport XML", "libcurl failed"];

#[derive(Debug, PartialEq)]
pub struct Failover {
    pub cause: &'static str,
    pub may_have_taken_effect: bool,
}

/// `answer` is the body of oned's response to any call.
pub fn recognise(answer: &str) -> Option<Failover> {
    if answer.len() > LONGEST_ANSWER {
        return None;
    }
    let Value::Array(fields) = MethodResponse::from_xml(answer).ok()?.value else { return None };
    let [Value::Boolean(false), Value::String(reason), Value::Integer(code), ..] = &fields[..] else { return None };
    let says = |phrases: [&str; 3]| *code == INTERNAL && phrases.iter().any(|phrase| reason.contains(phrase));
    if says(NOT_BEGUN) {
        Some(Failover { cause: "its servers are electing a leader", may_have_taken_effect: false })
    } else if says(NOT_ANSWERED) || *code == REPLICATION {
        Some(Failover { cause: "its servers have lost their leader", may_have_taken_effect: true })
    } else {
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn failure(reason: &str, code: i32) -> String {
        let fields = vec![Value::Boolean(false), Value::String(reason.to_owned()), Value::Integer(code)];
        MethodResponse { value: Value::Array(fields) }.to_xml().unwrap()
    }

    #[test]
    fn only_a_request_that_no_server_has_begun_is_safe_to_send_again() {
        for (reason, code, may_have_taken_effect) in [
            ("[one.vm.allocate] Cannot process request, no leader found", INTERNAL, Some(false)),
            ("[one.vm.allocate] Cannot process request, oned cluster in election mode", INTERNAL, Some(false)),
            ("[one.vm.action] Cannot process request, oned cluster is replicating log", INTERNAL, Some(false)),
            ("[one.vm.allocate] RPC call timed out and aborted", INTERNAL, Some(true)),
            ("[one.vm.allocate] Unable to transport XML to server and get XML response back.", INTERNAL, Some(true)),
            ("[one.user.login] Error replicating log entry 7.", REPLICATION, Some(true)),
            ("[one.vm.allocate] Cannot process request, zone disabled", INTERNAL, None),
            ("[one.vm.allocate] Invalid NAME: no leader found", 0x4000, None),
        ] {
            let failover = recognise(&failure(reason, code));
            assert_eq!(failover.map(|failover| failover.may_have_taken_effect), may_have_taken_effect, "{reason}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_success_is_no_failover_whatever_it_holds(text in "\\PC*") {
            let fields = vec![Value::Boolean(true), Value::String(text + NOT_BEGUN[0]), Value::Integer(INTERNAL)];
            prop_assert_eq!(recognise(&MethodResponse { value: Value::Array(fields) }.to_xml().unwrap()), None);
        }
    }
}
