//! A parsed edit, which computes the next version of each row that it matches.

use std::sync::Arc;
use std::time::Duration;

use bson::{Bson, Document, bson};
use sonde_cluster::clock;
use sonde_model::{ReadingsSpec, value};

use super::update::{Update, reshapes};
use super::{Edit, Version, storable};
use crate::Queries;
use crate::error::{Error, Result, code, malformed};
use crate::expression::{Scope, Variables};
use crate::filter::Filter;
use crate::lifetime::{Lifetime, TimeLimit};
use crate::size::Size;
use crate::stage::{Reshape, Sort};
use crate::value::date;
use crate::write::{ChangeSet, Row, device_key};

pub struct Statement {
    pub edit: Edit,
    pub variables: Variables,
    pub filter: Filter,
    update: Option<Update>,
    projection: Option<Reshape>,
}

impl Statement {
    pub fn parse(edit: Edit, lifetime: Arc<Lifetime>) -> Result<Self> {
        check_size(&edit)?;
        if edit.multi && (edit.returns.is_some() || !edit.sort.is_empty()) {
            return Err(malformed("an edit of many documents cannot sort or return them"));
        } else if !edit.sort.is_empty() {
            Sort::parse(&edit.sort.clone().into())?;
        }
        let variables = Variables::within(lifetime).with_constant("NOW", Some(clock::now().into()));
        let variables = variables.with_let(&edit.variables)?;
        let filter = Filter::parse(&edit.filter, &variables)?;
        let update = edit.update.as_ref().map(|it| Update::parse(it, &edit, &filter, &variables));
        let projection = match edit.fields.is_empty() {
            true => None,
            false => reshapes(&[bson!({ "$project": edit.fields.clone() })], &variables)?.pop(),
        };
        Ok(Self { update: update.transpose()?, edit, variables, filter, projection })
    }

    /// The pipeline that finds its first `count` matches.
    pub fn first_matches(&self, count: usize) -> Vec<Bson> {
        let Edit { filter, sort, .. } = &self.edit;
        let mut pipeline = vec![bson!({ "$match": filter.clone() })];
        pipeline.extend((!sort.is_empty()).then(|| bson!({ "$sort": sort.clone() })));
        pipeline.push(bson!({ "$limit": count as i64 }));
        pipeline
    }

    pub fn matches(&self, document: &Document) -> Result<bool> {
        self.filter.matches_in(&Scope::cancellable(document, &|| self.variables.check())?)
    }

    /// What a row becomes, or `None` if it is deleted.
    pub fn updated(&self, old: &Row, spec: Option<&ReadingsSpec>) -> Result<Option<Document>> {
        self.variables.check()?;
        let Some(update) = &self.update else { return Ok(None) };
        let mut new = update.apply(&old.document, false, &|| self.variables.check())?;
        // A reading is given no `_id`, but one that came first stays first.
        let has_id_first = |it: &Document| it.keys().next().is_some_and(|name| name == "_id");
        if spec.is_none() || has_id_first(&old.document) && !has_id_first(&new) {
            new = storable(new)?;
        }
        spec.map_or(Ok(()), |spec| check_key_is_kept(old, &new, spec))?;
        Ok(Some(new))
    }

    /// What to insert when nothing matches, if anything.
    pub fn upserted(&self) -> Result<Option<Document>> {
        let Some(update) = self.update.as_ref().filter(|_| self.edit.upsert) else {
            return Ok(None);
        };
        let seed = update.seed(&self.filter)?;
        storable(update.apply(&seed, true, &|| self.variables.check())?).map(Some)
    }

    /// What [`Edit::returns`] asks for, given a row's two versions.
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
    let mut size = Size::default();
    let parts = [&edit.filter, &*edit.variables, &edit.fields];
    parts.into_iter().chain(&edit.array_filters).try_for_each(|part| size.add_part(part))?;
    edit.update.as_ref().and_then(Bson::as_array).map_or(Ok(()), |it| size.add_stages(it))
}

fn check_key_is_kept(old: &Row, new: &Document, spec: &ReadingsSpec) -> Result<()> {
    let (device, time) = &old.key;
    let field = if value::at(new, &spec.time_field) != Some(&Bson::DateTime(date(*time))) {
        spec.time_field.clone()
    } else if device_key(new, spec) != *device {
        spec.device_fields.join(" or ")
    } else {
        return Ok(());
    };
    bail!(
        code::IMMUTABLE_FIELD,
        "the update would change or remove {field}, which identifies a reading; to move readings, \
         save them with `sonde export --filter`, correct the file, `sonde delete` them and `sonde \
         import` the file"
    )
}

impl Queries {
    /// Evaluates an edit and its upsert on `documents`, and stores nothing. It is for the fuzzer.
    pub async fn evaluate_edit(
        &self,
        edit: Edit,
        documents: Vec<Document>,
        timeout: Duration,
    ) -> Result<(), Error> {
        let lifetime = Lifetime::new(TimeLimit::from_now(timeout, timeout), Arc::default());
        let evaluate = move || {
            let statement = Statement::parse(edit, Arc::new(lifetime))?;
            let mut changes = ChangeSet::dry_run(None);
            for document in documents {
                if statement.matches(&document)? {
                    let old = Row::stored(document, None)?;
                    let new = statement.updated(&old, None)?;
                    statement.returned(Some(&old.document), new.as_ref())?;
                    changes.push(&old, new)?;
                }
            }
            statement.upserted().map(drop)
        };
        self.threads.run(evaluate).await?
    }
}
