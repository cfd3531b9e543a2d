//! Finding text: `$split`, `$replaceOne`, `$replaceAll`, `$regexMatch`, `$regexFind` and
//! `$regexFindAll`.

use std::ops::Range;
use std::rc::Rc;

use bson::doc;
use regex::Captures;

use super::*;
use crate::expression::limit::SizeLimit;
use crate::value::Pattern;

pub(super) const OPERATORS: &[Operator] = &[
    Operator::strict("$split", 2, split),
    Operator::new("$replaceOne", Named(REPLACE), |call| replace(call, 1)),
    Operator::new("$replaceAll", Named(REPLACE), |call| replace(call, usize::MAX)),
    Operator::new("$regexMatch", Named(REGEX), is_match).checked(check_pattern),
    Operator::new("$regexFind", Named(REGEX), find).checked(check_pattern),
    Operator::new("$regexFindAll", Named(REGEX), find_all).checked(check_pattern),
];

const REPLACE: Signature = Signature::new(51751, 51750).requires(REPLACE_FIELDS);
const REPLACE_FIELDS: &[(&str, i32)] = &[("input", 51749), ("find", 51748), ("replacement", 51747)];
const REGEX: Signature = Signature::new(51103, 31024)
    .requires(&[("input", 31022), ("regex", 31023)])
    .accepts(&["options"]);

const TEXT_OR_REGEX: &str = "a string or a regular expression";

/// What to search for.
enum Needle<'a> {
    Text(&'a str),
    Pattern(Rc<Pattern>),
}

impl<'a> Needle<'a> {
    fn of(argument: Argument<'a>, code: i32) -> Result<Self> {
        match argument.or_null() {
            Bson::String(text) => Ok(Self::Text(text)),
            Bson::RegularExpression(regex) => {
                Pattern::cached(regex.pattern.as_str(), regex.options.as_str()).map(Self::Pattern)
            }
            _ => Err(argument.mismatch(code, TEXT_OR_REGEX)),
        }
    }

    fn matches(&'a self, text: &'a str) -> Box<dyn Iterator<Item = Range<usize>> + 'a> {
        match self {
            Self::Text(needle) => {
                Box::new(text.match_indices(*needle).map(|(at, found)| at..at + found.len()))
            }
            Self::Pattern(pattern) => {
                Box::new(pattern.captures_iter(text).map(|it| it.get_match().range()))
            }
        }
    }
}

/// What a separator's groups capture is kept among the pieces.
fn split(call: Call<'_>) -> Result<Value> {
    let text = call.arg(0).string(40085)?;
    let mut pieces = Vec::new();
    let mut limit = SizeLimit::default();
    let mut push = |piece: &str| {
        limit.reserve(size_of::<Bson>() + piece.len()).map(|()| pieces.push(piece.into()))
    };
    match Needle::of(call.arg(1).named("separator"), 40086)? {
        Needle::Text("") => bail!(40087, "$split needs a separator, not \"\""),
        Needle::Text(separator) => text.split(separator).try_for_each(push)?,
        Needle::Pattern(pattern) => {
            let mut done = 0;
            for found in pattern.captures_iter(text) {
                push(&text[done..found.get_match().start()])?;
                for group in found.iter().skip(1) {
                    push(group.map_or("", |group| group.as_str()))?;
                }
                done = found.get_match().end();
            }
            push(&text[done..])?;
        }
    }
    Ok(Some(Bson::Array(pieces)))
}

fn replace(call: Call<'_>, most: usize) -> Result<Value> {
    let text = call.arg(0).nullable_string(10503904)?;
    let needle = call.arg(1).present().map(|find| Needle::of(find, 10503903)).transpose()?;
    let with = call.arg(2).nullable_string(10503902)?;
    let (Some(text), Some(needle), Some(with)) = (text, needle, with) else { return NULL };
    let mut replaced = String::new();
    let mut done = 0;
    let mut limit = SizeLimit::default();
    for found in needle.matches(text).take(most) {
        limit.reserve(with.len())?;
        replaced.extend([&text[done..found.start], with]);
        done = found.end;
    }
    answer(replaced + &text[done..])
}

/// `None` if the regular expression is null.
fn pattern(regex: &Value, options: &Value) -> Result<Option<Rc<Pattern>>> {
    let (source, own) = match present(regex.as_ref()) {
        None => (None, ""),
        Some(Bson::String(source)) => (Some(source.as_str()), ""),
        Some(Bson::RegularExpression(it)) => (Some(it.pattern.as_str()), it.options.as_str()),
        other => return Err(Argument::new("regex", other).mismatch(51105, TEXT_OR_REGEX)),
    };
    let options = Argument::new("options", options).nullable_string(51106)?;
    if options.is_some() && !own.is_empty() {
        bail!(51107, "give options in regex or in options, not both");
    }
    source.map(|source| Pattern::cached(source, options.unwrap_or(own))).transpose()
}

fn check_pattern(arguments: &[Expr]) -> Result<()> {
    match arguments {
        [_, Expr::Constant(regex), Expr::Constant(options)] => pattern(regex, options).map(drop),
        _ => Ok(()),
    }
}

fn text_and_pattern(call: Call<'_>) -> Result<Option<(&str, Rc<Pattern>)>> {
    let pattern = pattern(&call.values[1], &call.values[2])?;
    Ok(call.arg(0).named("input").nullable_string(51104)?.zip(pattern))
}

fn is_match(call: Call<'_>) -> Result<Value> {
    answer(text_and_pattern(call)?.is_some_and(|(text, pattern)| pattern.is_match(text)))
}

/// Describes a match as `$regexFind` does. `at` counts code points.
fn describe(found: &Captures<'_>, at: usize, limit: &mut SizeLimit) -> Result<Bson> {
    for group in found.iter() {
        limit.reserve(4 * size_of::<Bson>() + group.map_or(0, |group| group.len()))?;
    }
    let groups = found.iter().skip(1).map(|group| group.map(|group| group.as_str()));
    Ok(doc! { "match": &found[0], "idx": at as i32, "captures": groups.collect::<Bson>() }.into())
}

fn find(call: Call<'_>) -> Result<Value> {
    let Some((text, pattern)) = text_and_pattern(call)? else { return NULL };
    let Some(found) = pattern.captures_at(text, 0) else { return NULL };
    let at = text[..found.get_match().start()].chars().count();
    answer(describe(&found, at, &mut SizeLimit::default())?)
}

fn find_all(call: Call<'_>) -> Result<Value> {
    let mut all = Vec::new();
    let mut limit = SizeLimit::default();
    let Some((text, pattern)) = text_and_pattern(call)? else { return answer(all) };
    let (mut from, mut counted, mut code_points) = (0, 0, 0);
    while let Some(found) = pattern.captures_at(text, from) {
        let whole = found.get_match();
        code_points += text[counted..whole.start()].chars().count();
        counted = whole.start();
        all.push(describe(&found, code_points, &mut limit)?);
        from = text.ceil_char_boundary(whole.end() + usize::from(whole.is_empty()));
        if from == text.len() {
            break;
        }
    }
    answer(all)
}
