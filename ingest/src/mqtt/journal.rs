//! Remembers the messages that the broker may send again, so that each counts once.
//!
//! MQTT gives a message no offset and no time, so it gets both as it arrives. They identify a reading
//! that has no time of its own, and a dead letter. If the acknowledgement is lost, the message comes
//! again with the same packet id, and must get the same two. So a *receipt* is written before them:
//!
//! ```text
//! receipt {id 7, digest, offset 41, 12:00:00.250}  ->  the reading  ->  acknowledge 7  ->  ping
//! ```
//!
//! The answer to the ping shows that the broker has the acknowledgement, and the receipt is dropped.
//!
//! A broker that uses an id again at once could send a new, equal message that passes for an old one,
//! which would lose it. Receipts are therefore trusted only once the ids are seen to count upwards.

use std::collections::VecDeque;
use std::sync::Arc;

use bson::spec::BinarySubtype;
use bson::{Binary, Document, doc};
use bytes::{Buf, BufMut};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use sonde_cluster::{Collection, Epoch, Error, Fence, Partition, Router, admin, clock, data};

use super::packet::Publish;
use crate::source::member::Member;
use crate::source::progress::{Progress, ProgressMap, TopicPartition};

/// It has a document for each source.
const COLLECTION: &str = "config.mqttSessions";
const RECEIPT_BYTES: usize = 26;
/// Ids also seem to fall when a broker drops so many messages that they wrap around.
const RISES_TO_TRUST_AGAIN: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receipt {
    id: u16,
    /// Of the topic and the payload.
    digest: u64,
    pub offset: i64,
    pub millis: i64,
}

/// How the broker chooses packet ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
enum IdOrder {
    #[default]
    Unknown,
    Ascending,
    Reused,
}

#[derive(Default)]
struct Receipts {
    /// This connection's, in the order of their acknowledgements.
    unconfirmed: VecDeque<Receipt>,
    /// Those of earlier connections, by packet id, until they have come again or cannot any more.
    earlier: HashMap<u16, Receipt>,
    order: IdOrder,
    last_id: Option<u16>,
    has_confirmed: bool,
    /// How often the id has risen after a confirmation, since it last fell.
    rises: u32,
    next_offset: i64,
}

impl Receipts {
    fn begin_connection(&mut self, has_session: bool) {
        self.earlier.extend(self.unconfirmed.drain(..).map(|receipt| (receipt.id, receipt)));
        (self.last_id, self.has_confirmed) = (None, false);
        if !has_session {
            self.earlier.clear();
        }
    }

    fn receive(&mut self, message: &Publish, millis: i64) -> Receipt {
        let [topic, payload] = [message.topic.as_bytes(), &message.payload].map(crc32fast::hash);
        let digest = u64::from(topic) << 32 | u64::from(payload);
        let new = Receipt { id: message.id.unwrap_or(0), digest, offset: self.next_offset, millis };
        let known =
            message.id.filter(|_| message.is_duplicate).and_then(|id| self.earlier.remove(&id));
        let known =
            known.filter(|known| known.digest == digest && self.order == IdOrder::Ascending);
        if let (Some(id), false) = (message.id, message.is_duplicate) {
            // A broker sends the old messages before any new one.
            self.earlier.clear();
            if let Some(last) = self.last_id.replace(id) {
                self.note_step(id.wrapping_sub(last) as i16);
            }
        }
        self.next_offset += i64::from(known.is_none());
        self.unconfirmed.extend(message.id.map(|_| known.unwrap_or(new)));
        known.unwrap_or(new)
    }

    /// Learns from the difference between the ids of two new messages. Only one that follows a
    /// confirmation shows anything by rising, since the broker could then have used an id again.
    fn note_step(&mut self, step: i16) {
        if step <= 0 {
            (self.order, self.rises) = (IdOrder::Reused, 0);
        } else if std::mem::take(&mut self.has_confirmed) {
            self.rises = self.rises.saturating_add(1);
            if self.order == IdOrder::Unknown || self.rises >= RISES_TO_TRUST_AGAIN {
                self.order = IdOrder::Ascending;
            }
        }
    }

    fn confirm(&mut self, count: usize) {
        self.unconfirmed.drain(..count.min(self.unconfirmed.len()));
        self.has_confirmed |= count > 0;
    }

    fn to_document(&self) -> Document {
        let mut bytes = Vec::with_capacity(self.unconfirmed.len() * RECEIPT_BYTES);
        for receipt in self.earlier.values().chain(&self.unconfirmed) {
            bytes.put_u16(receipt.id);
            bytes.put_u64(receipt.digest);
            bytes.put_i64(receipt.offset);
            bytes.put_i64(receipt.millis);
        }
        doc! {
            "receipts": Binary { subtype: BinarySubtype::Generic, bytes },
            "idOrder": bson::serialize_to_bson(&self.order).ok(),
            "nextOffset": self.next_offset,
        }
    }

    fn from_document(saved: &Document) -> Self {
        let bytes = saved.get_binary_generic("receipts").map_or(&[][..], Vec::as_slice);
        let receipts = bytes.chunks_exact(RECEIPT_BYTES).map(|mut bytes| Receipt {
            id: bytes.get_u16(),
            digest: bytes.get_u64(),
            offset: bytes.get_i64(),
            millis: bytes.get_i64(),
        });
        let order =
            saved.get("idOrder").and_then(|it| bson::deserialize_from_bson(it.clone()).ok());
        Self {
            unconfirmed: receipts.collect(),
            order: order.unwrap_or_default(),
            next_offset: saved.get_i64("nextOffset").unwrap_or(0),
            ..Self::default()
        }
    }
}

/// A source's receipts and counters, as the holder of its session has them.
pub struct Journal {
    source: u32,
    era: u32,
    /// Its writes are refused once a later era has written.
    pub router: Router,
    collection: Arc<Collection>,
    receipts: Receipts,
    pub key: TopicPartition,
    pub progress: Progress,
}

impl Journal {
    /// Begins a new era, and loads what the last holder saved.
    pub async fn take_over(member: &Member) -> Result<Self, Error> {
        let (source, era) = (member.source.id, member.entry.begin_era().await?);
        let epoch = Epoch { era, generation: 0, turn: 0 };
        let router = member.router.with_fence(Fence {
            source,
            epoch,
            partitions: vec![Partition::Number(0)],
        });
        let collection = collection(&router).await?;
        // After this write, the last holder can save nothing that the read would miss.
        data::write_documents(&router, &collection, [doc! { "_id": "fence" }]).await?;
        let mut all = data::all_documents(&router, &collection).await?.into_iter();
        let saved =
            all.find(|it| it.get_i64("_id").ok() == Some(source.into())).unwrap_or_default();

        let key = TopicPartition::new(&member.settings.topic, 0);
        let mut known = member.entry.progress();
        known.merge(
            saved.get_document("progress").map(ProgressMap::from_document).unwrap_or_default().0,
        );
        let progress = known.0.remove(&key).unwrap_or_default();
        let mut receipts = Receipts::from_document(&saved);
        receipts.next_offset = receipts.next_offset.max(progress.next);
        Ok(Self { source, era, router, collection, receipts, key, progress })
    }

    pub async fn clear(member: &Member) -> Result<(), Error> {
        let empty = doc! { "_id": i64::from(member.source.id) };
        data::write_documents(&member.router, &*collection(&member.router).await?, [empty]).await
    }

    pub fn era(&self) -> u32 {
        self.era
    }

    /// Returns false if the broker has lost a session that had messages.
    pub fn begin_connection(&mut self, has_session: bool) -> bool {
        self.receipts.begin_connection(has_session);
        has_session || self.receipts.next_offset == 0
    }

    /// A message's offset and arrival time: new ones, unless it has come before.
    pub fn receive(&mut self, message: &Publish) -> Receipt {
        self.receipts.receive(message, clock::now().timestamp_millis())
    }

    /// The broker has so many more acknowledgements.
    pub fn confirm(&mut self, count: usize) {
        self.receipts.confirm(count);
    }

    /// The durable write of all that it has now.
    pub fn save(&self) -> impl Future<Output = Result<(), Error>> + use<> {
        let progress = ProgressMap([(self.key.clone(), self.progress.clone())].into());
        let mut saved = doc! { "_id": i64::from(self.source), "progress": progress.to_document() };
        saved.extend(self.receipts.to_document());
        let (router, collection) = (self.router.clone(), self.collection.clone());
        async move { data::write_documents(&router, &collection, [saved]).await }
    }
}

async fn collection(router: &Router) -> Result<Arc<Collection>, Error> {
    let name =
        COLLECTION.parse().map_err(|_| Error::Invalid(format!("{COLLECTION} is not a name")))?;
    let collection = admin::ensure_collection(router, &name, None).await?;
    match collection.spec {
        None => Ok(collection),
        Some(_) => Err(Error::Invalid(format!(
            "MQTT sources need the name {COLLECTION}, but it holds readings; drop that collection"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn message(id: u16, is_duplicate: bool, payload: &'static str) -> Publish {
        let (topic, headers, payload) = ("a".into(), Vec::new(), payload.into());
        Publish {
            id: Some(id),
            is_duplicate,
            is_retained: false,
            topic,
            headers,
            payload,
            omitted_bytes: 0,
        }
    }

    /// Receives two messages, of which the first is confirmed, and then loses all but what is saved.
    fn after_a_crash(ids: [u16; 2]) -> (Receipts, Receipt) {
        let mut receipts = Receipts::default();
        receipts.receive(&message(ids[0], false, "1"), 100);
        receipts.confirm(1);
        let last = receipts.receive(&message(ids[1], false, "1"), 200);
        let mut loaded = Receipts::from_document(&receipts.to_document());
        loaded.begin_connection(true);
        (loaded, last)
    }

    #[test]
    fn only_the_same_message_sent_again_gets_its_old_receipt() {
        let (mut receipts, last) = after_a_crash([u16::MAX, 1]);
        assert_eq!(receipts.receive(&message(1, true, "1"), 300), last);
        assert_eq!(receipts.receive(&message(2, true, "1"), 300).offset, 2);
        for other in [message(1, false, "1"), message(1, true, "2")] {
            assert_eq!(after_a_crash([u16::MAX, 1]).0.receive(&other, 300).offset, 2);
        }
    }

    #[test]
    fn ids_that_fell_once_are_trusted_again_after_they_keep_rising() {
        let mut receipts = Receipts::default();
        for id in [1].into_iter().chain(40_000..=40_000 + RISES_TO_TRUST_AGAIN as u16) {
            assert_ne!(receipts.order, IdOrder::Ascending);
            receipts.receive(&message(id, false, "1"), 100);
            receipts.confirm(1);
        }
        assert_eq!(receipts.order, IdOrder::Ascending);
    }

    #[test]
    fn a_broker_that_reuses_ids_loses_no_equal_message() {
        assert_eq!(after_a_crash([1, 1]).0.receive(&message(1, true, "1"), 300).offset, 2);
    }
}
