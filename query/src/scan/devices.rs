//! Evaluates a filter on devices' keys, so that no other device's blocks are opened.
//!
//! The planner turns conditions on the leading device fields into ranges of keys. Any others, such
//! as one on `tags.host` or on the second of two fields, are tested here on the device index.

use bson::{Bson, Document};
use sonde_engine::Snapshot;
use sonde_model::{CollectionId, DeviceSet, KeyRange, ReadingsSpec, key};

use super::layout::is_within_device;
use crate::error::Result;
use crate::filter::{Filter, Predicate};
use crate::plan::ScanSpec;

/// The conditions of a filter that a device's key decides.
pub(super) struct DeviceFilter<'a> {
    spec: &'a ReadingsSpec,
    conditions: Vec<&'a Filter>,
}

impl<'a> DeviceFilter<'a> {
    pub fn new(ScanSpec { spec, filter, .. }: &'a ScanSpec) -> Self {
        let conjuncts = if let Filter::And(all) = filter { &all[..] } else { &[] };
        Self { spec, conditions: conjuncts.iter().filter(|it| is_of_device(it, spec)).collect() }
    }

    /// Whether any reading of a device may match.
    pub fn admits(&self, device: &[u8]) -> bool {
        if self.conditions.is_empty() {
            return true;
        }
        let Some(values) = key::values(device).filter(|it| !may_lack_a_field(self.spec, it)) else {
            return true;
        };
        let fields = device_document(self.spec, values);
        self.conditions.iter().all(|condition| condition.matches(&fields).unwrap_or(true))
    }
}

/// The devices that may match, if the filter says more of them than the plan's ranges do.
pub(super) fn matching(
    snapshot: &Snapshot,
    collection: CollectionId,
    readings: &ScanSpec,
) -> Result<Option<DeviceSet>> {
    let filter = DeviceFilter::new(readings);
    if readings.time.is_empty()
        || filter.conditions.iter().all(|it| is_in_ranges(it, &readings.spec))
    {
        return Ok(None);
    }
    let (first_hour, last_hour) = readings.time.hours();
    let mut ranges = Vec::<KeyRange>::new();
    let mut follows_a_match = false;
    for (device, first, last) in snapshot.device_index(collection, &readings.devices)?.iter() {
        let matches = first <= last_hour && first_hour <= last && filter.admits(device);
        let own = || KeyRange::with_prefix(device.into());
        match ranges.last_mut() {
            Some(range) if matches && follows_a_match => range.max = own().max,
            _ => ranges.extend(matches.then(own)),
        }
        follows_a_match = matches;
    }
    Ok(Some(DeviceSet::new(ranges).intersection(&readings.devices)))
}

fn is_of_device(filter: &Filter, spec: &ReadingsSpec) -> bool {
    use Predicate::{Compare, Exists, In, Mod, Regex};
    match filter {
        Filter::And(filters) | Filter::Or(filters) => {
            filters.iter().all(|it| is_of_device(it, spec))
        }
        Filter::Not(filter) => is_of_device(filter, spec),
        // A key does not keep the type that a number was sent in, which other predicates may test.
        Filter::Field(path, Compare(..) | In(_) | Regex(_) | Exists | Mod { .. }) => {
            is_within_device(path, spec)
        }
        Filter::Field(..) | Filter::Expr(_) => false,
    }
}

/// Whether the plan's ranges say as much as the condition, or it is likely to rule out few devices.
fn is_in_ranges(filter: &Filter, spec: &ReadingsSpec) -> bool {
    match filter {
        Filter::And(filters) | Filter::Or(filters) => {
            filters.iter().all(|it| is_in_ranges(it, spec))
        }
        Filter::Field(path, predicate) => {
            spec.device_fields.first().is_some_and(|first| first == path.as_str())
                && !matches!(predicate, Predicate::Regex(_))
        }
        Filter::Not(_) | Filter::Expr(_) => true,
    }
}

/// Whether a device's readings can differ in a field being null or missing.
pub(super) fn may_lack_a_field(spec: &ReadingsSpec, values: &[Bson]) -> bool {
    spec.is_device_optional && values.contains(&Bson::Null)
}

/// A reading with only its device fields.
pub fn device_document(spec: &ReadingsSpec, values: Vec<Bson>) -> Document {
    let mut document = Document::new();
    for (field, value) in spec.device_fields.iter().zip(values) {
        insert(&mut document, field, value);
    }
    document
}

fn insert(document: &mut Document, dotted: &str, value: Bson) {
    let Some((name, rest)) = dotted.split_once('.') else {
        return drop(document.insert(dotted, value));
    };
    if let Bson::Document(inner) = document.entry(name).or_insert_with(|| Document::new().into()) {
        insert(inner, rest, value);
    }
}
