//! `$bucketAuto`: sorts rows by a value, and cuts them into buckets of about equal size.

use std::iter::Peekable;

use bson::{Bson, Document, doc};
use sonde_model::key;
use sonde_model::order::compare;

use super::granularity::Granularity;
use super::{Group, GroupTable, Host, Row, Rows, Sorter, Transform, bucket, options};
use crate::error::{Error, Result};
use crate::expression::{Expr, Scope, Variables};
use crate::value::{FieldSet, Number, whole};

#[derive(Debug)]
pub(super) struct AutoBucket {
    value: Expr,
    buckets: usize,
    /// Makes one bucket's outputs.
    group: Group,
    granularity: Option<Granularity>,
}

/// Rows in order of value, each with that value.
type Sorted<'a> = Peekable<Box<dyn Iterator<Item = Result<(Bson, Row)>> + 'a>>;

impl AutoBucket {
    pub fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let names = ["groupBy", "buckets", "output", "granularity"];
        let [value, count, output, granularity] =
            options::named("$bucketAuto", names, [40240, 40245], operand)?;
        let (Some(value), Some(count)) = (value, count) else {
            return Err(Error::invalid(40246, "$bucketAuto needs groupBy and buckets"));
        };
        let refuse = |code| options::needs("$bucketAuto's buckets", code, "a positive int", count);
        let buckets = match whole(count).and_then(|count| i32::try_from(count).ok()) {
            Some(buckets @ 1..) => buckets as usize,
            Some(_) => return Err(refuse(40243)),
            None => return Err(refuse(Number::of(count).map_or(40241, |_| 40242))),
        };
        let output = output.map(|output| options::object("$bucketAuto's output", 40244, output));
        let output = output.transpose()?.filter(|output| !output.is_empty());
        Ok(Self {
            value: bucket::parse_group_by("$bucketAuto", 40239, value, variables)?,
            buckets,
            group: bucket::parse_output(output, variables)?,
            granularity: granularity.map(Granularity::parse).transpose()?,
        })
    }

    fn value_of(&self, row: &Row, host: &dyn Host) -> Result<Bson> {
        let value = self
            .value
            .evaluate(&Scope::cancellable(&row.document, &|| host.check())?)?
            .unwrap_or(Bson::Null);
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
        host: &dyn Host,
    ) -> Result<(Document, Bson)> {
        let (mut taken, mut max) = (0, Bson::Null);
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
        let bucket = GroupTable::of(&self.group, Box::new(rows), host.budget(), &|| host.check())?
            .into_rows()
            .next();
        let document = bucket.transpose()?.map(|row| row.document).unwrap_or_default();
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
    fn apply<'a>(&'a self, input: Rows<'a>, host: &'a dyn Host) -> Result<Rows<'a>> {
        let (mut sorter, mut count) = (Sorter::new(None, host.budget()), 0);
        for row in input {
            let mut row = row?;
            row.rank.splice(..0, key::of(&self.value_of(&row, host)?));
            sorter.push(row)?;
            count += 1;
        }
        let size = ((count + self.buckets / 2) / self.buckets).max(1);
        let valued =
            sorter.into_rows().map(|row| row.and_then(|r| Ok((self.value_of(&r, host)?, r))));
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
