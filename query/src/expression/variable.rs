//! `$$` names, and what they stand for while an expression is evaluated.
//!
//! A name is resolved as it is parsed: to a constant, or to a *slot*, which is the number of local
//! variables that were in scope where it was defined.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bson::{Bson, Document};

use super::Expr;
use super::limit::{
    CancelCheck, EXCEEDED_MEMORY_LIMIT, NEVER_CANCELLED, SizeLimit, Usage, UsageGuard,
};
use crate::error::{Error, ErrorKind, Result, code};
use crate::lifetime::Lifetime;
use crate::value::{FieldPath, Value, footprint};

/// The limit for one `let` or `vars`. It keeps the linear search for a name short.
const MAX_VARIABLES: usize = 1000;
/// A short pipeline could otherwise fill any memory, by naming a large constant many times.
const MAX_PARSED_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Variable {
    Root,
    /// A slot, and perhaps a path within its value.
    Local(usize, Option<FieldPath>),
    /// `$rand`. It is no operator, because operators are pure functions and may be folded.
    Random,
}

/// The names that may be used where an expression is parsed. Constants fold into it.
#[derive(Clone, Debug, Default)]
pub struct Variables {
    /// A later one hides an earlier one of the same name.
    constants: Arc<Vec<(String, Arc<Value>)>>,
    /// By slot. These hide constants.
    locals: Arc<Vec<String>>,
    /// Whether what is parsed here might never be evaluated.
    in_branch: bool,
    /// The query's lifetime, so that folding a slow constant can be cancelled.
    lifetime: Option<Arc<Lifetime>>,
    /// The bytes that parsing has allocated so far, beyond copies of the source.
    parsed_bytes: Arc<AtomicUsize>,
}

impl Variables {
    pub fn within(lifetime: Arc<Lifetime>) -> Self {
        Self { lifetime: Some(lifetime), ..Self::default() }
    }

    /// Fails once the query is cancelled or its time is up.
    pub fn check(&self) -> Result<()> {
        self.lifetime.as_ref().map_or(Ok(()), |lifetime| lifetime.check())
    }

    /// The same names with no bytes charged, for parsing a pipeline again.
    pub fn for_reparse(&self) -> Self {
        Self { parsed_bytes: Arc::default(), ..self.clone() }
    }

    /// Counts memory that the parsed pipeline will hold.
    pub fn charge(&self, bytes: usize) -> Result<()> {
        if self.parsed_bytes.fetch_add(bytes, Relaxed) + bytes <= MAX_PARSED_BYTES {
            return self.check();
        }
        let message = format!(
            "a query's computed constants, uses of variables and regular expressions take at most \
             {} MiB; name large values fewer times, and join patterns with |",
            MAX_PARSED_BYTES >> 20
        );
        Err(Error::new(ErrorKind::MemoryLimit, EXCEEDED_MEMORY_LIMIT, message))
    }

    /// The value of an expression that reads no document.
    pub fn evaluate(&self, expr: &Expr) -> Result<Value> {
        expr.evaluate(&Scope::cancellable(&Document::new(), &|| self.check())?)
    }

    pub fn constants(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.constants.iter().map(|(name, value)| (name.as_str(), &**value))
    }

    pub fn with_constant(mut self, name: &str, value: Value) -> Self {
        Arc::make_mut(&mut self.constants).push((name.into(), Arc::new(value)));
        self
    }

    /// Adds the fields of a `let`, whose expressions may read no document.
    pub fn with_let(self, definitions: &Document) -> Result<Self> {
        Self::check_count(definitions)?;
        let mut limit = SizeLimit::default();
        definitions.iter().try_fold(self, |variables, (name, source)| {
            Self::check_name(name)?;
            let expr = Expr::parse(source, &variables)?;
            if reads_document(&expr) {
                bail!(4890500, "the variable {name} reads a field; give it a value");
            }
            let value = variables.evaluate(&expr)?;
            limit.add(value.as_ref())?;
            Ok(variables.with_constant(name, value))
        })
    }

    pub fn check_count(definitions: &Document) -> Result<()> {
        if definitions.len() <= MAX_VARIABLES {
            return Ok(());
        }
        bail!(
            code::OVERFLOW,
            "a let defines at most {MAX_VARIABLES} variables; make them the fields of one object"
        )
    }

    /// Refuses a name that a pipeline may not define.
    pub fn check_name(name: &str) -> Result<()> {
        check_characters(name, char::is_ascii_lowercase)
    }

    /// Gives the name the next slot.
    pub fn with_local(mut self, name: &str) -> Self {
        Arc::make_mut(&mut self.locals).push(name.into());
        self
    }

    /// The number of slots in use.
    pub(super) fn depth(&self) -> usize {
        self.locals.len()
    }

    pub(super) fn in_branch(&self) -> Self {
        Self { in_branch: true, ..self.clone() }
    }

    pub(super) fn is_in_branch(&self) -> bool {
        self.in_branch
    }

    fn slot(&self, name: &str) -> Option<usize> {
        self.locals.iter().rposition(|known| known == name)
    }

    /// A field of `$$CURRENT`, which `$let` may have redefined.
    pub(super) fn field(&self, path: FieldPath) -> Expr {
        match self.slot("CURRENT") {
            Some(slot) => Expr::Variable(Variable::Local(slot, Some(path))),
            None => Expr::Field(path),
        }
    }
}

fn reads_document(expr: &Expr) -> bool {
    matches!(expr, Expr::Field(_) | Expr::Variable(Variable::Root))
        || expr.children().into_iter().any(reads_document)
}

fn check_characters(name: &str, may_start: fn(&char) -> bool) -> Result<()> {
    let starts_well = name.starts_with(|first: char| may_start(&first) || !first.is_ascii());
    if starts_well && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || !c.is_ascii()) {
        return Ok(());
    }
    bail!(
        code::FAILED_TO_PARSE,
        "{name:?} cannot name a variable; start with a lowercase letter, and go on with letters, \
         digits or _"
    )
}

/// What an expression is evaluated against: a document, and the values of local variables.
pub struct Scope<'a> {
    root: &'a Document,
    frame: Frame<'a>,
}

enum Frame<'a> {
    Outermost(Usage<'a>),
    /// The values of the slots from `first` on.
    Inner {
        first: usize,
        values: &'a [Value],
        outer: &'a Scope<'a>,
    },
}

impl<'a> Scope<'a> {
    pub fn of(root: &'a Document) -> Self {
        Self { root, frame: Frame::Outermost(Usage::new(NEVER_CANCELLED)) }
    }

    /// Calls `check` now, and again whenever an expression has worked for a while.
    pub fn cancellable(root: &'a Document, check: CancelCheck<'a>) -> Result<Self> {
        check().map(|()| Self { root, frame: Frame::Outermost(Usage::new(check)) })
    }

    /// The same scope, with these values for the slots from `first` on.
    pub fn with(&'a self, first: usize, values: &'a [Value]) -> Self {
        Self { root: self.root, frame: Frame::Inner { first, values, outer: self } }
    }

    pub fn root(&self) -> &'a Document {
        self.root
    }

    pub(super) fn get(&self, variable: &Variable) -> Value {
        match variable {
            Variable::Root => Some(self.root.clone().into()),
            Variable::Local(slot, None) => self.local(*slot).cloned(),
            Variable::Local(slot, Some(path)) => path.value_within(self.local(*slot)?),
            Variable::Random => Some(sonde_cluster::clock::random::<f64>().into()),
        }
    }

    fn local(&self, slot: usize) -> Option<&Bson> {
        let Frame::Inner { first, values, outer } = self.frame else { return None };
        match slot.checked_sub(first) {
            Some(at) => values.get(at)?.as_ref(),
            None => outer.local(slot),
        }
    }

    pub(super) fn hold(&self) -> UsageGuard<'_> {
        match &self.frame {
            Frame::Outermost(usage) => usage.hold(),
            Frame::Inner { outer, .. } => outer.hold(),
        }
    }
}

/// Parses what follows `$$`: a name, and perhaps a path within it.
pub(super) fn parse(text: &str, variables: &Variables) -> Result<Expr> {
    let (name, path) = text.split_once('.').map_or((text, None), |(name, path)| (name, Some(path)));
    check_characters(name, char::is_ascii_alphabetic)?;
    FieldPath::parse(text)?;
    let path = path.map(FieldPath::lenient);
    if let Some(slot) = variables.slot(name) {
        return Ok(Expr::Variable(Variable::Local(slot, path)));
    }
    if let Some((_, value)) = variables.constants.iter().rfind(|known| known.0 == name) {
        let value = match (&**value, path) {
            (Some(value), Some(path)) => path.value_within(value),
            (value, _) => value.clone(),
        };
        variables.charge(value.as_ref().map_or(0, footprint))?;
        return Ok(Expr::Constant(value));
    }
    match (name, path) {
        ("ROOT" | "CURRENT", None) => Ok(Expr::Variable(Variable::Root)),
        ("ROOT" | "CURRENT", Some(path)) => Ok(Expr::Field(path)),
        ("REMOVE", _) => Ok(Expr::Constant(None)),
        _ => {
            let defined =
                variables.constants.iter().map(|known| &known.0).chain(&*variables.locals);
            let known =
                ["ROOT", "CURRENT", "REMOVE"].into_iter().chain(defined.map(String::as_str));
            Err(Error::unsupported(17276, "variable", &format!("$${name}"), known))
        }
    }
}
