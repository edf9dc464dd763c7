//! oned's messages about a VM: `SCHED_MESSAGE` and `ERROR`.

/// What 7.4's scheduler says before a list of ids, and what that means.
const SHORTAGES: [(&str, &str); 5] = [
    ("[HOST] Dispatch limit reached on hosts: ", "it waits for its turn on host "),
    ("[HOST] Not enough CPU on hosts: ", "no CPU capacity on host "),
    ("[HOST] Not enough MEMORY on hosts: ", "no memory capacity on host "),
    ("[HOST] Unavailable PCI devices on hosts: ", "no such GPU or other PCI device is free on host "),
    ("[DS] Not enough capacity on datastores: ", "no disk capacity on datastore "),
];

/// A message without its date, which changes at every attempt, and with no list of ids that could pass for a count.
pub fn plain_message(message: &str) -> String {
    let is_date = |text: &str| text.len() == "Sun Dec 27 14:15:57 2026".len() && text.split(':').count() == 3;
    let undated = message.split_once(": ").filter(|(start, _)| is_date(start)).map_or(message, |(_, rest)| rest);
    SHORTAGES.iter().fold(undated.trim().to_owned(), |text, (theirs, ours)| text.replace(theirs, ours))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_goes_and_a_hosts_id_is_called_that() {
        for (message, plain) in [
            ("Sun Dec 27 14:15:57 2026: [HOST] Not enough CPU on hosts: 0", "no CPU capacity on host 0"),
            ("Tue Dec  1 04:05:07 2026: DEPLOY: no such bridge", "DEPLOY: no such bridge"),
            ("DEPLOY: no such bridge", "DEPLOY: no such bridge"),
        ] {
            assert_eq!(plain_message(message), plain);
        }
    }
}
