//! `$mergeObjects`: each field stands where it first appeared, and has its last value.

use bson::{Bson, Document};
use foldhash::HashMap;

use super::{States, binary};
use crate::error::{Error, Result};
use crate::value::{Argument, footprint, present};

#[derive(Default)]
pub(super) struct Objects {
    objects: Vec<HashMap<String, Field>>,
    field_bytes: usize,
    error: Option<Error>,
}

struct Field {
    /// The least rank that has it, and its position in that row's object.
    first: (Vec<u8>, i64),
    last: Vec<u8>,
    value: Bson,
}

impl Field {
    fn footprint(&self) -> usize {
        size_of::<(String, Self)>() + self.first.0.len() + self.last.len() + footprint(&self.value)
    }
}

impl Objects {
    fn set(&mut self, group: usize, name: &str, first: (&[u8], i64), last: &[u8], value: &Bson) {
        let Some(field) = self.objects[group].get_mut(name) else {
            let (first, last) = ((first.0.into(), first.1), last.into());
            let field = Field { first, last, value: value.clone() };
            self.field_bytes += name.len() + field.footprint();
            self.objects[group].insert(name.into(), field);
            return;
        };
        self.field_bytes -= field.footprint();
        if first < (&field.first.0[..], field.first.1) {
            field.first = (first.0.into(), first.1);
        }
        if *last >= field.last[..] {
            last.clone_into(&mut field.last);
            field.value = value.clone();
        }
        self.field_bytes += field.footprint();
    }
}

impl States for Objects {
    fn grow_to(&mut self, groups: usize) {
        self.objects.resize_with(groups, HashMap::default);
    }

    fn add(&mut self, group: usize, value: Option<&Bson>, rank: &[u8]) {
        match present(value) {
            None => {}
            Some(Bson::Document(fields)) => {
                for (position, (name, value)) in (0..).zip(fields) {
                    self.set(group, name, (rank, position), rank, value);
                }
            }
            other => self.error = Argument::new("$mergeObjects", other).object(5911200).err(),
        }
    }

    fn partial(&self, group: usize) -> Bson {
        let field = |(name, Field { first, last, value }): (&String, &Field)| {
            let state = vec![binary(&first.0), first.1.into(), binary(last), value.clone()];
            (name.clone(), Bson::Array(state))
        };
        self.objects[group].iter().map(field).collect::<Document>().into()
    }

    fn merge(&mut self, group: usize, partial: &Bson) -> Option<()> {
        for (name, state) in partial.as_document()? {
            let [Bson::Binary(first), position, Bson::Binary(last), value] = &state.as_array()?[..]
            else {
                return None;
            };
            self.set(group, name, (&first.bytes, position.as_i64()?), &last.bytes, value);
        }
        Some(())
    }

    fn finish(&self, group: usize) -> Bson {
        let mut fields: Vec<_> = self.objects[group].iter().collect();
        fields.sort_unstable_by_key(|(_, field)| &field.first);
        let fields = fields.into_iter().map(|(name, field)| (name.clone(), field.value.clone()));
        fields.collect::<Document>().into()
    }

    fn heap_bytes(&self) -> usize {
        size_of_val(&self.objects[..]) + self.field_bytes
    }

    fn check(&self) -> Result<()> {
        self.error.clone().map_or(Ok(()), Err)
    }
}
