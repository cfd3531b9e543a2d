//! Settles a file's device and time from its first rows, and notes each choice for the user.

use sonde_model::{OnConflict, ReadingsSpec};

use super::fields::{self, Fields, TimeField};
use super::format::{Format, Refusal};
use super::input::parquet::ParquetFile;
use super::input::{HEAD_BYTES, Location};
use super::json_time::JoinedFields;
use super::layout::Layout;
use super::table::{JOINED_NAME, TimeHints};
use super::time_format::TimeFormat;
use super::{Import, ImportOptions, Input, SMALL_PART_BYTES};
use crate::decode::{Rows, line_protocol};

/// A part is large enough to spread the cost of a durable write, and small enough to hold several.
const PART_READINGS: usize = 60_000;
const MAX_PART_BYTES: usize = 8 << 20;
/// With more, values are being used as names. Each makes a column, so parts are kept small.
const MANY_FIELDS: usize = 2000;

/// Fills in the layout of an import of readings, and the size of its parts. `existing` is the spec
/// of the collection, if that exists.
pub(super) fn choose_fields(
    import: &mut Import,
    options: &ImportOptions,
    existing: Option<&ReadingsSpec>,
) -> Result<(), Refusal> {
    let Import { layout, notes, location, .. } = import;
    let mut detector = Detector { options, existing, layout, notes };
    match &mut import.input {
        Input::Parquet(file) => detector.name_parquet_time(file)?,
        _ => detector.name_columns()?,
    }
    let (mut fields, row_bytes) = detector.first_rows(&mut import.input)?;

    let is_request = matches!(location, Location::Bytes(_));
    let most = if is_request { SMALL_PART_BYTES } else { MAX_PART_BYTES };
    import.part_bytes = (row_bytes * PART_READINGS).clamp(HEAD_BYTES, most);

    let time_field = detector.flatten_time(&mut fields).or_else(|| options.time_field.clone());
    detector.choose_spec(&fields, time_field, location.stem(options.file_name.as_deref()))?;
    // A device with a wrong clock posts times that look like anything, and they are stored.
    let is_message = is_request && existing.is_some() && detector.layout.format.table().is_none();
    Ok(detector.check_times(&fields).or_else(|why| if is_message { Ok(()) } else { Err(why) })?)
}

struct Detector<'a> {
    options: &'a ImportOptions,
    existing: Option<&'a ReadingsSpec>,
    layout: &'a mut Layout,
    notes: &'a mut Vec<String>,
}

impl Detector<'_> {
    /// Whether the text of a time can be rewritten before it is decoded.
    fn can_rewrite_times(&self) -> bool {
        self.layout.format.has_text_times() && self.options.unwind.is_none()
    }

    /// Gives a table's columns the names of the fields that they are to be stored in.
    fn name_columns(&mut self) -> Result<(), String> {
        let Self { options, existing, .. } = *self;
        if options.time_columns.is_some() && !self.can_rewrite_times() {
            return Err(
                "a date and a time of day are joined only in CSV, Parquet, and JSON without \
                 --unwind; give --time-field once"
                    .into(),
            );
        }
        let Layout { format: Format::Csv(table), decoding, .. } = &mut *self.layout else {
            return Ok(());
        };
        let time = existing.map(|spec| &spec.time_field).or(options.time_field.as_ref());
        let time = time.and_then(|field| decoding.source_of(field));
        let time = time.as_ref();
        self.notes.extend(table.columns.join_time(TimeHints::new(time, options))?);
        let devices = existing.map_or(&options.device_fields, |spec| &spec.device_fields);
        let devices = Vec::from_iter(devices.iter().filter_map(|field| decoding.source_of(field)));
        self.notes
            .extend(devices.iter().chain(time).filter_map(|field| table.columns.adopt(field)));
        Ok(())
    }

    /// Gives a Parquet file's time a field of its own, if it is in two columns or an unnamed index.
    fn name_parquet_time(&mut self, file: &mut ParquetFile) -> Result<(), String> {
        let stored = self.existing.map(|it| &it.time_field).or(self.options.time_field.as_ref());
        let name = stored.and_then(|field| self.layout.decoding.source_of(field));
        let name = name.as_deref().unwrap_or(JOINED_NAME);
        self.notes.extend(match &self.options.time_columns {
            Some(pair) => Some(file.join_time(pair, name)?),
            None => file.name_index(name),
        });
        Ok(())
    }

    /// Decodes the first records as plain documents. Returns their fields, and the bytes of a row,
    /// which are 0 if parts are to be as small as they may be.
    fn first_rows(&mut self, input: &mut Input) -> Result<(Fields, usize), Refusal> {
        let mut decoder = self.layout.decoder();
        let mut length = 0;
        match input {
            Input::Avro(file) => {
                let records = file.parts.peek().and_then(|part| part.as_ref().ok()).cloned();
                file.decode(records.unwrap_or_default(), &mut decoder, self.layout.envelope());
            }
            Input::Parquet(file) => {
                length =
                    file.decode(&mut file.start_sample(), HEAD_BYTES, self.layout, &mut decoder)?;
            }
            Input::Text(text) => {
                let records = text.read_until(|text| self.layout.format.whole_records(text))?;
                self.join_json_fields(records)?;
                self.layout.decode(records, &mut decoder);
                length = records.len();
            }
        }
        let first = decoder.finish();
        let row_bytes = length
            .div_ceil((first.rows.len() + first.rejections.len() + first.skipped as usize).max(1));
        let Rows::Documents(rows) = first.rows else {
            return Err("its first rows did not decode to documents".into());
        };
        let table = self.layout.format.table().filter(|_| self.options.transform.is_none());
        let names = table.map(|it| it.columns.fields()).unwrap_or_default();
        let fields = Fields::new(&names, &Vec::from_iter(rows));
        let is_crowded = fields.all().count() > names.len() + MANY_FIELDS;
        Ok((fields, if is_crowded { 0 } else { row_bytes }))
    }

    /// Joins the two JSON fields that the user named, if any. `records` are the file's first.
    fn join_json_fields(&mut self, records: &[u8]) -> Result<(), String> {
        let Layout { format, joined_fields, decoding, .. } = &mut *self.layout;
        let (Some(paths), None) = (&self.options.time_columns, format.table()) else {
            return Ok(());
        };
        let name = self.existing.and_then(|spec| decoding.source_of(&spec.time_field));
        let name = name.as_deref().unwrap_or(JOINED_NAME);
        let has_pattern = TimeHints::new(None, self.options).pattern.is_some();
        *joined_fields = Some(JoinedFields::new(paths, name, format, records, has_pattern)?);
        let [date, clock] = paths;
        self.notes.push(format!("The fields {date:?} and {clock:?} are joined as {name:?}."));
        Ok(())
    }

    /// Takes the dots out of the name of a table's time column, since they would nest the field.
    /// Returns the name to store it by, if that is not the one that the user gave or would expect.
    fn flatten_time(&mut self, fields: &mut Fields) -> Option<String> {
        let Format::Csv(table) = &mut self.layout.format else { return None };
        if self.options.transform.is_some() {
            return None;
        } else if let Some(spec) = self.existing {
            let named = self.options.time_field.as_ref()?.replace('.', "_");
            return Some(named).filter(|named| *named == spec.time_field);
        }
        let mut notes = Vec::new();
        let time = match &self.options.time_field {
            Some(named) => named.clone(),
            None => fields.guess_time(&self.options.device_fields, &mut notes).ok()??.to_owned(),
        };
        let name = table.columns.flatten(&time)?;
        fields.rename(&time, &name);
        self.notes.extend(notes);
        self.notes.push(format!("The column {time:?} is stored as {name:?}."));
        Some(name)
    }

    /// Settles the device and time fields, and the zone. `stem` is the file's name.
    fn choose_spec(
        &mut self,
        fields: &Fields,
        time_field: Option<String>,
        stem: Option<String>,
    ) -> Result<(), String> {
        let options = &ImportOptions { time_field, ..self.options.clone() };
        self.layout.time_format = TimeFormat::named(options);
        let stated = options.time_field.as_ref().or(self.existing.map(|spec| &spec.time_field));
        if self.layout.time_format.is_some()
            && stated.is_some_and(|it| self.layout.decoding.source_of(it).is_none())
        {
            return Err("the pipeline computes the time; leave out --time-format and --date-order, and use $dateFromString".into());
        } else if self.layout.time_format.is_some() && !self.layout.format.has_text_times() {
            return Err(
                "--time-format and --date-order are for CSV and JSON; leave them out".into()
            );
        }
        let lines = line_protocol::spec();
        let is_kept = |field: &str| self.layout.input_field(field) == field;
        if matches!(self.layout.format, Format::LineProtocol)
            && lines.identity().all(|it| is_kept(it))
        {
            let note = "It is line protocol: a device is a measurement with all its tags.";
            self.notes.extend(options.device_fields.is_empty().then(|| note.into()));
            self.layout.spec = Some(fields::choose_for_line_protocol(options, self.existing)?);
            return Ok(());
        }
        let (spec, device) = fields.choose_for_file(options, self.existing, stem, self.notes)?;
        if let ([field], Some(_), None) = (&spec.device_fields[..], &device, &options.device)
            && options.transform.as_ref().is_some_and(|it| it.sets(field))
        {
            return Err(format!(
                "the pipeline sets {field:?}, but gives it no value in the first rows; check the \
                 name of its input, or give all rows one device with --device"
            ));
        }
        self.layout.device = device;
        if self.existing.is_none() || self.layout.format.table().is_some() {
            self.find_metric(fields, &spec);
        }
        self.layout.spec = Some(spec);
        if let Some((table, spec)) = self.layout.format.table().zip(self.layout.input_spec()) {
            if options.timezone.is_none()
                && let Some((zone, name)) = table.columns.zone(&spec.time_field)?
            {
                self.notes
                    .push(format!("The header puts times in {name}. Change that with --timezone."));
                self.layout.decoding.zone = zone;
            }
            if !self.options.names_time() {
                table.columns.check_time_is_whole(&spec)?;
            }
        }
        Ok(())
    }

    /// Finds the field that says what each row measures, and advises making it a device field.
    fn find_metric(&mut self, fields: &Fields, spec: &ReadingsSpec) {
        let metric = fields.metric(spec);
        self.layout.metric_field = metric.or_else(|| fields.named_metric()).map(String::from);
        let Some(metric) = metric else { return };
        let outcome = match spec.on_conflict {
            OnConflict::Merge => {
                "They overwrite each other, since the conflict rule is merge. All are kept"
            }
            _ if self.existing.is_none() => "Queries on it are faster",
            _ => return,
        };
        let own = spec.device_fields.iter().filter(|_| self.layout.device.is_none());
        let flags: String = own.map(|it| format!("--device-field {it:?} ")).collect();
        self.notes.push(format!(
            "Rows with the same device and time differ in {metric:?}. {outcome} in a collection \
             made with {flags}--device-field {metric:?}."
        ));
    }

    /// Settles what the numbers in the time field mean, and refuses times that would be misread.
    fn check_times(&mut self, fields: &Fields) -> Result<(), String> {
        let can_rewrite = self.can_rewrite_times();
        let Self { options, existing, layout, notes } = self;
        let is_guessed = existing.is_none() && !options.names_time();
        let Some(spec) = &layout.spec else { return Ok(()) };
        let time = TimeField::new(fields, &spec.time_field);
        layout.decoding.is_historical = fields::are_historical(fields.of(&spec.time_field));
        if let Some(TimeFormat::Spreadsheet) = layout.time_format {
            return time.check_day_numbers();
        }
        if options.time_format.is_some()
            || options.time_unit.is_some()
            || matches!(layout.format, Format::LineProtocol)
        {
            return Ok(());
        }
        if let Some(unit) = time.unit() {
            notes.push(format!(
                "Times are read as {} since 1970, as their name says, and are very early. Change \
                 that with --time-unit.",
                unit.name()
            ));
            layout.decoding.time_unit = Some(unit);
        } else if let Some(pattern) = time.pattern().filter(|_| can_rewrite) {
            notes.push(format!(
                "Times are read as {pattern}. Change that with --time-format or --time-unit."
            ));
            layout.time_format = Some(TimeFormat::Pattern(pattern.into()));
        } else {
            time.check_numbers(is_guessed, "--time-unit s")?;
            if time.is_early() {
                notes.push("Times are read as seconds since 1970, and are very early.".into());
            }
        }
        if is_guessed {
            time.check_clock_beside()?;
        }
        if can_rewrite {
            time.check_spelling()?;
            time.check_parts("--time-format")?;
        }
        Ok(())
    }
}
