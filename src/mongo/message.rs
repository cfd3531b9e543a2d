//! Messages as bytes. Numbers are little-endian, and each message begins with four of 32 bits: its
//! length, its id, the id that it answers, and its operation.
//!
//! ```text
//! OP_MSG    flags, sections, [checksum]
//!           section 0: the command        section 1: length, field name, documents
//! OP_QUERY  flags, "db.$cmd", skip, count, command, [fields]       only for the first `hello`
//! OP_REPLY  flags, cursor (64 bits), offset, count, document
//! ```

use anyhow::{Context, Result, bail, ensure};
use bson::{Bson, Document, RawBsonRef, RawDocument, RawDocumentBuf};
use bytes::Bytes;
use crc32c::crc32c;
use sonde_ingest::{BsonParser, DecodeError};
use sonde_model::value::{self, InvalidBson};

use super::{MAX_DOCUMENT_BYTES, MAX_MESSAGE_BYTES};
use crate::error::{Code, Error, Kind};

const HEADER_BYTES: usize = 16;
const OP_REPLY: u32 = 1;
const OP_QUERY: u32 = 2004;
const OP_MSG: u32 = 2013;

const CHECKSUM_PRESENT: u32 = 1;
const MORE_TO_COME: u32 = 2;
/// A receiver must understand each of these that is set, and may ignore the others.
const REQUIRED_FLAGS: u32 = 0xffff;
/// Room for a command around a document of the largest size.
const MAX_COMMAND_BYTES: usize = MAX_DOCUMENT_BYTES + (16 << 10);

/// The header and the flags.
pub const PREAMBLE_BYTES: usize = HEADER_BYTES + 4;

pub struct Message {
    pub envelope: Envelope,
    /// The command, with its document sequences as arrays, and without an insert's documents.
    pub body: Document,
    /// An insert's documents, end to end and not parsed: readings go from bytes to columns.
    pub documents: Option<Bytes>,
    /// Why the message was not read. It then has no body, and is answered with this error.
    pub refusal: Option<Error>,
}

/// How to answer a message.
#[derive(Clone, Copy)]
pub struct Envelope {
    id: u32,
    pub is_legacy: bool,
    pub wants_reply: bool,
}

/// The length of the message that begins with these bytes.
pub fn length(first: [u8; 4]) -> Result<usize> {
    let length = u32::from_le_bytes(first) as usize;
    ensure!(
        (HEADER_BYTES..=MAX_MESSAGE_BYTES).contains(&length),
        "a message claims {length} bytes, and the limit is {MAX_MESSAGE_BYTES}; this port takes \
         only the MongoDB protocol, with TLS only if the node has --tls-cert"
    );
    Ok(length)
}

impl Message {
    pub fn parse(whole: &Bytes) -> Result<Self> {
        let mut rest = Reader(whole);
        let [_, id, _, operation] = [rest.word()?, rest.word()?, rest.word()?, rest.word()?];
        match operation {
            OP_MSG => Self::sections(id, rest, whole),
            OP_QUERY => Self::query(id, rest),
            _ => bail!("the operation {operation} is not supported; use a newer driver"),
        }
    }

    fn sections(id: u32, mut rest: Reader<'_>, whole: &Bytes) -> Result<Self> {
        let flags = rest.word()?;
        let unknown = flags & REQUIRED_FLAGS & !(CHECKSUM_PRESENT | MORE_TO_COME);
        ensure!(unknown == 0, "the flags {unknown:#x} are unknown");
        if flags & CHECKSUM_PRESENT != 0 {
            let (sections, sum) = rest.0.split_last_chunk::<4>().context("it has no checksum")?;
            let is_valid = crc32c(&whole[..whole.len() - 4]) == u32::from_le_bytes(*sum);
            ensure!(is_valid, "its checksum is wrong");
            rest = Reader(sections);
        }
        let envelope = Envelope { id, is_legacy: false, wants_reply: flags & MORE_TO_COME == 0 };
        let refusal = match Self::contents(rest, whole) {
            Ok((body, documents)) => return Ok(Self { envelope, body, documents, refusal: None }),
            Err(why) => match why.downcast_ref() {
                Some(DecodeError::OutOfMemory(_)) => Kind::MemoryLimit.error(why),
                Some(DecodeError::Bson(InvalidBson::TooDeep)) => Code::Overflow.error(why),
                Some(DecodeError::Bson(cause)) if cause.is_bad_text() => {
                    Code::InvalidBSON.error(why)
                }
                _ => return Err(why),
            },
        };
        Ok(Self::unread(envelope, refusal))
    }

    /// A message that was refused admission, of which only the preamble was read.
    pub fn refused(preamble: &[u8], refusal: Error) -> Result<Self> {
        let mut rest = Reader(preamble);
        let [_, id, _, operation] = [rest.word()?, rest.word()?, rest.word()?, rest.word()?];
        let is_legacy = operation == OP_QUERY;
        let wants_reply = is_legacy || rest.word()? & MORE_TO_COME == 0;
        Ok(Self::unread(Envelope { id, is_legacy, wants_reply }, refusal))
    }

    fn unread(envelope: Envelope, refusal: Error) -> Self {
        Self { envelope, body: Document::new(), documents: None, refusal: Some(refusal) }
    }

    fn contents(mut rest: Reader<'_>, whole: &Bytes) -> Result<(Document, Option<Bytes>)> {
        let (mut body, mut sequences) = (None, Vec::new());
        let mut documents = None;
        let mut parser = BsonParser::default();
        while !rest.0.is_empty() {
            match rest.take(1)? {
                [0] if body.is_none() => {
                    let command = rest.document()?;
                    check_structure(command)?;
                    let (others, inline) = split_insert(command).unzip();
                    documents = inline;
                    body = Some(parser.parse(others.as_ref().map_or(command, |it| it.as_bytes()))?);
                }
                [1] => {
                    let mut section = Reader(rest.sized()?);
                    section.word()?;
                    sequences.push((section.name()?, section));
                }
                _ => bail!("it has a second command, or a section of an unknown kind"),
            }
        }
        let mut body = body.context("it has no command")?;
        let is_insert = body.keys().next().is_some_and(|name| name == "insert");
        for (name, mut section) in sequences {
            let is_raw = is_insert && name == "documents";
            let is_new = !(body.contains_key(name) || is_raw && documents.is_some());
            ensure!(is_new, "it has the field {name:?} twice");
            let bytes = section.0;
            let mut parsed = Vec::new();
            while !section.0.is_empty() {
                match is_raw {
                    true => check_structure(section.document()?)?,
                    false => parsed.push(Bson::from(parser.parse(section.document()?)?)),
                }
            }
            match is_raw {
                true => documents = Some(whole.slice_ref(bytes)),
                false => drop(body.insert(name, parsed)),
            }
        }
        Ok((body, documents))
    }

    fn query(id: u32, mut rest: Reader<'_>) -> Result<Self> {
        let (_flags, name, _skip_and_count) = (rest.word()?, rest.name()?, rest.take(8)?);
        let database = name.strip_suffix(".$cmd").context("OP_QUERY is only for commands")?;
        let mut body = BsonParser::default().parse(rest.document()?)?;
        if let Some(Bson::Document(wrapped)) = body.remove("$query") {
            body = wrapped;
        }
        body.insert("$db", database);
        let envelope = Envelope { id, is_legacy: true, wants_reply: true };
        Ok(Self { envelope, body, documents: None, refusal: None })
    }
}

/// Text that is not UTF-8 passes. It is an error of the one document, when that is parsed.
fn check_structure(document: &[u8]) -> Result<(), DecodeError> {
    value::check(document).or_else(|why| if why.is_bad_text() { Ok(()) } else { Err(why.into()) })
}

/// Divides an insert that holds its documents in an array, as some drivers send it, into its other
/// fields and those documents. `None` for any other command.
fn split_insert(command: &[u8]) -> Option<(RawDocumentBuf, Bytes)> {
    let mut fields = RawDocument::from_bytes(command).ok()?.iter().peekable();
    fields.peek()?.as_ref().ok().filter(|(name, _)| name.as_str() == "insert")?;
    let mut others = RawDocumentBuf::new();
    let mut array = None;
    for field in fields {
        let (name, value) = field.ok()?;
        match name.as_str() {
            "documents" => array = Some(value),
            _ => others.append(name, value),
        }
    }
    let RawBsonRef::Array(array) = array? else { return None };
    let mut documents = Vec::with_capacity(array.as_bytes().len());
    for item in array {
        documents.extend_from_slice(item.ok()?.as_document()?.as_bytes());
    }
    Some((others, documents.into()))
}

impl Envelope {
    pub fn reply(self, document: &[u8]) -> Vec<u8> {
        let (operation, preamble): (_, &[u8]) = match self.is_legacy {
            true => (OP_REPLY, &[0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0]),
            false => (OP_MSG, &[0; 5]),
        };
        let length = (HEADER_BYTES + preamble.len() + document.len()) as u32;
        let header = [length, self.id, self.id, operation].map(u32::to_le_bytes);
        [header.as_flattened(), preamble, document].concat()
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("it is cut short")
    }

    fn word(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.take(4)?.try_into()?))
    }

    fn name(&mut self) -> Result<&'a str> {
        let length = self.0.iter().position(|&byte| byte == 0).context("a name has no end")?;
        Ok(str::from_utf8(&self.take(length + 1)?[..length])?)
    }

    /// Bytes that begin with their own length.
    fn sized(&mut self) -> Result<&'a [u8]> {
        let length = Reader(self.0).word()?;
        self.take(length as usize)
    }

    fn document(&mut self) -> Result<&'a [u8]> {
        let bytes = self.sized()?;
        ensure!(bytes.len() <= MAX_COMMAND_BYTES, "a document is larger than 16 MiB");
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    /// Each command has a sequence of two documents, in front of it.
    fn message(flags: u32, body: &Document, sequence: &str) -> Vec<u8> {
        let documents = [doc! { "a": [1, {"b": "c"}] }, doc! {}].map(|it| it.to_vec().unwrap());
        let section = [sequence.as_bytes(), &[0], &documents.concat()].concat();
        let size = (4 + section.len() as u32).to_le_bytes();
        let sections = [&[1], &size[..], &section, &[0], &body.to_vec().unwrap()].concat();
        let length = 20 + sections.len() as u32 + 4 * (flags & CHECKSUM_PRESENT);
        let header = [length, 7, 0, OP_MSG, flags].map(u32::to_le_bytes);
        let mut bytes = [header.as_flattened(), &sections].concat();
        if flags & CHECKSUM_PRESENT != 0 {
            bytes.extend(crc32c(&bytes).to_le_bytes());
        }
        bytes
    }

    fn parse(bytes: Vec<u8>) -> Result<Message> {
        Message::parse(&bytes.into())
    }

    #[test]
    fn sequences_are_folded_in_but_for_an_inserts() {
        let update = parse(message(MORE_TO_COME, &doc! { "update": "c" }, "updates")).unwrap();
        assert_eq!(update.body, doc! { "update": "c", "updates": [{"a": [1, {"b": "c"}]}, {}] });
        assert!(!update.envelope.wants_reply);
        let insert = parse(message(1 << 16, &doc! { "insert": "c" }, "documents")).unwrap();
        assert_eq!(crate::documents::from_bson(&insert.documents.unwrap()).unwrap().len(), 2);
        assert!(parse(message(0, &doc! { "insert": "c", "documents": [] }, "documents")).is_err());
        assert!(parse(message(4, &doc! { "insert": "c" }, "documents")).is_err());
    }

    #[test]
    fn an_inserts_array_is_not_parsed_unless_it_holds_other_values() {
        let inline = |documents: Bson| {
            let body = doc! { "insert": "c", "documents": documents, "ordered": false };
            parse(message(0, &body, "other")).unwrap()
        };
        let sent = [doc! { "a": {"b": 1} }, doc! {}];
        let insert = inline(sent.to_vec().into());
        assert!(insert.body.keys().eq(["insert", "ordered", "other"]));
        assert_eq!(crate::documents::from_bson(&insert.documents.unwrap()).unwrap(), sent);
        for other in [bson::bson!([{}, 1]), bson::bson!({"0": {}})] {
            let insert = inline(other.clone());
            assert_eq!((insert.body.get("documents"), insert.documents), (Some(&other), None));
        }
    }

    #[test]
    fn a_checksum_catches_any_changed_byte() {
        assert_eq!(crc32c(b"123456789"), 0xe306_9283);
        let sound = message(CHECKSUM_PRESENT, &doc! { "insert": "c" }, "documents");
        assert!(parse(sound.clone()).is_ok());
        for at in 0..sound.len() {
            let mut changed = sound.clone();
            changed[at] ^= 0x10;
            assert!(parse(changed).is_err(), "byte {at}");
        }
    }

    #[test]
    fn damage_never_panics() {
        let (mut random, mut refused) = (StdRng::seed_from_u64(1), 0);
        for (name, sequence) in [("insert", "documents"), ("update", "updates")] {
            let sound = message(0, &doc! { name: "c", "x": {"y": [1.5, "z"]} }, sequence);
            for length in 0..sound.len() {
                assert!(parse(sound[..length].to_vec()).is_err(), "{length} bytes");
            }
            for _ in 0..20_000 {
                let mut changed = sound.clone();
                for _ in 0..random.random_range(1..4) {
                    changed[random.random_range(0..sound.len())] = random.random::<u8>() >> 3;
                }
                refused += usize::from(parse(changed).is_err());
            }
        }
        assert!(refused > 20_000, "{refused}");
    }

    #[test]
    fn a_length_has_limits() {
        let fits = |bytes: usize| length((bytes as u32).to_le_bytes()).is_ok();
        let lengths = [HEADER_BYTES - 1, HEADER_BYTES, MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES + 1];
        assert_eq!(lengths.map(fits), [false, true, true, false]);
    }
}
