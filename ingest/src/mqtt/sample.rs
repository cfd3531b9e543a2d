//! Listens for a few messages, retained ones too, in a session that the broker does not keep.

use std::time::Duration;

use sonde_cluster::clock;
use tokio::time::{Instant, timeout_at};

use super::connection::{Connection, SessionKind};
use super::options::Options;
use super::packet::{Packet, Request};
use super::topic::TopicFilter;
use crate::source::sample::SampledMessage;
use crate::source::settings::SourceSettings;
use crate::{Error, Result};

/// How long it listens for more after the first message.
const LINGER: Duration = Duration::from_secs(1);

/// It blocks, and must not be called on a thread of a runtime's own.
pub fn sample(settings: &SourceSettings, timeout: Duration) -> Result<Vec<SampledMessage>> {
    let options = Options::new(settings)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|why| Error::Invalid(why.to_string()))?;
    runtime.block_on(listen(settings, &options, timeout)).map_err(Error::Invalid)
}

async fn listen(
    settings: &SourceSettings,
    options: &Options,
    timeout: Duration,
) -> Result<Vec<SampledMessage>, String> {
    let client_id = format!("sonde-preview-{:08x}", clock::random::<u32>());
    let mut connection = Connection::open(options, &client_id, SessionKind::Clean).await?;
    let filter = TopicFilter::of(settings);
    // As a member of a shared subscription, it would take messages from the others.
    connection
        .send([Request::Subscribe { filter: &filter.unshared(), wants_retained: true }])
        .await?;
    let mut deadline = Instant::now() + timeout;
    let mut messages = Vec::new();
    while !SampledMessage::are_enough(&messages)
        && let Ok(packet) = timeout_at(deadline, connection.receive()).await
    {
        match packet? {
            Packet::Publish(message) => {
                connection.send(message.id.map(Request::Acknowledge)).await?;
                let names = filter.names(&message.topic, &message.payload);
                let envelope = filter.envelope(&message, &names, clock::now().timestamp_millis());
                let place = format!("topic {}", message.topic.escape_debug());
                messages.push(SampledMessage::new(place, &message.payload, &envelope));
                deadline = deadline.min(Instant::now() + LINGER);
            }
            Packet::Refused(why) => return Err(connection.failure(why)),
            _ => {}
        }
    }
    connection.close().await;
    Ok(messages)
}
