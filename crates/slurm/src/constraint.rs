//! A job's `--constraint`.

use std::iter::Peekable;
use std::str::Chars;

/// The feature that keeps a job off VMs with GPUs. On a Slurm that oneburst runs, the nodes without GPUs have it, and
/// the submit filter adds it to the constraint of a job that uses none. Every placeholder has it too, so Slurm accepts
/// the same jobs as without it.
pub const NO_GPU_FEATURE: &str = "oneburst_nogpu";

const DEEPEST: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub enum Constraint {
    #[default]
    None,
    Feature(String),
    All(Vec<Constraint>),
    Any(Vec<Constraint>),
    /// `[a|b]`: the same alternative on every node of the job.
    Matching(Vec<Constraint>),
    /// `a*2`: on at least that many of the job's nodes.
    Counted(Box<Constraint>, u32),
}

impl Constraint {
    /// `None` for text that Slurm would not have accepted.
    pub fn parse(text: &str) -> Option<Self> {
        if text.is_empty() {
            return Some(Self::None);
        }
        let mut rest = text.chars().peekable();
        expression(&mut rest, 0).filter(|_| rest.next().is_none())
    }

    /// Whether a node with these features can be one of the job's.
    pub fn allows(&self, features: &[String]) -> bool {
        match self {
            Self::None | Self::Counted(..) => true,
            Self::Feature(name) => features.contains(name),
            Self::All(parts) => parts.iter().all(|part| part.allows(features)),
            Self::Any(parts) | Self::Matching(parts) => parts.iter().any(|part| part.allows(features)),
        }
    }

    /// The alternatives of which all the job's nodes must meet the same one. Slurm takes one such group at most.
    pub fn matching(&self) -> &[Self] {
        match self {
            Self::Matching(parts) => parts,
            Self::All(parts) => parts.iter().map(Self::matching).find(|found| !found.is_empty()).unwrap_or_default(),
            _ => &[],
        }
    }

    /// What some of the job's nodes must meet, and how many of them.
    pub fn counted(&self) -> Vec<(&Self, u32)> {
        match self {
            Self::Counted(part, count) => vec![(part, *count)],
            Self::All(parts) => parts.iter().flat_map(Self::counted).collect(),
            _ => Vec::new(),
        }
    }
}

/// Slurm gives `&` and `|` the same rank, and reads from left to right.
fn expression(rest: &mut Peekable<Chars>, mut depth: usize) -> Option<Constraint> {
    let mut left = term(rest, depth)?;
    while let Some(operator) = rest.next_if(|c| "&,|".contains(*c)) {
        let right = term(rest, depth)?;
        match (&mut left, operator) {
            (Constraint::Any(parts), '|') | (Constraint::All(parts), '&' | ',') => parts.push(right),
            _ => {
                depth += 1;
                let join = if operator == '|' { Constraint::Any } else { Constraint::All };
                left = join(vec![left, right]);
            }
        }
    }
    Some(left)
}

fn term(rest: &mut Peekable<Chars>, depth: usize) -> Option<Constraint> {
    let word = |rest: &mut Peekable<Chars>| {
        std::iter::from_fn(|| rest.next_if(|c| !"&,|()[]*".contains(*c))).collect::<String>()
    };
    if depth > DEEPEST {
        return None;
    }
    let term = if let Some(open) = rest.next_if(|c| "([".contains(*c)) {
        match (open, expression(rest, depth + 1)?, rest.next()?) {
            ('[', Constraint::Any(parts), ']') => Constraint::Matching(parts),
            ('[', inner, ']') | ('(', inner, ')') => inner,
            _ => return None,
        }
    } else {
        Constraint::Feature(Some(word(rest)).filter(|name| !name.is_empty())?)
    };
    Some(match rest.next_if_eq(&'*') {
        Some(_) => Constraint::Counted(Box::new(term), word(rest).parse().ok()?),
        None => term,
    })
}
