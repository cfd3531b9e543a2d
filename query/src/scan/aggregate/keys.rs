//! Finds the groups of many rows at once, looking each distinct key up once.
//!
//! Each part of the key is made codes, and those are combined into one. Where keys come in long runs,
//! each run goes to its group as it lies. Otherwise the rows are first sorted by their code:
//!
//! ```text
//! key      a b a a c b      runs of one or two rows
//! sorted   a a a b b c      three runs, to be added a run at a time
//! ```

use std::cell::OnceCell;
use std::ops::Range;

use bson::Bson;
use foldhash::HashMap;
use sonde_model::key;

use crate::stage::{Group, GroupTable, is_plain};
use crate::value::Scalar;
use crate::vector::{Codes, Run, Runs, Vector, loops};

/// Runs of fewer rows than this, on average, are slower to add than to sort.
const MIN_RUN_ROWS: usize = 12;

/// Rows in runs of one group each.
pub(super) struct Grouping {
    /// A run's code is its group.
    pub runs: Vec<Run>,
    sorted: Option<Sorted>,
}

struct Sorted {
    /// Each row's key, and where each key's run starts.
    codes: Codes,
    starts: Vec<u32>,
    /// Each row's place among the runs.
    places: OnceCell<Vec<u32>>,
}

impl Grouping {
    pub fn of_runs(runs: Vec<Run>) -> Self {
        Self { runs, sorted: None }
    }

    /// The groups of `len` rows, given the parts of their key. If `breaks` are given, the rows stay in
    /// their order, and no run crosses the end of one of those.
    pub fn new(
        key: &[Vector],
        len: usize,
        breaks: Option<&[Run]>,
        group: &Group,
        groups: &mut GroupTable<'_>,
    ) -> Self {
        let is_long = |changes: usize| breaks.is_some() || changes * MIN_RUN_ROWS <= len;
        let sampled = len.min(2048);
        let as_runs = |part: &Vector| match part {
            Vector::Constant(value) => Ok(Runs {
                values: vec![value.clone()].into(),
                runs: vec![Run { end: len as u32, code: 0 }].into(),
            }),
            Vector::Runs(runs) if is_long(runs.runs.len()) => Ok(runs.clone()),
            _ => match part.to_codes(len) {
                // A sample will do, since either way is right.
                codes
                    if is_long(
                        loops::count_changes(&codes.codes[..sampled]) * len / sampled.max(1),
                    ) =>
                {
                    Ok(codes.to_runs())
                }
                codes => Err(codes),
            },
        };
        let parts = Vec::from_iter(key.iter().map(as_runs));
        if let Some(parts) = parts.iter().map(|it| it.as_ref().ok()).collect::<Option<Vec<_>>>() {
            return Self::by_runs(&parts, len, breaks, group, groups);
        }
        let parts = parts
            .into_iter()
            .map(|it| it.map_or_else(|codes| codes, |runs| Vector::Runs(runs).to_codes(len)));
        Self::by_sorting(&Vec::from_iter(parts), len, group, groups)
    }

    fn by_runs(
        parts: &[&Runs],
        len: usize,
        breaks: Option<&[Run]>,
        group: &Group,
        groups: &mut GroupTable<'_>,
    ) -> Self {
        let all = parts.iter().map(|it| &it.runs[..]).chain(breaks);
        let mut ends = Vec::from_iter(all.flatten().map(|run| run.end).chain([len as u32]));
        ends.sort();
        ends.dedup();
        let codes = |part: &&Runs| {
            let mut at = 0;
            let code = |&end: &u32| {
                at += usize::from(part.runs[at].end < end);
                i64::from(part.runs[at].code)
            };
            Codes {
                values: part.values.clone(),
                codes: Vec::from_iter(ends.iter().map(code)).into(),
            }
        };
        let found = find_each(&Vec::from_iter(parts.iter().map(codes)), ends.len(), group, groups);
        Self::of_runs(ends.into_iter().zip(found).map(|(end, code)| Run { end, code }).collect())
    }

    fn by_sorting(parts: &[Codes], len: usize, group: &Group, groups: &mut GroupTable<'_>) -> Self {
        let (codes, limit) = combine(parts, len);
        let counts = count_codes(&codes.codes, limit);
        let mut example_rows = vec![0; if parts.len() > 1 { limit } else { 0 }];
        if parts.len() > 1 {
            codes
                .codes
                .iter()
                .enumerate()
                .for_each(|(row, &code)| example_rows[code as usize] = row);
        }
        let mut finder = Finder::new(parts, group, groups);
        let (mut runs, mut starts, mut end) = (Vec::new(), Vec::with_capacity(limit), 0);
        for (code, count) in counts.into_iter().enumerate() {
            starts.push(end);
            if count > 0 {
                end += count;
                let found = match example_rows.get(code) {
                    Some(&row) => finder.find(|part| parts[part].codes[row] as usize),
                    None => finder.find(|_| code),
                };
                runs.push(Run { end, code: found });
            }
        }
        Self { runs, sorted: Some(Sorted { codes, starts, places: OnceCell::new() }) }
    }

    /// Whether the rows stay in their order.
    pub fn is_in_order(&self) -> bool {
        self.sorted.is_none()
    }

    /// Puts a value for each row in the order of the runs.
    pub fn arrange(&self, values: Vector) -> Vector {
        let Some(Sorted { codes, starts, places }) = &self.sorted else { return values };
        let find_places = || {
            let mut next = starts.clone();
            let place = |&code: &i64| {
                next[code as usize] += 1;
                next[code as usize] - 1
            };
            codes.codes.iter().map(place).collect()
        };
        match values {
            Vector::Constant(_) => values,
            _ => values.permute(places.get_or_init(find_places)),
        }
    }
}

/// The group of each of `len` rows.
pub(super) fn find_each(
    parts: &[Codes],
    len: usize,
    group: &Group,
    groups: &mut GroupTable<'_>,
) -> Vec<u32> {
    let (codes, limit) = combine(parts, len);
    let mut finder = Finder::new(parts, group, groups);
    let mut known = vec![None; limit];
    let find = |(row, &code): (usize, &i64)| {
        *known[code as usize]
            .get_or_insert_with(|| finder.find(|part| parts[part].codes[row] as usize))
    };
    codes.codes.iter().enumerate().map(find).collect()
}

/// One code for each row that tells apart the codes of all parts, and a number that all are below.
fn combine(parts: &[Codes], len: usize) -> (Codes, usize) {
    let mut varying = parts.iter().filter(|part| part.values.len() > 1);
    let Some(first) = varying.next().or(parts.first()) else {
        return (Vector::Constant(Scalar::Missing).to_codes(len), 1);
    };
    let (mut combined, mut limit) = (first.clone(), first.values.len());
    for part in varying {
        let radix = part.values.len() as i64;
        let mut codes = loops::zip(&combined.codes, &part.codes, |high, low| high * radix + low);
        limit *= part.values.len();
        if limit > 2 * len {
            let mut numbers = HashMap::default();
            for code in &mut codes {
                let next = numbers.len() as i64;
                *code = *numbers.entry(*code).or_insert(next);
            }
            limit = numbers.len();
        }
        combined.codes = codes.into();
    }
    (combined, limit)
}

/// How many of the codes are each number below `limit`.
fn count_codes(codes: &[i64], limit: usize) -> Vec<u32> {
    // Neighbours are often equal, and one counter would have to wait for its own last store.
    let mut counts = vec![[0u32; 4]; limit];
    let (fours, rest) = codes.as_chunks::<4>();
    for four in fours {
        four.iter().enumerate().for_each(|(lane, &code)| counts[code as usize][lane] += 1);
    }
    rest.iter().for_each(|&code| counts[code as usize][0] += 1);
    counts.into_iter().map(|lanes| lanes.iter().sum()).collect()
}

/// Finds a group by the codes of its key's parts, mostly without making its `_id`.
struct Finder<'a, 'g> {
    parts: &'a [Codes],
    group: &'a Group,
    groups: &'a mut GroupTable<'g>,
    /// For each part and value, where in `bytes` its share of a key is, once that has been
    /// asked. It has none if decoding the key might give another representation.
    shares: Vec<Vec<Option<Option<Range<usize>>>>>,
    bytes: Vec<u8>,
    key: Vec<u8>,
}

impl<'a, 'g> Finder<'a, 'g> {
    fn new(parts: &'a [Codes], group: &'a Group, groups: &'a mut GroupTable<'g>) -> Self {
        let is_compound = group.names.is_some();
        let shares =
            parts.iter().filter(|_| is_compound).map(|it| vec![None; it.values.len()]).collect();
        Self { parts, group, groups, shares, bytes: Vec::new(), key: Vec::new() }
    }

    /// `code` gives that of each part.
    #[inline]
    fn find(&mut self, code: impl Fn(usize) -> usize) -> u32 {
        self.key.clear();
        let is_written = match &self.group.names {
            Some(names) => self.write_document(names, &code),
            None => self.parts[0].values[code(0)].with(|value| {
                value.filter(|it| is_plain(it)).map(|it| key::append(it, &mut self.key)).is_some()
            }),
        };
        if is_written {
            return self.groups.find_key(&self.key) as u32;
        }
        let values = self.parts.iter().enumerate().map(|(at, part)| part.values[code(at)].value());
        self.groups.find(self.group.id(values)) as u32
    }

    fn write_document(&mut self, names: &[String], code: impl Fn(usize) -> usize) -> bool {
        for (at, name) in names.iter().enumerate() {
            let encode = |value: Option<&Bson>| {
                let start = self.bytes.len();
                key::append_field(
                    name,
                    value.filter(|it| is_plain(it) && it.as_document().is_none())?,
                    &mut self.bytes,
                );
                Some(start..self.bytes.len())
            };
            let share = self.shares[at][code(at)]
                .get_or_insert_with(|| self.parts[at].values[code(at)].with(encode));
            if share.is_none() {
                return false;
            }
        }
        let shares =
            self.shares.iter().enumerate().filter_map(|(at, all)| all[code(at)].clone().flatten());
        key::append_document(shares.map(|share| &self.bytes[share]), &mut self.key);
        true
    }
}
