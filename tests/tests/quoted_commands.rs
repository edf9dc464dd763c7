//! Every command of oneburst's that a message, a comment or the manual quotes is one that the programs have.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use oneburst_tests::Lab;

const PROGRAMS: [&str; 3] = ["oneburst", "oneburst-worker", "oneburst-lab"];
const PLACES: [&str; 10] = [
    "README.md",
    "CHANGELOG.md",
    "docs",
    "appliance",
    "controller",
    "crates",
    "lab",
    "onegate",
    "templates",
    "worker-agent",
];
/// A command line ends at a word that begins with one of these.
const SHELL_SIGNS: [char; 7] = ['|', '&', ';', '#', '<', '>', '"'];

/// Leaves out tests, which run what they quote.
fn files_in(place: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(place) {
        Ok(_) if place.ends_with("tests") => Vec::new(),
        Ok(entries) => entries.flat_map(|entry| files_in(&entry.unwrap().path())).collect(),
        Err(_) => vec![place.to_owned()],
    }
}

/// What `--help` says of each command that has been asked about. `None` for one that does not exist.
#[derive(Default)]
struct Help(BTreeMap<Vec<String>, Option<String>>);

impl Help {
    fn of(&mut self, command: &[&str]) -> Option<String> {
        let ask = || {
            let mut program = Command::new(Lab::programs().join(command[0]));
            let output = program.args(&command[1..]).arg("--help").output().unwrap();
            output.status.success().then(|| String::from_utf8(output.stdout).unwrap())
        };
        self.0.entry(command.iter().map(ToString::to_string).collect()).or_insert_with(ask).clone()
    }

    /// The first word of a command line that its program does not have. Arguments may be left out, or be placeholders.
    fn unknown_word<'a>(&mut self, words: &[&'a str]) -> Option<&'a str> {
        let mut command = vec![words[0]];
        let mut is_a_value = false;
        for word in words[1..].iter().take_while(|word| **word != "--" && !word.starts_with(SHELL_SIGNS)) {
            let help = self.of(&command).unwrap();
            let word = word.trim_matches(['[', ']']);
            if word.len() > 1 && word.starts_with('-') {
                let (flag, value) = word.split_once('=').unwrap_or((word, ""));
                let Some(line) = help.lines().find(|line| flags_in(line).any(|known| known == flag)) else {
                    return Some(word);
                };
                is_a_value = value.is_empty() && line.contains(" <");
            } else if !std::mem::take(&mut is_a_value) && help.contains("\nCommands:") {
                if !word.starts_with(|c: char| c.is_ascii_lowercase()) {
                    return None;
                }
                command.push(word);
                if self.of(&command).is_none() {
                    return Some(word);
                }
            }
        }
        None
    }
}

/// The flags that a line of `--help` is about.
fn flags_in(line: &str) -> impl Iterator<Item = &str> {
    line.split_whitespace().take_while(|word| word.starts_with('-')).map(|word| word.trim_end_matches([',', '.']))
}

/// What is in backticks, the lines of a page's shell examples, and the examples in `--help`.
fn quotations(text: &str) -> Vec<&str> {
    // Not by pairs, since a lone backtick would then hide all that follows it.
    let is_quoted = |span: &&str| {
        span.starts_with(char::is_alphabetic) && !span.ends_with(char::is_whitespace) && span.lines().count() <= 3
    };
    let mut quoted: Vec<_> = text.split('`').skip(1).filter(is_quoted).collect();
    quoted.extend(text.split("```sh\n").skip(1).flat_map(|rest| rest.split("```").next().unwrap().lines()));
    quoted.extend(text.split(r"Example:\n").skip(1).flat_map(|rest| rest.split('"').next().unwrap().split(r"\n")));
    quoted
}

/// The command lines in a quotation, each from its program's name on. One that has a flag may leave `oneburst` out, as
/// `destroy --yes` does.
fn command_lines<'a>(quotation: &'a str, help: &mut Help) -> Vec<Vec<&'a str>> {
    let is_line_break = |word: &&str| ["\\", "//", "///", "//!"].contains(word);
    let words: Vec<_> = quotation.split_whitespace().filter(|word| !is_line_break(word)).collect();
    let begins_a_command = |at: usize| {
        let before = words[..at].last();
        before.is_none_or(|word| ["sudo", "--", "|", "&&"].contains(word) || word.starts_with("root@"))
    };
    let starts = (0..words.len()).filter(|at| PROGRAMS.contains(&words[*at]) && begins_a_command(*at));
    let mut lines: Vec<_> = starts.map(|at| words[at..].to_vec()).collect();
    if let [command, flag, ..] = words[..]
        && flag.starts_with("--")
        && help.of(&PROGRAMS[..1]).unwrap().contains(&format!("\n  {command} "))
    {
        lines.push([&PROGRAMS[..1], &words[..]].concat());
    }
    lines
}

/// How many command lines the text has, and what is wrong with them.
fn check(text: &str, help: &mut Help) -> (usize, Vec<String>) {
    let lines: Vec<_> = quotations(text).into_iter().flat_map(|quotation| command_lines(quotation, help)).collect();
    let mistake = |line: &Vec<&str>| Some(format!("{} in `{}`", help.unknown_word(line)?, line.join(" ")));
    (lines.len(), lines.iter().filter_map(mistake).collect())
}

#[test]
fn every_quoted_command_and_flag_exists() {
    let mut help = Help::default();
    let wrong = "Run `oneburst pool mend`, `sudo oneburst start \\\n  --hard`, `stop --hard` or `oneburst stop FILE`.";
    assert_eq!(check(wrong, &mut help).1.len(), 3);

    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let mut checked = 0;
    let mut mistakes = Vec::new();
    for path in PLACES.iter().flat_map(|place| files_in(&root.join(place))) {
        let (lines, found) = check(&String::from_utf8_lossy(&std::fs::read(&path).unwrap()), &mut help);
        checked += lines;
        mistakes.extend(found.iter().map(|mistake| format!("{}: {mistake}", path.display())));
    }
    assert!(checked > 400, "only {checked} commands were found");
    assert!(mistakes.is_empty(), "no program has these:\n{}", mistakes.join("\n"));
}
