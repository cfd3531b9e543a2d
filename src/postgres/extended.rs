//! The extended protocol: Parse makes a prepared statement, Bind makes a portal of one, and Execute
//! runs that. A query is planned each time that it runs, since its tables may have gained columns.

use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::data::{NoData, ParameterDescription};
use pgwire::messages::extendedquery::{
    Bind, BindComplete, Close, CloseComplete, Describe, Execute, Parse, ParseComplete,
    TARGET_TYPE_BYTE_STATEMENT,
};
use sonde_sql::{MAX_TEXT_BYTES, Statement};

use super::portal::{Columns, Formats, Portal};
use super::session::Session;
use super::wire::Writer;
use super::{Result, refuse, values};
use crate::operations::sql;

/// What a connection's named statements may take together, counted by their text.
const MAX_PREPARED_BYTES: usize = 2 * MAX_TEXT_BYTES;
/// Each counts as at least so much.
const MIN_STATEMENT_BYTES: usize = 1 << 10;

pub struct Prepared {
    /// `None` if the text was empty.
    statement: Option<Statement>,
    bytes: usize,
    /// The OID of each parameter's type, or 0.
    parameter_types: Vec<u32>,
    /// The OIDs that a description has since given to those that had none.
    described_parameters: Vec<u32>,
    /// Those of its columns, as the client was last told them.
    column_types: Option<Vec<u32>>,
}

impl Session {
    pub(super) async fn prepare(&mut self, parse: Parse, writer: &mut Writer) -> Result<()> {
        let (name, bytes) =
            (parse.name.unwrap_or_default(), parse.query.len().max(MIN_STATEMENT_BYTES));
        let mut statements = sonde_sql::parse(parse.query).await?;
        if statements.len() > 1 {
            refuse!(SYNTAX_ERROR, "cannot insert multiple commands into a prepared statement");
        } else if !name.is_empty() && self.prepared.contains_key(&name) {
            refuse!(DUPLICATE_PREPARED_STATEMENT, "prepared statement {name:?} already exists");
        } else if !name.is_empty()
            && self.prepared.values().map(|it| it.bytes).sum::<usize>() > MAX_PREPARED_BYTES
        {
            refuse!(
                PROGRAM_LIMIT_EXCEEDED,
                "this connection has too many prepared statements; DEALLOCATE some"
            );
        }
        let (statement, parameter_types) = (statements.pop(), parse.type_oids);
        let bytes = bytes + name.len() + 4 * parameter_types.len();
        self.prepared.insert(
            name,
            Prepared {
                statement,
                bytes,
                parameter_types,
                described_parameters: Vec::new(),
                column_types: None,
            },
        );
        writer.send(Reply::ParseComplete(ParseComplete::new()))
    }

    fn prepared_mut(&mut self, name: &str) -> Result<&mut Prepared> {
        match self.prepared.get_mut(name) {
            Some(prepared) => Ok(prepared),
            None => {
                refuse!(INVALID_SQL_STATEMENT_NAME, "prepared statement {name:?} does not exist")
            }
        }
    }

    pub(super) fn bind(&mut self, bind: Bind, writer: &mut Writer) -> Result<()> {
        let name = bind.statement_name.unwrap_or_default();
        let prepared = self.prepared_mut(&name)?;
        let formats = Formats(bind.parameter_format_codes);
        let mut parameters = Vec::new();
        for (at, bytes) in bind.parameters.iter().enumerate() {
            let oid = prepared.described_parameters.get(at).or(prepared.parameter_types.get(at));
            parameters.push(values::parameter(
                oid.copied().unwrap_or(0),
                bytes.as_deref(),
                formats.is_binary(at)?,
            )?);
        }
        let portal = Portal::new(
            prepared.statement.clone(),
            parameters,
            Some(Formats(bind.result_column_format_codes)),
        );
        self.add_portal(
            bind.portal_name.unwrap_or_default(),
            Portal { prepared: Some(name), ..portal },
        )?;
        writer.send(Reply::BindComplete(BindComplete::new()))
    }

    pub(super) async fn describe(&mut self, describe: Describe, writer: &mut Writer) -> Result<()> {
        let name = describe.name.unwrap_or_default();
        let (columns, statement) = if describe.target_type == TARGET_TYPE_BYTE_STATEMENT {
            (self.describe_statement(&name, writer).await?, Some(name))
        } else {
            let mut portal = self.take_portal(&name)?;
            let described = (self.columns(&mut portal).await?, portal.prepared.clone());
            self.portals.insert(name, portal);
            described
        };
        if let Some(prepared) = statement.and_then(|name| self.prepared.get_mut(&name)) {
            prepared.column_types = columns.as_ref().map(Columns::types);
        }
        writer.send(columns.map_or(Reply::NoData(NoData::new()), |it| it.description()))
    }

    async fn describe_statement(
        &mut self,
        name: &str,
        writer: &mut Writer,
    ) -> Result<Option<Columns>> {
        let prepared = self.prepared_mut(name)?;
        let (statement, mut types) = (prepared.statement.clone(), prepared.parameter_types.clone());
        let columns = match &statement {
            Some(
                Statement::Query(query)
                | Statement::Copy(query, _)
                | Statement::Declare { query, .. },
            ) => {
                let given = types.iter().map(|&oid| values::type_of(oid)).collect();
                let found =
                    sql::describe(&self.cx.clone(), self.chosen.clone(), query.clone(), given)
                        .await?;
                types.resize(found.parameters.len(), 0);
                types
                    .iter_mut()
                    .zip(found.parameters)
                    .filter(|it| *it.0 == 0)
                    .for_each(|(oid, kind)| *oid = kind.oid());
                Some(Columns::new(&found.schema, None)?)
                    .filter(|_| matches!(statement, Some(Statement::Query(_))))
            }
            _ => self.columns(&mut Portal::new(statement, Vec::new(), None)).await?,
        };
        self.prepared_mut(name)?.described_parameters = types.clone();
        writer.send(Reply::ParameterDescription(ParameterDescription::new(types)))?;
        Ok(columns)
    }

    pub(super) async fn execute(&mut self, execute: Execute, writer: &mut Writer) -> Result<()> {
        let name = execute.name.unwrap_or_default();
        let mut portal = self.take_portal(&name)?;
        let types = self.columns(&mut portal).await?.as_ref().map(Columns::types);
        let told =
            portal.prepared.take().and_then(|name| self.prepared.get(&name)?.column_types.clone());
        if told.is_some() && told != types {
            refuse!(
                FEATURE_NOT_SUPPORTED,
                "cached plan must not change result type; prepare the statement again"
            );
        }
        self.run(&mut portal, usize::try_from(execute.max_rows).ok().filter(|&it| it > 0), writer)
            .await?;
        self.portals.insert(name, portal);
        Ok(())
    }

    pub(super) fn close(&mut self, close: Close, writer: &mut Writer) -> Result<()> {
        let name = close.name.unwrap_or_default();
        match close.target_type {
            TARGET_TYPE_BYTE_STATEMENT => drop(self.prepared.remove(&name)),
            _ => drop(self.portals.remove(&name)),
        }
        writer.send(Reply::CloseComplete(CloseComplete::new()))
    }
}
