//! Regular expressions. They match in linear time, so they have no lookaround or backreferences.

use std::cell::RefCell;
use std::rc::Rc;

use bson::Bson;
use regex::{Captures, Regex, RegexBuilder};

use super::pcre;
use crate::error::Result;

/// PCRE's limit, near enough.
const MAX_SOURCE_BYTES: usize = 32 << 10;
/// The crate does not tell a compiled pattern's size, so each of these limits is tried in turn.
/// Nearly all patterns fit the first.
const SIZES: [usize; 3] = [64 << 10, 1 << 20, 10 << 20];

#[derive(Clone, Debug)]
pub struct Pattern {
    regex: Regex,
    source: String,
    options: String,
    /// PCRE's `$` also matches before a final newline, and the crate's does not. So a text that
    /// ends in one is searched without it too.
    has_dollar: bool,
    /// At most this much memory.
    pub bytes: usize,
}

impl Pattern {
    /// Compiles a filter's pattern.
    pub fn new(pattern: &str, options: &str) -> Result<Self> {
        Self::compile(pattern, options, 51091)
    }

    /// `code` is the error code for a bad pattern.
    fn compile(pattern: &str, options: &str, code: i32) -> Result<Self> {
        if let Some(flag) = options.chars().find(|flag| !"imsxu".contains(*flag)) {
            bail!(51108, "{flag:?} is not a regular expression option; use i, m, s or x");
        } else if pattern.len() > MAX_SOURCE_BYTES {
            bail!(code, "a regular expression has at most {MAX_SOURCE_BYTES} bytes; use $in");
        }
        let refuse =
            |why: &str| invalid!(code, "the regular expression {pattern:?} cannot be used: {why}");
        let translated = pcre::translate(pattern, options.contains('x')).map_err(refuse)?;
        // Translation leaves no literal `$`. A `\z` must not see the shortened text.
        let has_dollar = translated.contains('$') && !translated.contains(r"\z");
        let mut builder = RegexBuilder::new(&translated);
        builder
            .case_insensitive(options.contains('i'))
            .multi_line(options.contains('m'))
            .dot_matches_new_line(options.contains('s'))
            .ignore_whitespace(options.contains('x'));
        for bytes in SIZES {
            let (source, options) = (pattern.into(), options.into());
            match builder.size_limit(bytes).build() {
                Ok(regex) => return Ok(Self { regex, source, options, has_dollar, bytes }),
                Err(regex::Error::CompiledTooBig(_)) => {}
                Err(why) => {
                    // The lines before the last quote the translated pattern, which nobody wrote.
                    let why = why.to_string();
                    let why = why.lines().last().unwrap_or_default();
                    return Err(refuse(why.trim_start_matches("error: ")));
                }
            }
        }
        Err(refuse("it compiles to over 10 MiB; repeat less with {}"))
    }

    /// Compiles an expression's pattern, or reuses it: an expression asks again for each document.
    pub fn cached(pattern: &str, options: &str) -> Result<Rc<Self>> {
        const KEPT: usize = 16;
        thread_local!(static RECENT: RefCell<Vec<Rc<Pattern>>> = RefCell::default());
        RECENT.with_borrow_mut(|recent| {
            if let Some(known) = recent.iter().find(|known| known.is(pattern, options)) {
                return Ok(known.clone());
            }
            let compiled = Rc::new(Self::compile(pattern, options, 51111)?);
            recent.truncate(KEPT - 1);
            recent.insert(0, compiled.clone());
            Ok(compiled)
        })
    }

    pub fn is_match(&self, text: &str) -> bool {
        self.regex.is_match(text) || self.shortened(text).is_some_and(|it| self.regex.is_match(it))
    }

    /// The first match that starts at byte `from` or later.
    pub fn captures_at<'t>(&self, text: &'t str, from: usize) -> Option<Captures<'t>> {
        let texts = [text].into_iter().chain(self.shortened(text)).filter(|it| from <= it.len());
        let found = texts.filter_map(|text| self.regex.captures_at(text, from));
        found.min_by_key(|found| found.get_match().start())
    }

    /// Matches that do not overlap. An empty one may not touch the one before.
    pub fn captures_iter<'t>(&self, text: &'t str) -> impl Iterator<Item = Captures<'t>> {
        let mut last_end = None;
        std::iter::from_fn(move || {
            let mut found = self.captures_at(text, last_end.unwrap_or(0))?;
            if let Some(end) = last_end.filter(|&end| end == found.get_match().end()) {
                found = self.captures_at(text, end + text[end..].chars().next()?.len_utf8())?;
            }
            last_end = Some(found.get_match().end());
            Some(found)
        })
    }

    fn shortened<'t>(&self, text: &'t str) -> Option<&'t str> {
        text.strip_suffix('\n').filter(|_| self.has_dollar)
    }

    fn is(&self, pattern: &str, options: &str) -> bool {
        self.source == pattern && self.options == options
    }

    pub fn accepts(&self, value: &Bson) -> bool {
        match value {
            Bson::String(text) | Bson::Symbol(text) => self.is_match(text),
            Bson::RegularExpression(stored) => {
                self.is(stored.pattern.as_str(), stored.options.as_str())
            }
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dollar_matches_before_a_final_newline() {
        let found = |pattern: &str, text: &'static str| {
            let pattern = Pattern::new(pattern, "").unwrap();
            let all = Vec::from_iter(pattern.captures_iter(text).map(|it| it.get_match().as_str()));
            assert_eq!(pattern.is_match(text), !all.is_empty());
            all
        };
        assert_eq!(found("^ok$", "ok\n"), ["ok"]);
        assert_eq!(found(r"\s*$", "a \n"), [" \n"]);
        assert_eq!(found("$", "a\n"), ["", ""]);
        for (pattern, text) in [("^ok$", "ok\n\n"), ("^ok$", "ok\nno"), (r"ok\z", "ok\n")] {
            assert!(found(pattern, text).is_empty(), "{pattern} {text:?}");
        }
    }
}
