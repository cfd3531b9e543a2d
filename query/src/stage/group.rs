//! What a `$group` or a `$count` asks for.

use bson::{Bson, Document};

use super::Sort;
use crate::accumulator::Accumulator;
use crate::error::{Error, Result};
use crate::expression::{Expr, Variables};
use crate::value::{Argument, FieldSet, Value};

#[derive(Clone, Debug)]
pub struct Group {
    /// The expressions whose values make the key: `_id`, or each of its fields.
    pub key: Vec<Expr>,
    /// The names of those fields.
    pub names: Option<Vec<String>>,
    pub accumulators: Vec<Accumulator>,
    /// A `$sort` just before, which the group applies by ranking rows and never by moving them.
    pub order: Option<Sort>,
    /// `$count` has no `_id`.
    pub(super) shows_key: bool,
}

impl Group {
    pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let fields = Argument::new("$group", operand).object(15947)?;
        let outputs = fields.iter().filter(|(name, _)| *name != "_id");
        let accumulators = outputs
            .map(|(name, source)| Accumulator::parse(name, source, variables))
            .collect::<Result<Vec<_>>>()?;
        let id = fields.get("_id").ok_or_else(|| {
            invalid!(15955, "$group needs an _id; use \"_id\": null for a single group")
        })?;
        let is_flag = |value: &Bson| {
            matches!(value, Bson::Boolean(_) | Bson::Int32(_) | Bson::Int64(_) | Bson::Double(_))
        };
        let is_inclusion =
            |(name, value): (&String, &Bson)| !name.starts_with('$') && is_flag(value);
        if id.as_document().is_some_and(|id| id.iter().any(is_inclusion)) {
            let message = "the _id of $group cannot include fields with 1; name them as \
                           \"$field\", or wrap a constant in $literal";
            return Err(Error::invalid(17390, message));
        }
        let id = Expr::parse(id, variables)?;
        let accumulators = accumulators.into_iter().map(|one| one.with_id(&id)).collect();
        let (names, key) = match id {
            Expr::Object(fields) => {
                let (names, key) = fields.into_iter().unzip();
                (Some(names), key)
            }
            other => (None, vec![other]),
        };
        Ok(Self { key, names, accumulators, order: None, shows_key: true })
    }

    pub(super) fn parse_count(operand: &Bson) -> Result<Self> {
        let (code, why) = match operand.as_str() {
            None => (40156, "is not a string"),
            Some("") => (40157, "is empty"),
            Some(name) if name.starts_with('$') => (40158, "starts with $"),
            Some(name) if name.contains('\0') => (40159, "has a NUL"),
            Some(name) if name.contains('.') => (40160, "has a dot"),
            Some("_id") => (9039800, "is reserved"),
            Some(name) => {
                let key = vec![Expr::Constant(None)];
                let accumulators = vec![Accumulator::count(name)];
                return Ok(Self { key, names: None, accumulators, order: None, shows_key: false });
            }
        };
        bail!(code, "$count needs a field name, but {operand} {why}")
    }

    /// The `_id` for the values of [`Self::key`]. Missing becomes null, unless it is one of several.
    pub fn id(&self, mut values: impl Iterator<Item = Value>) -> Bson {
        match self.names.as_deref() {
            None => values.next().flatten().unwrap_or(Bson::Null),
            Some(names) => {
                let absent = (names.len() == 1).then_some(Bson::Null);
                let fields = names.iter().zip(values).filter_map(|(name, value)| {
                    Some((name.clone(), value.or_else(|| absent.clone())?))
                });
                fields.collect::<Document>().into()
            }
        }
    }

    /// Whether `_id` is exactly this field.
    pub fn is_by(&self, field: &str) -> bool {
        self.names.is_none() && self.key[0].is_field(field)
    }

    /// The field of `_id` that is exactly this field.
    pub fn name_of(&self, field: &str) -> Option<&str> {
        let at = self.key.iter().position(|expr| expr.is_field(field))?;
        Some(&self.names.as_ref()?[at])
    }

    pub fn needs_rank(&self) -> bool {
        self.accumulators.iter().any(Accumulator::needs_rank)
    }

    pub fn add_fields_read(&self, needs: &mut FieldSet) {
        let arguments = self.accumulators.iter().map(|accumulator| &accumulator.argument);
        self.key.iter().chain(arguments).for_each(|expr| expr.add_fields_read(needs));
        self.order.iter().for_each(|sort| sort.add_fields_read(needs));
    }
}
