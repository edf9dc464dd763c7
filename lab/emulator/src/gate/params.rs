//! A request's query and form fields, as OneGate's web framework hands them over.

use std::{borrow::Cow, collections::BTreeMap};

use axum::http::Method;

use super::{Reply, Request};

pub struct Params<'a> {
    fields: BTreeMap<String, String>,
    /// The whole body, which only a write of attributes can still get at.
    pub raw_body: Cow<'a, str>,
    is_form: bool,
}

impl<'a> Params<'a> {
    pub fn of(request: &'a Request) -> Result<Self, Reply> {
        let is_form = match request.header("content-type") {
            Some(label) => label.to_ascii_lowercase().starts_with("application/x-www-form-urlencoded"),
            None => request.method == Method::POST,
        };
        let raw_body = String::from_utf8_lossy(&request.body);
        let form = if is_form { &raw_body } else { "" };
        let pairs = request.uri.query().unwrap_or_default().split('&').chain(form.split('&'));
        // A name without `=` has no value, which is the same as not being there.
        let fields = pairs
            .filter_map(|pair| pair.split_once('='))
            .map(|(name, value)| Ok((decode(name)?, decode(value)?)))
            .collect::<Result<_, Reply>>()?;
        Ok(Self { fields, raw_body, is_form })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.fields.get(name).map(String::as_str)
    }

    /// The body as JSON, or Ruby's complaint. Reading it as a form has used it up.
    pub fn json(&self) -> Result<serde_json::Value, String> {
        let text = if self.is_form { "" } else { &self.raw_body };
        serde_json::from_str(text).map_err(|_| format!("unexpected token at '{text}'"))
    }
}

fn decode(text: &str) -> Result<String, Reply> {
    let mut bytes = text.bytes();
    let mut decoded = Vec::with_capacity(text.len());
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        decoded.push(match byte {
            b'+' => b' ',
            b'%' => match (digit(), digit()) {
                (Some(high), Some(low)) => (high * 16 + low) as u8,
                _ => return Err(Reply::new(400, format!("Invalid query parameters: invalid %-encoding ({text})"))),
            },
            other => other,
        });
    }
    Ok(String::from_utf8_lossy(&decoded).into_owned())
}

/// Ruby's `to_i`: the number that a text starts with, else 0.
pub fn leading_integer(text: &str) -> i64 {
    let text = text.trim_start();
    let sign = usize::from(text.starts_with(['-', '+']));
    let digits = text[sign..].bytes().take_while(u8::is_ascii_digit).count();
    text[..sign + digits].parse().unwrap_or(0)
}
