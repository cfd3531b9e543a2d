//! PostgreSQL's protocol, version 3.0, over pgwire's messages. It only translates to operations.
//!
//! ```text
//! startup: TLS, SCRAM -> connection: a message at a time -> session: statements and transactions
//!                                                        -> portal: a query's rows -> values
//! ```
//!
//! A transaction only groups statements and keeps cursors open. Each statement sees the writes
//! that were acknowledged before it began, as in `READ COMMITTED`.

mod cancel;
mod connection;
mod extended;
mod portal;
mod session;
mod startup;
mod values;
mod wire;

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::access::tls::Tls;
use crate::listener;
use crate::operations::Context;

type Result<T, E = sonde_sql::Error> = std::result::Result<T, E>;

/// Returns an error of a SQLSTATE, with a formatted message.
macro_rules! refuse {
    ($state:ident, $($message:tt)+) => {
        return Err(sonde_sql::Error::new(sonde_sql::state::$state, format!($($message)+)))
    };
}
use refuse;

/// At a stop, it returns when the statements in flight have been answered.
pub async fn serve(
    socket: TcpListener,
    tls: Option<Tls>,
    cx: Context,
    stopping: CancellationToken,
) {
    let keys = cancel::Keys::default();
    let serve =
        |stream| connection::serve(stream, tls.clone(), cx.clone(), keys.clone(), stopping.clone());
    listener::accept_all(socket, "PostgreSQL", &stopping, serve).await;
}
