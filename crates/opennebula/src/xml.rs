//! oned's records as trees. Users write templates, so any element may repeat or have elements of its own.

use quick_xml::Reader;
use quick_xml::events::Event;
use serde_json::{Map, Value as Json};

/// oned's own records are five deep.
const DEEPEST: usize = 32;

/// The contents of the root element. An element is its text or an object, and one that repeats is an array.
pub fn to_tree(xml: &str) -> Option<Json> {
    let mut reader = Reader::from_str(xml);
    reader.config_mut().expand_empty_elements = true;
    let mut open: Vec<(String, Map<String, Json>)> = Vec::new();
    loop {
        match reader.read_event().ok()? {
            Event::Start(_) if open.len() < DEEPEST => open.push(Default::default()),
            Event::Start(_) | Event::Eof => return None,
            Event::Text(text) => open.last_mut().into_iter().for_each(|(own, _)| *own += &text),
            Event::CData(text) => open.last_mut()?.0 += &text,
            Event::GeneralRef(name) => {
                open.last_mut()?.0 += &quick_xml::escape::unescape(&format!("&{};", &*name)).ok()?;
            }
            Event::End(end) => {
                let (text, children) = open.pop()?;
                let value = if children.is_empty() { Json::String(text) } else { Json::Object(children) };
                let Some((_, siblings)) = open.last_mut() else { return Some(value) };
                match siblings.entry(end.name().as_ref()).or_insert(Json::Null) {
                    first @ Json::Null => *first = value,
                    Json::Array(earlier) => earlier.push(value),
                    earlier => *earlier = Json::Array(vec![earlier.take(), value]),
                }
            }
            _ => {}
        }
    }
}

/// Each value of an element that may repeat.
pub fn each(element: &Json) -> &[Json] {
    match element {
        Json::Null => &[],
        Json::Array(values) => values,
        one => std::slice::from_ref(one),
    }
}

/// The first text of an element, unless that is empty.
pub fn text(element: &Json) -> Option<&str> {
    each(element).first()?.as_str().map(str::trim).filter(|text| !text.is_empty())
}

pub fn number<T: std::str::FromStr>(element: &Json) -> Option<T> {
    text(element)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    #[test]
    fn repeats_become_arrays_and_escapes_are_undone() {
        let tree = to_tree("<VM><A>1</A><N><I><![CDATA[a<b]]></I></N><N><I>c &amp; d</I></N><E/></VM>");
        assert_eq!(tree, Some(json!({ "A": "1", "N": [{ "I": "a<b" }, { "I": "c & d" }], "E": "" })));
    }

    #[test]
    fn a_record_that_is_nested_too_deeply_is_none() {
        assert_eq!(to_tree(&("<A>".repeat(99) + &"</A>".repeat(99))), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_text_comes_through_and_a_record_that_is_cut_short_is_none(text in "\\PC*", kept in 0.0..1.0) {
            let xml = format!("<VM><NAME>{}</NAME></VM>", quick_xml::escape::escape(&text));
            prop_assert_eq!(to_tree(&xml), Some(json!({ "NAME": text })));
            let start: String = xml.chars().take((xml.chars().count() as f64 * kept) as usize).collect();
            prop_assert_eq!(to_tree(&start), None);
        }
    }
}
