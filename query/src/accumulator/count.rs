//! `$count`, which `{$sum: 1}` also means.

use bson::Bson;

use super::States;
use crate::value::Number;

pub(super) fn counts() -> Box<dyn States> {
    Box::new(Counts(Vec::new()))
}

struct Counts(Vec<i64>);

impl States for Counts {
    fn grow_to(&mut self, groups: usize) {
        self.0.resize(groups, 0);
    }

    fn add(&mut self, group: usize, _: Option<&Bson>, _: &[u8]) {
        self.0[group] += 1;
    }

    fn add_repeated(&mut self, group: usize, _: Option<&Bson>, times: u32) {
        self.0[group] += i64::from(times);
    }

    fn partial(&self, group: usize) -> Bson {
        Bson::Int64(self.0[group])
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        self.0[group] += partial.as_i64()?;
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        Number::integer(self.0[group].into(), false).into()
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.0[..])
    }
}
