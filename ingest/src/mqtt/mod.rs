//! MQTT sources. One node holds each one's persistent session, and acknowledges a message once it is
//! durable. Until then the broker keeps the message, and sends it again to whoever connects next.
//!
//! | File | Job |
//! |---|---|
//! | `options`, `topic` | The broker's address and the `-X` properties; which levels of a topic are the device |
//! | `packet`, `connection` | MQTT 3.1.1 and 5, over TCP or TLS |
//! | `journal` | Gives a message that comes again the offset and the arrival time that it had |
//! | `session` | The loop: read, write, acknowledge |
//! | `sample` | A few messages, for a dry run |
//!
//! The session belongs to the primary of one of the shards, so Raft's elections move it. A node first
//! raises the source's *era* in the catalog, which one that is cut off cannot do. Its writes carry that
//! era, and the shards then refuse the former holder's.

mod connection;
mod journal;
mod options;
mod packet;
mod sample;
mod session;
mod topic;

use std::sync::{Arc, Weak};

use sonde_cluster::GroupId;
use tokio::runtime::Handle;
use tokio::sync::watch;

use self::connection::{Connection, SessionKind};
use self::journal::Journal;
pub use self::options::Options;
pub use self::packet::{PacketReader, Version};
pub use self::sample::sample;
use self::session::{Backlog, Session};
pub use self::topic::TopicFilter;
use crate::source::catalog;
use crate::source::health::Component;
use crate::source::member::{BROKER_TIMEOUT, Member, POLL_INTERVAL, Phase};
use crate::source::write::Interrupt;

/// The body of a member's thread.
pub fn run(member: &Arc<Member>, phase: &watch::Sender<Phase>) {
    let backlog = Arc::new(Backlog::default());
    let probe: Weak<Backlog> = Arc::downgrade(&backlog);
    member.lag_probe.get_or_init(|| probe);
    let mut journal = None;
    while !member.is_stopping() {
        if member.entry.is_paused() || !is_holder(member) {
            member.health.paused();
            std::thread::sleep(POLL_INTERVAL);
            continue;
        }
        let revision = member.entry.revision();
        phase.send_replace(Phase::Writing(revision));
        let should_continue = || member.should_continue(revision) && is_holder(member);
        let session = hold_session(member, &mut journal, &backlog, &should_continue);
        let outcome = Handle::current().block_on(session);
        backlog.forget();
        *member.health.partitions.lock() = None;
        phase.send_replace(Phase::Idle);
        match outcome {
            Ok(()) | Err(Interrupt::Rejoin | Interrupt::Resubscribe) => {}
            Err(Interrupt::Fenced(_)) => {
                journal = None;
                member.back_off(Component::Consumer, "another node has taken the session".into());
            }
            Err(Interrupt::Other(why)) => member.back_off(Component::Broker, why),
            Err(Interrupt::Storage(why) | Interrupt::DiskFull(why)) => {
                member.back_off(Component::Consumer, why);
            }
        }
    }
    if member.entry.is_removed() && is_holder(member) {
        Handle::current().block_on(end_session(member));
    }
}

/// Whether this node leads the first shard that has a primary, counting from one that the source picks.
fn is_holder(member: &Member) -> bool {
    let catalog = member.router.catalog();
    let first = member.source.id as usize % catalog.shards.len().max(1);
    let mut shards = catalog.shards[first..].iter().chain(&catalog.shards[..first]);
    shards.find_map(|shard| member.router.primary(GroupId::Shard(shard.id)).ok())
        == Some(member.node)
}

/// Connects once. `journal` is kept between connections, unless another node has held the session.
async fn hold_session(
    member: &Arc<Member>,
    journal: &mut Option<Journal>,
    backlog: &Backlog,
    should_continue: &dyn Fn() -> bool,
) -> Result<(), Interrupt> {
    let options = Options::new(&member.settings).map_err(Interrupt::other)?;
    // Connecting would throw out the rightful holder, so a cached catalog will not do.
    catalog::with_timeout(&member.router).latest_catalog().await?;
    let current = match journal.take().filter(|it| it.era() == member.entry.era()) {
        Some(current) => current,
        None => Journal::take_over(member).await?,
    };
    let journal = journal.insert(current);
    let connection = Connection::open(&options, &member.group, SessionKind::Persistent).await?;
    Session::new(member, connection, journal, backlog)?.run(should_continue).await
}

/// Frees what the broker and the cluster keep for a source that is removed. A session that the user
/// named stays, for the next source of that name.
async fn end_session(member: &Member) {
    tokio::time::timeout(BROKER_TIMEOUT, Journal::clear(member)).await.ok();
    let options = Options::new(&member.settings).ok().filter(|_| member.group == member.label);
    let Some(options) = options else { return };
    let open = Connection::open(&options, &member.group, SessionKind::Clean);
    match tokio::time::timeout(BROKER_TIMEOUT, open).await {
        Ok(Ok(connection)) => connection.close().await,
        _ => tracing::warn!(
            source = member.source.name,
            client = member.group,
            "the broker cannot be reached, and may go on queueing for the removed source; connect \
             once with that client id and a clean session"
        ),
    }
}
