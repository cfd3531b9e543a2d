//! A `$lookup` in progress.
//!
//! Each row makes a *request*: the values that it looks for, and those of its variables. Results
//! are cached by request, so a pipeline that reads nothing of the row runs once. With no pipeline,
//! one subquery serves the requests of many rows.

use std::collections::VecDeque;
use std::iter::Fuse;

use bson::{Bson, Document, doc};
use foldhash::{HashMap, HashMapExt};

use super::Lookup;
use super::equality::{Equality, Probes};
use crate::error::Result;
use crate::memory::Reservation;
use crate::stage::{Row, Rows, StageContext, place, take_batch};
use crate::value::document_footprint;

const BATCH_ROWS: usize = 1_000;
const BATCH_BYTES: usize = 1 << 20;
/// Cached results are dropped at this size, and a shared query that finds as much is split.
const CACHE_BYTES: usize = 8 << 20;

pub(super) struct Join<'a> {
    lookup: &'a Lookup,
    host: &'a dyn StageContext,
    input: Fuse<Rows<'a>>,
    waiting: VecDeque<(Row, Request)>,
    /// How many waiting rows one query may serve.
    width: usize,
    caches: bool,
    results: HashMap<Vec<u8>, Vec<Document>>,
    bytes: usize,
    reservation: Reservation,
}

struct Request {
    /// The same for rows that get the same result.
    key: Vec<u8>,
    probes: Probes,
    variables: Document,
}

impl<'a> Join<'a> {
    pub fn new(lookup: &'a Lookup, input: Rows<'a>, host: &'a dyn StageContext) -> Self {
        Self {
            lookup,
            host,
            input: input.fuse(),
            waiting: VecDeque::new(),
            width: if lookup.subquery.has_stages() { 1 } else { BATCH_ROWS },
            caches: !lookup.subquery.is_random(),
            results: HashMap::new(),
            bytes: 0,
            reservation: host.budget().reserve("$lookup"),
        }
    }

    fn enqueue(&mut self, rows: Result<Vec<Row>>) -> Result<()> {
        for row in rows? {
            let equality = self.lookup.equality.as_ref();
            let probes = equality.map(|e| e.probes(&row.document)).unwrap_or_default();
            let variables = self.lookup.bindings.values(&row.document, &|| self.host.check())?;
            // As BSON, since a pipeline can tell 1 from 1.0.
            let refuse = |why| invalid!(10334, "a variable of $lookup cannot be encoded: {why}");
            let mut key = variables.to_vec().map_err(refuse)?;
            key.extend(probes.keys().flatten());
            self.waiting.push_back((row, Request { key, probes, variables }));
        }
        Ok(())
    }

    fn next_waiting(&mut self) -> Result<Option<Row>> {
        while let Some((_, request)) = self.waiting.front() {
            if let Some(result) = self.results.get(&request.key) {
                let result: Bson = result.iter().cloned().collect();
                if !self.caches {
                    self.clear_cache();
                }
                return Ok(self.waiting.pop_front().map(|(mut row, _)| {
                    place::put(&mut row.document, self.lookup.output.as_str(), result);
                    row
                }));
            }
            if self.bytes > CACHE_BYTES {
                self.clear_cache();
            }
            self.fetch()?;
        }
        Ok(None)
    }

    fn clear_cache(&mut self) {
        self.results.clear();
        self.bytes = 0;
    }

    /// Fetches the results for the first waiting rows. If they are too large, it narrows `width`.
    fn fetch(&mut self) -> Result<()> {
        let Lookup { equality, bindings, subquery, .. } = self.lookup;
        let queued = self.waiting.iter().take(self.width).map(|(_, request)| request);
        let mut requests: Vec<_> = queued.filter(|q| !self.results.contains_key(&q.key)).collect();
        requests.sort_unstable_by_key(|request| &request.key);
        requests.dedup_by_key(|request| &request.key);
        let probes = requests.iter().flat_map(|request| request.probes.values());
        let filter = equality.as_ref().map(|equality| equality.filter(probes));
        let variables = bindings.variables(requests.first().map_or(&doc! {}, |q| &q.variables));

        let index = RequestIndex::of(&requests, equality.as_ref());
        let mut results = vec![Vec::new(); requests.len()];
        let mut bytes = requests.iter().map(|q| size_of::<Request>() + q.key.len()).sum::<usize>();
        for document in subquery.run(filter, &variables, self.host)? {
            let document = document?;
            let matched = index.matched_by(&document);
            bytes += matched.len() * (size_of::<Document>() + document_footprint(&document));
            if bytes > CACHE_BYTES && requests.len() > 1 {
                self.width = self.width.min(self.waiting.len()).div_ceil(4);
                return Ok(());
            }
            self.host.check()?;
            self.reservation.grow_to(self.bytes + bytes)?;
            matched.into_iter().for_each(|at| results[at].push(document.clone()));
        }
        self.bytes += bytes;
        self.results.extend(requests.iter().map(|request| request.key.clone()).zip(results));
        if !subquery.has_stages() && bytes < CACHE_BYTES / 4 {
            self.width = (self.width * 2).min(BATCH_ROWS);
        }
        Ok(())
    }
}

impl Iterator for Join<'_> {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        if self.waiting.is_empty() {
            let rows = take_batch(&mut self.input, self.width, BATCH_BYTES);
            if let Err(error) = self.enqueue(rows) {
                return Some(Err(error));
            }
        }
        self.next_waiting().transpose()
    }
}

/// Which of a query's requests look for each value.
enum RequestIndex<'a> {
    One,
    Several(&'a Equality, HashMap<&'a [u8], Vec<usize>>),
}

impl<'a> RequestIndex<'a> {
    fn of(requests: &[&'a Request], equality: Option<&'a Equality>) -> Self {
        let Some(equality) = equality.filter(|_| requests.len() > 1) else { return Self::One };
        let mut by_key = HashMap::<&[u8], Vec<usize>>::new();
        for (at, request) in requests.iter().enumerate() {
            request.probes.keys().for_each(|key| by_key.entry(key).or_default().push(at));
        }
        Self::Several(equality, by_key)
    }

    fn matched_by(&self, document: &Document) -> Vec<usize> {
        let Self::Several(equality, by_key) = self else { return vec![0] };
        let keys = equality.keys(document);
        let mut matched: Vec<usize> =
            keys.iter().filter_map(|key| by_key.get(&key[..])).flatten().copied().collect();
        matched.sort_unstable();
        matched.dedup();
        matched
    }
}
