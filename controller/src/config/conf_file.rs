//! Reads files in the syntax of slurm.conf.

pub type Pair = (String, String);

/// The `Key=value` pairs of each line that has any. `Include FILE` counts as such a pair.
pub fn parse(text: &str) -> Result<Vec<Vec<Pair>>, String> {
    let mut lines = Vec::new();
    let mut whole = String::new();
    // The empty line ends one that the last line continues.
    for (line, number) in text.lines().chain([""]).zip(1..) {
        let line = without_comment(line);
        match line.trim_end().strip_suffix('\\') {
            Some(continued) => whole += continued,
            None => {
                let pairs = pairs(&(std::mem::take(&mut whole) + &line));
                lines.push(pairs.map_err(|problem| format!("line {number}: {problem}"))?);
            }
        }
    }
    lines.retain(|pairs| !pairs.is_empty());
    Ok(lines)
}

fn without_comment(line: &str) -> String {
    let begins_comment = |(at, _): &(usize, &str)| !line[..*at].ends_with('\\');
    line[..line.match_indices('#').find(begins_comment).map_or(line.len(), |(at, _)| at)].replace(r"\#", "#")
}

/// A problem never quotes a value, which may be a password.
fn pairs(line: &str) -> Result<Vec<Pair>, String> {
    let mut pairs = Vec::new();
    let mut rest = line.trim();
    while !rest.is_empty() {
        let (key, after) =
            rest.split_at(rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len()));
        let after = match after.trim_start().strip_prefix('=') {
            Some(after) if !key.is_empty() => after.trim_start(),
            None if key.eq_ignore_ascii_case("include") && !after.is_empty() => after.trim_start(),
            _ => return Err("expected Key=value; a value with spaces needs quotes".to_owned()),
        };
        let (value, after) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"').ok_or(format!("the value of {key} lacks its closing quote"))?,
            None => after.split_once(char::is_whitespace).unwrap_or((after, "")),
        };
        if value.chars().any(|c| c.is_control() || c == '"' || c == '\\') {
            return Err(format!("the value of {key} holds a control character, a quote or a backslash"));
        }
        pairs.push((key.to_owned(), value.to_owned()));
        rest = after.trim_start();
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flat(text: &str) -> Vec<String> {
        parse(text).unwrap().concat().into_iter().map(|(key, value)| format!("{key}:{value}")).collect()
    }

    #[test]
    fn a_file_is_read_as_slurm_reads_it() {
        let text = "# top\r\n KillWait = 9 # why\r\nA=\"b c\" D=e,\\\r\nf\r\ninclude  x.conf\r\nG=h\\#i\\";
        assert_eq!(flat(text), ["KillWait:9", "A:b c", "D:e,f", "include:x.conf", "G:h#i"]);
    }

    #[test]
    fn a_problem_names_its_line_and_quotes_no_value() {
        for text in ["\nJobCompPass=top secret", "\nJobCompPass=\"secret", "\n=secret"] {
            let problem = parse(text).unwrap_err();
            assert!(problem.starts_with("line 2: ") && !problem.contains("secret"), "{problem}");
        }
    }
}
