//! How a file is to be decoded: its format, its device and time, and how it spells them.

use std::borrow::Cow;

use sonde_model::{OnConflict, ReadingsSpec};

use super::columns::JOINED;
use super::fields::Fields;
use super::format::{self, Format};
use super::joining::Wanted;
use super::json_time::JoinedFields;
use super::spelling::Spelling;
use super::time_field::TimeField;
use super::{ImportOptions, csv, time_choice};
use crate::decode::{Decoder, Decoding, Envelope, MessageReader};

/// All that a thread needs to decode a stretch of the file.
#[derive(Clone)]
pub(super) struct Layout {
    pub format: Format,
    pub spec: Option<ReadingsSpec>,
    pub device: Option<String>,
    /// The field that says what each row measures, in a table with a row for each value.
    pub metric_field: Option<String>,
    pub decoding: Decoding,
    pub spelling: Option<Spelling>,
    pub joined_fields: Option<JoinedFields>,
}

impl Layout {
    pub(super) fn decoder(&self) -> Decoder {
        Decoder::with(self.spec.as_ref(), self.decoding.clone()).without_rejected_bytes()
    }

    pub(super) fn envelope(&self) -> Envelope<'_> {
        Envelope { key: self.device.as_deref().map(str::as_bytes), ..Envelope::default() }
    }

    /// Adds whole records, numbering their lines from 0. Returns how many lines they take.
    pub(super) fn decode(&self, records: &[u8], decoder: &mut Decoder) -> u64 {
        let is_respelled = self.spelling.is_some() && self.spec.is_some();
        match &self.format {
            Format::Csv(columns) => {
                csv::decode(columns, self.spelling.as_ref(), records, decoder, self.envelope())
            }
            format if is_respelled || self.joined_fields.is_some() => {
                format.each_object(records, |origin, object| {
                    let envelope = Envelope { origin, ..self.envelope() };
                    match self.with_plain_time(object) {
                        Ok(object) => decoder.read(&object, &envelope, MessageReader::json),
                        Err(reason) => decoder.reject(origin, 0, reason.into(), &[]),
                    }
                });
                format::line_ends(records)
            }
            format => format.decode(records, decoder, self.envelope()),
        }
    }

    /// A JSON object with its whole time in one field.
    pub(super) fn with_whole_time<'t>(&self, object: &'t [u8]) -> Result<Cow<'t, [u8]>, String> {
        match &self.joined_fields {
            Some(fields) => fields.apply(object).map(Cow::Owned),
            None => Ok(object.into()),
        }
    }

    /// The same, spelled as the decoder takes it.
    fn with_plain_time<'t>(&self, object: &'t [u8]) -> Result<Cow<'t, [u8]>, String> {
        let object = self.with_whole_time(object)?;
        let Some((spelling, spec)) = self.spelling.as_ref().zip(self.spec.as_ref()) else {
            return Ok(object);
        };
        Ok(respell(&object, &spec.time_field, spelling)?.map_or(object, Cow::Owned))
    }

    /// Joins the two JSON fields that the user named, if any. `records` are the file's first.
    pub(super) fn join_fields(
        &mut self,
        records: &[u8],
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        let (Some(paths), None) = (&options.time_columns, self.format.columns()) else {
            return Ok(());
        };
        let name = existing.map_or(JOINED, |spec| &spec.time_field);
        let has_pattern = options.time_format.as_ref().is_some_and(|it| it.contains('%'));
        self.joined_fields =
            Some(JoinedFields::new(paths, name, &self.format, records, has_pattern)?);
        notes.push(format!("The fields {:?} and {:?} are joined as {name:?}.", paths[0], paths[1]));
        Ok(())
    }

    /// Takes the dots out of the name of a table's time column, since they would nest the field.
    /// Returns the name to store it by, if that is not the one that the user gave or would expect.
    pub(super) fn flatten_time(
        &mut self,
        fields: &mut Fields,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        notes: &mut Vec<String>,
    ) -> Option<String> {
        let Format::Csv(columns) = &mut self.format else { return None };
        if let Some(spec) = existing {
            let named = options.time_field.as_ref()?.replace('.', "_");
            return Some(named).filter(|named| *named == spec.time_field);
        }
        let mut on_guess = Vec::new();
        let time = match &options.time_field {
            Some(named) => named.clone(),
            None => fields.time(&options.device_fields, &mut on_guess).ok()??.to_owned(),
        };
        let name = columns.flatten(&time)?;
        fields.rename(&time, &name);
        notes.extend(on_guess);
        notes.push(format!("The column {time:?} is stored as {name:?}."));
        Some(name)
    }

    /// Gives a table's columns the names of the fields that they are to be stored in.
    pub(super) fn name_columns(
        &mut self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        let can_join = self.has_text_times() && options.unwind.is_none();
        if options.time_columns.is_some() && !can_join {
            return Err(
                "a date and a time of day are joined only in CSV, and in JSON without --unwind; \
                 give --time-field once"
                    .into(),
            );
        }
        let Format::Csv(columns) = &mut self.format else { return Ok(()) };
        let time = existing.map(|spec| &spec.time_field).or(options.time_field.as_ref());
        let pattern = options.time_format.as_deref().filter(|format| format.contains('%'));
        let (field, named) = (time.map(String::as_str), options.time_columns.as_ref());
        let has_zone = options.timezone.is_some();
        notes.extend(columns.join_time(Wanted { field, columns: named, has_zone, pattern })?);
        let devices = existing.map_or(&options.device_fields, |spec| &spec.device_fields);
        notes.extend(devices.iter().chain(time).filter_map(|field| columns.adopt(field)));
        Ok(())
    }

    /// Settles the device and the time from the first rows. `stem` is the file's name.
    pub(super) fn choose_fields(
        &mut self,
        fields: &Fields,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        stem: Option<&str>,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        self.spelling = Spelling::named(options);
        if self.spelling.is_some() && !self.has_text_times() {
            return Err(
                "--time-format and --date-order are for CSV and JSON; leave them out".into()
            );
        }
        if let Format::LineProtocol = self.format {
            let note = "It is line protocol: a device is a measurement with all its tags.";
            notes.extend(options.device_fields.is_empty().then(|| note.into()));
            if options.device.is_some() {
                return Err("every line names its own device; leave out --device".into());
            }
            self.spec = Some(super::fields::for_line_protocol(options, existing)?);
            return Ok(());
        }
        let choice = fields.choose(options, existing, stem)?;
        notes.extend(choice.notes);
        if existing.is_none() || self.format.columns().is_some() {
            let metric = fields.metric(&choice.spec);
            let merges = choice.spec.on_conflict == OnConflict::Merge;
            notes.extend(metric.filter(|_| existing.is_none() || merges).map(|metric| {
                let own = choice.spec.device_fields.iter().filter(|_| choice.device.is_none());
                let flags = own.map(String::as_str).chain([metric]);
                let flags: Vec<_> = flags.map(|it| format!("--device-field {it:?}")).collect();
                let outcome = match merges {
                    true => {
                        "They overwrite each other, since the conflict rule is merge. All are kept"
                    }
                    false => "Queries on it are faster",
                };
                format!(
                    "Rows with the same device and time differ in {metric:?}. {outcome} in a \
                     collection made with {}.",
                    flags.join(" ")
                )
            }));
            self.metric_field = metric.or_else(|| fields.named_metric()).map(String::from);
        }
        if let (Format::Csv(columns), None) = (&self.format, &options.timezone)
            && let Some((zone, name)) = columns.zone(&choice.spec.time_field)?
        {
            notes.push(format!("The header puts times in {name}. Change that with --timezone."));
            self.decoding.zone = zone;
        }
        (self.spec, self.device) = (Some(choice.spec), choice.device);
        Ok(())
    }

    fn has_text_times(&self) -> bool {
        matches!(self.format, Format::Csv(_) | Format::JsonLines | Format::JsonValues)
    }

    /// Settles what the numbers in the time field mean, and refuses times that would be misread.
    pub(super) fn read_times(
        &mut self,
        fields: &Fields,
        options: &ImportOptions,
        is_guessed: bool,
        notes: &mut Vec<String>,
    ) -> Result<(), String> {
        let Some(spec) = &self.spec else { return Ok(()) };
        let time = TimeField::new(fields, &spec.time_field);
        self.decoding.is_historical = time_choice::are_historical(fields.of(&spec.time_field));
        if let Some(Spelling::Spreadsheet) = self.spelling {
            return time.check_day_numbers();
        }
        if options.time_format.is_some()
            || options.time_unit.is_some()
            || matches!(self.format, Format::LineProtocol)
        {
            return Ok(());
        }
        let can_respell = self.has_text_times() && options.unwind.is_none();
        if let Some(unit) = time.unit() {
            notes.push(format!(
                "Times are read as {} since 1970, as their name says, and are very early. Change \
                 that with --time-unit.",
                unit.name()
            ));
            self.decoding.time_unit = Some(unit);
        } else if let Some(pattern) = time.pattern().filter(|_| can_respell) {
            notes.push(format!(
                "Times are read as {pattern}. Change that with --time-format or --time-unit."
            ));
            self.spelling = Some(Spelling::Pattern(pattern.into()));
        } else {
            time.check_numbers(is_guessed, "--time-unit s")?;
            if time.is_early() {
                notes.push("Times are read as seconds since 1970, and are very early.".into());
            }
        }
        if is_guessed {
            time.check_clock_beside()?;
        }
        if can_respell {
            time.check_spelling()?;
            time.check_parts("--time-format")?;
        }
        Ok(())
    }
}

/// A JSON object with its time in ISO 8601, if it was written another way.
fn respell(object: &[u8], field: &str, spelling: &Spelling) -> Result<Option<Vec<u8>>, String> {
    match (format::time_in(object, field), spelling) {
        (Some((at, time)), _) => Ok(spelling.to_iso(&time)?.map(|iso| {
            [&object[..at.start], b"\"", iso.as_bytes(), b"\"", &object[at.end..]].concat()
        })),
        // The decoder refuses what it cannot be sure of, but would take a number as since 1970.
        (None, Spelling::Order(_)) => Ok(None),
        (None, _) => {
            Err(format!("this is not an object with a {field:?} for --time-format to read"))
        }
    }
}
