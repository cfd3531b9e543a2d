//! Between rows and documents. This is the general route; parsers have a faster one.

use bson::{Bson, DateTime, Document};

use super::{
    Batch, BatchBuilder, Field, FieldId, Kind, MAX_FIELDS, MAX_PATH_BYTES, MalformedBatch,
    ORIGIN_FIELD, Origin, Path,
};
use crate::collection::ReadingsSpec;
use crate::time::{MAX_TIME, MILLI_NANOS, MIN_TIME};
use crate::value::{self, key};

impl Batch {
    /// A row as the document that was sent, with its time as a date floored to the millisecond.
    pub fn document(&self, row: usize) -> Document {
        let mut document = Document::new();
        for &id in &self.shapes[self.shape[row] as usize] {
            if let Some(value) = self.value(row, id) {
                insert(&mut document, &self.columns[id as usize].field.path, value);
            }
        }
        document
    }

    /// The same with its [`ORIGIN_FIELD`], if it has an origin.
    pub fn document_with_origin(&self, row: usize) -> Document {
        let mut document = self.document(row);
        if let Some(origin) = self.origin(row) {
            document.insert(ORIGIN_FIELD, origin.to_string());
        }
        document
    }

    /// The value of a field that is in the row's shape.
    pub fn value(&self, row: usize, field: FieldId) -> Option<Bson> {
        let column = &self.columns[field as usize];
        match column.field.kind {
            Kind::Time => {
                Some(DateTime::from_millis(self.time[row].div_euclid(MILLI_NANOS)).into())
            }
            Kind::Device(index) => key::value_at(self.identity(row).0, index.into()),
            _ => column.value(row),
        }
    }
}

fn insert(mut document: &mut Document, path: &Path, value: Bson) {
    let mut names = path.names();
    let leaf = names.next_back().unwrap_or_default();
    for name in names {
        match document.entry(name.to_owned()).or_insert_with(|| Document::new().into()) {
            Bson::Document(inner) => document = inner,
            _ => return,
        }
    }
    document.insert(leaf, value);
}

impl BatchBuilder {
    /// Adds a document as a reading at `time`, which stands in for its time field's own value.
    /// An [`ORIGIN_FIELD`] gives the row its origin. A refused document adds no row.
    pub fn push_document(
        &mut self,
        document: &Document,
        time: i64,
        spec: &ReadingsSpec,
    ) -> Result<(), MalformedBatch> {
        if !(MIN_TIME..=MAX_TIME).contains(&time) {
            return Err(MalformedBatch("the time is outside the years 1678 to 2261".into()));
        }
        // First, so that a refused document leaves no columns behind.
        check_width(document, 0, &mut 0)?;
        find(document, &spec.time_field)?;
        let document = &*spec.with_sorted_device(document);
        let origin = document.get_str(ORIGIN_FIELD).ok().and_then(|text| text.parse().ok());
        let time_field = Field { path: Path::dotted(&spec.time_field), kind: Kind::Time };
        let (mut special, mut missing) = (vec![time_field], Vec::new());
        for (index, name) in spec.device_fields.iter().enumerate() {
            let path = Path::dotted(name);
            if spec.is_device_optional && !document.contains_key(name) && !name.contains('.') {
                missing.push(Field { path, kind: Kind::Missing });
            } else if is_exact_in_key(find(document, name)?, name)? {
                special.push(Field { path, kind: Kind::Device(index as u8) });
            }
        }
        let mut row = RowBuilder { builder: self, special, origin, shape: vec![], cells: vec![] };
        row.flatten(document, &mut Vec::new())?;
        missing.iter().for_each(|field| row.push_cell(field, 0));
        for (mark, cell) in origin.into_iter().flat_map(Origin::marks) {
            row.push_cell(&mark.field(), cell);
        }
        let RowBuilder { shape, cells, .. } = row;
        let tuple = spec.device_tuple(document);
        let (device, shape) = (self.device(&tuple), self.shape(&shape));
        self.push(device, spec.precision.floor(time), shape, &cells);
        Ok(())
    }
}

/// Whether a device field's key decodes to exactly its value, which then needs no column.
fn is_exact_in_key(value: &Bson, name: &str) -> Result<bool, MalformedBatch> {
    if matches!(value, Bson::String(_) | Bson::Int32(_)) {
        return Ok(true);
    }
    let canonical = key::value_at(&key::of(value), 0).filter(|it| it.as_array().is_none());
    let canonical = canonical.ok_or_else(|| {
        MalformedBatch(format!(
            "the device field {name:?} is an array, a regular expression or code; send a single id"
        ))
    })?;
    // A document keeps its own leaves, so that `deviceId.rack` is a column. Bytes tell apart what
    // `==` does not, such as -0.0 from 0.0.
    Ok(value.as_document().is_none()
        && value::to_bytes(value).ok() == value::to_bytes(&canonical).ok())
}

/// Checks the number of leaves and the length of their paths, of which `above` bytes lie outside.
fn check_width(
    document: &Document,
    above: usize,
    leaves: &mut usize,
) -> Result<(), MalformedBatch> {
    for (name, value) in document {
        if above + name.len() > MAX_PATH_BYTES {
            return Err(MalformedBatch(format!(
                "the path of the field \"{name:.40}\" is over {MAX_PATH_BYTES} bytes; shorten it"
            )));
        }
        match value {
            Bson::Document(inner) if !inner.is_empty() => {
                check_width(inner, above + name.len() + 1, leaves)?;
            }
            _ => *leaves += 1,
        }
        if *leaves > MAX_FIELDS {
            return Err(MalformedBatch(format!(
                "the reading has more than {MAX_FIELDS} fields; put them in an array, or divide it"
            )));
        }
    }
    Ok(())
}

fn find<'a>(document: &'a Document, dotted: &str) -> Result<&'a Bson, MalformedBatch> {
    value::at(document, dotted)
        .ok_or_else(|| MalformedBatch(format!("the reading has no field {dotted:?}")))
}

struct RowBuilder<'a> {
    builder: &'a mut BatchBuilder,
    /// The fields that the row's device and time stand for.
    special: Vec<Field>,
    origin: Option<Origin>,
    shape: Vec<FieldId>,
    cells: Vec<(FieldId, i64)>,
}

impl RowBuilder<'_> {
    fn flatten<'d>(
        &mut self,
        document: &'d Document,
        names: &mut Vec<&'d str>,
    ) -> Result<(), MalformedBatch> {
        if names.len() >= value::MAX_DEPTH {
            return Err(value::InvalidBson::TooDeep.into());
        }
        for (name, value) in document {
            if name.contains('\0') {
                return Err(MalformedBatch(format!(
                    "the field name {name:?} has a NUL; rename it"
                )));
            }
            if self.origin.is_some() && names.is_empty() && name == ORIGIN_FIELD {
                continue;
            }
            names.push(name);
            let path = Path::from_names(names.iter().copied());
            match (self.special.iter().find(|field| field.path == path), value) {
                (Some(special), _) => self.shape.push(self.builder.field(special)),
                (None, Bson::Document(inner)) if !inner.is_empty() => self.flatten(inner, names)?,
                (None, _) => self.push(path, value)?,
            }
            names.pop();
        }
        Ok(())
    }

    fn push_cell(&mut self, field: &Field, cell: i64) {
        let field = self.builder.field(field);
        self.shape.push(field);
        self.cells.push((field, cell));
    }

    fn push(&mut self, path: Path, value: &Bson) -> Result<(), MalformedBatch> {
        let (kind, cell) = match value {
            Bson::Double(number) => (Kind::Double, number.to_bits() as i64),
            Bson::Int32(number) => (Kind::Int32, i64::from(*number)),
            Bson::Int64(number) => (Kind::Int64, *number),
            Bson::Boolean(flag) => (Kind::Bool, i64::from(*flag)),
            Bson::DateTime(date) => (Kind::Date, date.timestamp_millis()),
            Bson::Null => (Kind::Null, 0),
            Bson::String(_) => (Kind::String, 0),
            _ => (Kind::Other, 0),
        };
        let field = self.builder.field(&Field { path, kind });
        let cell = match value {
            Bson::String(text) => self.builder.text(field, text.as_bytes()),
            _ if kind == Kind::Other => {
                let bytes = value::to_bytes(value)?;
                // What could not be read back must not be stored.
                value::check(&bytes)?;
                self.builder.text(field, &bytes)
            }
            _ => cell,
        };
        self.shape.push(field);
        self.cells.push((field, cell));
        Ok(())
    }
}
