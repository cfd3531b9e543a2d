//! Parses text into the statements that Sonde runs, and refuses the rest by name.

use std::ops::ControlFlow;
use std::sync::Arc;

use datafusion::sql::sqlparser::ast::{
    self, CloseCursor, ContextModifier, CopyLegacyCsvOption, CopyLegacyOption, CopyOption,
    CopySource, CopyTarget, Expr, FetchDirection, Ident, Reset, Set, SetExpr, Visit, Visitor,
};
use datafusion::sql::sqlparser::dialect::PostgreSqlDialect;
use datafusion::sql::sqlparser::parser::Parser;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};

use crate::error::{Error, Result, refuse, state};
use crate::syntax::folded;

pub const MAX_TEXT_BYTES: usize = 1 << 20;
/// These two keep the recursion over a statement within a thread's stack.
const MAX_WORDS: usize = 20_000;
const MAX_DEPTH: usize = 1000;

/// The first words of statements that would change something, whether or not the parser knows them.
const WRITES: &str = "ALTER ANALYZE CALL CLUSTER COMMENT CREATE DELETE DO DROP GRANT IMPORT INSERT LOAD \
                      LOCK MERGE REFRESH REINDEX REVOKE TRUNCATE UPDATE VACUUM";

#[derive(Clone, Debug)]
pub enum Statement {
    Query(Query),
    /// `COPY (query) TO STDOUT`.
    Copy(Query, CopyFormat),
    Declare {
        cursor: String,
        query: Query,
        is_binary: bool,
        is_held: bool,
    },
    /// With no count, all that are left.
    Fetch {
        cursor: String,
        count: Option<usize>,
    },
    /// Of one cursor, or of all.
    Close(Option<String>),
    /// Of one prepared statement, or of all.
    Deallocate(Option<String>),
    /// With no value, the setting returns to its default.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    ResetAll,
    Discard,
    Begin,
    Commit,
    Rollback,
    RollbackToSavepoint,
    /// One with no effect where nothing is written, and the tag that answers it.
    Ignored(&'static str),
}

#[derive(Clone, Debug)]
pub struct Query {
    pub text: Arc<str>,
    pub(crate) tree: Arc<ast::Query>,
    pub(crate) explain: Option<Explain>,
    /// The highest of its `$1`, `$2` and so on.
    pub parameters: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Explain {
    Plan,
    Analyze,
}

#[derive(Clone, Debug, Default)]
pub struct CopyFormat {
    pub is_csv: bool,
    pub has_header: bool,
    pub delimiter: Option<char>,
    pub null: Option<String>,
}

pub(crate) fn parse(text: &str) -> Result<Vec<Statement>> {
    if text.len() > MAX_TEXT_BYTES {
        refuse!(
            PROGRAM_LIMIT_EXCEEDED,
            "the statement is over 1 MiB; put long lists in a plain collection"
        );
    }
    let dialect = PostgreSqlDialect {};
    let tokens =
        Tokenizer::new(&dialect, text.trim_start_matches('\u{feff}')).tokenize_with_location();
    let tokens =
        tokens.map_err(|why| Error::new(state::SYNTAX_ERROR, format!("syntax error: {why}")))?;
    let is_word = |token: &Token| {
        use Token::{Comma, Number, Placeholder, SingleQuotedString, Whitespace};
        !matches!(
            token,
            Whitespace(_) | Comma | Number(..) | SingleQuotedString(_) | Placeholder(_)
        )
    };
    if tokens.iter().filter(|it| is_word(&it.token)).count() > MAX_WORDS {
        refuse!(
            PROGRAM_LIMIT_EXCEEDED,
            "the statement has over {MAX_WORDS} words and operators; use IN for lists"
        );
    }
    for statement in tokens.split(|it| it.token == Token::SemiColon) {
        if let Some(Token::Word(first)) =
            statement.iter().map(|it| &it.token).find(|it| is_word(it))
            && let Some(name) = WRITES.split(' ').find(|it| it.eq_ignore_ascii_case(&first.value))
        {
            return Err(read_only(name));
        }
    }
    let all = Parser::new(&dialect).with_tokens_with_locations(tokens).parse_statements()?;
    let whole = Some(text).filter(|_| all.len() == 1);
    all.into_iter().map(|statement| classify(statement, whole)).collect()
}

fn read_only(what: &str) -> Error {
    let remedy = "SQL only reads: write with `sonde import`, `sonde update` or a MongoDB driver";
    Error::new(state::READ_ONLY_SQL_TRANSACTION, format!("cannot execute {what}; {remedy}"))
}

/// `text` is the statement as it was written, where that is known.
fn classify(statement: ast::Statement, text: Option<&str>) -> Result<Statement> {
    use ast::Statement as Parsed;
    let set =
        |name: String, value: Option<String>, is_local| Statement::Set { name, value, is_local };
    Ok(match statement {
        Parsed::Query(tree) => Statement::Query(Query::new(*tree, text)?),
        Parsed::Explain { statement, analyze, options, .. } => {
            let Statement::Query(query) = classify(*statement, None)? else {
                refuse!(FEATURE_NOT_SUPPORTED, "only a SELECT can be explained");
            };
            let runs = analyze || options.iter().flatten().any(|it| folded(&it.name) == "analyze");
            Statement::Query(Query {
                explain: Some(if runs { Explain::Analyze } else { Explain::Plan }),
                ..query
            })
        }
        Parsed::ShowVariable { variable } => {
            let name = match Vec::from_iter(variable.iter().map(folded)).join(".").as_str() {
                "time.zone" | "timezone" => "TimeZone".into(),
                "transaction.isolation.level" => "transaction_isolation".into(),
                other => other.to_owned(),
            };
            let (value, column) =
                (ast::Value::SingleQuotedString(name.clone()), Ident::with_quote('"', name));
            Statement::Query(Query::of_text(&format!(
                "SELECT current_setting({value}) AS {column}"
            ))?)
        }
        Parsed::Copy { to: false, .. } => return Err(read_only("COPY FROM")),
        Parsed::Copy { source, target: CopyTarget::Stdout, options, legacy_options, .. } => {
            let query = match source {
                CopySource::Query(tree) => Query::new(*tree, None)?,
                CopySource::Table { table_name, columns } => {
                    let columns = Vec::from_iter(columns.iter().map(Ident::to_string)).join(", ");
                    let columns = if columns.is_empty() { "*" } else { &columns };
                    Query::of_text(&format!("SELECT {columns} FROM {table_name}"))?
                }
            };
            Statement::Copy(query, CopyFormat::new(options, legacy_options)?)
        }
        Parsed::Copy { .. } => {
            refuse!(
                INSUFFICIENT_PRIVILEGE,
                "COPY to a file or a program is refused; use TO STDOUT, or psql's \\copy"
            )
        }
        Parsed::Declare { mut stmts } if stmts.len() == 1 => {
            let ast::Declare { names, binary, hold, for_query, .. } = stmts.remove(0);
            let (Some(name), Some(tree)) = (names.first(), for_query) else {
                refuse!(SYNTAX_ERROR, "write it like DECLARE name CURSOR FOR SELECT ...");
            };
            let (is_binary, is_held) = (binary == Some(true), hold == Some(true));
            Statement::Declare {
                cursor: folded(name),
                query: Query::new(*tree, None)?,
                is_binary,
                is_held,
            }
        }
        Parsed::Fetch { name, direction, into: None, .. } => {
            let count = match direction {
                FetchDirection::Next | FetchDirection::Forward { limit: None } => Some(Some(1)),
                FetchDirection::All | FetchDirection::ForwardAll => Some(None),
                FetchDirection::Count { limit }
                | FetchDirection::Forward { limit: Some(limit) } => {
                    limit.to_string().parse().ok().map(Some)
                }
                _ => None,
            };
            let Some(count) = count else {
                refuse!(FEATURE_NOT_SUPPORTED, "a cursor can only fetch forward")
            };
            Statement::Fetch { cursor: folded(&name), count }
        }
        Parsed::Close { cursor: CloseCursor::All } => Statement::Close(None),
        Parsed::Close { cursor: CloseCursor::Specific { name } } => {
            Statement::Close(Some(folded(&name)))
        }
        Parsed::Deallocate { name, .. } => {
            Statement::Deallocate(Some(folded(&name)).filter(|it| it != "all"))
        }
        Parsed::Set(Set::SetTimeZone { local, value }) => {
            set("timezone".into(), setting_text(&[value]), local)
        }
        Parsed::Set(Set::SingleAssignment { scope, variable, values, .. }) => {
            set(variable.to_string(), setting_text(&values), scope == Some(ContextModifier::Local))
        }
        Parsed::Set(Set::SetNames { charset_name, .. }) => {
            set("client_encoding".into(), Some(charset_name.value), false)
        }
        Parsed::Reset(reset) => match reset.reset {
            Reset::ALL => Statement::ResetAll,
            Reset::ConfigurationParameter(name) => set(name.to_string(), None, false),
        },
        Parsed::Discard { .. } => Statement::Discard,
        Parsed::StartTransaction { modes, statements, .. } if statements.is_empty() => {
            check_isolation(&modes).map(|()| Statement::Begin)?
        }
        Parsed::Set(Set::SetTransaction { modes, snapshot: None, .. }) => {
            check_isolation(&modes).map(|()| Statement::Ignored("SET"))?
        }
        Parsed::Commit { .. } => Statement::Commit,
        Parsed::Rollback { savepoint: None, .. } => Statement::Rollback,
        Parsed::Rollback { .. } => Statement::RollbackToSavepoint,
        Parsed::Savepoint { .. } => Statement::Ignored("SAVEPOINT"),
        Parsed::ReleaseSavepoint { .. } => Statement::Ignored("RELEASE"),
        other => {
            let text = other.to_string();
            let name = Vec::from_iter(text.split(' ').take(2)).join(" ");
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "{name} is not supported; SQL here only reads, with SELECT"
            )
        }
    })
}

fn check_isolation(modes: &[ast::TransactionMode]) -> Result<()> {
    use ast::TransactionIsolationLevel::{ReadCommitted, ReadUncommitted};
    for mode in modes {
        if let ast::TransactionMode::IsolationLevel(level) = mode
            && !matches!(level, ReadCommitted | ReadUncommitted)
        {
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "{level} is not supported; each statement sees the latest writes, as in READ COMMITTED"
            );
        }
    }
    Ok(())
}

/// `None` for `DEFAULT`.
fn setting_text(values: &[Expr]) -> Option<String> {
    let text = |value: &Expr| match value {
        Expr::Value(it) => it.value.clone().into_string().unwrap_or_else(|| it.to_string()),
        Expr::Identifier(it) => it.value.clone(),
        other => other.to_string(),
    };
    let is_default = |name: &Ident| matches!(folded(name).as_str(), "default" | "local");
    match values {
        [Expr::Identifier(name)] if is_default(name) => None,
        _ => Some(Vec::from_iter(values.iter().map(text)).join(", ")),
    }
}

impl CopyFormat {
    fn new(options: Vec<CopyOption>, legacy: Vec<CopyLegacyOption>) -> Result<Self> {
        let unsupported = |option: &dyn ToString| {
            let why = format!(
                "COPY's {} is not supported; use FORMAT csv or text, HEADER, DELIMITER and NULL",
                option.to_string()
            );
            Err(Error::new(state::FEATURE_NOT_SUPPORTED, why))
        };
        let mut format = Self::default();
        for option in options {
            match option {
                CopyOption::Format(name) if folded(&name) == "csv" => format.is_csv = true,
                CopyOption::Format(name) if folded(&name) == "text" => format.is_csv = false,
                CopyOption::Header(has_header) => format.has_header = has_header,
                CopyOption::Delimiter(delimiter) => format.delimiter = Some(delimiter),
                CopyOption::Null(text) => format.null = Some(text),
                other => return unsupported(&other),
            }
        }
        for option in legacy {
            match option {
                CopyLegacyOption::Csv(more)
                    if more.iter().all(|it| *it == CopyLegacyCsvOption::Header) =>
                {
                    (format.is_csv, format.has_header) =
                        (true, format.has_header || !more.is_empty());
                }
                CopyLegacyOption::Header => format.has_header = true,
                CopyLegacyOption::Delimiter(delimiter) => format.delimiter = Some(delimiter),
                CopyLegacyOption::Null(text) => format.null = Some(text),
                other => return unsupported(&other),
            }
        }
        Ok(format)
    }
}

impl Query {
    fn new(tree: ast::Query, text: Option<&str>) -> Result<Self> {
        let mut check = Check::default();
        if let ControlFlow::Break(refusal) = tree.visit(&mut check) {
            return Err(refusal);
        }
        let text = text.map_or_else(|| tree.to_string().into(), Arc::from);
        Ok(Self { text, tree: Arc::new(tree), explain: None, parameters: check.parameters })
    }

    fn of_text(text: &str) -> Result<Self> {
        Self::new(
            *Parser::new(&PostgreSqlDialect {}).try_with_sql(text)?.parse_query()?,
            Some(text),
        )
    }
}

/// Looks for writes inside a query, measures its depth, and counts its parameters.
#[derive(Default)]
struct Check {
    depth: usize,
    parameters: usize,
}

impl Visitor for Check {
    type Break = Error;

    fn pre_visit_statement(&mut self, inner: &ast::Statement) -> ControlFlow<Error> {
        ControlFlow::Break(read_only(inner.to_string().split(' ').next().unwrap_or_default()))
    }

    fn pre_visit_select(&mut self, select: &ast::Select) -> ControlFlow<Error> {
        select
            .into
            .as_ref()
            .map_or(ControlFlow::Continue(()), |_| ControlFlow::Break(read_only("SELECT INTO")))
    }

    fn pre_visit_query(&mut self, query: &ast::Query) -> ControlFlow<Error> {
        let (mut body, mut depth) = (&*query.body, self.depth);
        while let SetExpr::SetOperation { left, .. } = body {
            (body, depth) = (left, depth + 1);
        }
        match query.locks.is_empty() {
            true => check_depth(depth),
            false => ControlFlow::Break(read_only("SELECT FOR UPDATE")),
        }
    }

    fn pre_visit_expr(&mut self, expr: &Expr) -> ControlFlow<Error> {
        self.parameters = self.parameters.max(crate::syntax::parameter_number(expr).unwrap_or(0));
        self.depth += 1;
        check_depth(self.depth)
    }

    fn post_visit_expr(&mut self, _: &Expr) -> ControlFlow<Error> {
        self.depth -= 1;
        ControlFlow::Continue(())
    }
}

fn check_depth(depth: usize) -> ControlFlow<Error> {
    if depth <= MAX_DEPTH {
        return ControlFlow::Continue(());
    }
    let why = format!("the statement has over {MAX_DEPTH} operators in a chain; use IN for lists");
    ControlFlow::Break(Error::new(state::PROGRAM_LIMIT_EXCEEDED, why))
}
