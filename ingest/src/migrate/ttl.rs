//! How a source expires its documents, and whether a retention can do the same.

use bson::{Bson, Document, doc};
use sonde_model::ReadingsSpec;

use super::convert::Converter;
use super::error::{Error, Result};
use super::source::{Source, number};

/// A TTL index, or a collection's own `expireAfterSeconds`.
struct Ttl {
    field: String,
    seconds: u64,
    is_partial: bool,
}

impl Ttl {
    /// From a time-series or clustered collection's options, or from an index, on that field.
    fn parse(options: &Document, field: &str) -> Option<Self> {
        // MongoDB takes NaN for a time that never comes.
        let seconds = options.get("expireAfterSeconds");
        let seconds = number(seconds.filter(|it| !it.as_f64().is_some_and(f64::is_nan)))?;
        let is_partial = options.contains_key("partialFilterExpression");
        Some(Self { field: field.into(), seconds, is_partial })
    }

    /// Why a retention of that length would not expire the same data.
    fn mismatch(&self, spec: Option<&ReadingsSpec>, is_unwound: bool) -> Option<String> {
        Some(match spec {
            None => "a plain collection never expires".into(),
            Some(_) if self.is_partial => "its index is partial".into(),
            Some(_) if is_unwound => "that is the time of a bucket, not of its readings".into(),
            Some(spec) if spec.time_field != self.field => {
                format!("readings expire by their time field, {:?}", spec.time_field)
            }
            Some(_) => return None,
        })
    }
}

impl Source {
    /// The retention, in milliseconds, that expires what the source does, if it expires anything.
    /// It fails if there is none such, since another would keep or delete the wrong data.
    pub async fn retention(&self, converter: &Converter) -> Result<Option<u64>> {
        let of_index =
            |index: &Document| Ttl::parse(index, index.get_document("key").ok()?.keys().next()?);
        let indexes = self.indexes().await?;
        let own = Ttl::parse(&self.options, &self.key);
        let rules = Vec::from_iter(indexes.iter().filter_map(of_index).chain(own));
        for rule in &rules {
            let Ttl { field, seconds, .. } = rule;
            let mut why =
                rule.mismatch(converter.spec.as_ref(), converter.reshape.unwind.is_some());
            // Such a value can be a reading's time, but MongoDB expires only dates.
            let types = ["string", "number", "timestamp", "objectId"].map(Bson::from).to_vec();
            if why.is_none()
                && !self.is_time_series
                && !self.first(doc! { field: { "$type": types } }, 1).await?.is_empty()
            {
                why = Some("some of those are not dates, which MongoDB keeps for ever".into());
            }
            if let Some(why) = why {
                return Err(Error::Permanent(format!(
                    "{} expires documents {seconds} seconds after their {field:?}, which cannot \
                     be carried over: {why}. Add --ignore-ttl to copy without it; readings can \
                     then be given a retention with `sonde collection set`",
                    self.name
                )));
            }
        }
        Ok(rules.iter().map(|rule| rule.seconds.saturating_mul(1000).max(1)).min())
    }
}
