//! Finding text: `$split`, `$replaceOne`, `$replaceAll`, `$regexMatch`, `$regexFind` and
//! `$regexFindAll`.

use std::ops::Range;
use std::rc::Rc;

use bson::{Bson, doc};
use regex::Captures;

use super::{NULL, Operator, Syntax, all_present, answer, mismatch, string};
use crate::error::{Error, Result};
use crate::expression::Expr;
use crate::expression::limit::Gauge;
use crate::expression::syntax::Need::{Optional, Required};
use crate::value::{Pattern, Value, present};

const REPLACE: Syntax = Syntax::named(
    51751,
    51750,
    &[("input", Required(51749)), ("find", Required(51748)), ("replacement", Required(51747))],
);
const REGEX: Syntax = Syntax::named(
    51103,
    31024,
    &[("input", Required(31022)), ("regex", Required(31023)), ("options", Optional)],
);

pub(super) const OPERATORS: &[Operator] = &[
    Operator::new("$split", Syntax::Exactly(2), split),
    Operator::new("$replaceOne", REPLACE, |all| replace("$replaceOne", all, 1)),
    Operator::new("$replaceAll", REPLACE, |all| replace("$replaceAll", all, usize::MAX)),
    Operator::new("$regexMatch", REGEX, is_match).checked(check_pattern),
    Operator::new("$regexFind", REGEX, find).checked(check_pattern),
    Operator::new("$regexFindAll", REGEX, find_all).checked(check_pattern),
];

enum Sought<'a> {
    Text(&'a str),
    Pattern(Rc<Pattern>),
}

impl<'a> Sought<'a> {
    fn of(subject: &str, code: i32, value: &'a Bson) -> Result<Self> {
        match value {
            Bson::String(text) => Ok(Self::Text(text)),
            Bson::RegularExpression(regex) => {
                compile(regex.pattern.as_str(), regex.options.as_str()).map(Self::Pattern)
            }
            _ => Err(mismatch(subject, code, "a string or a regular expression", value)),
        }
    }

    fn places(&'a self, text: &'a str) -> Box<dyn Iterator<Item = Range<usize>> + 'a> {
        match self {
            Self::Text(sought) => {
                Box::new(text.match_indices(*sought).map(|(at, found)| at..at + found.len()))
            }
            Self::Pattern(pattern) => {
                Box::new(pattern.captures_iter(text).map(|it| it.get_match().range()))
            }
        }
    }
}

fn compile(pattern: &str, options: &str) -> Result<Rc<Pattern>> {
    Pattern::cached(pattern, options).map_err(|error| match error.code() {
        51091 => Error::invalid(51111, error.to_string()),
        _ => error,
    })
}

/// What a separator's groups capture is kept among the pieces.
fn split(arguments: &[Value]) -> Result<Value> {
    let Some([text, separator]) = all_present(arguments) else { return NULL };
    let text = string("$split", 40085, text)?;
    let (mut pieces, mut gauge) = (Vec::new(), Gauge::default());
    let mut push = |piece: &str| {
        gauge.reserve(size_of::<Bson>() + piece.len()).map(|()| pieces.push(piece.into()))
    };
    match Sought::of("the separator of $split", 40086, separator)? {
        Sought::Text("") => {
            return Err(Error::invalid(40087, "$split needs a separator, not \"\""));
        }
        Sought::Text(separator) => text.split(separator).try_for_each(push)?,
        Sought::Pattern(pattern) => {
            let mut done = 0;
            for found in pattern.captures_iter(text) {
                push(&text[done..found.get_match().start()])?;
                found
                    .iter()
                    .skip(1)
                    .try_for_each(|group| push(group.map_or("", |it| it.as_str())))?;
                done = found.get_match().end();
            }
            push(&text[done..])?;
        }
    }
    Ok(Some(Bson::Array(pieces)))
}

fn replace(name: &str, arguments: &[Value], most: usize) -> Result<Value> {
    let given = |at: usize| present(arguments[at].as_ref());
    let text = given(0).map(|text| string(name, 10503904, text)).transpose()?;
    let sought = given(1).map(|sought| Sought::of(name, 10503903, sought)).transpose()?;
    let with = given(2).map(|with| string(name, 10503902, with)).transpose()?;
    let (Some(text), Some(sought), Some(with)) = (text, sought, with) else { return NULL };
    let (mut replaced, mut done, mut gauge) = (String::new(), 0, Gauge::default());
    for place in sought.places(text).take(most) {
        gauge.reserve(with.len())?;
        replaced.extend([&text[done..place.start], with]);
        done = place.end;
    }
    answer(replaced + &text[done..])
}

/// `None` if the regular expression is null.
fn pattern(regex: &Value, options: &Value) -> Result<Option<Rc<Pattern>>> {
    let (source, own) = match present(regex.as_ref()) {
        None => (None, ""),
        Some(Bson::String(source)) => (Some(source.as_str()), ""),
        Some(Bson::RegularExpression(it)) => (Some(it.pattern.as_str()), it.options.as_str()),
        other => return Err(mismatch("regex", 51105, "a string or a regular expression", other)),
    };
    let options = present(options.as_ref()).map(|it| string("options", 51106, it)).transpose()?;
    if options.is_some() && !own.is_empty() {
        return Err(Error::invalid(51107, "give options in regex or in options, not both"));
    }
    source.map(|source| compile(source, options.unwrap_or(own))).transpose()
}

fn check_pattern(arguments: &[Expr]) -> Result<()> {
    match arguments {
        [_, Expr::Constant(regex), Expr::Constant(options)] => pattern(regex, options).map(drop),
        _ => Ok(()),
    }
}

fn operands(arguments: &[Value]) -> Result<Option<(&str, Rc<Pattern>)>> {
    let pattern = pattern(&arguments[1], &arguments[2])?;
    let text = present(arguments[0].as_ref());
    let text = text.map(|text| string("a regular expression's input", 51104, text)).transpose()?;
    Ok(text.zip(pattern))
}

fn is_match(arguments: &[Value]) -> Result<Value> {
    answer(operands(arguments)?.is_some_and(|(text, pattern)| pattern.is_match(text)))
}

/// `at` counts code points.
fn describe(found: &Captures<'_>, at: usize, gauge: &mut Gauge) -> Result<Bson> {
    for group in found.iter() {
        gauge.reserve(4 * size_of::<Bson>() + group.map_or(0, |group| group.len()))?;
    }
    let groups = found.iter().skip(1).map(|group| group.map(|group| group.as_str()));
    Ok(doc! { "match": &found[0], "idx": at as i32, "captures": groups.collect::<Bson>() }.into())
}

fn find(arguments: &[Value]) -> Result<Value> {
    let Some((text, pattern)) = operands(arguments)? else { return NULL };
    let Some(found) = pattern.captures_at(text, 0) else { return NULL };
    let at = text[..found.get_match().start()].chars().count();
    answer(describe(&found, at, &mut Gauge::default())?)
}

fn find_all(arguments: &[Value]) -> Result<Value> {
    let (mut all, mut gauge) = (Vec::new(), Gauge::default());
    let Some((text, pattern)) = operands(arguments)? else { return answer(all) };
    let (mut from, mut counted, mut code_points) = (0, 0, 0);
    while let Some(found) = pattern.captures_at(text, from) {
        let place = found.get_match();
        code_points += text[counted..place.start()].chars().count();
        counted = place.start();
        all.push(describe(&found, code_points, &mut gauge)?);
        from = text.ceil_char_boundary(place.end() + usize::from(place.is_empty()));
        if from == text.len() {
            break;
        }
    }
    answer(all)
}
