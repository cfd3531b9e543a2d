//! `sonde sql`.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use clap::Args;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use super::Session;
use super::output::{self, Format, note};
use super::query::read_argument;
use crate::client::Client;
use crate::rows::Csv;
use crate::units::parse_duration;
use crate::v1::{AggregateResponse, ReadFrom, SqlRequest};

const EXAMPLES: &str = r#"Examples:
  sonde sql plant 'SELECT deviceId, avg(temperature) FROM readings GROUP BY 1 ORDER BY 2 DESC LIMIT 10'
  sonde sql plant 'SELECT * FROM readings WHERE deviceId = $1' --param th-01 --format csv
  sonde sql plant"#;
const PROMPT_HELP: &str = "End a statement with ;. \\dt lists the tables, \\d TABLE its columns, and \\q or Ctrl-D leaves.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Sql {
    /// The database, whose collections are the tables
    #[arg(value_name = "DB")]
    database: String,
    /// A SELECT; or @FILE, or - for standard input [default: a prompt]
    sql: Option<String>,
    /// Run it, and print its plan and what it read in place of its results
    #[arg(long)]
    explain: bool,
    /// The value of $1; given again, that of $2, and so on
    #[arg(long = "param", value_name = "VALUE", allow_hyphen_values = true)]
    parameters: Vec<String>,
    /// The zone of times that name none, and of days, like Europe/Rome [default: UTC]
    #[arg(long, value_name = "ZONE")]
    timezone: Option<String>,
    /// Which member of each shard to read. A secondary may miss the latest writes
    #[arg(long, default_value = "primary", value_parser = ["primary", "secondary"])]
    read: String,
    /// Give up after this long, like 30s
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<u64>,
    /// Answer from the raw readings that remain. Without it, a query that aggregates counts the
    /// expired ones too, or fails
    #[arg(long)]
    ignore_expired: bool,
}

impl Sql {
    pub async fn run(mut self, session: &Session) -> Result<()> {
        let argument =
            self.sql.take().or_else(|| (!std::io::stdin().is_terminal()).then(|| "-".into()));
        let text = argument.map(read_argument).transpose()?;
        let client = session.connect().await?;
        match text {
            Some(text) => self.print(session, &client, self.request(text)).await,
            None => self.prompt(session, &client).await,
        }
    }

    fn request(&self, sql: String) -> SqlRequest {
        SqlRequest {
            database: self.database.clone(),
            sql,
            parameters: self.parameters.clone(),
            timezone: self.timezone.clone(),
            timeout_millis: self.timeout.unwrap_or_default(),
            read: ReadFrom::from_str_name(&self.read.to_uppercase()).unwrap_or_default().into(),
            ignore_expired: self.ignore_expired,
            encoding: crate::v1::Encoding::Bson.into(),
        }
    }

    async fn print(&self, session: &Session, client: &Client, request: SqlRequest) -> Result<()> {
        if self.explain {
            return session.output.describe(client.explain_sql(request).await?);
        }
        let (AggregateResponse { columns, column_types, .. }, mut results) =
            client.sql(request).await?;
        let mut printer = session.output.typed_printer(&columns, &column_types);
        let mut is_empty = true;
        while let Some(batch) = results.next_batch().await? {
            is_empty &= batch.is_empty();
            batch.into_iter().try_for_each(|document| printer.push(document))?;
        }
        match session.output.format() {
            Format::Table if is_empty => note("No results."),
            Format::Csv if is_empty => output::Stdout.write_all(&Csv::header(&columns)?)?,
            _ => {}
        }
        printer.finish()
    }

    async fn prompt(&self, session: &Session, client: &Client) -> Result<()> {
        note(PROMPT_HELP);
        let mut editor = DefaultEditor::new()?;
        // Each request is a session of its own, so it repeats the SET statements so far.
        let (mut settings, mut statement) = (String::new(), String::new());
        loop {
            let prompt =
                format!("{}{}> ", self.database, if statement.is_empty() { '=' } else { '-' });
            // The connection must go on answering the server's pings while the user thinks.
            let line;
            (line, editor) =
                tokio::task::spawn_blocking(move || (editor.readline(&prompt), editor)).await?;
            match line {
                Ok(line) if statement.is_empty() && line.trim().is_empty() => continue,
                Ok(line) => statement += &format!("{line}\n"),
                Err(ReadlineError::Interrupted) => statement.clear(),
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error.into()),
            }
            let is_in_quotes = statement.matches('\'').count() % 2 == 1;
            if !statement.starts_with('\\')
                && (is_in_quotes || !statement.trim_end().ends_with(';'))
            {
                continue;
            }
            let typed = std::mem::take(&mut statement);
            editor.add_history_entry(typed.trim())?;
            let words = Vec::from_iter(typed.trim_end_matches([';', '\n', ' ']).split_whitespace());
            let mut request = self.request(format!("{settings}{typed}"));
            match words[..] {
                ["\\q"] => return Ok(()),
                ["\\d" | "\\dt"] => {
                    request.sql = "SELECT table_name FROM information_schema.tables".into()
                }
                ["\\d", table] => {
                    request.sql = "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = $1".into();
                    request.parameters = vec![table.trim_matches('"').into()];
                }
                [command, ..] if command.starts_with('\\') => {
                    note(PROMPT_HELP);
                    continue;
                }
                [first, ..] if first.eq_ignore_ascii_case("set") => {
                    request.sql += "SELECT 1";
                    match client.sql(request).await {
                        Ok(_) => settings += &typed,
                        Err(error) => note(&format!("error: {error:#}")),
                    }
                    continue;
                }
                _ => {}
            }
            tokio::select! {
                printed = self.print(session, client, request) => printed.unwrap_or_else(|error| note(&format!("error: {error:#}"))),
                _ = tokio::signal::ctrl_c() => note("Cancelled."),
            }
        }
    }
}
