//! A `$lookup` in progress.
//!
//! Each row asks a *question*: the values that it looks for, and those of its variables. Answers
//! are remembered, so a pipeline that reads nothing of the row runs once. With no pipeline, one
//! query answers the questions of many rows.

use std::collections::VecDeque;
use std::iter::Fuse;

use bson::{Bson, Document, doc};
use foldhash::{HashMap, HashMapExt};

use super::Lookup;
use super::equality::{Equality, Probes};
use crate::error::{Error, Result};
use crate::memory::Reservation;
use crate::stage::{Host, Row, Rows, place, take_batch};
use crate::value::document_footprint;

const BATCH_ROWS: usize = 1_000;
const BATCH_BYTES: usize = 1 << 20;
/// Remembered answers are dropped at this size, and a shared query that finds as much is split.
const ANSWER_BYTES: usize = 8 << 20;

pub(super) struct Join<'a> {
    lookup: &'a Lookup,
    host: &'a dyn Host,
    input: Fuse<Rows<'a>>,
    waiting: VecDeque<(Row, Question)>,
    /// How many waiting rows one query may answer for.
    width: usize,
    remembers: bool,
    answers: HashMap<Vec<u8>, Vec<Document>>,
    bytes: usize,
    reservation: Reservation,
}

struct Question {
    /// The same for rows that get the same answer.
    key: Vec<u8>,
    probes: Probes,
    variables: Document,
}

impl<'a> Join<'a> {
    pub fn new(lookup: &'a Lookup, input: Rows<'a>, host: &'a dyn Host) -> Self {
        Self {
            lookup,
            host,
            input: input.fuse(),
            waiting: VecDeque::new(),
            width: if lookup.subquery.has_stages() { 1 } else { BATCH_ROWS },
            remembers: !lookup.subquery.is_random(),
            answers: HashMap::new(),
            bytes: 0,
            reservation: host.budget().reserve("$lookup"),
        }
    }

    fn ask(&mut self, rows: Result<Vec<Row>>) -> Result<()> {
        for row in rows? {
            let equality = self.lookup.equality.as_ref();
            let probes = equality.map(|e| e.probes(&row.document)).unwrap_or_default();
            let variables = self.lookup.bindings.values(&row.document, &|| self.host.check())?;
            // As BSON, since a pipeline can tell 1 from 1.0.
            let mut key = variables.to_vec().map_err(|why| {
                Error::invalid(10334, format!("a variable of $lookup cannot be encoded: {why}"))
            })?;
            key.extend(probes.keys().flatten());
            self.waiting.push_back((row, Question { key, probes, variables }));
        }
        Ok(())
    }

    fn next_waiting(&mut self) -> Result<Option<Row>> {
        while let Some((_, question)) = self.waiting.front() {
            if let Some(answer) = self.answers.get(&question.key) {
                let answer: Bson = answer.iter().cloned().collect();
                if !self.remembers {
                    self.forget();
                }
                return Ok(self.waiting.pop_front().map(|(mut row, _)| {
                    place::put(&mut row.document, self.lookup.output.as_str(), answer);
                    row
                }));
            }
            if self.bytes > ANSWER_BYTES {
                self.forget();
            }
            self.fetch()?;
        }
        Ok(None)
    }

    fn forget(&mut self) {
        self.answers.clear();
        self.bytes = 0;
    }

    /// Answers the first waiting rows, or else narrows the next attempt.
    fn fetch(&mut self) -> Result<()> {
        let Lookup { equality, bindings, subquery, .. } = self.lookup;
        let asked = self.waiting.iter().take(self.width).map(|(_, question)| question);
        let mut questions: Vec<_> = asked.filter(|q| !self.answers.contains_key(&q.key)).collect();
        questions.sort_unstable_by_key(|question| &question.key);
        questions.dedup_by_key(|question| &question.key);
        let probes = questions.iter().flat_map(|question| question.probes.values());
        let filter = equality.as_ref().map(|equality| equality.filter(probes));
        let variables = bindings.variables(questions.first().map_or(&doc! {}, |q| &q.variables));

        let askers = Askers::of(&questions, equality.as_ref());
        let mut answers = vec![Vec::new(); questions.len()];
        let mut bytes =
            questions.iter().map(|q| size_of::<Question>() + q.key.len()).sum::<usize>();
        for document in subquery.run(filter, &variables, self.host)? {
            let document = document?;
            let matched = askers.matched_by(&document);
            bytes += matched.len() * (size_of::<Document>() + document_footprint(&document));
            if bytes > ANSWER_BYTES && questions.len() > 1 {
                self.width = self.width.min(self.waiting.len()).div_ceil(4);
                return Ok(());
            }
            self.host.check()?;
            self.reservation.grow_to(self.bytes + bytes)?;
            matched.into_iter().for_each(|at| answers[at].push(document.clone()));
        }
        self.bytes += bytes;
        self.answers.extend(questions.iter().map(|question| question.key.clone()).zip(answers));
        if !subquery.has_stages() && bytes < ANSWER_BYTES / 4 {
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
            if let Err(error) = self.ask(rows) {
                return Some(Err(error));
            }
        }
        self.next_waiting().transpose()
    }
}

/// Which of a query's questions look for each value.
enum Askers<'a> {
    One,
    Several(&'a Equality, HashMap<&'a [u8], Vec<usize>>),
}

impl<'a> Askers<'a> {
    fn of(questions: &[&'a Question], equality: Option<&'a Equality>) -> Self {
        let Some(equality) = equality.filter(|_| questions.len() > 1) else { return Self::One };
        let mut by_key = HashMap::<&[u8], Vec<usize>>::new();
        for (at, question) in questions.iter().enumerate() {
            question.probes.keys().for_each(|key| by_key.entry(key).or_default().push(at));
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
