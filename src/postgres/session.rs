//! A connection's statements, settings and transaction.

use std::collections::HashMap;

use pgwire::messages::extendedquery::PortalSuspended;
use pgwire::messages::response::{
    CommandComplete, EmptyQueryResponse, ReadyForQuery, TransactionStatus,
};
use pgwire::messages::startup::ParameterStatus;
use pgwire::messages::{PgWireBackendMessage as Reply, PgWireFrontendMessage as Message};
use sonde_sql::{Parameter, Query, Settings, Statement};

use super::extended::Prepared;
use super::portal::{Formats, Portal, Results};
use super::wire::Writer;
use super::{Result, refuse};
use crate::operations::{Context, sql};

/// Each may hold a running query.
const MAX_PORTALS: usize = 64;

pub struct Session {
    pub(super) cx: Context,
    pub(super) chosen: sonde_sql::Session,
    /// Those that it connected with, to which `RESET` returns.
    defaults: Settings,
    /// What the client has been told of each of [`Settings::REPORTED`].
    reported: [Option<String>; Settings::REPORTED.len()],
    transaction: Option<Transaction>,
    pub(super) prepared: HashMap<String, Prepared>,
    /// Cursors too. The unnamed portal's name is empty.
    pub(super) portals: HashMap<String, Portal>,
}

struct Transaction {
    has_failed: bool,
    after_rollback: Settings,
    after_commit: Settings,
}

impl Session {
    pub fn new(cx: Context, chosen: sonde_sql::Session) -> Self {
        let (defaults, reported) = (chosen.settings.clone(), Default::default());
        Self {
            cx,
            chosen,
            defaults,
            reported,
            transaction: None,
            prepared: HashMap::new(),
            portals: HashMap::new(),
        }
    }

    pub async fn answer(&mut self, message: Message, writer: &mut Writer) -> Result<()> {
        match message {
            Message::Query(query) => self.run_all(query.query, writer).await,
            Message::Parse(parse) => self.prepare(parse, writer).await,
            Message::Bind(bind) => self.bind(bind, writer),
            Message::Describe(describe) => self.describe(describe, writer).await,
            Message::Execute(execute) => self.execute(execute, writer).await,
            Message::Close(close) => self.close(close, writer),
            Message::Flush(_) => writer.flush().await,
            // A client that began a COPY FROM goes on sending after its refusal.
            Message::Sync(_)
            | Message::CopyData(_)
            | Message::CopyDone(_)
            | Message::CopyFail(_) => Ok(()),
            _ => refuse!(PROTOCOL_VIOLATION, "that message is not expected after the start"),
        }
    }

    /// Ends a cycle of messages: reports the settings that have changed, and the transaction's state.
    pub async fn get_ready(&mut self, writer: &mut Writer) -> Result<()> {
        for (name, reported) in Settings::REPORTED.into_iter().zip(&mut self.reported) {
            let value = self.chosen.settings.get(name)?;
            if reported.replace(value.clone()).as_ref() != Some(&value) {
                writer.send(Reply::ParameterStatus(ParameterStatus::new(name.into(), value)))?;
            }
        }
        let status = match &self.transaction {
            Some(Transaction { has_failed: true, .. }) => TransactionStatus::Error,
            Some(_) => TransactionStatus::Transaction,
            None => {
                self.portals.retain(|_, portal| portal.is_held);
                TransactionStatus::Idle
            }
        };
        writer.send(Reply::ReadyForQuery(ReadyForQuery::new(status)))?;
        writer.flush().await?;
        writer.buffer = Default::default();
        Ok(())
    }

    pub fn fail(&mut self) {
        self.transaction.iter_mut().for_each(|it| it.has_failed = true);
    }

    async fn run_all(&mut self, text: String, writer: &mut Writer) -> Result<()> {
        let statements = sonde_sql::parse(text).await?;
        if statements.is_empty() {
            writer.send(Reply::EmptyQueryResponse(EmptyQueryResponse::new()))?;
        }
        for statement in statements {
            let mut portal = Portal::new(Some(statement), Vec::new(), None);
            if let Some(columns) = self.columns(&mut portal).await? {
                writer.send(columns.description())?;
            }
            self.run(&mut portal, None, writer).await?;
        }
        Ok(())
    }

    pub(super) fn add_portal(&mut self, name: String, portal: Portal) -> Result<()> {
        if !name.is_empty() && self.portals.contains_key(&name) {
            refuse!(DUPLICATE_CURSOR, "cursor {name:?} already exists");
        } else if !name.is_empty() && self.portals.len() >= MAX_PORTALS {
            refuse!(
                PROGRAM_LIMIT_EXCEEDED,
                "a connection may have {MAX_PORTALS} open cursors; close some"
            );
        }
        self.portals.insert(name, portal);
        Ok(())
    }

    /// One that fails or is cancelled before it is put back is closed, so it cannot seem complete.
    pub(super) fn take_portal(&mut self, name: &str) -> Result<Portal> {
        match self.portals.remove(name) {
            Some(portal) => Ok(portal),
            None => refuse!(INVALID_CURSOR_NAME, "cursor {name:?} does not exist"),
        }
    }

    fn check_transaction(&self, statement: &Statement) -> Result<()> {
        let ends_it = matches!(
            statement,
            Statement::Commit | Statement::Rollback | Statement::RollbackToSavepoint
        );
        if self.transaction.as_ref().is_some_and(|it| it.has_failed) && !ends_it {
            refuse!(
                IN_FAILED_SQL_TRANSACTION,
                "current transaction is aborted, commands ignored until end of transaction block"
            );
        }
        Ok(())
    }

    async fn open(&mut self, query: &Query, parameters: &[Parameter]) -> Result<Results> {
        let cursor =
            sql::run(&self.cx.clone(), self.chosen.clone(), query.clone(), parameters.into())
                .await?;
        Ok(Results::new(cursor))
    }

    /// The columns of a portal that gives rows. It starts the query.
    pub(super) async fn columns(
        &mut self,
        portal: &mut Portal,
    ) -> Result<Option<super::portal::Columns>> {
        portal.statement.iter().try_for_each(|it| self.check_transaction(it))?;
        let source = match &portal.statement {
            Some(Statement::Query(query)) if portal.results.is_none() => {
                portal.results = Some(self.open(query, &portal.parameters).await?);
                &*portal
            }
            Some(Statement::Fetch { cursor, .. }) => match self.portals.get(cursor) {
                Some(cursor) => cursor,
                None => refuse!(INVALID_CURSOR_NAME, "cursor {cursor:?} does not exist"),
            },
            _ => &*portal,
        };
        let formats = portal.formats.as_ref().or(source.formats.as_ref());
        source.results.as_ref().map(|results| results.columns(formats)).transpose()
    }

    /// Sends at most `limit` rows. The portal can then be run again for more.
    pub(super) async fn run(
        &mut self,
        portal: &mut Portal,
        limit: Option<usize>,
        writer: &mut Writer,
    ) -> Result<()> {
        let columns = self.columns(portal).await?;
        let zone = self.chosen.settings.zone.clone();
        let tag = match (portal.statement.clone(), columns, &mut portal.results) {
            (None, ..) => return writer.send(Reply::EmptyQueryResponse(EmptyQueryResponse::new())),
            (_, Some(columns), Some(results)) => {
                match results.send(&columns, &zone, limit, writer).await? {
                    sent if Some(sent) == limit => {
                        return writer.send(Reply::PortalSuspended(PortalSuspended::new()));
                    }
                    sent => format!("SELECT {sent}"),
                }
            }
            (Some(Statement::Fetch { cursor: name, count }), Some(columns), _) => {
                let mut cursor = self.take_portal(&name)?;
                let Some(results) = &mut cursor.results else {
                    refuse!(INVALID_CURSOR_NAME, "{name:?} gives no rows")
                };
                let sent = results.send(&columns, &zone, count, writer).await?;
                self.portals.insert(name, cursor);
                format!("FETCH {sent}")
            }
            (Some(Statement::Copy(query, format)), ..) => {
                let sent = self
                    .open(&query, &portal.parameters)
                    .await?
                    .copy(&format, &zone, writer)
                    .await?;
                format!("COPY {sent}")
            }
            (Some(Statement::Declare { cursor: name, query, is_binary, is_held }), ..) => {
                if self.transaction.is_none() && !is_held {
                    refuse!(
                        NO_ACTIVE_SQL_TRANSACTION,
                        "DECLARE CURSOR can only be used in transaction blocks, or WITH HOLD"
                    );
                }
                let results = Some(self.open(&query, &portal.parameters).await?);
                let formats = Some(Formats(vec![is_binary.into()]));
                self.add_portal(
                    name,
                    Portal {
                        results,
                        is_held,
                        ..Portal::new(Some(Statement::Query(query)), Vec::new(), formats)
                    },
                )?;
                "DECLARE CURSOR".into()
            }
            (Some(other), ..) => self.change(other)?.into(),
        };
        writer.send(Reply::CommandComplete(CommandComplete::new(tag)))
    }

    /// Runs a statement that only changes the session, and gives its tag.
    fn change(&mut self, statement: Statement) -> Result<&'static str> {
        let settings = &mut self.chosen.settings;
        Ok(match statement {
            Statement::Set { name, value, is_local } => {
                let lasting =
                    self.transaction.as_mut().filter(|_| !is_local).map(|it| &mut it.after_commit);
                lasting
                    .into_iter()
                    .try_for_each(|it| it.set(&name, value.as_deref(), &self.defaults))?;
                if !is_local || self.transaction.is_some() {
                    settings.set(&name, value.as_deref(), &self.defaults)?;
                }
                "SET"
            }
            Statement::ResetAll => {
                *settings = self.defaults.clone();
                self.transaction.iter_mut().for_each(|it| it.after_commit = settings.clone());
                "RESET"
            }
            Statement::Discard => {
                self.prepared.clear();
                self.portals.clear();
                self.change(Statement::ResetAll).map(|_| "DISCARD ALL")?
            }
            Statement::Begin => {
                let (after_rollback, after_commit) = (settings.clone(), settings.clone());
                self.transaction.get_or_insert(Transaction {
                    has_failed: false,
                    after_rollback,
                    after_commit,
                });
                "BEGIN"
            }
            Statement::Commit | Statement::Rollback => {
                let ended = self.transaction.take();
                let commits = matches!(statement, Statement::Commit)
                    && !ended.as_ref().is_some_and(|it| it.has_failed);
                ended.into_iter().for_each(|it| {
                    *settings = if commits { it.after_commit } else { it.after_rollback }
                });
                self.portals.retain(|_, portal| portal.is_held);
                if commits { "COMMIT" } else { "ROLLBACK" }
            }
            Statement::RollbackToSavepoint => {
                self.transaction.iter_mut().for_each(|it| it.has_failed = false);
                "ROLLBACK"
            }
            Statement::Close(Some(name)) => self.take_portal(&name).map(|_| "CLOSE CURSOR")?,
            Statement::Close(None) => {
                self.portals.clear();
                "CLOSE CURSOR ALL"
            }
            Statement::Deallocate(name) => {
                self.prepared.retain(|own, _| name.as_ref().is_some_and(|name| name != own));
                if name.is_some() { "DEALLOCATE" } else { "DEALLOCATE ALL" }
            }
            Statement::Ignored(tag) => tag,
            _ => refuse!(INVALID_CURSOR_NAME, "that cursor gives no rows"),
        })
    }
}
