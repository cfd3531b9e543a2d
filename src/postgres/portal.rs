//! A statement with its parameters, and the rows that it has yet to send.

use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use bytes::{BufMut, BytesMut};
use pgwire::messages::PgWireBackendMessage as Reply;
use pgwire::messages::copy::{CopyData, CopyDone, CopyOutResponse};
use pgwire::messages::data::{DataRow, FieldDescription, RowDescription};
use sonde_sql::{CopyFormat, Parameter, Statement, Value, Zone};

use super::values::Encoder;
use super::wire::Writer;
use super::{Result, refuse, values};
use crate::operations::sql::Cursor;

pub struct Portal {
    /// `None` if the text was empty.
    pub statement: Option<Statement>,
    pub parameters: Vec<Parameter>,
    /// `None` leaves them to the cursor that a `FETCH` reads, and otherwise means text.
    pub formats: Option<Formats>,
    /// The prepared statement that it was made of.
    pub prepared: Option<String>,
    pub results: Option<Results>,
    /// Whether it outlives its transaction.
    pub is_held: bool,
}

impl Portal {
    pub fn new(
        statement: Option<Statement>,
        parameters: Vec<Parameter>,
        formats: Option<Formats>,
    ) -> Self {
        Self { statement, parameters, formats, prepared: None, results: None, is_held: false }
    }
}

/// The protocol's codes, where 1 is binary: none, one for all values, or one for each.
pub struct Formats(pub Vec<i16>);

impl Formats {
    pub fn is_binary(&self, at: usize) -> Result<bool> {
        match self.0.get(if self.0.len() == 1 { 0 } else { at }) {
            None if self.0.is_empty() => Ok(false),
            Some(&code @ (0 | 1)) => Ok(code == 1),
            _ => refuse!(PROTOCOL_VIOLATION, "the format codes do not fit the values"),
        }
    }
}

/// Each column's name, its type's OID, and whether it is sent as binary.
pub struct Columns(Vec<(String, u32, bool)>);

impl Columns {
    pub fn new(schema: &Schema, formats: Option<&Formats>) -> Result<Self> {
        let mut all = Vec::new();
        for (at, field) in schema.fields().iter().enumerate() {
            let is_binary = formats.map_or(Ok(false), |it| it.is_binary(at))?;
            all.push((field.name().clone(), values::oid_of(field.data_type()), is_binary));
        }
        Ok(Self(all))
    }

    pub fn types(&self) -> Vec<u32> {
        self.0.iter().map(|it| it.1).collect()
    }

    pub fn description(&self) -> Reply {
        let field = |(name, oid, is_binary): &(String, u32, bool)| {
            FieldDescription::new(name.clone(), 0, 0, *oid, -1, -1, (*is_binary).into())
        };
        Reply::RowDescription(RowDescription::new(self.0.iter().map(field).collect()))
    }
}

pub struct Results {
    cursor: Cursor,
    /// What is left of the last batch.
    rest: Option<RecordBatch>,
}

impl Results {
    pub fn new(cursor: Cursor) -> Self {
        Self { cursor, rest: None }
    }

    pub fn columns(&self, formats: Option<&Formats>) -> Result<Columns> {
        Columns::new(self.cursor.schema(), formats)
    }

    async fn take(&mut self, most: usize) -> Result<Option<RecordBatch>> {
        let batch = match self.rest.take() {
            Some(rest) => Some(rest),
            None => self.cursor.next_batch().await?,
        };
        Ok(batch.map(|batch| {
            let taken = most.min(batch.num_rows());
            self.rest =
                Some(batch.slice(taken, batch.num_rows() - taken)).filter(|it| it.num_rows() > 0);
            batch.slice(0, taken)
        }))
    }

    /// Returns how many rows it sent.
    pub async fn send(
        &mut self,
        columns: &Columns,
        zone: &Zone,
        limit: Option<usize>,
        writer: &mut Writer,
    ) -> Result<usize> {
        let (limit, mut sent) = (limit.unwrap_or(usize::MAX), 0);
        let mut row_bytes = BytesMut::new();
        while sent < limit
            && let Some(batch) = self.take(limit - sent).await?
        {
            let encoders = batch
                .columns()
                .iter()
                .zip(&columns.0)
                .map(|(array, it)| Encoder::new(array, it.2, zone));
            let mut encoders = encoders.collect::<Result<Vec<_>>>()?;
            for row in 0..batch.num_rows() {
                encoders.iter_mut().try_for_each(|it| it.write(row, &mut row_bytes))?;
                writer
                    .send(Reply::DataRow(DataRow::new(row_bytes.split(), encoders.len() as i16)))?;
                writer.flush_if_full().await?;
            }
            sent += batch.num_rows();
        }
        Ok(sent)
    }

    /// Sends all the rows as `COPY TO STDOUT` does, and returns how many.
    pub async fn copy(
        mut self,
        format: &CopyFormat,
        zone: &Zone,
        writer: &mut Writer,
    ) -> Result<usize> {
        let names = Vec::from_iter(
            self.cursor.schema().fields().iter().map(|it| Value::Text(it.name().clone())),
        );
        writer.send(Reply::CopyOutResponse(CopyOutResponse::new(
            0,
            names.len() as i16,
            vec![0; names.len()],
        )))?;
        if format.has_header {
            writer.send(line(names.iter(), format, zone))?;
        }
        let mut sent = 0;
        while let Some(batch) = self.cursor.next_batch().await? {
            let columns = batch
                .columns()
                .iter()
                .map(|it| Value::all_of(it, zone))
                .collect::<Result<Vec<_>>>()?;
            for row in 0..batch.num_rows() {
                writer.send(line(columns.iter().map(|it| &it[row]), format, zone))?;
                writer.flush_if_full().await?;
            }
            sent += batch.num_rows();
        }
        writer.send(Reply::CopyDone(CopyDone::new())).map(|()| sent)
    }
}

fn line<'a>(values: impl Iterator<Item = &'a Value>, format: &CopyFormat, zone: &Zone) -> Reply {
    let delimiter = format.delimiter.unwrap_or(if format.is_csv { ',' } else { '\t' });
    let null = format.null.as_deref().unwrap_or(if format.is_csv { "" } else { "\\N" });
    let cell = |value: &Value| match value.to_text(zone) {
        _ if *value == Value::Null => null.into(),
        text if !format.is_csv => {
            let escaped = text
                .replace('\\', "\\\\")
                .replace('\n', "\\n")
                .replace('\r', "\\r")
                .replace('\t', "\\t");
            if delimiter == '\t' {
                escaped
            } else {
                escaped.replace(delimiter, &format!("\\{delimiter}"))
            }
        }
        text if text == null || text == "\\." || text.contains([delimiter, '"', '\n', '\r']) => {
            format!("\"{}\"", text.replace('"', "\"\""))
        }
        text => text,
    };
    let mut bytes = BytesMut::from(&*Vec::from_iter(values.map(cell)).join(&delimiter.to_string()));
    bytes.put_u8(b'\n');
    Reply::CopyData(CopyData::new(bytes.freeze()))
}
