//! Chooses the spec for a file, a topic or a migration, or checks their rows against one.

use std::hash::Hash;

use bson::Bson;
use sonde_model::{OnConflict, Precision, ReadingsSpec, ShardKey, key};

use super::Fields;
use super::calendar::is_date;
use super::time_check::TimeField;
use super::time_choice::{self, Series};
use crate::decode::line_protocol;
use crate::import::ImportOptions;
use crate::names::{self, DEVICE_NAMES, METRIC_NAMES, RECORD_TIME_FIELD, SURE_DEVICE_NAMES};

/// The names that may be a device's, or a measurement's: `sensor`, `meter`.
const VAGUE_DEVICE_NAMES: &[&[&str]] = DEVICE_NAMES.split_at(SURE_DEVICE_NAMES.len()).1;

impl Fields {
    /// With no rows to go by, any field may yet come.
    fn may_have(&self, path: &str) -> bool {
        let is_within =
            |name: &str| name.strip_prefix(path).is_some_and(|rest| rest.starts_with('.'));
        self.found.is_empty() || self.found.iter().any(|(name, _)| name == path || is_within(name))
    }

    /// The first fields' names, for an error.
    fn listed(&self) -> String {
        let names: Vec<_> = self.all().take(30).map(|(name, _)| format!("{name:?}")).collect();
        format!("its fields are {}", names.join(", "))
    }

    /// The fields of the best rank that has any whose values fit.
    fn named(&self, ranks: &[&[&str]], fits: impl Fn(&[Bson]) -> bool) -> Vec<&str> {
        let in_rank = |rank: &&[&str]| {
            let found =
                self.all().filter(|(path, all)| names::is_among(path, &[rank]) && fits(all));
            let mut paths: Vec<&str> = found.map(|(path, _)| path).collect();
            let depth = |path: &&str| path.matches('.').count();
            let shallowest = paths.iter().map(depth).min();
            paths.retain(|path| Some(depth(path)) == shallowest);
            paths
        };
        ranks.iter().map(in_rank).find(|paths| !paths.is_empty()).unwrap_or_default()
    }

    /// The rows' series. `devices` are the device fields that the user named.
    fn series(&self, devices: &[String]) -> Series<'_> {
        let mut labels: Vec<_> = devices.iter().map(|field| self.of(field)).collect();
        if labels.is_empty() {
            let device = self.guess_device(None).ok().flatten();
            labels.push(device.map_or(&self.keys[..], |field| self.of(field)));
        }
        labels.extend(self.named_metric().map(|field| self.of(field)));
        Series(labels)
    }

    pub(crate) fn guess_time(
        &self,
        devices: &[String],
        notes: &mut Vec<String>,
    ) -> Result<Option<&str>, String> {
        let series = self.series(devices);
        let found = time_choice::best(self, &series);
        let Some(field) = only(&found, "time")? else { return Ok(None) };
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

    /// Refuses a guessed time field that would be misread, where times cannot be rewritten.
    fn check_guess(&self, time: &str) -> Result<(), String> {
        let field = TimeField::new(self, time);
        let flag = format!("--time-field {time:?}");
        field.check_numbers(true, &flag)?;
        field.check_clock_beside()?;
        field.check_parts(&flag)
    }

    /// `time` is the time field, if there is one.
    fn guess_device(&self, time: Option<&str>) -> Result<Option<&str>, String> {
        // An integer beyond int64 was sampled as a double.
        let is_measure = |value: &Bson| match value {
            Bson::Double(number) => number.abs() < i64::MAX as f64,
            other => other.as_array().is_some(),
        };
        let is_id = |values: &[Bson]| !values.iter().any(is_measure);
        let mut found = self.named(SURE_DEVICE_NAMES, |_| true);
        if found.is_empty() {
            found = self.named(VAGUE_DEVICE_NAMES, is_id);
        }
        if let (true, Some(time)) = (found.is_empty(), time) {
            found = self.named(VAGUE_DEVICE_NAMES, |values| tell_apart(values, self.of(time)));
        }
        if found.is_empty() {
            // An `id` that never repeats may number the rows instead.
            found = self.named(&[&["id"]], |values| {
                is_id(values) && values.iter().skip(1).any(|value| *value == values[0])
            });
            found.retain(|path| *path != "_id");
        }
        only(&found, "device")
    }

    /// The field of text that tells apart rows with the same device and time, such as `metric`.
    pub(crate) fn metric(&self, spec: &ReadingsSpec) -> Option<&str> {
        let rows = self.of(&spec.time_field).len();
        let identity: Vec<_> =
            spec.identity().map(|field| self.of(field)).filter(|it| it.len() == rows).collect();
        let distinct = |columns: &[&[Bson]]| {
            count_distinct(
                (0..rows).map(|row| Vec::from_iter(columns.iter().map(|it| key::of(&it[row])))),
            )
        };
        let instants = distinct(&identity);
        let labels = self.all().filter(|(path, values)| {
            4 * instants <= 3 * rows
                && values.len() == rows
                && spec.identity().all(|field| field != path)
                && values.iter().all(|value| value.as_str().is_some() && !is_date(value))
        });
        let splits = labels.map(|(path, values)| {
            let groups = distinct(&[&identity[..], &[values]].concat());
            (groups, names::is_among(path, &[METRIC_NAMES]), path)
        });
        splits.filter(|split| split.0 > instants).max_by_key(|it| (it.0, it.1)).map(|it| it.2)
    }

    /// A field that is named like a narrow table's metric.
    pub(crate) fn named_metric(&self) -> Option<&str> {
        self.named(&[METRIC_NAMES], |_| true).first().copied()
    }

    /// Returns the spec, and the device of rows that name none. `stem` is the file's name.
    pub(crate) fn choose_for_file(
        &self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        stem: Option<String>,
        notes: &mut Vec<String>,
    ) -> Result<(ReadingsSpec, Option<String>), String> {
        let spec =
            existing.map_or_else(|| self.guess_spec(options, notes), |it| agree(it, options))?;
        let listed = self.listed();
        let whose = if existing.is_some() { "the collection's" } else { "the" };
        if !self.may_have(&spec.time_field) {
            return Err(format!("it lacks {whose} time field {:?} ({listed})", spec.time_field));
        }
        let mut device = options.device.clone();
        let missing: Vec<_> = spec.device_fields.iter().filter(|f| !self.may_have(f)).collect();
        let names_none = options.device_fields.is_empty()
            && self.guess_device(Some(&spec.time_field)) == Ok(None);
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
                notes.extend(self.named(VAGUE_DEVICE_NAMES, |_| true).first().map(|field| {
                    format!("{field:?} seems to hold measurements, not the ids of devices.")
                }));
                device = Some(stem);
            }
            ([_], None, None) if names_none => {
                return Err(format!(
                    "no field looks like a device ({listed}); name one with --device-field, or \
                     give all rows one device with --device"
                ));
            }
            ([field, ..], ..) => {
                return Err(format!(
                    "it lacks {whose} device field {field:?} ({listed}); rename the field, or \
                     give all rows one device with --device"
                ));
            }
        }
        Ok((spec, device))
    }

    /// A message may lack both fields, since its record has a key and a timestamp.
    pub(crate) fn choose_for_topic(
        &self,
        devices: &[String],
        time: Option<&str>,
    ) -> Result<(ReadingsSpec, Vec<String>), String> {
        let (mut devices, mut time) = (devices.to_vec(), time);
        let mut notes = Vec::new();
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
            time = self.guess_time(&devices, &mut notes).map_err(or_record)?;
            time.map_or(Ok(()), |time| self.check_guess(time)).map_err(or_record)?;
            notes.extend(time.is_none().then(|| lacking("time", &usual.time_field, "timestamp")));
        }
        if devices.is_empty() {
            let field = self.guess_device(time)?;
            let default = || lacking("device", &usual.device_fields.concat(), "key");
            notes.push(field.map_or_else(default, device_note));
            devices.extend(field.map(String::from));
        }
        Ok((new_spec(devices, time.map(String::from), None)?, notes))
    }

    /// The readings of a time-series collection need no device.
    pub(crate) fn choose_for_migration(
        &self,
        options: &ImportOptions,
        existing: Option<&ReadingsSpec>,
        is_time_series: bool,
    ) -> Result<(ReadingsSpec, Vec<String>), String> {
        let mut notes = Vec::new();
        let mut spec = existing
            .map_or_else(|| self.guess_spec(options, &mut notes), |it| agree(it, options))?;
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
            let listed = self.listed();
            return Err(format!("it lacks the {what} field {field:?} ({listed}); {remedy}"));
        }
        Ok((spec, notes))
    }

    fn guess_spec(
        &self,
        options: &ImportOptions,
        notes: &mut Vec<String>,
    ) -> Result<ReadingsSpec, String> {
        let (mut devices, mut time) = (options.device_fields.clone(), options.time_field.clone());
        if time.is_none() && !self.found.is_empty() {
            let field = self.guess_time(&devices, notes)?.ok_or_else(|| {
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
            && let Some(field) = self.guess_device(time.as_deref())?
        {
            notes.push(device_note(field));
            devices.push(field.to_owned());
        }
        new_spec(devices, time, options.on_conflict)
    }
}

/// The fields for line protocol, which fills whichever it is given.
pub(crate) fn choose_for_line_protocol(
    options: &ImportOptions,
    existing: Option<&ReadingsSpec>,
) -> Result<ReadingsSpec, String> {
    if options.device.is_some() {
        return Err("every line names its own device; leave out --device".into());
    } else if let Some(spec) = existing {
        return agree(spec, options);
    }
    let usual = line_protocol::spec();
    let named = Some(options.device_fields.clone()).filter(|fields| !fields.is_empty());
    let devices = named.unwrap_or(usual.device_fields);
    let on_conflict = options.on_conflict.or(Some(line_protocol::on_conflict(&devices)));
    new_spec(devices, options.time_field.clone().or(Some(usual.time_field)), on_conflict)
}

fn new_spec(
    devices: Vec<String>,
    time: Option<String>,
    on_conflict: Option<OnConflict>,
) -> Result<ReadingsSpec, String> {
    let spec = ReadingsSpec::new(devices, time, None, Precision::default());
    let spec = spec.map_err(|why| why.to_string())?;
    Ok(ReadingsSpec { on_conflict: on_conflict.unwrap_or_default(), ..spec })
}

/// Whether decimals are ids such as `1.1`: rows share their times, and at each time the same few
/// values come, about once each.
fn tell_apart(values: &[Bson], times: &[Bson]) -> bool {
    let ids = count_distinct(values.iter().map(Bson::to_string));
    let instants = count_distinct(times.iter().map(Bson::to_string));
    let pairs = count_distinct(values.iter().zip(times).map(|(id, time)| format!("{id} {time}")));
    values.len() == times.len()
        && values.iter().all(|value| value.as_array().is_none())
        && 2 * pairs >= 3 * instants
        && 3 * pairs >= 2 * values.len()
        && ids * instants <= 2 * pairs
}

fn count_distinct(items: impl Iterator<Item = impl Eq + Hash>) -> usize {
    foldhash::HashSet::from_iter(items).len()
}

fn device_note(field: &str) -> String {
    format!("The device field is {field:?}. Change that with --device-field.")
}

fn only<'f>(found: &[&'f str], what: &str) -> Result<Option<&'f str>, String> {
    match found {
        [] | [_] => Ok(found.first().copied()),
        several => {
            Err(format!("any of {several:?} could be the {what}; choose with --{what}-field"))
        }
    }
}

/// An existing collection's fields hold, and a flag that says otherwise is a mistake.
fn agree(spec: &ReadingsSpec, options: &ImportOptions) -> Result<ReadingsSpec, String> {
    let (what, value, flag) =
        if !options.device_fields.is_empty() && options.device_fields != spec.device_fields {
            ("device field", format!("{:?}", spec.device_fields.join(", ")), "--device-field")
        } else if options.time_field.as_ref().is_some_and(|field| *field != spec.time_field) {
            ("time field", format!("{:?}", spec.time_field), "--time-field")
        } else if options.on_conflict.is_some_and(|rule| rule != spec.on_conflict) {
            ("conflict rule", spec.on_conflict.name().into(), "--on-conflict")
        } else {
            return Ok(spec.clone());
        };
    Err(format!(
        "the collection's {what} is {value}; leave out {flag}, or import into another collection"
    ))
}
