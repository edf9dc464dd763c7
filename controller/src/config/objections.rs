//! Collects all of Slurm's objections to a configuration.
//!
//! Slurm stops at the first. So the setting that it objects to is found and left out, and Slurm is asked again.

use super::installed::Installation;
use super::slurm_conf::{Entry, Place, Sources};
use super::slurm_verdict::{SlurmJudge, SlurmVerdict};
use super::{Review, rules};

/// Each takes a few starts of slurmctld to trace.
const MAX_OBJECTIONS: usize = 25;

pub async fn collect(
    judge: &SlurmJudge<'_>,
    sources: &Sources<'_>,
    installation: Option<&Installation>,
    review: &mut Review,
) -> anyhow::Result<()> {
    // These have been refused already.
    let is_refused = |entry: &Entry| {
        rules::is_refused(entry)
            || installation.is_some_and(|installed| installed.lacks_a_plugin_for(entry.key, entry.value))
    };
    let mut entries: Vec<_> = sources.entries().iter().filter(|entry| !is_refused(entry)).cloned().collect();
    for _ in 0..MAX_OBJECTIONS {
        let objection = match judge.verdict_on(&sources.with_entries(entries.clone())).await? {
            SlurmVerdict::Objection(objection) => objection,
            SlurmVerdict::Remarks { errors, warnings } => {
                review.errors.extend(errors);
                review.warnings.extend(warnings);
                return Ok(());
            }
        };
        let Some(culprit) = trace(judge, sources, &entries, &objection).await? else {
            review.errors.push(format!("Slurm rejects it: {objection}"));
            return Ok(());
        };
        let entry = entries.remove(culprit);
        let hint = match installation.filter(|_| unknown_key(&objection).is_some()) {
            Some(installation) => keyword_that_works(judge, sources, &entry, installation).await?,
            None => None,
        };
        review.errors.push(describe(&entry, &objection, hint));
    }
    review.errors.push(format!("there may be more, since only {MAX_OBJECTIONS} objections are looked for"));
    Ok(())
}

fn unknown_key(objection: &str) -> Option<&str> {
    objection.split_once("unrecognized key: ")?.1.split([';', ' ']).next()
}

/// The place of the setting with which the objection first comes up. `None` if it needs none of the administrator's.
async fn trace(
    judge: &SlurmJudge<'_>,
    sources: &Sources<'_>,
    entries: &[Entry<'_>],
    objection: &str,
) -> anyhow::Result<Option<usize>> {
    let named = |entry: &&Entry| unknown_key(objection).is_some_and(|key| entry.key.eq_ignore_ascii_case(key));
    if entries.iter().filter(named).count() == 1 {
        return Ok(entries.iter().position(|entry| named(&entry)));
    }
    // The objection names lines by their number, which changes with what is left out.
    let gist = |objection: &str| objection.replace(|c: char| c.is_ascii_digit(), "");
    let mut too_few = 0;
    let mut enough = entries.len();
    while too_few < enough {
        let middle = (too_few + enough) / 2;
        match judge.verdict_on(&sources.with_entries(entries[..middle].to_vec())).await? {
            SlurmVerdict::Objection(same) if gist(&same) == gist(objection) => enough = middle,
            _ => too_few = middle + 1,
        }
    }
    Ok(enough.checked_sub(1))
}

/// A keyword near the unknown one, which oneburst and Slurm both take in that place and with that value.
async fn keyword_that_works(
    judge: &SlurmJudge<'_>,
    sources: &Sources<'_>,
    entry: &Entry<'_>,
    installation: &Installation,
) -> anyhow::Result<Option<String>> {
    for keyword in installation.keywords_near(entry.key) {
        let mended = Entry { key: &keyword, ..entry.clone() };
        if !rules::is_refused(&mended) && judge.verdict_on(&sources.with_entries(vec![mended])).await?.is_clean() {
            return Ok(Some(keyword));
        }
    }
    Ok(None)
}

fn describe(entry: &Entry, objection: &str, hint: Option<String>) -> String {
    let place = match entry.place {
        Place::SlurmConf => String::new(),
        Place::CgroupConf => "cgroup.conf: ".to_owned(),
        Place::Partition(name) => format!("partition {name}: "),
    };
    let hint = hint.map(|keyword| format!("; the nearest is {keyword}")).unwrap_or_default();
    match unknown_key(objection) {
        Some(key) => format!("{place}Slurm has no keyword {key} in that place{hint}"),
        None => format!("{place}Slurm rejects {}: {objection}", entry.key),
    }
}
