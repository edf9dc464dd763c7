//! Golden scenarios. Each `scenarios/NAME.toml` has a cluster and events; `NAME.snap` has the plans that follow.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use crate::cluster::Cluster;
use crate::events::Event;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Scenario {
    events: Vec<Event>,
    cluster: toml::Table,
}

/// Every step, and what `why` says of the first job of each kind whenever that changes in more than its figures.
fn transcript(scenario: &Scenario) -> String {
    let mut world = Cluster::new(&scenario.cluster.to_string());
    let (start, mut text, mut told) = (world.now, String::new(), BTreeMap::new());
    for event in &scenario.events {
        let Event::Wait(seconds) = event else {
            world.undergo(event);
            text += &format!("-- {event:?}\n");
            continue;
        };
        for _ in 0..*seconds {
            let (plan, at) = (world.turn(), world.now.since(start).as_secs());
            plan.steps.iter().for_each(|step| text += &format!("{at:>4} s  {step}\n"));
            let mut shown = Vec::new();
            for (job, why) in plan.explanations.iter() {
                let gist = why.replace(|c: char| c.is_ascii_digit(), "");
                if told.insert(job, gist.clone()).as_ref() != Some(&gist) && !shown.contains(&gist) {
                    text += &format!("{at:>4} s    why {job}: {why}\n");
                    shown.push(gist);
                }
            }
        }
    }
    text
}

#[test]
fn each_scenario_gives_its_golden_plans() {
    let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/planner/scenarios");
    let mut files: Vec<_> = std::fs::read_dir(&dir).unwrap().map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "toml"));
    assert!(!files.is_empty());
    for file in files {
        let scenario = toml::from_str(&std::fs::read_to_string(&file).unwrap()).unwrap();
        insta::with_settings!({ snapshot_path => &dir, prepend_module_to_snapshot => false, omit_expression => true }, {
            insta::assert_snapshot!(file.file_stem().unwrap().to_str().unwrap(), transcript(&scenario));
        });
    }
}
