//! A VM's `USER_TEMPLATE`, and the syntax in which oned takes changes to it.

use std::collections::BTreeMap;
use std::time::SystemTime;

use oneburst_onegate::is_name_char;

#[derive(Clone, PartialEq, Eq)]
pub enum Attribute {
    Text(String),
    Vector(BTreeMap<String, String>),
}

/// A key that is written twice at once has two values.
#[derive(Clone, Default)]
pub struct Attributes(BTreeMap<String, Vec<Attribute>>);

impl Attributes {
    /// `None` where oned reports a syntax error.
    pub fn parse(text: &str) -> Option<Self> {
        let mut tokens = Lexer { rest: text, value_follows: false };
        let mut attributes = Self::default();
        while let Some(token) = tokens.next() {
            let Token::Name(name) = token else { return None };
            let value = match (tokens.next()?, tokens.value_follows.then(|| tokens.next()).flatten()) {
                (Token::EqualsNothing, _) => Attribute::Text(String::new()),
                (Token::Equals, Some(Token::Text(text))) => Attribute::Text(text),
                (Token::Equals, Some(Token::Open)) => Attribute::Vector(vector(&mut tokens)?),
                _ => return None,
            };
            attributes.0.entry(stored_key(name)).or_default().push(value);
        }
        Some(attributes)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &[Attribute])> {
        self.0.iter().map(|(key, values)| (key.as_str(), values.as_slice()))
    }

    pub fn contains(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The first value of a key, unless that is a vector.
    pub fn text(&self, key: &str) -> Option<&str> {
        match self.0.get(key)?.first()? {
            Attribute::Text(text) => Some(text.trim()),
            Attribute::Vector(_) => None,
        }
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(stored_key(key), vec![Attribute::Text(value.into())]);
    }

    /// Sets one of oned's own messages, which start with the date.
    pub fn set_dated(&mut self, key: &str, message: &str) {
        let seconds = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_secs());
        self.set(key, &format!("{}: {message}", ctime(seconds)));
    }

    /// Each value of a key that is a vector.
    pub fn vectors(&self, key: &str) -> impl Iterator<Item = &BTreeMap<String, String>> + use<'_> {
        self.0.get(key).into_iter().flatten().filter_map(|value| match value {
            Attribute::Vector(fields) => Some(fields),
            Attribute::Text(_) => None,
        })
    }

    pub fn remove(&mut self, key: &str) {
        self.0.remove(key);
    }

    pub fn merge(&mut self, newer: Self) {
        self.0.extend(newer.0);
    }
}

/// Keys become XML elements, which cannot start with a digit.
fn stored_key(name: &str) -> String {
    let prefix = if name.starts_with(|c: char| c.is_ascii_digit()) { "ONE_" } else { "" };
    format!("{prefix}{}", name.to_ascii_uppercase())
}

fn vector(tokens: &mut Lexer) -> Option<BTreeMap<String, String>> {
    let mut fields = BTreeMap::new();
    loop {
        let name = match tokens.next()? {
            Token::Close if fields.is_empty() => return Some(fields),
            Token::Name(name) => name,
            _ => return None,
        };
        let (Token::Equals, Token::Text(text)) = (tokens.next()?, tokens.next()?) else { return None };
        fields.entry(stored_key(name)).or_insert(text);
        match tokens.next()? {
            Token::Comma => {}
            Token::Close => return Some(fields),
            _ => return None,
        }
    }
}

enum Token<'a> {
    Name(&'a str),
    Equals,
    EqualsNothing,
    Text(String),
    Open,
    Comma,
    Close,
    /// `]]>`, which would end the CDATA section that the value is stored in.
    Forbidden,
}

/// Splits a template into tokens. Like oned's lexer, it takes the longest match and skips a character that starts none.
struct Lexer<'a> {
    rest: &'a str,
    value_follows: bool,
}

impl<'a> Lexer<'a> {
    fn take(&mut self, length: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(length);
        self.rest = rest;
        taken
    }

    fn run(&self, wanted: impl Fn(char) -> bool) -> usize {
        self.rest.find(|c| !wanted(c)).unwrap_or(self.rest.len())
    }

    fn structure(&mut self) -> Option<Token<'a>> {
        loop {
            let first = self.rest.chars().next()?;
            if is_name_char(first) {
                return Some(Token::Name(self.take(self.run(is_name_char))));
            }
            self.take(first.len_utf8());
            match first {
                '#' => _ = self.take(self.rest.find('\n').unwrap_or(0)),
                ',' => return Some(Token::Comma),
                ']' => return Some(Token::Close),
                '=' => {
                    self.take(self.run(|c| matches!(c, ' ' | '\t')));
                    self.value_follows = !self.rest.starts_with('\n');
                    return Some(if self.value_follows { Token::Equals } else { Token::EqualsNothing });
                }
                _ => {}
            }
        }
    }

    fn value(&mut self) -> Option<Token<'a>> {
        if self.rest[..self.run(|c| c != '\n')].contains("]]>") {
            return Some(Token::Forbidden);
        }
        self.take(self.run(|c| "=# \t\n,]".contains(c)));
        if self.rest.chars().next()? == '[' {
            self.take(1);
            return Some(Token::Open);
        }
        let bare = self.run(|c| !"=# \t\n,[]".contains(c));
        let text = match quoted_length(self.rest).filter(|quoted| *quoted >= bare) {
            Some(quoted) => &self.take(quoted)[1..quoted - 1],
            None => self.take(bare),
        };
        Some(Token::Text(text.replace("\\\"", "\"")))
    }
}

impl<'a> Iterator for Lexer<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        if std::mem::take(&mut self.value_follows) { self.value() } else { self.structure() }
    }
}

/// The longest quoted string at the start of `text`. An escaped quote closes it only if no other does.
fn quoted_length(text: &str) -> Option<usize> {
    let inside = text.strip_prefix('"')?;
    let mut length = None;
    for (index, _) in inside.match_indices('"') {
        length = Some(index + 2);
        if !inside[..index].ends_with('\\') {
            break;
        }
    }
    length
}

/// Seconds since 1970 as C's `ctime` writes them, in UTC.
fn ctime(seconds: u64) -> String {
    const WEEKDAYS: [&str; 7] = ["Thu", "Fri", "Sat", "Sun", "Mon", "Tue", "Wed"];
    const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];
    let mut day = seconds / 86_400;
    let mut month = 0;
    let mut year = 1970_u32;
    let weekday = WEEKDAYS[(day % 7) as usize];
    loop {
        let leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let length = [31, 28 + u64::from(leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        if day < length {
            break;
        }
        day -= length;
        month = (month + 1) % 12;
        year += u32::from(month == 0);
    }
    let hour = seconds / 3600 % 24;
    let minute = seconds / 60 % 60;
    let second = seconds % 60;
    format!("{weekday} {} {:2} {hour:02}:{minute:02}:{second:02} {year}", MONTHS[month], day + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_are_written_as_oned_writes_them() {
        assert_eq!(ctime(1_798_219_107), "Fri Dec 25 17:18:27 2026");
        assert_eq!(ctime(1_709_251_200), "Fri Mar  1 00:00:00 2024");
    }
}
