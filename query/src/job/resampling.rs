//! Jobs whose pipelines have a `$resample`, which looks across its window's edges.
//!
//! A reading then changes more than its own window: every one from the device's previous value to
//! its next, however far away those are. So a pass first asks for the neighbours of what has changed.
//!
//! ```text
//! windows     | Mon   | Tue   | Wed   | Thu   | Fri   |
//! counter       100     104            (110)     118       a late 110 changes Tuesday to Friday
//! ```

use std::collections::{BTreeSet, HashSet};

use bson::{Bson, DateTime, Document, bson, doc};
use sonde_cluster::Collection;
use sonde_model::{MILLI_NANOS, ReadingsSpec};

use super::window::{Window, Windows, variables};
use crate::Queries;
use crate::error::{Error, ErrorKind, Result, bad, code};
use crate::plan::OnExpired;
use crate::stage::resample::{INTERNAL, Method, Resample};
use crate::stage::{Stage, parse_pipeline};
use crate::value::civil::{DAY, HOUR};

const STAGE: &str = "$resample";
/// With more ranges of changes than this, the nearest are joined.
const MAX_RANGES: usize = 32;

pub(super) struct Resampling {
    /// The stages before it, and itself.
    filters: Vec<Bson>,
    stage: Bson,
    /// Each output that looks across edges, as it was written. The last stands for any reading, since
    /// those decide in which windows a device has rows.
    series: Vec<(Method, Bson)>,
    max_gap: i64,
}

/// Makes the `$resample` among some stages give one window's rows. Returns whether there is one.
pub(super) fn confine(stages: &mut [Bson], timezone: Option<&str>) -> bool {
    let Some(options) =
        stages.iter_mut().find_map(|it| it.as_document_mut()?.get_mut(STAGE)?.as_document_mut())
    else {
        return false;
    };
    let from = bson!({ "$max": ["$$windowStart", options.get("from").cloned()] });
    let to = bson!({ "$max": [&from, { "$min": ["$$windowEnd", options.get("to").cloned()] }] });
    options.extend(doc! { "from": from, "to": to });
    // Otherwise a new device would add rows to every window.
    options.insert("skipInactive", true);
    if let Some(timezone) = timezone {
        options.entry("timezone").or_insert(timezone.into());
    }
    true
}

impl Resampling {
    pub fn of(pipeline: &[Bson], timezone: Option<&str>) -> Result<Option<Self>> {
        let operand = |stage: &Bson| stage.as_document()?.get_document(STAGE).ok().cloned();
        let Some((at, options)) =
            pipeline.iter().enumerate().find_map(|(at, it)| Some((at, operand(it)?)))
        else {
            return Ok(None);
        };
        if let Some(bound) = ["from", "to"].iter().filter_map(|name| options.get(name)).find(|it| {
            it.as_datetime().is_none()
                && !matches!(it.as_str(), Some("$$windowStart" | "$$windowEnd"))
        }) {
            return Err(bad(format!(
                r#"a job gives $resample its "from" and "to"; leave them out, or give a date in place of {bound}"#
            )));
        }
        let mut stage = [pipeline[at].clone()];
        confine(&mut stage, timezone);
        let parsed = parse(&stage[0], Window { start: 0, end: 0 })?;
        let output = |name: &str| options.get_document("output").ok()?.get(name).cloned();
        let series = parsed
            .outputs
            .iter()
            .filter_map(|(name, at)| Some((parsed.series.get(*at)?.method, output(name)?)));
        let series = series.chain([(Method::Neighbours, any_reading())]).collect();
        let [stage] = stage;
        Ok(Some(Self { filters: pipeline[..at].into(), stage, series, max_gap: parsed.max_gap }))
    }

    /// Whether its rows change as time passes.
    pub fn holds(&self) -> bool {
        self.series.iter().any(|it| it.0.holds())
    }

    /// Refuses intervals that would cross the edge of a window. It tries some in every season.
    pub fn check_fit(&self, windows: &Windows) -> Result<()> {
        let mut stage = self.stage.clone();
        if let Some(options) =
            stage.as_document_mut().and_then(|it| it.get_document_mut(STAGE).ok())
        {
            options.extend(doc! { "from": "$$windowStart", "to": "$$windowEnd" });
        }
        for nth in 0..24 {
            let window = windows.containing(20_000 * DAY + nth * (37 * DAY + 7 * HOUR))?;
            let grid = parse(&stage, window)?.grid;
            if (grid.start(), grid.end()) != (window.start, window.end) {
                return Err(bad(format!(
                    "an interval of $resample crosses an edge of the window from {}, so it would be counted twice; make --window a whole number of intervals, also when the clocks change. Bins of several hours ignore summer time, so use single hours, or a --timezone like +01:00. A week needs \"startOfWeek\": \"monday\"",
                    window.name()
                )));
            }
        }
        Ok(())
    }

    /// The times whose rows may depend on the readings in the `changed` ones.
    pub async fn reach(
        &self,
        queries: &Queries,
        from: &Collection,
        changed: BTreeSet<Window>,
        has_removals: bool,
        now: DateTime,
    ) -> Result<Vec<Window>> {
        let Some(spec) = &from.spec else { return Ok(Vec::new()) };
        let (mut reached, now) = (Vec::new(), now.timestamp_millis());
        // A device that has lost all its readings has no neighbours to tell of the rows between them.
        if let Some((first, last)) = changed.first().zip(changed.last()).filter(|_| has_removals) {
            let held_until = if self.holds() {
                last.end.saturating_add(self.max_gap).min(now)
            } else {
                last.end
            };
            reached.push(Window { start: first.start, end: held_until.max(last.end) });
        }
        for range in coalesce(changed) {
            let search = Search {
                filters: &self.filters,
                series: &self.series,
                max_gap: self.max_gap,
                queries,
                from,
                spec,
                range,
                has_removals,
                now,
            };
            reached.push(match search.run().await {
                // An expression has failed. So will the windows that need its reading, but no others.
                Err(error) if error.kind() == ErrorKind::Invalid => {
                    let series = Vec::from_iter(self.series.iter().map(|it| (it.0, any_reading())));
                    Search { filters: &[], series: &series, ..search }.run().await?
                }
                outcome => outcome?,
            });
        }
        Ok(reached)
    }
}

fn any_reading() -> Bson {
    bson!({ "$count": {} })
}

fn parse(stage: &Bson, window: Window) -> Result<Resample> {
    let (start, end) = window.dates();
    match parse_pipeline(std::slice::from_ref(stage), &variables(start, end))?.pop() {
        Some(Stage::Resample(parsed)) => Ok(*parsed),
        _ => Err(Error::internal("$resample is parsed as another stage")),
    }
}

fn coalesce(changed: BTreeSet<Window>) -> Vec<Window> {
    let (mut ranges, mut gap) = (Vec::from_iter(changed), HOUR);
    loop {
        ranges.dedup_by(|next, kept| {
            let joins = next.start - kept.end <= gap;
            kept.end = if joins { next.end } else { kept.end };
            joins
        });
        if ranges.len() <= MAX_RANGES {
            return ranges;
        }
        gap *= 2;
    }
}

/// A search for the values on each side of one range.
struct Search<'a> {
    filters: &'a [Bson],
    series: &'a [(Method, Bson)],
    max_gap: i64,
    queries: &'a Queries,
    from: &'a Collection,
    spec: &'a ReadingsSpec,
    range: Window,
    has_removals: bool,
    now: i64,
}

impl Search<'_> {
    async fn run(&self) -> Result<Window> {
        match self.run_with(OnExpired::Job).await {
            Err(error) if error.code() == code::EXPIRED => self.run_with(OnExpired::Ignore).await,
            outcome => outcome,
        }
    }

    async fn run_with(&self, on_expired: OnExpired) -> Result<Window> {
        let Self { filters, series, max_gap, spec, range, .. } = *self;
        let (start, end) = range.dates();
        let ignores_expired = matches!(on_expired, OnExpired::Ignore);
        let variables = variables(start, end).with_constant(INTERNAL, Some(true.into()));
        let open =
            |stages| self.queries.open(&self.from.name, stages, &variables, on_expired.clone());
        // A device with no readings in the range is unchanged, unless it has lost them.
        let mut present = HashSet::new();
        if !self.has_removals {
            let fields = Document::from_iter(
                spec.device_fields
                    .iter()
                    .enumerate()
                    .map(|(at, it)| (format!("f{at}"), format!("${it}").into())),
            );
            let named = Document::from_iter(
                spec.device_fields
                    .iter()
                    .enumerate()
                    .map(|(at, it)| (it.clone(), format!("$_id.f{at}").into())),
            );
            let mut stages = vec![
                bson!({ "$match": { &spec.time_field: { "$gte": start, "$lt": end } } }),
                bson!({ "$group": { "_id": fields } }),
            ];
            stages.extend((!named.is_empty()).then(|| bson!({ "$project": named })));
            let mut devices = open(stages).await?;
            while let Some(rows) = devices.next_batch().await? {
                present.extend(rows.iter().map(|row| spec.device_tuple(row)));
            }
        }
        let output = series
            .iter()
            .enumerate()
            .map(|(at, it)| (format!("_n{at}"), bson!({ "$neighbours": &it.1 })));
        let stage =
            bson!({ STAGE: { "from": start, "to": end, "output": Document::from_iter(output) } });
        let mut cursor = open([filters, &[stage]].concat()).await?;
        let held_until = range.end.saturating_add(max_gap).min(self.now);
        let mut reached = range;
        while let Some(rows) = cursor.next_batch().await? {
            for row in rows
                .iter()
                .filter(|row| self.has_removals || present.contains(&spec.device_tuple(row)))
            {
                for (at, (method, _)) in series.iter().enumerate() {
                    let side = |side| row.get_document(format!("_n{at}")).ok()?.get_i64(side).ok();
                    // With no earlier value among the raw readings, there may be an expired one.
                    let expired =
                        ignores_expired.then(|| spec.retention.expiry.raw.start() / MILLI_NANOS);
                    let before = side("before").or(expired).filter(|_| method.looks_ahead());
                    let after = match (method.holds(), side("after")) {
                        (true, after) => Some(after.map_or(held_until, |it| it.min(held_until))),
                        (false, after) => after,
                    };
                    reached.start = reached.start.min(before.unwrap_or(i64::MAX));
                    reached.end = reached.end.max(after.map_or(i64::MIN, |it| it + 1));
                }
            }
        }
        Ok(reached)
    }
}
