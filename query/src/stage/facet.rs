//! `$facet`: several pipelines on one input.
//!
//! Each runs on a thread of its own and is handed the input a batch at a time, so that only the
//! pipelines' answers are ever held.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use bson::{Bson, Document};

use super::{Row, Rows, Stage, StageContext, Task, apply_all, bounds, parse_pipeline};
use crate::error::{Error, Result};
use crate::expression::Variables;
use crate::memory::Reservation;
use crate::value::{Argument, FieldPath, FieldSet};

const FORBIDDEN: [&str; 5] = ["$resample", "$facet", "$out", "$merge", "$documents"];
const BATCH_BYTES: usize = 256 << 10;

/// An error stands in for the rest of the input.
type Batch = Result<Arc<Vec<Row>>>;

#[derive(Clone, Debug)]
pub struct Facet {
    pub pipelines: Vec<(String, Vec<Stage>)>,
}

impl Facet {
    pub(super) fn parse(operand: &Bson, variables: &Variables) -> Result<Self> {
        let fields = operand.as_document().filter(|fields| !fields.is_empty());
        let Some(fields) = fields else { bail!(40169, "$facet needs pipelines, not {operand}") };
        let parse_one = |(name, source): (&String, &Bson)| {
            ensure!(!name.is_empty(), 15998, "a facet needs a name");
            ensure!(!name.contains('.'), 16412, "a facet needs a name with no dot, not {name:?}");
            FieldPath::parse(name)?;
            let source = Argument::new("$facet", source);
            let stages = bounds::sub_pipeline(source, [40170, 40171, 40600], &FORBIDDEN)?;
            Ok((name.clone(), parse_pipeline(stages, variables)?))
        };
        Ok(Self { pipelines: fields.iter().map(parse_one).collect::<Result<_>>()? })
    }

    pub(super) fn add_fields_read(&self, needs: &mut FieldSet) {
        for (_, stages) in &self.pipelines {
            if stages.iter().all(|stage| stage.add_fields_read(needs)) {
                needs.add_everything();
            }
        }
    }

    pub(super) fn apply<'a>(
        &self,
        mut input: Rows<'a>,
        host: &dyn StageContext,
    ) -> Result<Rows<'a>> {
        let mut answers: Vec<_> = self.pipelines.iter().map(|_| None).collect();
        let mut senders = Vec::new();
        let mut tasks: Vec<Task<'_>> = Vec::new();
        for ((_, stages), slot) in self.pipelines.iter().zip(&mut answers) {
            let (sender, batches) = sync_channel(1);
            senders.push(sender);
            tasks.push(Box::new(move || answer(stages, batches, host).map(|it| *slot = Some(it))));
        }
        host.fork_join(tasks, &mut || {
            feed(Box::new(&mut input), std::mem::take(&mut senders));
            Ok(())
        })?;
        let answers: Option<Vec<(Bson, Reservation)>> = answers.into_iter().collect();
        let answers = answers.ok_or_else(|| Error::internal("$facet could not start a thread"))?;
        let (answers, reservations): (Vec<_>, Vec<_>) = answers.into_iter().unzip();
        let names = self.pipelines.iter().map(|(name, _)| name.clone());
        let document: Document = names.zip(answers).collect();
        bounds::check(document.values())?;
        Ok(Box::new(std::iter::once(document).map(move |document| {
            let _held_with_the_row = &reservations;
            Ok(Row { rank: vec![0], document })
        })))
    }
}

/// Stops early once no pipeline wants more.
fn feed(input: Rows<'_>, mut senders: Vec<SyncSender<Batch>>) {
    let mut input = input.fuse();
    while !senders.is_empty() {
        let batch = super::take_batch(&mut input, usize::MAX, BATCH_BYTES).map(Arc::new);
        senders.retain(|sender| sender.send(batch.clone()).is_ok());
        if !batch.is_ok_and(|rows| !rows.is_empty()) {
            break;
        }
    }
}

fn answer(
    stages: &[Stage],
    batches: Receiver<Batch>,
    host: &dyn StageContext,
) -> Result<(Bson, Reservation)> {
    let input = batches.into_iter().flat_map(|batch| -> Rows<'_> {
        match batch {
            Ok(rows) => Box::new((0..rows.len()).map(move |at| Ok(rows[at].clone()))),
            Err(error) => crate::spill::failed(error),
        }
    });
    let mut reservation = host.budget().reserve("$facet");
    let mut rows = super::collect(apply_all(stages, Box::new(input), host)?, &mut reservation)?;
    rows.sort_unstable_by(|a, b| a.rank.cmp(&b.rank));
    Ok((rows.into_iter().map(|row| row.document).collect(), reservation))
}
