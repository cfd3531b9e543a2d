//! Finds a file's or a topic's device and time fields from their names and the first rows' values.

use bson::{Bson, Document};
use sonde_model::{ORIGIN_FIELD, Precision, ReadingsSpec, ShardKey};

use super::time_field::{TimeField, is_date};
use super::{ImportOptions, time_choice};
use crate::decode::line_protocol;
use crate::names::{self, DEVICE_NAMES, METRIC_NAMES, RECORD_TIME_FIELD};

/// The fields of a file's first rows, each with its values there.
#[derive(Default)]
pub(crate) struct Fields {
    found: Vec<(String, Vec<Bson>)>,
    index: foldhash::HashMap<String, usize>,
    /// For a topic, the key of each row's record.
    keys: Vec<Bson>,
}

/// The values that tell the rows' series apart: their devices, and in a narrow table their metrics.
pub(super) struct Series<'f>(Vec<&'f [Bson]>);

impl Series<'_> {
    /// Whether a field has one value for each series, over enough rows to show it.
    pub(super) fn is_constant(&self, values: &[Bson]) -> bool {
        const ENOUGH_REPEATS: usize = 10;
        // The values of a field that some rows lack cannot be matched with their rows.
        let labels: Vec<_> = self.0.iter().filter(|it| it.len() == values.len()).collect();
        let mut firsts = foldhash::HashMap::default();
        let never_changes = values.iter().enumerate().all(|(row, value)| {
            let series: Vec<_> = labels.iter().map(|it| sonde_model::key::of(&it[row])).collect();
            *firsts.entry(series).or_insert(value) == value
        });
        never_changes && values.len() - firsts.len() >= firsts.len().clamp(1, ENOUGH_REPEATS)
    }
}

/// What an import decodes its rows for, and what was chosen on the user's behalf.
pub(super) struct Choice {
    pub spec: ReadingsSpec,
    pub device: Option<String>,
    pub notes: Vec<String>,
}

impl Fields {
    /// `columns` are named even if these rows leave them empty.
    pub(crate) fn new(columns: &[String], rows: &[Document]) -> Self {
        let mut fields = Self::default();
        for name in columns.iter().filter(|name| *name != ORIGIN_FIELD) {
            fields.values(name);
        }
        rows.iter().for_each(|row| fields.add(row, ""));
        fields
    }

    pub(crate) fn with_keys(self, keys: Vec<Bson>) -> Self {
        Self { keys, ..self }
    }

    pub(super) fn count(&self) -> usize {
        self.found.len()
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &[Bson])> {
        self.found.iter().map(|(path, values)| (path.as_str(), values.as_slice()))
    }

    pub(super) fn of(&self, path: &str) -> &[Bson] {
        self.index.get(path).map_or(&[], |&at| &self.found[at].1)
    }

    pub(super) fn rename(&mut self, path: &str, name: &str) {
        if let Some(at) = self.index.remove(path) {
            self.found[at].0 = name.into();
            self.index.insert(name.into(), at);
        }
    }

    fn values(&mut self, path: &str) -> &mut Vec<Bson> {
        let at = *self.index.entry(path.to_owned()).or_insert_with(|| {
            self.found.push((path.to_owned(), Vec::new()));
            self.found.len() - 1
        });
        &mut self.found[at].1
    }

    fn add(&mut self, document: &Document, prefix: &str) {
        for (name, value) in document {
            let path = format!("{prefix}{name}");
            match value {
                // An export's mark is not stored as a field.
                _ if path == ORIGIN_FIELD => {}
                Bson::Document(inner) => self.add(inner, &format!("{path}.")),
                Bson::Null => drop(self.values(&path)),
                _ => self.values(&path).push(value.clone()),
            }
        }
    }

    /// With no rows to go by, any field may yet come.
    fn may_have(&self, path: &str) -> bool {
        let is_within =
            |name: &str| name.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'));
        self.found.is_empty() || self.found.iter().any(|(name, _)| name == path || is_within(name))
    }

    fn listed(&self) -> String {
        let names: Vec<_> =
            self.found.iter().take(30).map(|(name, _)| format!("{name:?}")).collect();
        format!("its fields are {}", names.join(", "))
    }

    /// The fields of the best rank that has any whose values fit.
    fn named(&self, ranks: &[&[&str]], fits: impl Fn(&[Bson]) -> bool) -> Vec<&str> {
        let in_rank = |rank: &&[&str]| {
            let found = self.found.iter();
            let found =
                found.filter(|(path, values)| names::is_among(path, &[rank]) && fits(values));
            let mut paths: Vec<&str> = found.map(|(path, _)| path.as_str()).collect();
            let depth = |path: &&str| path.matches('.').count();
            let shallowest = paths.iter().map(depth).min();
            paths.retain(|path| Some(depth(path)) == shallowest);
            paths
        };
        ranks.iter().map(in_rank).find(|paths| !paths.is_empty()).unwrap_or_default()
    }

    /// `devices` are the device fields that the user named.
    fn series(&self, devices: &[String]) -> Series<'_> {
        let mut labels: Vec<_> = devices.iter().map(|field| self.of(field)).collect();
        if labels.is_empty() {
            let device = self.device(None).ok().flatten();
            labels.push(device.map_or(&self.keys[..], |field| self.of(field)));
        }
        labels.extend(self.named_metric().map(|field| self.of(field)));
        Series(labels)
    }

    pub(super) fn time(
        &self,
        devices: &[String],
        notes: &mut Vec<String>,
    ) -> Result<Option<&str>, String> {
        let series = self.series(devices);
        let found = time_choice::best(self, &series);
        let Some(field) = only(&found, "time", "--time-field")? else { return Ok(None) };
        if time_choice::is_fixed_date(field, self.of(field), &series) {
            TimeField::new(self, field).check_clock_beside()?;
            return Err(format!(
                "{field:?} never changes for a device, so it does not seem to be the time of the \
                 readings ({}); name the time with --time-field",
                self.listed()
            ));
        }
        notes.push(format!("The time field is {field:?}. Change that with --time-field."));
        Ok(Some(field))
    }

    /// Where times cannot be respelled, a field that would be misread is not taken unasked.
    fn check_guess(&self, time: &str) -> Result<(), String> {
        let (field, flag) = (TimeField::new(self, time), format!("--time-field {time:?}"));
        field.check_numbers(true, &flag)?;
        field.check_clock_beside()?;
        field.check_parts(&flag)
    }

    /// `time` is the time field, if there is one.
    fn device(&self, time: Option<&str>) -> Result<Option<&str>, String> {
        // An integer beyond int64 was sampled as a double.
        let is_measure = |value: &Bson| match value {
            Bson::Double(number) => number.abs() < i64::MAX as f64,
            other => other.as_array().is_some(),
        };
        let is_id = |values: &[Bson]| !values.iter().any(is_measure);
        let mut found = self.named(&DEVICE_NAMES[..3], |_| true);
        if found.is_empty() {
            found = self.named(&DEVICE_NAMES[3..], is_id);
        }
        if let (true, Some(time)) = (found.is_empty(), time) {
            found = self.named(&DEVICE_NAMES[3..], |values| tell_apart(values, self.of(time)));
        }
        if found.is_empty() {
            // An `id` that never repeats may number the rows instead.
            found = self.named(&[&["id"]], |values| {
                is_id(values) && values.iter().skip(1).any(|value| *value == values[0])
            });
            found.retain(|path| *path != "_id");
        }
        only(&found, "device", "--device-field")
    }

    /// The field of text that tells apart rows with the same device and time, such as `metric`.
    pub(super) fn metric(&self, spec: &ReadingsSpec) -> Option<&str> {
        let rows = self.of(&spec.time_field).len();
        let identity: Vec<_> =
            spec.identity().map(|field| self.of(field)).filter(|it| it.len() == rows).collect();
        let distinct = |columns: &[&[Bson]]| {
            let key =
                |row: usize| columns.iter().map(|it| sonde_model::key::of(&it[row])).collect();
            (0..rows).map(key).collect::<foldhash::HashSet<Vec<_>>>().len()
        };
        let instants = distinct(&identity);
        let labels = self.all().filter(|(path, values)| {
            4 * instants <= 3 * rows
                && values.len() == rows
                && spec.identity().all(|field| field != path)
                && values.iter().all(|value| value.as_str().is_some() && !is_date(value))
        });
        let splits = labels.map(|(path, values)| {
            (
                distinct(&[&identity[..], &[values]].concat()),
                names::is_among(path, &[METRIC_NAMES]),
                path,
            )
        });
        splits.filter(|split| split.0 > instants).max_by_key(|it| (it.0, it.1)).map(|it| it.2)
    }

    /// A field that is named like a narrow table's metric.
    pub(super) fn named_metric(&self) -> Option<&str> {
        self.named(&[METRIC_NAMES], |_| true).first().copied()
    }

    /// `stem` is the file's name, if it has one.
    pub(super) fn choose(
        &self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        stem: Option<&str>,
    ) -> Result<Choice, String> {
        let mut notes = Vec::new();
        let spec = match existing {
            Some(spec) => agree(spec, options)?,
            None => self.new_spec(options, &mut notes)?,
        };
        let whose = if existing.is_some() { "the collection's" } else { "the" };
        if !self.may_have(&spec.time_field) {
            return Err(format!(
                "it lacks {whose} time field {:?} ({})",
                spec.time_field,
                self.listed()
            ));
        }
        let mut device = options.device.clone();
        let missing: Vec<_> = spec.device_fields.iter().filter(|f| !self.may_have(f)).collect();
        let names_none =
            options.device_fields.is_empty() && self.device(Some(&spec.time_field)) == Ok(None);
        match (&missing[..], &device, stem) {
            ([], None, _) | ([_], Some(_), _) => {}
            ([], Some(device), _) => notes.push(format!(
                "Rows name their own device in {:?}; only those that do not are {device:?}.",
                spec.device_fields.join(", ")
            )),
            ([field], None, Some(stem)) if names_none && spec.device_fields.len() == 1 => {
                notes.push(format!(
                    "No field looks like a device, so all rows are one device, named after the \
                     file: {field} = {stem:?}. Change that with --device-field or --device."
                ));
                notes.extend(self.named(&DEVICE_NAMES[3..], |_| true).first().map(|field| {
                    format!("{field:?} seems to hold measurements, not the ids of devices.")
                }));
                device = Some(stem.to_owned());
            }
            ([_], None, None) if names_none => {
                return Err(format!(
                    "no field looks like a device ({}); name one with --device-field, or give all \
                     rows one device with --device",
                    self.listed()
                ));
            }
            ([field, ..], ..) => {
                return Err(format!(
                    "it lacks {whose} device field {field:?} ({}); rename the field, or give all \
                     rows one device with --device",
                    self.listed()
                ));
            }
        }
        Ok(Choice { spec, device, notes })
    }

    /// A message may lack both fields, since its record has a key and a timestamp.
    pub(crate) fn choose_for_topic(
        &self,
        devices: &[String],
        time: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>), String> {
        let (mut devices, mut time, mut notes) = (devices.to_vec(), time, Vec::new());
        let usual = ReadingsSpec::default();
        let lacking = |what: &str, field: &str, stand_in: &str| {
            let why = match self.found.is_empty() {
                true => "With no message to go by".into(),
                false => format!("No field looks like the {what}"),
            };
            format!(
                "{why}: the {what} field is the default, {field:?}, or else the record's \
                 {stand_in}. Change that with --{what}-field."
            )
        };
        if time.is_none() {
            let or_record = |why: String| {
                format!(
                    "{why}; to use each record's timestamp, give --time-field {RECORD_TIME_FIELD}"
                )
            };
            time = self.time(&devices, &mut notes).map_err(or_record)?;
            time.map_or(Ok(()), |time| self.check_guess(time)).map_err(or_record)?;
            notes.extend(time.is_none().then(|| lacking("time", &usual.time_field, "timestamp")));
        }
        if devices.is_empty() {
            let field = self.device(time)?;
            let default = || lacking("device", &usual.device_fields.concat(), "key");
            notes.push(field.map_or_else(default, device_note));
            devices.extend(field.map(String::from));
        }
        let spec = ReadingsSpec::new(devices, time.map(String::from), None, Precision::default());
        Ok((spec.map_err(|why| why.to_string())?, notes))
    }

    /// The readings of a time-series collection need no device.
    pub(crate) fn choose_for_migration(
        &self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        is_time_series: bool,
    ) -> Result<(ReadingsSpec, Vec<String>), String> {
        let mut notes = Vec::new();
        let mut spec = match existing {
            Some(spec) => agree(spec, options)?,
            None => self.new_spec(options, &mut notes)?,
        };
        if existing.is_none() && options.time_field.is_none() {
            self.check_guess(&spec.time_field)?;
        }
        if existing.is_none() && is_time_series {
            spec.is_device_optional = true;
            if options.device_fields.is_empty() && !self.may_have(&spec.device_fields[0]) {
                notes.push("No field looks like a device, so the collection has none.".into());
                (spec.device_fields, spec.shard_key) = (Vec::new(), ShardKey::Time);
            }
        }
        let required =
            spec.device_fields.iter().filter(|it| !spec.is_device_optional || it.contains('.'));
        let devices = required.map(|field| ("device", field));
        let mut all = devices.chain(std::iter::once(("time", &spec.time_field)));
        if let Some((what, field)) = all.find(|(_, field)| !self.may_have(field)) {
            let remedy = match existing {
                Some(_) => "migrate into a new collection".into(),
                None => format!("name it with --{what}-field, or use --plain"),
            };
            return Err(format!(
                "it lacks the {what} field {field:?} ({}); {remedy}",
                self.listed()
            ));
        }
        Ok((spec, notes))
    }

    fn new_spec(
        &self,
        options: &ImportOptions,
        notes: &mut Vec<String>,
    ) -> Result<ReadingsSpec, String> {
        let (mut devices, mut time) = (options.device_fields.clone(), options.time_field.clone());
        if time.is_none() && !self.found.is_empty() {
            let field = self.time(&devices, notes)?.ok_or_else(|| {
                format!(
                    "no field looks like the time ({}); name it with --time-field, with a \
                     --time-format if it is spelled unusually, or use --plain",
                    self.listed()
                )
            })?;
            time = Some(field.to_owned());
        }
        if devices.is_empty()
            && options.device.is_none()
            && let Some(field) = self.device(time.as_deref())?
        {
            notes.push(device_note(field));
            devices.push(field.to_owned());
        }
        let on_conflict = options.on_conflict.unwrap_or_default();
        ReadingsSpec::new(devices, time, None, Precision::default())
            .map(|spec| ReadingsSpec { on_conflict, ..spec })
            .map_err(|why| why.to_string())
    }
}

/// The fields for line protocol, which fills whichever it is given.
pub(super) fn for_line_protocol(
    options: &ImportOptions,
    existing: Option<&ReadingsSpec>,
) -> Result<ReadingsSpec, String> {
    if let Some(spec) = existing {
        return agree(spec, options);
    }
    let usual = line_protocol::spec();
    let named = Some(options.device_fields.clone()).filter(|fields| !fields.is_empty());
    let devices = named.unwrap_or(usual.device_fields);
    let time = options.time_field.clone().or(Some(usual.time_field));
    let on_conflict = options.on_conflict.unwrap_or_else(|| line_protocol::on_conflict(&devices));
    ReadingsSpec::new(devices, time, None, usual.precision)
        .map(|spec| ReadingsSpec { on_conflict, ..spec })
        .map_err(|why| why.to_string())
}

/// Whether decimals are ids such as `1.1`: rows share their times, and at each time the same few
/// values come, about once each.
fn tell_apart(values: &[Bson], times: &[Bson]) -> bool {
    let distinct =
        |all: &mut dyn Iterator<Item = String>| all.collect::<foldhash::HashSet<_>>().len();
    let ids = distinct(&mut values.iter().map(Bson::to_string));
    let instants = distinct(&mut times.iter().map(Bson::to_string));
    let pairs = distinct(&mut values.iter().zip(times).map(|(id, time)| format!("{id} {time}")));
    values.len() == times.len()
        && values.iter().all(|value| value.as_array().is_none())
        && 2 * pairs >= 3 * instants
        && 3 * pairs >= 2 * values.len()
        && ids * instants <= 2 * pairs
}

fn device_note(field: &str) -> String {
    format!("The device field is {field:?}. Change that with --device-field.")
}

fn only<'f>(found: &[&'f str], what: &str, flag: &str) -> Result<Option<&'f str>, String> {
    match found {
        [] | [_] => Ok(found.first().copied()),
        several => Err(format!("any of {several:?} could be the {what}; choose with {flag}")),
    }
}

/// An existing collection's fields hold, and a flag that says otherwise is a mistake.
fn agree(spec: &ReadingsSpec, options: &ImportOptions) -> Result<ReadingsSpec, String> {
    let refuse = |what: &str, fields: &str| {
        Err(format!(
            "the collection's {what} field is {fields:?}; leave out --{what}-field, or import \
             into another collection"
        ))
    };
    if !options.device_fields.is_empty() && options.device_fields != spec.device_fields {
        refuse("device", &spec.device_fields.join(", "))
    } else if options.time_field.as_ref().is_some_and(|field| *field != spec.time_field) {
        refuse("time", &spec.time_field)
    } else if options.on_conflict.is_some_and(|rule| rule != spec.on_conflict) {
        Err(format!(
            "the collection's conflict rule is {}; leave out --on-conflict, or import into another \
             collection",
            spec.on_conflict.name()
        ))
    } else {
        Ok(spec.clone())
    }
}
