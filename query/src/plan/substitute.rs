//! Writes a `$set` or `$project` into the `$group` after it, which can then run on summaries.

use super::pushdown::reads_only_kept;
use crate::expression::Expr;
use crate::stage::{Group, Reshape, root};
use crate::value::{FieldSet, footprint};

/// A chain of stages that each read a field twice would double an expression at every step.
const MAX_TERMS: usize = 100;
/// And a group that reads a large field many times would multiply it in one step.
const MAX_COPIED_BYTES: usize = 4 << 20;

/// A group that makes of the stage's input what `group` makes of its output.
pub(super) fn group(group: &Group, reshape: &Reshape) -> Option<Group> {
    let mut fields = FieldSet::default();
    group.add_fields_read(&mut fields);
    let mut sorted = group.order.iter().flat_map(|sort| &sort.keys);
    if !reshape.fails_only_within(&fields) || !sorted.all(|k| reshape.keeps(root(k.path.as_str())))
    {
        return None;
    }
    let mut direct = group.clone();
    let mut bytes_left = MAX_COPIED_BYTES;
    let arguments = direct.accumulators.iter_mut().map(|accumulator| &mut accumulator.argument);
    for expr in direct.key.iter_mut().chain(arguments) {
        let most = terms(expr).max(MAX_TERMS);
        substitute(expr, reshape, &mut bytes_left)?;
        if terms(expr) > most {
            return None;
        }
    }
    Some(direct)
}

fn substitute(expr: &mut Expr, reshape: &Reshape, bytes_left: &mut usize) -> Option<()> {
    match expr {
        Expr::Constant(_) => {}
        Expr::Field(path) => {
            let source = reshape.source_of(path).filter(|source| source.is_repeatable())?;
            *bytes_left = bytes_left.checked_sub(bytes(&source))?;
            *expr = source.into_owned();
        }
        Expr::Object(fields) => {
            fields.iter_mut().try_for_each(|f| substitute(&mut f.1, reshape, bytes_left))?
        }
        Expr::Array(items) => {
            items.iter_mut().try_for_each(|item| substitute(item, reshape, bytes_left))?
        }
        Expr::Call(_, arguments) => {
            // An operator would take a missing constant for an argument that was left out.
            let is_left_out = |argument: &Expr| matches!(argument, Expr::Constant(None));
            for argument in arguments.iter_mut().filter(|argument| !is_left_out(argument)) {
                substitute(argument, reshape, bytes_left).filter(|()| !is_left_out(argument))?;
            }
        }
        _ => {
            let mut fields = FieldSet::default();
            expr.add_fields_read(&mut fields);
            return reads_only_kept(&fields, |name| reshape.keeps(name)).then_some(());
        }
    }
    Some(())
}

fn terms(expr: &Expr) -> usize {
    1 + expr.children().into_iter().map(terms).sum::<usize>()
}

fn bytes(expr: &Expr) -> usize {
    match expr {
        Expr::Constant(Some(value)) => footprint(value),
        _ => size_of::<Expr>() + expr.children().into_iter().map(bytes).sum::<usize>(),
    }
}
