//! Reads what OpenNebula's scheduler means by the message that it leaves on a pending VM.
//!
//! A stock scheduler gives each host one VM in a round, and leaves a message on all the others. So a message alone does
//! not show that a cloud is full.

use oneburst_model::cloud::Placement;

/// How `plain_message` words 7.4's "Dispatch limit reached", which names only hosts that have room for the VM.
const HOST_HAS_ROOM: &str = "it waits for its turn on host";
/// How 6.10 and 7.0 begin the one text that they have for a VM that waits for its turn and for one that does not fit.
const EITHER: &str = "Cannot dispatch VM to any Host";

/// `message` has been through `plain_message`.
pub fn placement(message: Option<&str>) -> Placement {
    match message {
        None => Placement::Queued,
        Some(message) if message.contains(HOST_HAS_ROOM) => Placement::Queued,
        Some(message) if message.starts_with(EITHER) => Placement::Unexplained,
        Some(_) => Placement::TurnedDown,
    }
}

#[cfg(test)]
mod tests {
    use oneburst_onegate::plain_message;

    use super::*;

    #[test]
    fn only_a_message_that_leaves_no_doubt_turns_a_vm_down() {
        for (message, meaning) in [
            ("[HOST] Dispatch limit reached on hosts: 0", Placement::Queued),
            ("[HOST] Not enough CPU on hosts: 0[HOST] Dispatch limit reached on hosts: 1-3", Placement::Queued),
            ("Cannot dispatch VM to any Host. Check VM log for detailed reasons.", Placement::Unexplained),
            (
                "Cannot dispatch VM to any Host. Possible reasons: Not enough capacity in Host or System DS, dispatch \
                 limit reached, or limit of free leases reached.",
                Placement::Unexplained,
            ),
            ("[HOST] Not enough CPU on hosts: 0", Placement::TurnedDown),
            ("Cannot dispatch VM: No host meets SCHED_REQUIREMENTS", Placement::TurnedDown),
        ] {
            let dated = format!("Sun Dec 27 14:15:57 2026: {message}");
            assert_eq!(placement(Some(&plain_message(&dated))), meaning, "{message}");
        }
    }
}
