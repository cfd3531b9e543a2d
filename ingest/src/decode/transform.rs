//! Runs the user's `--pipeline` on each reading, before its device and time are looked for.
//!
//! The general route parses a reading into a document, and stores those that the pipeline makes of it.
//! The fast path is for JSON. As in `template`, it matches the text between a message's values, and
//! then gives only the values that matter to a [`Program`].

use std::sync::Arc;

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, Document};
use sonde_model::{Path, key, value};
use sonde_query::{Metadata, Outcome, Program, Transform};

use super::error::Result;
use super::limits::SURELY_SMALL_BYTES;
use super::row::{RowWriter, Slot};
use super::scalar;
use super::template::{Syntax, find_leaves};
use super::typed_template::strip;
use super::{Decoder, Envelope, general, json};

/// With more shapes than this in one batch, the others take the general route.
const MAX_TEMPLATES: usize = 32;
/// A double holds any fifteen digits, and here there is a point too.
const EXACT_DOUBLE_CHARS: usize = 16;

/// Reads a `--pipeline`. `None` if it has no stages.
pub fn parse_pipeline(json: &str) -> crate::Result<Option<Arc<Transform>>> {
    let refuse = |why: String| crate::Error::Invalid(format!("--pipeline cannot be used: {why}"));
    sonde_query::Request::check_text(json).map_err(|why| refuse(why.to_string()))?;
    match json::parse_json(json).map_err(|why| refuse(why.to_string()))? {
        Bson::Array(stages) if stages.is_empty() => Ok(None),
        Bson::Array(stages) => match Transform::parse(&stages) {
            Ok(transform) => Ok(Some(transform.into())),
            Err(why) => Err(refuse(why.to_string())),
        },
        _ => Err(refuse(r#"it is not an array of stages, like [{"$unset": "rssi"}]"#.into())),
    }
}

/// Adds what the pipeline makes of a document, as the readings from `item` on. Returns how many it
/// made, and why they cannot be stored.
pub(super) fn push(
    decoder: &mut Decoder,
    transform: &Transform,
    document: Document,
    item: u32,
    envelope: &Envelope<'_>,
) -> (u32, Result) {
    let metadata =
        if transform.reads_metadata() { metadata(envelope) } else { Metadata::default() };
    let output = match transform.apply(document, &metadata) {
        Ok(output) => output,
        Err(why) => return (0, Err(format!("the pipeline failed: {why}").into())),
    };
    let (count, mut documents) = (output.documents.len() as u32, output.documents);
    if decoder.row.is_none() {
        remove_shared_ids(&mut documents);
    }
    // The dead letter holds the whole message, so none of it is stored unless all of it can be.
    let check = |(at, mut document): (u32, Document)| {
        if let Some(row) = &mut decoder.row {
            row.item = item + at;
            row.spec.device_fields.iter().for_each(|field| spell_long_id(&mut document, field));
        }
        general::check(decoder, document, None, envelope)
    };
    let checked: Result<Vec<_>> = (0..).zip(documents).map(check).collect();
    let outcome =
        checked.and_then(|all| all.into_iter().try_for_each(|it| general::add(decoder, it)));
    if outcome.is_ok() {
        decoder.skipped += output.dropped;
        decoder.transformed_bytes += output.bytes;
    }
    (count, outcome.map_err(|why| format!("after the pipeline, {why}").into()))
}

/// Items that were unwound from one document have its `_id`, and would overwrite each other.
fn remove_shared_ids(documents: &mut [Document]) {
    let mut counts = foldhash::HashMap::<_, u32>::default();
    let ids = Vec::from_iter(documents.iter().map(|it| it.get("_id").map(key::of)));
    ids.iter().flatten().for_each(|id| *counts.entry(id).or_default() += 1);
    for (document, id) in documents.iter_mut().zip(&ids) {
        if id.as_ref().is_some_and(|id| counts[id] > 1) {
            document.remove("_id");
        }
    }
}

/// Makes the time a decimal if a double has lost some of the digits in `text`, the document's JSON.
pub(super) fn keep_time_exact(document: &mut Document, text: &[u8], row: &RowWriter) {
    if let Some(field) = row.decoding.source_of(&row.spec.time_field)
        && let Some(time @ Bson::Double(_)) = value::at_mut(document, &field)
        && let Some(digits) = json::text_at(text, &field).filter(|it| loses_digits(it))
        && let Ok(exact) = String::from_utf8_lossy(digits).parse()
    {
        *time = Bson::Decimal128(exact);
    }
}

/// Whether a JSON value is a fraction that may be spelled otherwise once it is a double.
fn loses_digits(text: &[u8]) -> bool {
    let spelled =
        |text: &str| Some(text.parse::<f64>().ok()?.to_string() != text.trim_end_matches('0'));
    text.len() > EXACT_DOUBLE_CHARS
        && text[0] != b'"'
        && text.contains(&b'.')
        && str::from_utf8(text).ok().and_then(spelled).unwrap_or(false)
}

/// A device id beyond int64 is its digits, as it is without a pipeline.
fn spell_long_id(document: &mut Document, field: &str) {
    if let Some(id) = value::at_mut(document, field)
        && let Bson::Decimal128(number) = id
        && let digits = number.to_string()
        && digits.parse::<i64>().is_err()
        && digits.parse::<i128>().is_ok()
    {
        *id = digits.into();
    }
}

fn metadata(envelope: &Envelope<'_>) -> Metadata {
    let text_or_bytes = |bytes: &[u8]| match str::from_utf8(bytes) {
        Ok(text) => Bson::from(text),
        Err(_) => Binary { subtype: BinarySubtype::Generic, bytes: bytes.into() }.into(),
    };
    let headers = envelope.headers.map(|headers| {
        let all = headers.to_vec().into_iter();
        let fields = all.map(|(name, it)| (name, it.as_deref().map_or(Bson::Null, text_or_bytes)));
        Document::from_iter(fields).into()
    });
    [envelope.topic.map(Bson::from), envelope.key.map(text_or_bytes), headers]
}

/// A leaf of a message, and the text that leads to it.
struct Leaf {
    literal: Box<[u8]>,
    is_array: bool,
    is_read: bool,
    is_time: bool,
}

struct Template {
    leaves: Vec<Leaf>,
    end: Box<[u8]>,
    /// With a slot for each leaf of its output. `None` if this shape needs the general route.
    program: Option<(Program, Vec<Slot>)>,
}

/// The templates of one batch, with the last that fitted first.
#[derive(Default)]
pub(super) struct Templates(Vec<Template>);

impl Templates {
    /// Runs the pipeline on the object that `text` starts with, and adds its row if it has one.
    /// Returns its length, and whether it was dropped.
    pub(super) fn decode(
        &mut self,
        transform: &Transform,
        text: &[u8],
        row: &mut RowWriter,
        envelope: &Envelope<'_>,
    ) -> Option<(usize, bool)> {
        let fitting = self.0.iter_mut().enumerate().find_map(|(at, it)| Some((at, it.read(text)?)));
        let (at, length) = match fitting {
            Some(found) => found,
            None if self.0.len() == MAX_TEMPLATES => return None,
            None => {
                let mut template = Template::learn(transform, text, row)?;
                let length = template.read(text)?;
                self.0.push(template);
                (self.0.len() - 1, length)
            }
        };
        self.0[..=at].rotate_right(1);
        let (program, slots) = self.0[0].program.as_mut()?;
        if transform.reads_metadata() {
            program.set_metadata(metadata(envelope));
        }
        match program.run() {
            Outcome::Kept => {}
            Outcome::Dropped => return Some((length, true)),
            Outcome::Declined => return None,
        }
        row.begin();
        for (slot, (_, value)) in slots.iter_mut().zip(program.output()) {
            row.put_bson(slot, value?)?;
        }
        row.commit(envelope).map(|()| (length, false))
    }
}

impl Template {
    fn learn(transform: &Transform, text: &[u8], row: &RowWriter) -> Option<Self> {
        let (found, length) = find_leaves(text)?;
        if length > SURELY_SMALL_BYTES || found.iter().any(|leaf| leaf.syntax != Syntax::Bare) {
            return None;
        }
        let (sample, _) = json::first_value(text, 0).ok()?;
        let program = Program::new(transform, sample.as_document()?)
            .filter(|it| !it.output().any(|(path, _)| is_unusual(path)));
        let (mut from, time) = (0, row.decoding.source_of(&row.spec.time_field));
        let leaves = found.iter().enumerate().map(|(at, leaf)| Leaf {
            literal: text[std::mem::replace(&mut from, leaf.end)..leaf.start].into(),
            is_array: text[leaf.start] == b'[',
            is_read: program.as_ref().is_some_and(|program| program.reads(at)),
            is_time: time.as_ref().is_some_and(|time| leaf.path.names().eq(time.split('.'))),
        });
        let leaves = leaves.collect();
        let program = program.map(|program| {
            let slots = program.output().map(|(path, _)| Slot::new(path.clone(), &row.spec));
            let slots = slots.collect();
            (program, slots)
        });
        Some(Self { leaves, end: text[from..length].into(), program })
    }

    /// If the object that `text` starts with fits, loads its values and returns its length.
    fn read(&mut self, text: &[u8]) -> Option<usize> {
        let mut rest = text;
        for (at, leaf) in self.leaves.iter().enumerate() {
            rest = strip(rest, &leaf.literal)?;
            let program = self.program.as_mut().filter(|_| leaf.is_read);
            let register = program.map(|(program, _)| program.leaf(at));
            let length = match (*rest.first()?, leaf.is_array) {
                (b'[', true) => array_length(rest)?,
                (b'[' | b'{', _) | (_, true) => return None,
                _ => read_scalar(rest, register)?,
            };
            if leaf.is_time && loses_digits(&rest[..length]) {
                return None;
            }
            rest = &rest[length..];
        }
        Some(text.len() - strip(rest, &self.end)?.len()).filter(|&it| it <= SURELY_SMALL_BYTES)
    }
}

fn is_unusual(path: &Path) -> bool {
    path.is_too_long() || path.names().count() >= value::MAX_DEPTH / 2
}

/// An array is never read, so it is only checked. Extended JSON, escapes and deep nesting need the
/// general route's checks.
fn array_length(text: &[u8]) -> Option<usize> {
    let mut jiter = json::parser(text);
    jiter.next_skip().ok()?;
    let array = &text[..jiter.current_index()];
    let is_plain = memchr::memchr2(b'$', b'\\', array).is_none()
        && memchr::memchr2_iter(b'[', b'{', array).count() < value::MAX_DEPTH / 2
        && str::from_utf8(array).is_ok();
    is_plain.then_some(array.len())
}

/// Returns the length of the scalar that `text` starts with, and puts it in the register, if any.
#[inline]
fn read_scalar(text: &[u8], register: Option<&mut Option<Bson>>) -> Option<usize> {
    if text[0] == b'"'
        && let Some(string) = scalar::plain_string(text)
    {
        match register {
            Some(Some(Bson::String(reused))) => str::from_utf8(string).ok()?.clone_into(reused),
            Some(other) => *other = Some(str::from_utf8(string).ok()?.into()),
            None => {}
        }
        return Some(string.len() + 2);
    }
    // An integer of more digits may need a decimal.
    let number = scalar::short_number(text).or_else(|| scalar::number(text).filter(|it| it.1 < 19));
    let (value, length) = match number {
        Some((number, length)) => (number.to_bson(), length),
        None => json::first_exact_value(text).ok()?,
    };
    register.into_iter().for_each(|register| *register = Some(value.clone()));
    Some(length)
}
