//! Regular expressions. They match in linear time, so they have no lookaround or backreferences.

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;

use bson::Bson;
use regex::{Regex, RegexBuilder};

use super::pcre;
use crate::error::{Error, Result};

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
    /// At most this much memory.
    pub bytes: usize,
}

impl Pattern {
    pub fn new(pattern: &str, options: &str) -> Result<Self> {
        if let Some(flag) = options.chars().find(|flag| !"imsxu".contains(*flag)) {
            let message = format!("{flag:?} is not a regular expression option; use i, m, s or x");
            return Err(Error::invalid(51108, message));
        } else if pattern.len() > MAX_SOURCE_BYTES {
            let message =
                format!("a regular expression has at most {MAX_SOURCE_BYTES} bytes; use $in");
            return Err(Error::invalid(51091, message));
        }
        let refuse = |why: &dyn Display| {
            Error::invalid(
                51091,
                format!("the regular expression {pattern:?} cannot be used: {why}"),
            )
        };
        let respelled =
            pcre::respell(pattern, options.contains('x')).map_err(|why| refuse(&why))?;
        let mut builder = RegexBuilder::new(&respelled);
        builder
            .case_insensitive(options.contains('i'))
            .multi_line(options.contains('m'))
            .dot_matches_new_line(options.contains('s'))
            .ignore_whitespace(options.contains('x'));
        for bytes in SIZES {
            let (source, options) = (pattern.into(), options.into());
            match builder.size_limit(bytes).build() {
                Ok(regex) => return Ok(Self { regex, source, options, bytes }),
                Err(regex::Error::CompiledTooBig(_)) => {}
                Err(why) => {
                    // The lines before the last quote the respelled pattern, which nobody wrote.
                    let why = why.to_string();
                    let why = why.lines().last().unwrap_or_default();
                    return Err(refuse(&why.trim_start_matches("error: ")));
                }
            }
        }
        Err(refuse(&"it compiles to over 10 MiB; repeat less with {}"))
    }

    /// As [`Self::new`], for an expression that names its pattern anew for each document.
    pub fn cached(pattern: &str, options: &str) -> Result<Rc<Self>> {
        const KEPT: usize = 16;
        thread_local!(static RECENT: RefCell<Vec<Rc<Pattern>>> = RefCell::default());
        RECENT.with_borrow_mut(|recent| {
            if let Some(known) = recent.iter().find(|known| known.is(pattern, options)) {
                return Ok(known.clone());
            }
            let compiled = Rc::new(Self::new(pattern, options)?);
            recent.truncate(KEPT - 1);
            recent.insert(0, compiled.clone());
            Ok(compiled)
        })
    }

    pub fn regex(&self) -> &Regex {
        &self.regex
    }

    fn is(&self, pattern: &str, options: &str) -> bool {
        self.source == pattern && self.options == options
    }

    pub fn accepts(&self, value: &Bson) -> bool {
        match value {
            Bson::String(text) | Bson::Symbol(text) => self.regex.is_match(text),
            Bson::RegularExpression(stored) => {
                self.is(stored.pattern.as_str(), stored.options.as_str())
            }
            _ => false,
        }
    }
}
