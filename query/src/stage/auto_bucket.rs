//! `$bucketAuto`: sorts rows by a value, and cuts them into buckets of about equal size.

use std::iter::Peekable;
use std::sync::Arc;

use bson::{Bson, Document, doc};
use sonde_model::key;
use sonde_model::order::compare;

use super::granularity::Granularity;
use super::{Group, GroupTable, Row, Rows, Sorter, Stage, StageContext, Transform, bucket};
use crate::error::Result;
use crate::expression::{Expr, Variables};
use crate::value::{FieldSet, Signature};

const BUCKET_AUTO: Signature = Signature::new(40240, 40245)
    .requires(&[("groupBy", 40246), ("buckets", 40246)])
    .accepts(&["output", "granularity"]);

#[derive(Debug)]
struct AutoBucket {
    value: Expr,
    buckets: usize,
    /// Makes one bucket's outputs.
    group: Group,
    granularity: Option<Granularity>,
}

/// Rows in order of value, each with that value.
type Sorted<'a> = Peekable<Box<dyn Iterator<Item = Result<(Bson, Row)>> + 'a>>;

pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Stage> {
    let options = BUCKET_AUTO.check("$bucketAuto", operand)?;
    let count = options.arg("buckets");
    count.number(40241)?;
    let buckets @ 1.. = count.int(40242)? else {
        return Err(count.mismatch(40243, "a positive int"));
    };
    let output = options.arg("output").given().map(|output| output.object(40244));
    let output = output.transpose()?.filter(|output| !output.is_empty());
    Ok(Stage::Transform(Arc::new(AutoBucket {
        value: Expr::parse(bucket::computed(options.arg("groupBy"), 40239)?, variables)?,
        buckets: buckets as usize,
        group: bucket::parse_output(output, variables)?,
        granularity: options.arg("granularity").given().map(Granularity::parse).transpose()?,
    })))
}

impl AutoBucket {
    fn value_of(&self, row: &Row, host: &dyn StageContext) -> Result<Bson> {
        let value = super::evaluate(&self.value, row, host)?;
        if self.granularity.is_some() {
            Granularity::check(&value)?;
        }
        Ok(value)
    }

    /// Makes a bucket of `size` rows and those that belong with the last. Returns its upper bound too.
    fn fill(
        &self,
        sorted: &mut Sorted<'_>,
        size: usize,
        host: &dyn StageContext,
    ) -> Result<(Document, Bson)> {
        let mut taken = 0;
        let mut max = Bson::Null;
        let rows = std::iter::from_fn(|| {
            let belongs = |value: &Bson| match &self.granularity {
                _ if taken < size => true,
                Some(granularity) => compare(value, &granularity.above(&max)).is_lt(),
                None => compare(value, &max).is_eq(),
            };
            let next =
                sorted.next_if(|next| next.as_ref().map_or(true, |next| belongs(&next.0)))?;
            Some(host.check().and(next).map(|(value, row)| {
                if taken < size {
                    (taken, max) = (taken + 1, value);
                }
                row
            }))
        });
        let table = GroupTable::of(&self.group, Box::new(rows), host.budget(), &|| host.check())?;
        let bucket = table.into_rows().next().transpose()?;
        let document = bucket.map(|row| row.document).unwrap_or_default();
        let next = sorted.peek().and_then(|next| next.as_ref().ok()).map(|next| &next.0);
        let max = match (&self.granularity, next) {
            (Some(granularity), Some(next)) if compare(&max, &0.into()).is_eq() => {
                granularity.below(next)
            }
            (Some(granularity), _) => granularity.above(&max),
            (None, next) => next.cloned().unwrap_or(max),
        };
        Ok((document, max))
    }
}

impl Transform for AutoBucket {
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn StageContext) -> Result<Rows<'a>> {
        let mut count = 0;
        let rows = Sorter::new(None, host.budget()).sort(input, |row| {
            count += 1;
            Ok([&key::of(&self.value_of(row, host)?)[..], &row.rank].concat())
        })?;
        let size = ((count + self.buckets / 2) / self.buckets).max(1);
        let valued = rows.map(|row| row.and_then(|row| Ok((self.value_of(&row, host)?, row))));
        let mut sorted: Sorted<'a> = (Box::new(valued) as Box<dyn Iterator<Item = _>>).peekable();
        let mut bound = sorted.peek().and_then(|first| first.as_ref().ok()).map(|(value, _)| {
            self.granularity.as_ref().map_or_else(|| value.clone(), |series| series.below(value))
        });
        Ok(Box::new((1..=self.buckets).map_while(move |nth| {
            sorted.peek()?;
            let size = if nth == self.buckets { usize::MAX } else { size };
            Some(self.fill(&mut sorted, size, host).map(|(mut document, max)| {
                document.insert("_id", doc! { "min": bound.replace(max.clone()), "max": max });
                Row { rank: nth.to_be_bytes().into(), document }
            }))
        })))
    }

    fn add_fields_read(&self, needs: &mut FieldSet) -> bool {
        self.value.add_fields_read(needs);
        self.group.add_fields_read(needs);
        false
    }
}
