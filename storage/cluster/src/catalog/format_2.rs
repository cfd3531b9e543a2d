//! Reads the users, sources and jobs of format 2, which the catalog itself knew, into records.
//!
//! A log of format 2 may also hold changes to them that no flush has covered. They are replayed
//! here, and each takes effect exactly when it did at the time.

use bson::{Bson, Document, doc};
use serde::Deserialize;
use sonde_model::Namespace;

use super::records::{self, PROGRESS, Record, References};
use super::{Catalog, collections};

const USER: &str = "user";
const SOURCE: &str = "source";
const JOB: &str = "job";

#[derive(Deserialize)]
pub(super) enum Change {
    User { change: UserChange },
    AddSource { name: String, collection: Namespace, settings: Document },
    RemoveSource { name: String },
    SetSourcePaused { name: String, is_paused: bool },
    RecordProgress { source: i64, progress: Document },
    EndEra { source: i64, era: i64 },
    CreateJob { name: String, from: Namespace, into: Namespace, settings: Document },
    ClaimJob { name: String, runner: Bson },
    RecordJobProgress { epoch: i64, progress: Document },
    DropJob { name: String },
}

#[derive(Deserialize)]
pub(super) enum UserChange {
    Add { user: Document },
    AddFirst { user: Document },
    Remove { name: String },
    Grant { name: String, database: String, right: Option<String> },
    SetVerifier { name: String, verifier: String },
}

pub(super) fn unknown_version() -> u64 {
    u64::MAX
}

/// Has no effect on a catalog of a later format.
pub(crate) fn upgrade(mut catalog: Catalog) -> Catalog {
    catalog.last_removal = catalog.last_removal.min(catalog.version);
    let lists =
        [(USER, &mut catalog.users), (SOURCE, &mut catalog.sources), (JOB, &mut catalog.jobs)];
    for (kind, values) in lists.map(|(kind, values)| (kind, std::mem::take(values))) {
        for value in values {
            put(&mut catalog, kind, value);
        }
    }
    catalog
}

/// The record gets version 0, since members have flushed at different indexes and must all agree.
fn put(catalog: &mut Catalog, kind: &str, value: Document) -> Option<()> {
    let collection = |field| value.get_str(field).ok()?.parse().ok();
    let references = References {
        uses: ["collection", "from", "into"].into_iter().filter_map(collection).collect(),
        output: collection("into"),
        removal: if kind == JOB { "sonde job drop" } else { "sonde source remove" }.into(),
    };
    let name = value.get_str("name").ok()?.to_owned();
    records::put(catalog, Record::new(kind, &name, value, references));
    Some(())
}

fn values<'a>(catalog: &'a Catalog, kind: &'a str) -> impl Iterator<Item = &'a Document> {
    catalog.records.iter().filter(move |record| record.kind == kind).map(|record| &record.value)
}

fn find(catalog: &Catalog, kind: &str, field: &str, wanted: impl Into<Bson>) -> Option<Document> {
    let wanted = wanted.into();
    values(catalog, kind).find(|value| value.get(field) == Some(&wanted)).cloned()
}

fn set(catalog: &mut Catalog, kind: &str, mut value: Document, fields: Document) -> Option<()> {
    value.extend(fields);
    put(catalog, kind, value)
}

fn add(catalog: &mut Catalog, kind: &str, value: Document) -> Option<()> {
    find(catalog, kind, "name", value.get("name")?).is_none().then_some(())?;
    put(catalog, kind, value)
}

fn remove(catalog: &mut Catalog, kind: &str, name: &str) -> Option<()> {
    find(catalog, kind, "name", name).map(|_| records::remove(catalog, kind, name))
}

/// `None` if the change is refused, and then `catalog` must be dropped.
pub(super) fn replay(catalog: &mut Catalog, change: Change) -> Option<()> {
    let is_progress =
        matches!(change, Change::RecordProgress { .. } | Change::RecordJobProgress { .. });
    match change {
        Change::User { change } => replay_user(catalog, change)?,
        Change::AddSource { name, collection, settings } => {
            catalog.collection(&collection)?;
            let source = doc! {
                "id": i64::from(catalog.take_id()), "name": name, "collection": collection.as_str(),
                "era": 0i64, "settings": settings, PROGRESS: {},
            };
            add(catalog, SOURCE, source)?;
        }
        Change::RemoveSource { name } => remove(catalog, SOURCE, &name)?,
        Change::SetSourcePaused { name, is_paused } => {
            let source = find(catalog, SOURCE, "name", name)?;
            set(catalog, SOURCE, source, doc! { "is_paused": is_paused })?;
        }
        Change::RecordProgress { source, progress } => {
            let mut source = find(catalog, SOURCE, "id", source)?;
            let stored = source.get_document_mut(PROGRESS).ok()?;
            let rank = |value: &Bson| value.as_document()?.get_i64("rank").ok();
            for (key, value) in progress {
                if rank(&value) >= stored.get(&key).and_then(rank) {
                    stored.insert(key, value);
                }
            }
            put(catalog, SOURCE, source)?;
        }
        Change::EndEra { source, era } => {
            if let Some(source) = find(catalog, SOURCE, "id", source) {
                let era = source.get_i64("era").ok()?.max(era + 1);
                set(catalog, SOURCE, source, doc! { "era": era })?;
            }
        }
        Change::CreateJob { name, from, into, settings } => {
            catalog.collection(&from)?.spec.as_ref()?;
            catalog.owner_of(&into).is_none().then_some(())?;
            match catalog.collection(&into) {
                Some(existing) => existing.spec.is_none().then_some(())?,
                None => collections::create(catalog, into.clone(), None).ok()?,
            }
            let id = i64::from(catalog.take_id());
            let job = doc! {
                "id": id, "name": name, "from": from.as_str(), "into": into.as_str(), "epoch": id,
                "runner": null, "settings": settings, PROGRESS: {},
            };
            add(catalog, JOB, job)?;
        }
        Change::ClaimJob { name, runner } => {
            let job = find(catalog, JOB, "name", name)?;
            let epoch = i64::from(catalog.take_id());
            set(catalog, JOB, job, doc! { "epoch": epoch, "runner": runner })?;
        }
        Change::RecordJobProgress { epoch, progress } => {
            let job = find(catalog, JOB, "epoch", epoch)?;
            set(catalog, JOB, job, doc! { PROGRESS: progress })?;
        }
        Change::DropJob { name } => remove(catalog, JOB, &name)?,
    }
    catalog.generation += u32::from(!is_progress);
    Some(())
}

fn replay_user(catalog: &mut Catalog, change: UserChange) -> Option<()> {
    let is_admin = |user: &Document| {
        user.get_document("rights").and_then(|it| it.get_str("*")).is_ok_and(|it| it == "Admin")
    };
    let had_admin = values(catalog, USER).any(is_admin);
    match change {
        UserChange::AddFirst { .. } if values(catalog, USER).next().is_some() => {}
        UserChange::Add { user } | UserChange::AddFirst { user } => add(catalog, USER, user)?,
        UserChange::Remove { name } => remove(catalog, USER, &name)?,
        UserChange::Grant { name, database, right } => {
            let mut user = find(catalog, USER, "name", name)?;
            let rights = user.get_document_mut("rights").ok()?;
            match right {
                Some(right) => drop(rights.insert(database, right)),
                None => drop(rights.remove(database)?),
            }
            put(catalog, USER, user)?;
        }
        UserChange::SetVerifier { name, verifier } => {
            let user = find(catalog, USER, "name", name)?;
            set(catalog, USER, user, doc! { "verifier": verifier })?;
        }
    }
    (!had_admin || values(catalog, USER).any(is_admin)).then_some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unflushed_changes_of_format_2_replay_with_their_refusals() {
        let mut catalog = Catalog::first("node".into(), None, 1, 1).unwrap();
        let spec = Some(sonde_model::ReadingsSpec::default());
        collections::create(&mut catalog, "a.b".parse().unwrap(), spec).unwrap();
        let mut is_applied = |entry: Document| {
            let mut next = catalog.clone();
            let outcome = replay(&mut next, bson::deserialize_from_document(entry).unwrap());
            outcome.map(|()| catalog = next).is_some()
        };
        let user = |change: Document| doc! { "User": { "change": change } };
        let admin = doc! { "name": "ada", "verifier": "v", "rights": { "*": "Admin" } };
        let source = doc! { "AddSource": { "name": "s", "collection": "a.b", "settings": {} } };
        let progress = |rank: i64| {
            doc! { "RecordProgress": { "source": 1i64, "progress": { "0": { "rank": rank } } } }
        };
        let job =
            doc! { "CreateJob": { "name": "j", "from": "a.b", "into": "a.c", "settings": {} } };
        assert!(is_applied(user(doc! { "Add": { "user": admin } })));
        assert!(!is_applied(user(doc! { "Remove": { "name": "ada" } })));
        assert!(is_applied(source.clone()) && !is_applied(source));
        assert!(is_applied(progress(7)) && is_applied(progress(3)));
        assert!(is_applied(job.clone()) && !is_applied(job));
        assert!(is_applied(doc! { "ClaimJob": { "name": "j", "runner": 1i64 } }));
        assert!(!is_applied(doc! { "RecordJobProgress": { "epoch": 3i64, "progress": {} } }));
        assert!(is_applied(doc! { "RecordJobProgress": { "epoch": 4i64, "progress": {} } }));

        let source = find(&catalog, SOURCE, "name", "s").unwrap();
        assert_eq!(source.get_document(PROGRESS).unwrap(), &doc! { "0": { "rank": 7i64 } });
        assert_eq!(catalog.owner_of(&"a.c".parse().unwrap()).unwrap().name, "j");
        assert!(catalog.check_unused(&"a.b".parse().unwrap()).is_err());
    }
}
