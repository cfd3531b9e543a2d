//! The conditional writes that one round of a `$merge` comes to: swaps of documents, or corrections
//! of readings.

use bson::{Bson, Document};
use foldhash::{HashMap, HashSet};
use sonde_cluster::data;
use sonde_cluster::{Corrections, CorrectionsBuilder, Identity, InsertGuard, Swap};
use sonde_model::{ORIGIN_FIELD, ReadingsSpec};

use super::target::{Match, Matches, Target, not_a_reading, reading_time};
use crate::edit::{device, with_id_first};
use crate::error::Result;

pub(super) enum Writes {
    Documents {
        swaps: Vec<Swap>,
        /// Each swap's match, and its `_id` if it inserts what a search did not find.
        keys: Vec<(Vec<u8>, Option<Bson>)>,
    },
    Readings {
        pages: Vec<Corrections>,
        /// Each reading's match.
        keys: HashMap<Identity, Vec<u8>>,
    },
}

/// The writes that did not find what they expected.
#[derive(Default)]
pub(super) struct Lost {
    /// Of their matches.
    pub keys: HashSet<Vec<u8>>,
    /// Of the inserts among them. Each may belong to a document that is no match.
    pub inserted_ids: Vec<Bson>,
}

impl Writes {
    pub fn new(matches: Matches, target: &Target) -> Result<Self> {
        match &target.spec {
            Some(spec) => Self::readings(matches, spec),
            None => Self::documents(matches, target.is_searched()),
        }
    }

    fn documents(matches: Matches, is_searched: bool) -> Result<Self> {
        let (mut swaps, mut keys) = (Vec::new(), Vec::new());
        for (key, Match { old, new, .. }) in matches {
            let Some(new) = new else { continue };
            let inserted_id = new.get("_id").filter(|_| is_searched && old.is_empty()).cloned();
            let swap = Swap::replace(&old, with_id_first(new)?)?;
            if !swap.is_idle() {
                swaps.push(swap);
                keys.push((key, inserted_id));
            }
        }
        Ok(Self::Documents { swaps, keys })
    }

    fn readings(matches: Matches, spec: &ReadingsSpec) -> Result<Self> {
        let mut changed = Vec::new();
        for (key, Match { old, origin, new }) in matches {
            let Some(new) = new else { continue };
            let identity = (device(&new, spec), reading_time(&new, spec)?);
            if spec.retention.expiry.refuses(identity.1) {
                return Err(not_a_reading(spec.retention.expiry.refusal()));
            }
            let with_origin = |mut reading: Document| {
                reading.extend(origin.clone().map(|origin| (ORIGIN_FIELD.to_owned(), origin)));
                reading
            };
            changed.push((identity, key, with_origin(old), with_origin(new)));
        }
        // Each page rewrites the device-hours that it touches, so pages should not share many.
        changed.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        let (mut pages, mut keys) = (Vec::new(), HashMap::default());
        let mut page = CorrectionsBuilder::default();
        for (identity, key, old, new) in changed {
            if page.is_full() {
                pages.extend(std::mem::take(&mut page).finish(spec));
            }
            if page.replace(&identity, &old, &new, spec).map_err(not_a_reading)? {
                keys.insert(identity, key);
            }
        }
        pages.extend(page.finish(spec));
        Ok(Self::Readings { pages, keys })
    }

    /// Adds to `stored` the writes that it makes.
    pub async fn commit(
        self,
        target: &Target,
        guard: Option<InsertGuard>,
        stored: &mut u64,
    ) -> Result<Lost> {
        let (router, mut lost) = (&target.context.router, Lost::default());
        match self {
            Self::Documents { swaps, mut keys } if !swaps.is_empty() => {
                let unmet =
                    data::swap_guarded(router, &*target.collection().await?, &swaps, guard).await?;
                *stored += (swaps.len() - unmet.len()) as u64;
                for (key, inserted_id) in unmet.into_iter().map(|at| std::mem::take(&mut keys[at]))
                {
                    lost.keys.insert(key);
                    lost.inserted_ids.extend(inserted_id);
                }
            }
            Self::Readings { pages, mut keys } if !pages.is_empty() => {
                let collection = target.collection().await?;
                let devices = Vec::from_iter(HashSet::from_iter(keys.keys().map(|it| &it.0[..])));
                data::cut(router, &collection, devices).await?;
                for page in pages {
                    let unmet = data::correct_readings(router, &collection, page, stored).await?;
                    lost.keys.extend(unmet.iter().filter_map(|identity| keys.remove(identity)));
                }
            }
            _ => {}
        }
        Ok(lost)
    }
}
