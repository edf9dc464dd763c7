//! Writes to a VM's attributes, and the quoting by which OneGate spoils most values on their way to oned.

use oneburst_model::VmId;
use oneburst_onegate::is_name_char;

use super::Reply;
use super::params::{Params, leading_integer};
use crate::model::Model;

const RESTRICTED: [&str; 3] = ["SCHED_REQUIREMENTS", "SERVICE_ID", "ROLE_NAME"];
const MERGE: i64 = 1;
const ERASE: i64 = 2;

pub fn apply(model: &mut Model, id: VmId, params: &Params) -> Result<Reply, Reply> {
    let mode = params.get("type").map_or(MERGE, leading_integer);
    let text = add_quotes(params.get("data").unwrap_or(&params.raw_body));

    let mut keys = text.split('\n').filter_map(|line| line.split('=').next());
    if let Some(key) = keys.find(|key| RESTRICTED.iter().any(|name| name.eq_ignore_ascii_case(key))) {
        let verb = if mode == MERGE { "modified" } else { "deleted" };
        return Err(Reply::new(403, format!("Attribute ({key}) cannot be {verb}")));
    }
    // A key to erase is pasted into an XPath expression.
    if mode != MERGE && (text.is_empty() || !text.chars().all(is_name_char)) {
        return Err(if text.contains('=') {
            Reply::new(500, "node_set must be a Nokogiri::XML::NodeSet")
        } else {
            Reply::new(500, format!("Invalid expression: USER_TEMPLATE/{text}"))
        });
    }
    let done = match mode {
        MERGE => model.oned.merge_attributes(id, &text).is_ok(),
        ERASE => {
            model.oned.vm(id).is_ok_and(|vm| vm.attributes.contains(&text))
                && model.oned.erase_attribute(id, &text).is_ok()
        }
        // Any other mode erases from a copy that is never written back.
        _ => true,
    };
    if done { Ok(Reply::new(200, "")) } else { Err(Reply::internal_error()) }
}

/// OneGate opens a quote after each `=` that seems to lack one, and closes one before whatever seems to end a value.
/// Quotes values as OneGate does. That goes by the neighbouring characters, even inside a properly quoted value.
fn add_quotes(text: &str) -> String {
    let mut quoted = String::with_capacity(text.len() + 16);
    let mut opened = false;
    let mut before = text.chars().next_back();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let closes = match c {
            ',' | '\\' | '\n' => before != Some('"'),
            '[' | ']' => !matches!(before, Some('"' | '=')),
            _ => false,
        };
        if closes {
            quoted.push('"');
            opened &= matches!(c, ',' | '[');
        }
        quoted.push(c);
        if c == '=' && !opened && !matches!(chars.peek(), Some('[' | '"')) {
            quoted.push('"');
            opened = true;
        }
        before = Some(c);
    }
    let mut quoted = quoted.replace("\\n", "\n");
    if opened && !quoted.ends_with([']', '"']) {
        quoted.push('"');
    }
    quoted
}
