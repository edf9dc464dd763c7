//! Finds sacct's columns in a row that has too many cells. sacct does not quote a `|` in the text that users type.

/// The columns whose text may hold a `|`.
const FREE_TEXT: [&str; 14] = [
    "jobname",
    "constraints",
    "comment",
    "admincomment",
    "systemcomment",
    "extra",
    "workdir",
    "submitline",
    "stdin",
    "stdout",
    "stderr",
    "licenses",
    "container",
    "wckey",
];

/// The two ways to read a row that differ most, each with a cell for each of the `names` and the likelier first. Free
/// text is left empty. They are the same unless several columns could hold the surplus.
pub fn readings<'a>(names: &[String], cells: &[&'a str]) -> Option<[Vec<&'a str>; 2]> {
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let both_ways = |looks_right: fn(&str, &str) -> bool| {
        align(&names, cells, looks_right).zip(align(&reversed(&names), &reversed(cells), looks_right))
    };
    // An empty cell may be a column's, but is more likely the middle of a `||`.
    let (surplus_last, backwards) =
        both_ways(has_its_form).or_else(|| both_ways(|name, cell| cell.is_empty() || has_its_form(name, cell)))?;
    let surplus_first = reversed(&backwards);
    // A `|` is far commoner in a constraint than anywhere else.
    let has_constraints_first = names.iter().find(|name| FREE_TEXT.contains(name)) == Some(&"constraints");
    Some(if has_constraints_first { [surplus_first, surplus_last] } else { [surplus_last, surplus_first] })
}

fn reversed<'a>(cells: &[&'a str]) -> Vec<&'a str> {
    cells.iter().rev().copied().collect()
}

/// Gives each free text as few cells as will let the columns after it look right.
fn align<'a>(names: &[&str], cells: &[&'a str], looks_right: fn(&str, &str) -> bool) -> Option<Vec<&'a str>> {
    let surplus = cells.len().checked_sub(names.len())?;
    let mut runs = names.split(|name| FREE_TEXT.contains(name));
    let mut aligned = cells[..runs.next()?.len()].to_vec();
    let last = runs.next_back()?;
    let mut shift = 0;
    for run in runs {
        aligned.push("");
        let rest = &cells[aligned.len()..];
        let is_aligned = |shift: &usize| run.iter().zip(&rest[*shift..]).all(|(name, cell)| looks_right(name, cell));
        shift = (shift..=surplus).find(is_aligned)?;
        aligned.extend(&rest[shift..][..run.len()]);
    }
    aligned.push("");
    aligned.extend(&cells[cells.len() - last.len()..]);
    Some(aligned)
}

fn has_its_form(column: &str, cell: &str) -> bool {
    let is_a_number = cell.starts_with(|c: char| c.is_ascii_digit());
    match column {
        "jobid" | "jobidraw" | "elapsedraw" => is_a_number,
        "alloccpus" | "ncpus" | "reqcpus" | "allocnodes" | "nnodes" | "reqnodes" => is_a_number && !cell.contains(':'),
        "elapsed" => is_a_number && cell.contains(':'),
        "submit" | "eligible" | "start" | "end" => {
            (is_a_number && cell.len() >= 9) || ["None", "Unknown"].contains(&cell)
        }
        "timelimit" | "timelimitraw" => is_a_number || ["UNLIMITED", "INVALID", "Partition_Limit"].contains(&cell),
        "alloctres" | "reqtres" => cell.contains('='),
        "state" => cell.starts_with(|c: char| c.is_ascii_uppercase()),
        _ => true,
    }
}
