//! An edit once it is parsed: from each document that it matches to the swap that changes it.

use bson::{Bson, Document, bson};
use sonde_cluster::Swap;

use super::update::{Update, reshapes};
use super::{Edit, Version, storable};
use crate::error::{Result, malformed};
use crate::expression::Variables;
use crate::filter::Filter;
use crate::size::Size;
use crate::stage::{Reshape, Sort};

pub struct Rewrite {
    pub edit: Edit,
    pub variables: Variables,
    pub filter: Filter,
    update: Option<Update>,
    projection: Option<Reshape>,
}

/// What is to happen to one document.
pub struct Proposal {
    pub id: Bson,
    pub swap: Swap,
    /// What the edit returns if the swap is made.
    pub returned: Option<Document>,
}

impl Rewrite {
    pub fn parse(edit: Edit, variables: Variables) -> Result<Self> {
        check_size(&edit)?;
        if edit.multi && (edit.returns.is_some() || !edit.sort.is_empty()) {
            return Err(malformed("an edit of many documents cannot sort or return them"));
        } else if !edit.sort.is_empty() {
            Sort::parse(&edit.sort.clone().into())?;
        }
        let variables = variables.with_let(&edit.variables)?;
        let filter = Filter::parse(&edit.filter, &variables)?;
        let update = edit.update.as_ref().map(|it| Update::parse(it, &edit, &filter, &variables));
        let projection = match edit.fields.is_empty() {
            true => None,
            false => reshapes(&[bson!({ "$project": edit.fields.clone() })], &variables)?.pop(),
        };
        Ok(Self { update: update.transpose()?, edit, variables, filter, projection })
    }

    /// The pipeline that finds its documents, or those of them that have one of some `_id`s.
    pub fn candidates(&self, among: Option<Vec<Bson>>) -> Vec<Bson> {
        let Edit { filter, sort, multi, .. } = &self.edit;
        let filter = match among {
            Some(ids) => bson!({ "$and": [{ "_id": { "$in": ids } }, filter.clone()] }),
            None => filter.clone().into(),
        };
        let mut pipeline = vec![bson!({ "$match": filter })];
        pipeline.extend((!sort.is_empty()).then(|| bson!({ "$sort": sort.clone() })));
        pipeline.extend((!multi).then(|| bson!({ "$limit": 1 })));
        pipeline
    }

    pub fn change(&self, old: Document) -> Result<Proposal> {
        let Some(update) = &self.update else {
            let (id, swap) = (old.get("_id").cloned().unwrap_or_default(), Swap::delete(&old)?);
            return Ok(Proposal { id, swap, returned: self.returned(Some(&old), None)? });
        };
        let (new, id) = storable(update.apply(&old, false, &|| self.variables.check())?)?;
        let returned = self.returned(Some(&old), Some(&new))?;
        Ok(Proposal { id, swap: Swap::replace(&old, new)?, returned })
    }

    /// What a reading becomes, or `None` if it is deleted. It is given no `_id`.
    pub fn updated(&self, old: &Document) -> Result<Option<Document>> {
        let Some(update) = &self.update else { return Ok(None) };
        let new = update.apply(old, false, &|| self.variables.check())?;
        let has_id_first = |it: &Document| it.keys().next().is_some_and(|name| name == "_id");
        Ok(Some(if has_id_first(old) && !has_id_first(&new) { storable(new)?.0 } else { new }))
    }

    /// What to insert when nothing matches, if anything.
    pub fn upsert(&self) -> Result<Option<Proposal>> {
        let Some(update) = self.update.as_ref().filter(|_| self.edit.upsert) else {
            return Ok(None);
        };
        let seed = update.seed(&self.filter)?;
        let (new, id) = storable(update.apply(&seed, true, &|| self.variables.check())?)?;
        let returned = self.returned(None, Some(&new))?;
        Ok(Some(Proposal { id, swap: Swap::insert(new)?, returned }))
    }

    pub fn returned(
        &self,
        old: Option<&Document>,
        new: Option<&Document>,
    ) -> Result<Option<Document>> {
        let version =
            self.edit.returns.and_then(|it| if it == Version::Before { old } else { new });
        match (version.cloned(), &self.projection) {
            (Some(whole), Some(projection)) => {
                projection.apply(whole, &|| self.variables.check()).map(Some)
            }
            (whole, _) => Ok(whole),
        }
    }
}

/// A replacement and the operands of operators are data, which only a document's size limits.
fn check_size(edit: &Edit) -> Result<()> {
    let (mut size, parts) = (Size::default(), [&edit.filter, &edit.variables, &edit.fields]);
    parts.into_iter().chain(&edit.array_filters).try_for_each(|part| size.add_part(part))?;
    edit.update.as_ref().and_then(Bson::as_array).map_or(Ok(()), |it| size.add_stages(it))
}
