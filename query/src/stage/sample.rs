//! `$sample`: the first rows in a random order. So the shards' samples merge as sorted rows do.

use bson::Bson;

use super::{Host, Row, Rows, Sorter, options};
use crate::error::{Error, Result};
use crate::value::Number;

pub(super) fn parse(operand: &Bson) -> Result<usize> {
    let [size] = options::named("$sample", ["size"], [28745, 28748], operand)?;
    let size = size.ok_or_else(|| Error::invalid(28749, "$sample needs a size"))?;
    let refuse = |code| options::needs("$sample's size", code, "a positive number", size);
    let count = Number::of(size).ok_or_else(|| refuse(28746))?.truncated();
    let count = count.and_then(|count| usize::try_from(count).ok());
    count.filter(|&count| count > 0).ok_or_else(|| refuse(28747))
}

pub(super) fn apply<'a>(size: usize, input: Rows<'a>, host: &dyn Host) -> Result<Rows<'a>> {
    let mut sorter = Sorter::new(Some(size), host.budget());
    for row in input {
        let (Row { rank, document }, lot) = (row?, rand::random::<[u8; 8]>());
        if sorter.admits(&lot) {
            sorter.push(Row { rank: [&lot[..], &rank].concat(), document })?;
        }
    }
    Ok(sorter.into_rows())
}
