//! OpenNebula's template syntax.

use serde_json::Value as Json;

/// An object is a vector attribute, and an array is an attribute that repeats.
///
/// oned has no escape for a final backslash, so callers pass only values that they have checked.
pub fn render<'a>(attributes: impl IntoIterator<Item = (impl AsRef<str>, &'a Json)>) -> String {
    attributes.into_iter().map(|(key, value)| attribute(key.as_ref(), value)).collect()
}

fn attribute(key: &str, value: &Json) -> String {
    match value {
        Json::Array(values) => values.iter().map(|value| attribute(key, value)).collect(),
        Json::Object(fields) => {
            let fields: Vec<_> = fields.iter().map(|(key, value)| format!("{key} = {}", quoted(value))).collect();
            if fields.len() > 3 {
                format!("{key} = [\n  {} ]\n", fields.join(",\n  "))
            } else {
                format!("{key} = [{}]\n", fields.join(", "))
            }
        }
        plain => format!("{key} = {}\n", quoted(plain)),
    }
}

fn quoted(value: &Json) -> String {
    format!("\"{}\"", value.as_str().map_or_else(|| value.to_string(), |text| text.replace('"', "\\\"")))
}
