//! Writes a reading into a batch leaf by leaf, with no document in between.
//!
//! Every fast path ends here. A method that returns `None` has met something unusual and added
//! no row: the caller then takes the general route, which either stores the reading or says why
//! it cannot.

use bson::Bson;
use sonde_model::{
    BatchBuilder, Field, FieldId, Kind, ORIGIN_FIELD, Origin, Path, ReadingsSpec, ShapeId, key,
    value,
};

use super::scalar::Scalar;
use super::{Counts, Decoding, Envelope, record_key};
use crate::names::{self, SURE_DEVICE_NAMES, SURE_TIME_NAMES};
use crate::time;

/// What a field is to its collection.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Role {
    #[default]
    Value,
    Time,
    /// This one of the collection's device fields.
    Device(u8),
    /// The field in which an export keeps a reading's place in a broker.
    Origin,
}

/// Where a slot caches its column of [`Kind::Time`] or [`Kind::Device`].
const IDENTITY_COLUMN: usize = 8;
/// The same for [`Kind::Missing`].
const MISSING_COLUMN: usize = 9;

/// A field's path and role, with a cache of its columns. It is valid for one batch only.
#[derive(Debug)]
pub(crate) struct Slot {
    path: Path,
    pub(crate) role: Role,
    /// By kind of value, and then [`IDENTITY_COLUMN`] and [`MISSING_COLUMN`].
    columns: [Option<FieldId>; 10],
    /// The last short text here and its cell. Texts repeat, and this spares hashing them.
    last_text: Option<(u64, i64)>,
}

impl Slot {
    pub(crate) fn new(path: Path, spec: &ReadingsSpec) -> Self {
        let is_here = |field: &String| path.names().eq(field.split('.'));
        let role = match spec.device_fields.iter().position(is_here) {
            Some(index) => Role::Device(index as u8),
            None if is_here(&spec.time_field) => Role::Time,
            None if path.joined() == ORIGIN_FIELD => Role::Origin,
            None => Role::Value,
        };
        Self { path, role, columns: [None; 10], last_text: None }
    }

    pub(super) fn path(&self) -> &Path {
        &self.path
    }

    #[inline(always)]
    fn column(&mut self, index: usize, kind: Kind, builder: &mut BatchBuilder) -> FieldId {
        match self.columns[index] {
            Some(id) => id,
            None => self.intern(index, kind, builder),
        }
    }

    #[cold]
    fn intern(&mut self, index: usize, kind: Kind, builder: &mut BatchBuilder) -> FieldId {
        *self.columns[index].insert(builder.field(&Field { path: self.path.clone(), kind }))
    }
}

/// The fields, the cells and the device that a row begins with.
pub(super) struct RowPrefix(Vec<FieldId>, Vec<(FieldId, i64)>, Vec<Vec<u8>>);

/// Builds a batch a row at a time: `begin`, then `put` for each leaf, then `commit`.
#[derive(Default)]
pub(crate) struct RowWriter {
    pub(crate) spec: ReadingsSpec,
    pub(super) decoding: Decoding,
    pub(super) builder: BatchBuilder,
    pub(super) counts: Counts,
    /// The next reading's place among its message's.
    pub(super) item: u32,
    /// The columns of an [`Origin`], once one has been written.
    origin_columns: Option<[FieldId; 3]>,
    fields: Vec<FieldId>,
    cells: Vec<(FieldId, i64)>,
    time: Option<i64>,
    /// The key of each device field, or nothing until it is met.
    device: Vec<Vec<u8>>,
    tuple: Vec<u8>,
    last_shape: (Vec<FieldId>, ShapeId),
    /// Where an envelope's values go: each device field, then the time.
    envelope_slots: Vec<Slot>,
    /// By column, as far as was needed: whether it is named like a device, and like a time.
    lookalikes: Vec<(bool, bool)>,
}

impl RowWriter {
    pub(super) fn new(spec: ReadingsSpec, decoding: &Decoding) -> Self {
        let envelope_slots =
            spec.identity().map(|field| Slot::new(Path::dotted(field), &spec)).collect();
        let device = vec![Vec::new(); spec.device_fields.len()];
        Self { spec, decoding: decoding.clone(), envelope_slots, device, ..Self::default() }
    }

    /// Reads the text of a reading's time.
    #[inline(always)]
    pub(super) fn text_time(&self, text: &[u8]) -> Option<i64> {
        time::from_text(text, &self.decoding.zone, self.decoding.time_unit).ok()
    }

    #[inline]
    pub(crate) fn begin(&mut self) {
        self.fields.clear();
        self.cells.clear();
        self.time = None;
        self.device.iter_mut().for_each(Vec::clear);
    }

    #[inline(always)]
    pub(crate) fn put(&mut self, slot: &mut Slot, value: Scalar<'_>) -> Option<()> {
        match slot.role {
            Role::Value => self.put_value(slot, value),
            Role::Device(index) => self.put_device(slot, index, value)?,
            Role::Origin => return None,
            Role::Time => {
                let Decoding { ref zone, time_unit, .. } = self.decoding;
                let time = match value {
                    Scalar::Int64(number) => time::from_integer(number, time_unit),
                    Scalar::Int32(number) => time::from_integer(number.into(), time_unit),
                    Scalar::Date(millis) => time::from_millis(millis),
                    Scalar::Text(text) => time::from_text(text, zone, time_unit),
                    other => time::from_bson(&other.to_bson(), zone, time_unit),
                };
                self.put_time(slot, time.ok()?);
            }
        }
        Some(())
    }

    /// Takes any leaf, arrays and rarer types included.
    pub(super) fn put_bson(&mut self, slot: &mut Slot, leaf: &Bson) -> Option<()> {
        match (Scalar::of(leaf), slot.role) {
            (Some(scalar), _) => self.put(slot, scalar),
            (None, Role::Value) => {
                let bytes =
                    value::to_bytes(leaf).ok().filter(|bytes| value::check(bytes).is_ok())?;
                self.put_other(slot, &bytes);
                Some(())
            }
            (None, _) => None,
        }
    }

    /// Takes an array or a rarer type, as [`value::to_bytes`] encodes it.
    #[inline]
    pub(super) fn put_other(&mut self, slot: &mut Slot, bytes: &[u8]) {
        let field = slot.column(7, Kind::Other, &mut self.builder);
        self.fields.push(field);
        self.cells.push((field, self.builder.text(field, bytes)));
    }

    #[inline(always)]
    pub(crate) fn put_time(&mut self, slot: &mut Slot, time: i64) {
        self.time = Some(time);
        self.fields.push(slot.column(IDENTITY_COLUMN, Kind::Time, &mut self.builder));
    }

    #[inline(always)]
    pub(super) fn put_value(&mut self, slot: &mut Slot, value: Scalar<'_>) {
        let (index, kind, mut cell) = match value {
            Scalar::Double(number) => (0, Kind::Double, number.to_bits() as i64),
            Scalar::Int32(number) => (1, Kind::Int32, number.into()),
            Scalar::Int64(number) => (2, Kind::Int64, number),
            Scalar::Bool(flag) => (3, Kind::Bool, flag.into()),
            Scalar::Date(millis) => (4, Kind::Date, millis),
            Scalar::Null => (5, Kind::Null, 0),
            Scalar::Text(_) => (6, Kind::String, 0),
        };
        let field = slot.column(index, kind, &mut self.builder);
        if let Scalar::Text(text) = value {
            // Up to 7 bytes fit in a word, behind a 1 that marks their length.
            let word = (text.len() < 8)
                .then(|| text.iter().fold(1, |word, &byte| word << 8 | u64::from(byte)));
            cell = match slot.last_text {
                Some((last, cell)) if word == Some(last) => cell,
                _ => self.builder.text(field, text),
            };
            slot.last_text = word.map(|word| (word, cell));
        }
        self.fields.push(field);
        self.cells.push((field, cell));
    }

    #[inline(always)]
    fn put_device(&mut self, slot: &mut Slot, index: u8, value: Scalar<'_>) -> Option<()> {
        let part = &mut self.device[usize::from(index)];
        match value {
            Scalar::Text(text) => key::append_str(text, part),
            Scalar::Int32(number) => key::append(&number.into(), part),
            // A small int64 needs a column of its own to keep its type.
            Scalar::Int64(number) if i32::try_from(number).is_err() => {
                key::append(&number.into(), part);
            }
            _ => return None,
        }
        self.put_device_field(slot, index);
        Some(())
    }

    /// The key of a device field, for the caller to write.
    #[inline(always)]
    pub(super) fn device_key(&mut self, index: u8) -> &mut Vec<u8> {
        &mut self.device[usize::from(index)]
    }

    /// Takes a device field whose value is in its key alone.
    #[inline(always)]
    pub(super) fn put_device_field(&mut self, slot: &mut Slot, index: u8) {
        self.fields.push(slot.column(IDENTITY_COLUMN, Kind::Device(index), &mut self.builder));
    }

    /// The row's leaves so far, for a later row of this batch that begins with the same.
    pub(super) fn prefix(&self) -> RowPrefix {
        RowPrefix(self.fields.clone(), self.cells.clone(), self.device.clone())
    }

    /// In place of [`Self::begin`]. If the prefix has a time, this is its value.
    #[inline]
    pub(super) fn begin_with(&mut self, RowPrefix(fields, cells, device): &RowPrefix, time: i64) {
        self.fields.clone_from(fields);
        self.cells.clone_from(cells);
        self.device.clone_from(device);
        self.time = Some(time);
    }

    /// Records that the reading lacks the device fields that have no key yet.
    #[inline]
    pub(super) fn put_missing_devices(&mut self) -> Option<()> {
        let parts = self.device.iter_mut().zip(&mut self.envelope_slots);
        for (part, slot) in parts.filter(|(part, _)| part.is_empty()) {
            // Only a top-level field may be missing, and an envelope's time would come before it.
            if slot.path.joined().contains('\0') || self.time.is_none() {
                return None;
            }
            key::append(&Bson::Null, part);
            let field = slot.column(MISSING_COLUMN, Kind::Missing, &mut self.builder);
            self.fields.push(field);
            self.cells.push((field, 0));
        }
        Some(())
    }

    /// Adds the row.
    #[inline]
    pub(crate) fn commit(&mut self, envelope: &Envelope<'_>) -> Option<()> {
        if !self.builder.surely_admits(&self.fields)
            || self.time.is_some_and(|it| self.is_unset(it) || self.is_expired(it))
        {
            return None;
        }
        if self.time.is_none() || self.device.iter().any(Vec::is_empty) {
            self.fill_from(envelope)?;
        }
        let time = self.spec.precision.floor(self.time?);
        let device = match &self.device[..] {
            [only] => self.builder.device(only),
            parts => {
                self.tuple.clear();
                if parts.is_empty() {
                    key::append(&Bson::Null, &mut self.tuple);
                }
                parts.iter().for_each(|part| self.tuple.extend_from_slice(part));
                self.builder.device(&self.tuple)
            }
        };
        if !self.fields.iter().eq(&self.last_shape.0) {
            self.last_shape.1 = self.builder.shape(&self.fields);
            std::mem::swap(&mut self.last_shape.0, &mut self.fields);
        }
        self.builder.push(device, time, self.last_shape.1, &self.cells);
        Some(())
    }

    /// Whether a time is from a clock that was never set. The general route looks for a better one.
    #[inline(always)]
    pub(super) fn is_unset(&self, time: i64) -> bool {
        time::is_unset(time, &self.decoding.zone) && !self.decoding.is_historical
    }

    #[inline]
    pub(super) fn is_expired(&self, time: i64) -> bool {
        self.spec.retention.expiry.refuses(time)
    }

    /// Takes a missing device or time from the envelope.
    fn fill_from(&mut self, envelope: &Envelope<'_>) -> Option<()> {
        let mut missing = (0..self.device.len()).filter(|&index| self.device[index].is_empty());
        let (device, None) = (missing.next(), missing.next()) else { return None };
        let lacks_time = self.time.is_none();
        if envelope.is_record
            && self.has_lookalike(device.is_some() && !envelope.is_key_chosen, lacks_time)
        {
            return None;
        }
        if let Some(index) = device {
            let id = match envelope.is_record {
                true => record_key::simple_id(envelope)?,
                false if str::from_utf8(envelope.key?).is_err() => return None,
                false => envelope.given_device(self.decoding.is_key_text)?,
            };
            match id {
                Scalar::Text(text) => key::append_str(text, &mut self.device[index]),
                number => key::append(&number.to_bson(), &mut self.device[index]),
            }
            self.append_field(index, Kind::Device(index as u8))?;
        }
        if lacks_time {
            self.time =
                Some(time::from_millis(envelope.millis?).ok().filter(|&it| !self.is_expired(it))?);
            self.append_field(self.device.len(), Kind::Time)?;
            envelope.place.into_iter().for_each(|place| self.put_origin(place));
        }
        self.counts.device_from_key += u64::from(device.is_some());
        self.counts.time_from_record += u64::from(lacks_time);
        Some(())
    }

    /// `message` is the place of the message's first reading.
    fn put_origin(&mut self, message: Origin) {
        let marks = message.after(self.item).marks();
        let intern = || marks.map(|(mark, _)| self.builder.field(&mark.field()));
        let columns = *self.origin_columns.get_or_insert_with(intern);
        self.fields.extend(columns);
        self.cells.extend(columns.into_iter().zip(marks).map(|(column, (_, cell))| (column, cell)));
    }

    /// Whether the row has a field that is named like the device or the time that it lacks.
    fn has_lookalike(&mut self, of_device: bool, of_time: bool) -> bool {
        for column in &self.builder.batch().columns[self.lookalikes.len()..] {
            let path = column.field.path.names().collect::<Vec<_>>().join(".");
            let is_like = |ranks| names::is_among(&path, ranks);
            self.lookalikes.push((is_like(SURE_DEVICE_NAMES), is_like(SURE_TIME_NAMES)));
        }
        let mut likes = self.fields.iter().map(|&id| self.lookalikes[id as usize]);
        likes.any(|(device, time)| (device && of_device) || (time && of_time))
    }

    /// Ends the shape with a field that the reading lacked. That place is right only for a
    /// top-level name that the reading did not use for a document.
    fn append_field(&mut self, index: usize, kind: Kind) -> Option<()> {
        let slot = &mut self.envelope_slots[index];
        let columns = &self.builder.batch().columns;
        let is_taken = |&id: &FieldId| slot.path.holds(&columns[id as usize].field.path);
        if slot.path.joined().contains('\0') || self.fields.iter().any(is_taken) {
            return None;
        }
        self.fields.push(slot.column(IDENTITY_COLUMN, kind, &mut self.builder));
        Some(())
    }
}
