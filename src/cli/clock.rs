//! `sonde clock`.

use anyhow::Result;
use bson::{DateTime, doc};
use clap::Subcommand;

use super::Session;
use crate::client::Answer;
use crate::v1::ConfirmClockRequest;

#[derive(Subcommand)]
pub enum Command {
    /// Have expiry go by the server's clock again, after a jump or a long stop. What is too old by
    /// then is deleted for good
    Confirm {
        /// What time it is, like 2024-06-15T12:00:00Z. The server's clock must be within half an
        /// hour of it [default: this machine's time]
        #[arg(value_parser = time)]
        time: Option<DateTime>,
    },
}

fn time(text: &str) -> Result<DateTime, String> {
    sonde_ingest::parse_date(&text.into()).map_err(|why| format!("it {why}"))
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let Self::Confirm { time } = self;
        let time_millis = time.unwrap_or_else(DateTime::now).timestamp_millis();
        let mut admin = session.connect().await?.admin();
        let confirmed = admin.confirm_clock(ConfirmClockRequest { time_millis }).await.answer()?;
        let time = DateTime::from_millis(confirmed.time_millis);
        let sentence =
            format!("Expiry goes by the clock, which said {}", time.try_to_rfc3339_string()?);
        session.output.report(&sentence, doc! { "time": time })
    }
}
