//! The first stages of a pipeline, as far as they can run on tables.

use std::rc::Rc;

use sonde_model::ReadingsSpec;

use super::evaluate::is_cheap;
use super::rank::can_rank_by;
use super::table::Table;
use crate::error::Result;

use crate::plan::Step;
use crate::stage::{SortKey, Stage, root};
use crate::value::FieldPath;
use crate::vector::loops;

pub(super) struct TableStages<'a> {
    steps: &'a [Step],
    /// The order that a window among them leaves. Each table must then have whole devices.
    pub window_order: Option<Vec<SortKey>>,
}

impl<'a> TableStages<'a> {
    /// Takes as many of `all` as can run on columns, except any that documents would repeat.
    pub fn new(all: &'a [Step], spec: &ReadingsSpec) -> Self {
        let mut taken = Self { steps: &[], window_order: None };
        for step in all {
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

    pub fn apply(&self, mut table: Rc<Table<'a>>) -> Result<Rc<Table<'a>>> {
        for step in self.steps {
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
                            output.evaluate(&input, &table.runs, &dates, table.scan.host)?,
                        ));
                    }
                    table.with_fields(fields)
                }
                _ => break,
            };
        }
        Ok(table)
    }
}
