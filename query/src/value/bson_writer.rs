//! Appends BSON to a buffer, with no document in between.

use bson::spec::ElementType;
use bson::{Bson, Document};
use sonde_model::{Dictionary, Kind, value};

use super::Scalar;

pub struct BsonWriter<'a>(pub &'a mut Vec<u8>);

/// No name may hold a NUL, unless the method says what it then gives.
impl BsonWriter<'_> {
    /// Begins a document, and returns what [`Self::end`] needs.
    #[inline]
    pub fn begin(&mut self) -> usize {
        self.0.extend([0; 4]);
        self.0.len() - 4
    }

    /// The same for a document that is a field.
    pub fn begin_field(&mut self, name: &str) -> usize {
        self.header(ElementType::EmbeddedDocument as u8, name);
        self.begin()
    }

    #[inline]
    pub fn end(&mut self, start: usize) {
        self.0.push(0);
        let length = (self.0.len() - start) as u32;
        self.0[start..start + 4].copy_from_slice(&length.to_le_bytes());
    }

    #[inline(always)]
    fn header(&mut self, element_type: u8, name: &str) {
        self.0.push(element_type);
        self.0.extend_from_slice(name.as_bytes());
        self.0.push(0);
    }

    #[inline]
    fn text(&mut self, name: &str, text: &[u8]) {
        self.header(ElementType::String as u8, name);
        self.0.extend((text.len() as u32 + 1).to_le_bytes());
        self.0.extend_from_slice(text);
        self.0.push(0);
    }

    /// A field from what [`value::to_bytes`] gave: a length, a type, an empty name, the value, a NUL.
    pub fn stored(&mut self, name: &str, bytes: &[u8]) {
        if let [_, _, _, _, element_type, _, body @ .., _] = bytes {
            self.header(*element_type, name);
            self.0.extend_from_slice(body);
        }
    }

    /// A field from a column's cell. It writes nothing for a kind whose cells are no values.
    #[inline(always)]
    pub fn cell(&mut self, name: &str, kind: Kind, cell: i64, dictionary: &Dictionary) {
        let (element_type, length) = match kind {
            Kind::Double => (ElementType::Double, 8),
            Kind::Int32 => (ElementType::Int32, 4),
            Kind::Int64 => (ElementType::Int64, 8),
            Kind::Date => (ElementType::DateTime, 8),
            Kind::Bool => (ElementType::Boolean, 1),
            Kind::Null => (ElementType::Null, 0),
            Kind::String => return self.text(name, dictionary.get(cell as u32)),
            Kind::Other => return self.stored(name, dictionary.get(cell as u32)),
            _ => return,
        };
        self.header(element_type as u8, name);
        let end = self.0.len() + length;
        self.0.extend(cell.to_le_bytes());
        self.0.truncate(end);
    }

    /// Writes nothing for a missing value. `None` if BSON cannot hold it.
    #[inline]
    pub fn scalar(&mut self, name: &str, value: &Scalar) -> Option<()> {
        match value {
            Scalar::Missing => {}
            Scalar::Cell(kind, cell) => self.cell(name, *kind, *cell, &Dictionary::default()),
            Scalar::Boxed(value) => self.field(name, value)?,
        }
        Some(())
    }

    /// `None` if BSON cannot hold the value.
    #[inline]
    pub fn field(&mut self, name: &str, value: &Bson) -> Option<()> {
        let (kind, cell) = match value {
            Bson::Double(number) => (Kind::Double, number.to_bits() as i64),
            Bson::Int32(number) => (Kind::Int32, i64::from(*number)),
            Bson::Int64(number) => (Kind::Int64, *number),
            Bson::DateTime(date) => (Kind::Date, date.timestamp_millis()),
            Bson::Boolean(flag) => (Kind::Bool, i64::from(*flag)),
            Bson::Null => (Kind::Null, 0),
            Bson::String(text) => {
                self.text(name, text.as_bytes());
                return Some(());
            }
            Bson::Document(inner) => {
                self.header(ElementType::EmbeddedDocument as u8, name);
                return self.document(inner);
            }
            other => return value::to_bytes(other).ok().map(|bytes| self.stored(name, &bytes)),
        };
        self.cell(name, kind, cell, &Dictionary::default());
        Some(())
    }

    /// `None` if BSON cannot hold it, as when a name has a NUL.
    pub fn document(&mut self, document: &Document) -> Option<()> {
        let start = self.begin();
        for (name, value) in document {
            name.bytes().all(|byte| byte != 0).then_some(())?;
            self.field(name, value)?;
        }
        self.end(start);
        Some(())
    }
}
