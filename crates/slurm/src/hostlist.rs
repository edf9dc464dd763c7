//! Slurm's short form for lists of nodes, such as `a,b-[1-3,07]`.

use crate::{Error, Result};

/// Slurm itself holds no more nodes.
const MOST: usize = 65_536;
const LONGEST_NAME: usize = 255;

/// Every name in `list`, in order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let wrong = |problem: &str| Error::unreadable("a list of nodes", format!("{problem} in {list:?}"));
    let mut names = Vec::new();
    let mut in_range = false;
    let outer_comma = |c| {
        in_range = (in_range || c == '[') && c != ']';
        c == ',' && !in_range
    };
    for pattern in list.split(outer_comma).filter(|pattern| !pattern.is_empty()) {
        names.append(&mut expand_pattern(pattern, MOST - names.len()).map_err(wrong)?);
    }
    Ok(names)
}

fn expand_pattern(mut rest: &str, room: usize) -> Result<Vec<String>, &'static str> {
    let mut stems = vec![String::new()];
    loop {
        let (plain, range) = rest.split_once('[').map_or((rest, None), |(plain, range)| (plain, Some(range)));
        if plain.contains(']') {
            return Err("a stray bracket");
        } else if stems.len() > room {
            return Err("too many names");
        } else if stems.iter().any(|stem| stem.len() + plain.len() > LONGEST_NAME) {
            return Err("an overlong name");
        }
        stems.iter_mut().for_each(|stem| stem.push_str(plain));
        let Some(range) = range else { return Ok(stems) };
        let (range, after) = range.split_once(']').ok_or("an open bracket")?;
        let numbers = numbers(range, room / stems.len())?;
        stems = stems.iter().flat_map(|stem| numbers.iter().map(move |number| format!("{stem}{number}"))).collect();
        rest = after;
    }
}

fn numbers(ranges: &str, room: usize) -> Result<Vec<String>, &'static str> {
    let mut numbers = Vec::new();
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let (Ok(first), Ok(last), ..=20) = (first.parse::<u64>(), last.parse::<u64>(), width) else {
            return Err("a range that is not numbers");
        };
        if last.checked_sub(first).ok_or("a backward range")? >= (room - numbers.len()) as u64 {
            return Err("too many names");
        }
        numbers.extend((first..=last).map(|number| format!("{number:0width$}")));
    }
    Ok(numbers)
}
