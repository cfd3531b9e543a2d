//! The first stages of a pipeline, as far as they can run on tables.

use std::rc::Rc;

use sonde_model::ReadingsSpec;

use super::evaluate::is_cheap;
use super::rank::can_rank_by;
use super::table::Table;
use crate::error::Result;

use crate::expression::Expr;
use crate::plan::Step;
use crate::stage::resample::Resample;
use crate::stage::{Lookup, Row, SortKey, Stage, Unwind, root};
use crate::value::{FieldPath, Scalar};
use crate::vector::{Codes, Vector, loops};

pub(super) struct TableStages<'a> {
    steps: &'a [Step],
    /// The place of a `$resample` among them.
    resample_at: Option<usize>,
    /// The order that a window or a `$resample` among them leaves. Each table must then have whole devices.
    pub window_order: Option<Vec<SortKey>>,
}

impl<'a> TableStages<'a> {
    /// Takes as many of `all` as can run on columns, except any that documents would repeat.
    pub fn new(all: &'a [Step], spec: &ReadingsSpec) -> Self {
        let resample_at = all.iter().position(|step| step.as_resample().is_some());
        let by = |field: &String| SortKey {
            path: FieldPath::lenient(field),
            descending: false,
            whole: false,
        };
        let window_order = resample_at
            .map(|_| spec.device_fields.iter().chain([&spec.time_field]).map(by).collect());
        let mut taken =
            Self { steps: &all[..resample_at.map_or(0, |at| at + 1)], resample_at, window_order };
        for step in &all[taken.len()..] {
            let keeps_identity = || spec.identity().all(|field| taken.keeps(field));
            match &step.stage {
                Stage::Match(_) => {}
                Stage::Reshape(reshape)
                    if reshape
                        .flat_outputs()
                        .is_some_and(|all| all.iter().all(|it| is_cheap(it.1))) => {}
                Stage::Window(window)
                    if keeps_identity()
                        && window.outputs.iter().all(|it| it.is_small() && is_cheap(&it.input)) =>
                {
                    let Some(order) = window.stored_order(spec) else { break };
                    taken.window_order = Some(order);
                }
                Stage::Lookup(lookup) if lookup.runs_on_columns() => {}
                // Each row has one match at most.
                Stage::Unwind(unwind) if matches!(taken.steps.last(), Some(Step { stage: Stage::Lookup(lookup), .. }) if unwind.is_only_of(lookup.output())) =>
                    {}
                _ => break,
            }
            taken.steps = &all[..taken.len() + 1];
        }
        // Documents have to be reshaped in any case, so doing it to columns first would be wasted.
        let makes_documents = all.get(taken.len()).is_none_or(|next| {
            next.as_group().is_none() && next.as_sort().is_none_or(|sort| sort.limit.is_none())
        });
        while makes_documents
            && let [rest @ .., Step { stage: Stage::Reshape(_), .. }] = taken.steps
        {
            taken.steps = rest;
        }
        taken
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    pub fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    pub fn resample(&self) -> Option<&'a Resample> {
        self.steps[self.resample_at?].as_resample()
    }

    /// Whether a `$resample` gets the readings as they are stored.
    pub fn resamples_first(&self) -> bool {
        self.resample_at == Some(0)
    }

    /// How many fields the stages compute.
    pub fn fields_made(&self) -> usize {
        let count = |step: &Step| match &step.stage {
            Stage::Window(window) => window.outputs.len(),
            Stage::Reshape(reshape) => reshape.flat_outputs().map_or(0, |all| all.len()),
            _ => 0,
        };
        self.steps.iter().map(count).sum()
    }

    fn keeps(&self, dotted: &str) -> bool {
        self.steps.iter().all(|step| step.stage.keeps(root(dotted)))
    }

    /// Whether the stored device and time of a row that comes out decide a sort key.
    pub fn can_rank_by(&self, key: &SortKey, spec: &ReadingsSpec) -> bool {
        can_rank_by(key, spec) && self.keeps(key.path.as_str())
    }

    /// The keys by which rows are ranked after a further sort by `first`.
    pub fn order_after(&self, first: &[SortKey]) -> Vec<SortKey> {
        first.iter().chain(self.window_order.iter().flatten()).cloned().collect()
    }

    /// Runs the stages, or those after the `$resample` if there is one.
    pub fn apply(&self, table: Rc<Table<'a>>) -> Result<Rc<Table<'a>>> {
        Self::run(&self.steps[self.resample_at.map_or(0, |at| at + 1)..], table)
    }

    pub fn apply_before_resample(&self, table: Rc<Table<'a>>) -> Result<Rc<Table<'a>>> {
        Self::run(&self.steps[..self.resample_at.unwrap_or(0)], table)
    }

    fn run(steps: &'a [Step], mut table: Rc<Table<'a>>) -> Result<Rc<Table<'a>>> {
        for step in steps {
            table = match &step.stage {
                _ if table.len() == 0 => break,
                Stage::Match(filter) => table.filter(filter)?,
                Stage::Reshape(reshape) => {
                    let reshaped = table.reshaped(reshape);
                    // A field that fails must fail the query, whether or not anything reads it.
                    for (name, _) in
                        reshape.flat_outputs().into_iter().flatten().filter(|it| it.1.computes())
                    {
                        reshaped.field(&FieldPath::lenient(name))?;
                    }
                    reshaped
                }
                Stage::Window(window) => {
                    let reads_dates = window.outputs.iter().any(|output| output.reads_dates());
                    let dates =
                        if reads_dates { loops::to_millis(table.times()?) } else { Vec::new() };
                    let mut fields = Vec::new();
                    for output in &window.outputs {
                        let input = table.evaluate(&output.input)?;
                        fields.push((
                            output.path.as_str(),
                            output.evaluate(&input, &table.runs, &dates, table.context.host)?,
                        ));
                    }
                    table.with_fields(fields)
                }
                Stage::Lookup(lookup) => {
                    table.with_fields(vec![(lookup.output(), look_up(lookup, &table)?)])
                }
                Stage::Unwind(unwind) => unwind_one(unwind, &table)?,
                _ => break,
            };
        }
        Ok(table)
    }
}

/// Each row's array of matches, for an as-of join.
fn look_up(lookup: &Lookup, table: &Rc<Table<'_>>) -> Result<Vector> {
    let host = table.context.host;
    if let Some(index) = lookup.as_of_index(host)? {
        let values =
            index.operands().map(|expr| table.evaluate(expr)).collect::<Result<Vec<_>>>()?;
        if let Some(found) = index.find_all(&values, table.len()) {
            return Ok(found);
        }
    }
    let documents = table.documents(&Vec::from_iter(0..table.len() as u32))?;
    let rows = (0..table.len()).map(|row| Ok(Row { rank: Vec::new(), document: documents(row)? }));
    let mut reservation = host.budget().reserve("$lookup");
    let mut bytes = 0;
    let found = lookup.apply(Box::new(rows), host).map(|row| {
        let matches = Scalar::from(row?.document.remove(lookup.output()));
        bytes += matches.heap_bytes();
        reservation.grow_to(bytes).map(|()| matches)
    });
    found.collect::<Result<_>>().map(Vector::of_scalars)
}

/// For a top-level field whose arrays have one element at most.
fn unwind_one<'a>(unwind: &'a Unwind, table: &Rc<Table<'a>>) -> Result<Rc<Table<'a>>> {
    let arrays = table.evaluate(&Expr::Field(unwind.path().clone()))?.to_codes(table.len());
    let element = |array: &Scalar| Scalar::from(array.with(|it| it?.as_array()?.first().cloned()));
    let elements = Vector::Codes(Codes {
        values: Rc::new(arrays.values.iter().map(element).collect()),
        codes: arrays.codes,
    });
    let kept =
        elements.flags(table.len(), |it| unwind.keeps_empty() || !matches!(it, Scalar::Missing));
    Ok(table.with_fields(vec![(unwind.path().as_str(), elements)]).select(loops::rows(&kept)))
}
