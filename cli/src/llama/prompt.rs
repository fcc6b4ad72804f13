//! A request's text as marks: hashes of its prefixes, which find a state that shares one. It needs no tokenizer.

use bytes::Bytes;
use serde_json::{Map, Value};

use super::manifest::{Id, id_of};

pub const MESSAGES: &str = "/v1/messages";
pub const ROUTES: [&str; 9] = [
    "/v1/chat/completions",
    "/chat/completions",
    "/v1/completions",
    "/completions",
    "/completion",
    "/v1/responses",
    "/responses",
    MESSAGES,
    "/infill",
];
/// In the order in which templates put them.
const PROMPT_FIELDS: &str = "tools system instructions messages input input_extra input_prefix input_suffix prompt";
/// What clients add to a message, or change, without changing its tokens.
const IGNORED_FIELDS: [&str; 6] = ["cache_control", "type", "id", "status", "annotations", "logprobs"];
const MEDIA_FIELDS: [&str; 4] = ["url", "image_url", "data", "multimodal_data"];
/// An image counts as this much text, whatever its size.
const MEDIA_BYTES: usize = 1024;
/// Marks are this far apart, or a sixteenth of their depth if that is more, so a megabyte has 110.
const MIN_STEP: usize = 256;
/// The ends of so many first and last messages are marks too.
const FIRST_ENDS: usize = 2;
const LAST_ENDS: usize = 12;

/// A request for one completion of one prompt.
pub struct Completion {
    pub route: &'static str,
    pub slot: Option<usize>,
    /// The scales that it asks for, by each adapter's number.
    pub lora: Vec<(u64, f32)>,
    json: Bytes,
    text: Vec<u8>,
    message_ends: Vec<usize>,
}

impl Completion {
    /// `None` if it could take several slots, or if the server might read it in another way.
    pub fn parse(route: &'static str, json: Bytes) -> Option<Self> {
        let fields: Map<String, Value> = serde_json::from_slice(&json).ok().filter(|it: &Map<_, _>| !it.is_empty())?;
        let field = |name: &str| fields.get(name).filter(|value| !value.is_null());
        let is_batch = |prompts: &Vec<Value>| prompts.len() > 1 && !prompts.iter().any(Value::is_number);
        let wants_several = ["n", "n_cmpl"].into_iter().filter_map(field).any(|count| count != 1);
        if wants_several || field("prompt").and_then(Value::as_array).is_some_and(is_batch) {
            return None;
        }
        let scale =
            |entry: &Value| Some((entry["id"].as_u64().filter(|id| *id < 1 << 31)?, entry["scale"].as_f64()? as f32));
        let lora = match field("lora").filter(|_| route != MESSAGES) {
            Some(entries) => entries.as_array()?.iter().map(scale).collect::<Option<_>>()?,
            None => Vec::new(),
        };
        let slot = field("id_slot").and_then(Value::as_u64).map(|slot| slot as usize);
        let (mut text, mut message_ends) = (Vec::new(), Vec::new());
        let is_cached = field("cache_prompt").is_none_or(|wanted| wanted != false);
        for (name, value) in PROMPT_FIELDS.split(' ').filter(|_| is_cached).filter_map(|it| Some((it, field(it)?))) {
            let messages = value.as_array().filter(|_| ["messages", "input"].contains(&name));
            for message in messages.map_or(std::slice::from_ref(value), Vec::as_slice) {
                append(&mut text, message, false);
                message_ends.extend((name != "prompt").then_some(text.len()));
            }
        }
        Some(Self { route, slot, lora, json, text, message_ends })
    }

    /// The client's own bytes, with more fields. Of two with one name, the server takes the last.
    pub fn with(&self, fields: &str) -> Bytes {
        let object = self.json.trim_ascii_end();
        [&object[..object.len() - 1], b",", fields.as_bytes(), b"}"].concat().into()
    }

    pub fn prompt(&self, scales: Vec<f32>) -> Prompt {
        let (len, ends) = (self.text.len(), &self.message_ends);
        let steps = std::iter::successors(Some(MIN_STEP), |depth| Some(depth + MIN_STEP.max(depth / 16)));
        let mut depths: Vec<_> = steps.take_while(|depth| *depth <= len).collect();
        depths
            .extend(ends.iter().take(FIRST_ENDS).chain(ends.iter().rev().take(LAST_ENDS)).filter(|it| **it > MIN_STEP));
        depths.sort_unstable();
        depths.dedup();
        let (mut hasher, mut hashed) = (blake3::Hasher::new(), 0);
        hasher.update(format!("{scales:?}").as_bytes());
        let mark = |depth| {
            hasher.update(&self.text[std::mem::replace(&mut hashed, depth)..depth]);
            Mark { depth, id: id_of(hasher.finalize()) }
        };
        Prompt { marks: depths.into_iter().map(mark).collect(), len, scales }
    }
}

fn append(text: &mut Vec<u8>, value: &Value, is_media: bool) {
    match value {
        Value::Null => {}
        Value::String(data) if is_media && data.len() > MEDIA_BYTES => {
            text.extend(blake3::hash(data.as_bytes()).as_bytes().iter().cycle().take(MEDIA_BYTES));
        }
        Value::String(words) => {
            // One coding agent changes this field in every request, and the server blanks it.
            let billing = words.starts_with("x-anthropic-billing-header:").then(|| words.split_once("cch="));
            let (head, tail) =
                billing.flatten().map_or((&**words, ""), |(head, rest)| (head, rest.get(5..).unwrap_or(rest)));
            text.extend_from_slice(head.as_bytes());
            text.extend_from_slice(tail.as_bytes());
        }
        Value::Array(items) => items.iter().for_each(|item| append(text, item, is_media)),
        Value::Object(fields) => {
            for (name, value) in fields.iter().filter(|(name, _)| !IGNORED_FIELDS.contains(&name.as_str())) {
                append(text, value, MEDIA_FIELDS.contains(&name.as_str()));
            }
        }
        other => text.extend_from_slice(format!("{other},").as_bytes()),
    }
}

#[derive(Clone, Copy, PartialEq)]
pub struct Mark {
    /// The prefix's length, in bytes of text.
    pub depth: usize,
    pub id: Id,
}

#[derive(Clone, Default)]
pub struct Prompt {
    /// The shallowest first.
    pub marks: Vec<Mark>,
    pub len: usize,
    /// Of each LoRA adapter. The marks cover them.
    pub scales: Vec<f32>,
}

impl Prompt {
    /// The depth of the deepest mark that both have.
    pub fn shared_with(&self, other: &Self) -> usize {
        self.marks.iter().rfind(|mark| other.marks.contains(mark)).map_or(0, |mark| mark.depth)
    }

    pub fn continues(&self, earlier: &Self) -> bool {
        earlier.marks.last().is_some_and(|last| self.marks.contains(last))
    }

    pub fn cut(&self, len: usize) -> Self {
        let marks = self.marks.iter().copied().filter(|mark| mark.depth <= len).collect();
        Self { marks, len, scales: self.scales.clone() }
    }
}
