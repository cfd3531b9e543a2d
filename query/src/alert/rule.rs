//! What an alert looks for.

use std::time::Duration;

use bson::{Bson, Document, bson, doc};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Error as Cluster};
use sonde_model::{Namespace, OnConflict, ReadingsSpec, value};

use crate::Queries;
use crate::error::{Result, bad};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::job::Inputs;
use crate::size::Size;
use crate::value::FieldSet;

/// Evaluators look five times a second, and devices' clocks differ by as much.
const MIN_SILENCE: Duration = Duration::from_secs(1);
const MAX_DURATION: Duration = Duration::from_secs(3660 * 86_400);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    /// As BSON, since serde would read an operator like `$regex` as Extended JSON. `None` for a silence.
    filter: Option<Bytes>,
    /// How long an episode must last.
    pub duration: Duration,
}

impl Rule {
    pub fn threshold(when: Document, duration: Duration) -> Result<Self> {
        Size::default().add_part(&when)?;
        let bytes = value::to_bytes(&when.into()).map_err(|why| bad(why.to_string()))?;
        Ok(Self { filter: Some(bytes.into()), duration })
    }

    pub fn silence(duration: Duration) -> Self {
        Self { filter: None, duration }
    }

    /// `None` for a silence.
    pub fn when(&self) -> Option<Document> {
        value::from_bytes(self.filter.as_ref()?)?.as_document().cloned()
    }
}

/// A rule, ready for one collection's readings.
pub(super) struct Condition {
    pub millis: i64,
    /// `None` for a silence.
    pub threshold: Option<Threshold>,
}

pub(super) struct Threshold {
    pub source: Document,
    pub filter: Filter,
    /// Picks the readings that have any of the filter's fields. The others are passed over.
    pub has_any: (Document, Filter),
    /// Picks those that have them all, if a reading that lacks some can gain them in a merge.
    pub has_all: Option<Filter>,
}

pub(super) fn spec_of(catalog: &Catalog, from: &Namespace) -> Result<ReadingsSpec, Cluster> {
    let plain = || {
        Cluster::Invalid(format!(
            "{from} is a plain collection; an alert reads a readings collection"
        ))
    };
    catalog.existing(from)?.spec.clone().ok_or_else(plain)
}

impl Condition {
    /// Refuses a rule that cannot work, with the cause.
    pub async fn compile(queries: &Queries, from: &Namespace, rule: &Rule) -> Result<Self> {
        let spec = spec_of(&*queries.router.latest_catalog().await?, from)?;
        let threshold = match rule.when() {
            _ if rule.duration > MAX_DURATION => {
                return Err(bad("--for and --silent are at most 3660d"));
            }
            None if rule.duration < MIN_SILENCE => return Err(bad("--silent must be at least 1s")),
            None => None,
            Some(when) => {
                let from = from.clone();
                Some(queries.threads.run(move || Threshold::new(when, &from, &spec)).await??)
            }
        };
        Ok(Self { millis: rule.duration.as_millis() as i64, threshold })
    }

    pub fn is_silence(&self) -> bool {
        self.threshold.is_none()
    }

    /// A filter for the readings that count.
    pub fn counted(&self) -> Document {
        self.threshold.as_ref().map(|it| it.has_any.0.clone()).unwrap_or_default()
    }

    /// The output of `$resample` that gives a device's [`super::run::Timeline`].
    pub fn output(&self) -> Bson {
        self.threshold
            .as_ref()
            .map_or(bson!({ "$gaps": self.millis }), |it| bson!({ "$changes": &it.source }))
    }
}

impl Threshold {
    fn new(source: Document, from: &Namespace, spec: &ReadingsSpec) -> Result<Self> {
        if let Some(what) = Inputs::of(&[bson!({ "$match": &source })], from).volatile {
            return Err(bad(format!(
                "{what} gives another result each time, so an episode could not be found again; compare the readings' own fields, or use --silent"
            )));
        }
        let parse = |source: &Document| Filter::parse(source, &Variables::default());
        let (filter, mut fields) = (parse(&source)?, FieldSet::default());
        filter.add_fields_read(&mut fields);
        let is_identity = |path: &str| {
            spec.identity().any(|own| {
                path.strip_prefix(own.as_str())
                    .is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
            })
        };
        let mut paths = Vec::from_iter(
            fields.paths().iter().map(|it| it.as_str()).filter(|it| !is_identity(it)),
        );
        if fields.paths().is_empty() {
            return Err(bad(
                r#"--when reads no field, so it would match all readings or none; write it like {"temperature": {"$gt": -15}}"#,
            ));
        }
        paths.sort_unstable();
        // A NUL stands for a dot in a name, which only an expression can read.
        let exists = |path: &&str| match path.contains('\0') {
            true => {
                doc! { "$expr": { "$ne": [{ "$type": { "$getField": path.replace('\0', ".") } }, "missing"] } }
            }
            false => doc! { *path: { "$exists": true } },
        };
        let each = Vec::from_iter(paths.iter().map(exists));
        let can_gain = spec.on_conflict == OnConflict::Merge && each.len() > 1;
        let has_all = can_gain.then(|| parse(&doc! { "$and": &each })).transpose()?;
        let any = if each.len() > 1 {
            doc! { "$or": each }
        } else {
            each.first().cloned().unwrap_or_default()
        };
        let has_any = parse(&any)?;
        Ok(Self { source, filter, has_any: (any, has_any), has_all })
    }
}
