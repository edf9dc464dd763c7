//! The files that the agent keeps, and what it means to lose each.

use std::path::Path;

use oneburst_planner::Refresh;

use crate::config::Setup;
use crate::config::file_record::FileRecord;
use crate::serve::dashboard::History;
use crate::store::damage::{PREFIX, StateFile};
use crate::store::{self, state};

pub struct StateFiles(Vec<StateFile>);

impl StateFiles {
    /// Moves aside those that are damaged, so it comes before any is loaded.
    pub fn examine() -> Self {
        let file = |name: &str, is_whole, loss, is_a_problem| StateFile {
            name: name.to_owned(),
            is_whole,
            loss,
            is_a_problem,
        };
        let mut files = vec![
            file(
                FileRecord::FILE,
                FileRecord::is_whole,
                "Slurm's files were written anew, and any that differed are kept beside it",
                true,
            ),
            file(Setup::FILE, Setup::is_whole, "the files in /etc/oneburst were checked and taken as they are", true),
            file(state::FILE, state::is_whole, "back-offs and boot times are forgotten", false),
            file(History::FILE, History::is_whole, "the dashboard's charts start again", false),
        ];
        let names = std::fs::read_dir(store::DIR).into_iter().flatten().flatten().map(|entry| entry.file_name());
        for name in names.filter_map(|name| name.into_string().ok()).filter(|name| name.ends_with(".refresh")) {
            let is_whole = |json: &[u8]| serde_json::from_slice::<Refresh>(json).is_ok();
            files.push(file(name.trim_start_matches(PREFIX), is_whole, "that pool's refresh has stopped", true));
        }
        files.iter().for_each(|file| file.move_aside_if_damaged(Path::new(store::DIR)));
        Self(files)
    }

    /// Names the damaged files that are, or are not, a problem.
    pub fn reports(&self, problems: bool) -> impl Iterator<Item = String> {
        self.0.iter().filter(move |it| it.is_a_problem == problems).filter_map(|it| it.report(Path::new(store::DIR)))
    }
}
