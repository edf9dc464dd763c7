//! The name of a batch job's output file, from the pattern that `sbatch --output` took.

use std::path::Path;

use oneburst_slurm::hostlist;

/// Stands for what has no one value: the task in a mail about a whole array, or the node of a job that never ran.
const ANY: &str = "*";
/// Slurm's `NO_VAL`, which is what `%a` gives outside an array.
const NO_TASK: u32 = 0xffff_fffe;
/// Slurm pads a number to this many digits at most.
const WIDEST: usize = 10;

/// The file as slurmstepd names it. `variable` gives the environment of Slurm's `MailProg`.
pub fn output_file(variable: &impl Fn(&str) -> Option<String>, is_whole_array: bool) -> Option<String> {
    let pattern = variable("SLURM_JOB_STDOUT")?;
    let name = expand(&pattern, |letter| replacement(letter, variable, is_whole_array));
    Some(Path::new(&variable("SLURM_JOB_WORK_DIR").unwrap_or_default()).join(name).display().to_string())
}

enum Replacement {
    Number(u32),
    Text(String),
}

/// `None` for a letter that Slurm leaves as it is.
fn replacement(letter: char, variable: &impl Fn(&str) -> Option<String>, is_whole_array: bool) -> Option<Replacement> {
    use Replacement::{Number, Text};
    let number = |name: &str| variable(name)?.parse::<u32>().ok();
    let task = number("SLURM_ARRAY_TASK_ID").unwrap_or(NO_TASK);
    Some(match letter {
        // The releases that know these two are those that give a job a SLUID.
        'r' | 'S' if variable("SLURM_JOB_SLUID").is_none() => return None,
        'a' | 'b' | 'j' | 'J' | 'N' | 'r' | 'S' if is_whole_array => Text(ANY.to_owned()),
        'A' => Number(number("SLURM_ARRAY_JOB_ID").or_else(|| number("SLURM_JOB_ID"))?),
        'a' => Number(task),
        'b' => Number(task % 10),
        'j' | 'J' => Number(number("SLURM_JOB_ID")?),
        'N' => Text(variable("SLURM_JOB_NODELIST").and_then(|list| first_node(&list)).unwrap_or(ANY.to_owned())),
        'n' | 't' => Number(0),
        'r' => Number(number("SLURM_JOB_RESTART_COUNT")?),
        'S' => Text(variable("SLURM_JOB_SLUID")?),
        's' => Text("batch".to_owned()),
        'u' => Text(variable("SLURM_JOB_USER")?),
        'x' => Text(variable("SLURM_JOB_NAME")?),
        _ => return None,
    })
}

/// The node that runs the batch script, of a list such as `cpu-[3-5,9],gpu-1`.
fn first_node(list: &str) -> Option<String> {
    hostlist::expand(list).ok()?.into_iter().next().filter(|node| node != "(null)")
}

fn expand(pattern: &str, replacement: impl Fn(char) -> Option<Replacement>) -> String {
    // A backslash anywhere switches all replacements off.
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let mut name = String::new();
    let mut rest = pattern;
    while let Some((text, specifier)) = rest.split_once('%') {
        name += text;
        let after_width = specifier.trim_start_matches(|c: char| c.is_ascii_digit());
        let width = specifier[..specifier.len() - after_width.len()].parse().unwrap_or(0).min(WIDEST);
        let mut after_letter = after_width.chars();
        match after_letter.next().and_then(&replacement) {
            Some(Replacement::Number(number)) => name += &format!("{number:0width$}"),
            Some(Replacement::Text(text)) => name += &text,
            None => {
                name.push('%');
                rest = specifier.strip_prefix('%').unwrap_or(specifier);
                continue;
            }
        }
        rest = after_letter.as_str();
    }
    name + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(pattern: &str, more: &[(&str, &str)], is_whole_array: bool) -> String {
        let usual = [
            ("JOB_STDOUT", pattern),
            ("JOB_WORK_DIR", "/home/ada"),
            ("JOB_ID", "42"),
            ("JOB_NAME", "50%j"),
            ("JOB_USER", "ada"),
            ("JOB_NODELIST", "cpu-[3-5,9],gpu-1"),
        ];
        let variable = |name: &str| {
            let (_, value) = more.iter().chain(&usual).find(|(key, _)| name == format!("SLURM_{key}"))?;
            Some(value.to_string())
        };
        output_file(&variable, is_whole_array).unwrap()
    }

    #[test]
    fn each_pattern_becomes_what_slurm_makes_of_it() {
        for (pattern, file) in [
            ("run.%j.txt", "/home/ada/run.42.txt"),
            ("/scratch/%u/%x.%5J.%s", "/scratch/ada/50%j.00042.batch"),
            ("%N-%2n-%t-%A_%a", "/home/ada/cpu-3-00-0-42_4294967294"),
            ("%99j", "/home/ada/0000000042"),
            ("100%%j-%q-%é-%r-%", "/home/ada/100%j-%q-%é-%r-%"),
            ("/a\\%j", "/a%j"),
        ] {
            assert_eq!(named(pattern, &[], false), file);
        }
        assert_eq!(named("/%S.%r", &[("JOB_SLUID", "sABC"), ("JOB_RESTART_COUNT", "2")], false), "/sABC.2");
        assert_eq!(named("/%N", &[("JOB_NODELIST", "(null)")], false), "/*");
    }

    #[test]
    fn a_whole_array_has_a_file_for_each_task() {
        let task = [("ARRAY_JOB_ID", "40"), ("ARRAY_TASK_ID", "17")];
        assert_eq!(named("/%A_%3a.%b.%j", &task, false), "/40_017.7.42");
        assert_eq!(named("/%A_%3a.%b.%j", &task, true), "/40_*.*.*");
    }
}
