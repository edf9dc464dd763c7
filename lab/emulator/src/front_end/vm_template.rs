//! VM templates: oned's checks of them, and OneFlow's way between their text and JSON.

use serde_json::{Value as Json, json};

use super::accounts::unix_time;
use super::{Account, Rejection, codes};
use crate::model::{Attribute, Attributes};

/// What a stock oned.conf keeps from ordinary users, of all that a cluster may want. It lists `PCI` too, with
/// no field, which restricts no vector attribute.
const RESTRICTED: [(&str, &str); 4] =
    [("CONTEXT", "FILES"), ("RAW", "DATA"), ("TOPOLOGY", "HUGEPAGE_SIZE"), ("TOPOLOGY", "PIN_POLICY")];

#[derive(Clone)]
pub struct VmTemplate {
    pub owner: Account,
    pub name: String,
    pub attributes: Attributes,
    /// In Unix time.
    pub registered: u64,
}

impl VmTemplate {
    pub fn parse(owner: &Account, text: &str) -> Result<Self, Rejection> {
        let mut attributes = Attributes::parse(text).ok_or_else(|| Rejection::new(codes::INTERNAL, "Parse error."))?;
        if let Some(key) = restricted_change(owner, &Attributes::default(), &attributes) {
            let reason = format!("User [{}] : VM Template includes a restricted attribute {key}.", owner.id);
            return Err(Rejection::new(codes::AUTHORIZATION, reason));
        }
        let name = attributes.text("NAME").unwrap_or_default().to_owned();
        attributes.remove("NAME");
        Ok(Self { owner: owner.clone(), name, attributes, registered: unix_time() })
    }
}

pub fn not_allocated(reason: &str) -> Rejection {
    Rejection::new(codes::ALLOCATE, format!("Error allocating a new virtual machine template. {reason}"))
}

/// A restricted attribute that `wanted` has and `base` does not, unless `user` may set it.
pub fn restricted_change(user: &Account, base: &Attributes, wanted: &Attributes) -> Option<&'static str> {
    let differs = |(key, field): &(&str, &str)| {
        let values = |attributes: &Attributes| -> Vec<_> {
            attributes.vectors(key).filter_map(|vector| vector.get(*field).cloned()).collect()
        };
        !values(wanted).is_empty() && values(wanted) != values(base)
    };
    RESTRICTED.into_iter().find(|restricted| !user.is_administrator() && differs(restricted)).map(|(key, _)| key)
}

/// A key that occurs several times becomes an array.
pub fn to_json(attributes: &Attributes) -> Json {
    let one = |value: &Attribute| match value {
        Attribute::Text(text) => json!(text),
        Attribute::Vector(fields) => json!(fields),
    };
    let all = |values: &[Attribute]| if let [only] = values { one(only) } else { values.iter().map(one).collect() };
    attributes.iter().map(|(key, values)| (key, all(values))).collect()
}

/// As OneFlow writes it: only quotes are escaped, and each line break inside a vector gets a comma.
pub fn to_text(template: &Json) -> String {
    fn entry(key: &str, value: &Json) -> String {
        match value {
            Json::Object(_) => format!("{key} = [\n{}\n]\n", to_text(value).lines().collect::<Vec<_>>().join(",\n")),
            Json::Array(values) => values.iter().map(|value| entry(key, value)).collect(),
            Json::String(text) => format!("{key} = \"{}\"\n", text.replace('"', "\\\"")),
            other => format!("{key} = \"{other}\"\n"),
        }
    }
    template.as_object().into_iter().flatten().map(|(key, value)| entry(key, value)).collect()
}

/// Objects are merged key by key, and anything else is replaced.
pub fn merge(base: &mut Json, newer: Json) {
    match (base, newer) {
        (Json::Object(base), Json::Object(newer)) => {
            newer.into_iter().for_each(|(key, value)| merge(base.entry(key).or_insert(Json::Null), value));
        }
        (base, newer) => *base = newer,
    }
}
