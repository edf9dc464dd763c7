//! Attribute values, limited to the spellings that OneGate stores unchanged.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use oneburst_model::printable;

use crate::is_name_char;

/// Text that OneGate would refuse or alter. The text itself may be a secret, and is not quoted.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("OneGate does not keep a value with {0} intact; encode it as base64url")]
pub struct ValueError(&'static str);

/// A value to publish.
#[derive(Clone, PartialEq, Eq)]
pub struct Value {
    text: String,
    quoted: bool,
}

impl Value {
    /// Text as it is. The empty value clears an attribute, which unlike erasing it does not race with other writes.
    pub fn plain(text: &str) -> Result<Self, ValueError> {
        if text.contains([',', '=', '[', ']', '"', '\\']) {
            Err(ValueError("a comma, an equals sign, a bracket, a double quote or a backslash"))
        } else if text.contains(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}')) {
            Err(ValueError("a line break or another character that XML cannot carry"))
        } else if text.trim() != text {
            Err(ValueError("a space at either end"))
        } else {
            Ok(Self { text: text.to_owned(), quoted: true })
        }
    }

    /// A sentence that people can read in Sunstone, less the characters that OneGate cannot keep.
    pub fn sentence(text: &str) -> Self {
        let separated = printable(text).replace(',', ";").replace('=', ":");
        let kept = separated.replace(['[', ']', '"', '\\', '\u{fffe}', '\u{ffff}'], "'");
        Self::plain(kept.trim()).expect("everything that OneGate would alter was replaced")
    }

    /// Any bytes, as unpadded base64url.
    pub fn base64url(bytes: &[u8]) -> Self {
        Self { text: URL_SAFE_NO_PAD.encode(bytes), quoted: true }
    }

    /// Any bytes, as standard padded base64.
    pub fn base64(bytes: &[u8]) -> Self {
        // Inside quotes OneGate takes the padding for another assignment. Outside them it stores nothing as `"`.
        Self { text: STANDARD.encode(bytes), quoted: bytes.is_empty() }
    }

    /// What a reader of the attribute will get.
    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Value({} bytes)", self.text.len())
    }
}

/// The text of one write, a key to a line, or what is wrong with a key.
pub(crate) fn assignments(attributes: &[(&str, Value)]) -> Result<String, String> {
    let mut lines = Vec::new();
    for (index, (key, value)) in attributes.iter().enumerate() {
        let kept = key.starts_with(|c: char| c.is_ascii_uppercase())
            && key.chars().all(|c| is_name_char(c) && !c.is_ascii_lowercase());
        if !kept {
            return Err(format!("the key {key:?} is not a capital letter followed by capitals, digits and `_`"));
        }
        if key.ends_with("READY") && *key != "READY" {
            return Err(format!("OneFlow would take the key {key} for READY"));
        }
        if attributes[..index].iter().any(|(earlier, _)| earlier == key) {
            return Err(format!("the key {key} is given twice, which would store a list"));
        }
        let quote = if value.quoted { "\"" } else { "" };
        lines.push(format!("{key}={quote}{}{quote}", value.text));
    }
    Ok(lines.join("\n"))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_sentence_can_be_published(text in any::<String>()) {
            prop_assert!(Value::sentence(&text).as_str().chars().count() <= 400);
        }
    }
}
