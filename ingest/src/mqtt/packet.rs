//! The packets that a subscriber sends and receives, alike for both versions of MQTT.
//!
//! rumqttc encodes and parses them. Its event loop is not used: that makes a system call for each
//! acknowledgement, and cannot stop reading while it goes on acknowledging.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use rumqttc::mqttbytes::v4;
use rumqttc::v5::mqttbytes::{self as v5_bytes, v5};

use crate::decode::{MAX_MESSAGE_BYTES, OwnedHeaders};

/// How many messages a broker of version 5 may send ahead of their acknowledgements. With 65,535
/// packet ids, none that is still in the journal can come round again.
const RECEIVE_MAXIMUM: u16 = 1 << 14;
/// Room for the largest message with its topic and properties.
const MAX_PACKET_BYTES: usize = MAX_MESSAGE_BYTES + (1 << 20);
/// How much of a larger one is kept, for its dead letter.
const KEPT_BYTES: usize = 1 << 20;
const READ_BYTES: usize = 64 << 10;
const SUBSCRIPTION_ID: u16 = 1;
/// The types of CONNACK, PUBLISH, SUBACK, PINGRESP and DISCONNECT.
const EXPECTED_TYPES: [u8; 5] = [2, 3, 9, 13, 14];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Version {
    /// 3.1.1.
    Three,
    Five,
}

pub enum Request<'a> {
    Connect {
        client_id: &'a str,
        login: Option<&'a (String, String)>,
        is_clean: bool,
        keep_alive: u16,
    },
    Subscribe {
        filter: &'a str,
        wants_retained: bool,
    },
    Acknowledge(u16),
    Ping,
    Disconnect,
}

#[derive(Debug)]
pub struct Publish {
    /// `None` at QoS 0, which is neither acknowledged nor sent again.
    pub id: Option<u16>,
    pub is_duplicate: bool,
    pub is_retained: bool,
    pub topic: String,
    pub headers: OwnedHeaders,
    pub payload: Bytes,
    /// How much of a payload that is too large was discarded.
    pub omitted_bytes: usize,
}

#[derive(Debug)]
pub enum Packet {
    Connected {
        has_session: bool,
    },
    UnsupportedVersion,
    Subscribed,
    Publish(Publish),
    Pong,
    /// The broker refuses the connection or the subscription, or ends the connection.
    Refused(String),
}

impl Request<'_> {
    pub fn write(self, version: Version, out: &mut BytesMut) -> Result<(), String> {
        let written = match version {
            Version::Three => self.into_v4().write(out, usize::MAX).map_err(|why| why.to_string()),
            Version::Five => self.into_v5().write(out, None).map_err(|why| why.to_string()),
        };
        written.map(drop)
    }

    fn into_v4(self) -> v4::Packet {
        match self {
            Self::Connect { client_id, login, is_clean, keep_alive } => {
                let login = login.map(|(user, password)| v4::Login::new(user, password));
                let usual = v4::Connect::new(client_id);
                v4::Packet::Connect(v4::Connect {
                    login,
                    keep_alive,
                    clean_session: is_clean,
                    ..usual
                })
            }
            Self::Subscribe { filter, .. } => {
                let subscribe = v4::Subscribe::new(filter, rumqttc::QoS::AtLeastOnce);
                v4::Packet::Subscribe(v4::Subscribe { pkid: SUBSCRIPTION_ID, ..subscribe })
            }
            Self::Acknowledge(id) => v4::Packet::PubAck(v4::PubAck::new(id)),
            Self::Ping => v4::Packet::PingReq,
            Self::Disconnect => v4::Packet::Disconnect,
        }
    }

    fn into_v5(self) -> v5::Packet {
        match self {
            Self::Connect { client_id, login, is_clean, keep_alive } => {
                // It names no largest packet, since the broker would drop a larger one in silence.
                let properties = Some(v5::ConnectProperties {
                    session_expiry_interval: (!is_clean).then_some(u32::MAX),
                    receive_maximum: Some(RECEIVE_MAXIMUM),
                    ..v5::ConnectProperties::new()
                });
                let client_id = client_id.into();
                let connect =
                    v5::Connect { keep_alive, client_id, clean_start: is_clean, properties };
                v5::Packet::Connect(connect, None, login.map(|it| v5::Login::new(&it.0, &it.1)))
            }
            Self::Subscribe { filter, wants_retained } => {
                let mut filter = v5::Filter::new(filter, v5_bytes::QoS::AtLeastOnce);
                if !wants_retained {
                    filter.retain_forward_rule = v5::RetainForwardRule::Never;
                }
                v5::Packet::Subscribe(v5::Subscribe {
                    pkid: SUBSCRIPTION_ID,
                    ..v5::Subscribe::new(filter, None)
                })
            }
            Self::Acknowledge(id) => v5::Packet::PubAck(v5::PubAck::new(id, None)),
            Self::Ping => v5::Packet::PingReq(v5::PingReq),
            Self::Disconnect => v5::Packet::Disconnect(v5::Disconnect::new(
                v5::DisconnectReasonCode::NormalDisconnection,
            )),
        }
    }
}

/// Cuts the bytes from a broker into packets.
pub struct PacketReader {
    version: Version,
    input: BytesMut,
    /// The length of the packet that is arriving, once its header has.
    expected_bytes: usize,
    /// How much is still to come of a packet that is too large.
    unwanted_bytes: usize,
}

impl PacketReader {
    pub fn new(version: Version) -> Self {
        Self { version, input: BytesMut::new(), expected_bytes: 0, unwanted_bytes: 0 }
    }

    pub(super) fn expected_bytes(&self) -> usize {
        self.expected_bytes
    }

    /// Where to put more bytes.
    pub fn buffer(&mut self) -> &mut BytesMut {
        let wanted = self.expected_bytes.saturating_sub(self.input.len());
        self.input.reserve(wanted.max(READ_BYTES));
        &mut self.input
    }

    /// `None` until a whole packet has come. After an error, the connection is of no more use.
    pub fn next_packet(&mut self) -> Result<Option<Packet>, String> {
        let unwanted = self.unwanted_bytes.min(self.input.len());
        self.input.advance(unwanted);
        self.unwanted_bytes -= unwanted;
        let Some((header, body)) = self.lengths()? else { return Ok(None) };
        let kept = if body > MAX_PACKET_BYTES { KEPT_BYTES } else { body };
        self.expected_bytes = header + kept;
        if self.input.len() < self.expected_bytes {
            return Ok(None);
        }
        let mut frame = self.input.split_to(std::mem::take(&mut self.expected_bytes));
        if kept < body {
            // The packet's header now says that it ends where it was cut.
            let mut cut = BytesMut::from(&frame[..1]);
            prost::encoding::encode_varint(kept as u64, &mut cut);
            cut.put(&frame[header..]);
            (frame, self.unwanted_bytes) = (cut, body - kept);
        }
        let packet = match self.version {
            Version::Three => read_v4(&mut frame, body - kept),
            Version::Five => read_v5(&mut frame, body - kept),
        };
        packet.map(Some).map_err(|why| format!("it sent an invalid packet ({why})"))
    }

    /// The lengths of the next packet's fixed header and of the rest of it.
    fn lengths(&self) -> Result<Option<(usize, usize)>, String> {
        let foreign =
            || "it does not answer in MQTT; check the port, and mqtt:// or mqtts://".into();
        let Some((first, rest)) = self.input.split_first() else { return Ok(None) };
        let digits =
            rest.iter().take(4).position(|byte| byte & 0x80 == 0).map(|last| &rest[..=last]);
        match digits {
            _ if !EXPECTED_TYPES.contains(&(first >> 4)) => Err(foreign()),
            Some(digits) => {
                let body =
                    digits.iter().rfold(0, |sum, digit| sum << 7 | usize::from(digit & 0x7f));
                Ok(Some((1 + digits.len(), body)))
            }
            None if rest.len() < 4 => Ok(None),
            None => Err(foreign()),
        }
    }
}

fn read_v4(frame: &mut BytesMut, omitted_bytes: usize) -> Result<Packet, String> {
    use v4::{ConnectReturnCode as Code, SubscribeReasonCode::Success};
    Ok(match v4::Packet::read(frame, usize::MAX).map_err(|why| why.to_string())? {
        v4::Packet::ConnAck(answer) => match answer.code {
            Code::Success => Packet::Connected { has_session: answer.session_present },
            Code::RefusedProtocolVersion => Packet::UnsupportedVersion,
            code => refused_connection(&code),
        },
        v4::Packet::SubAck(answer) => match answer.return_codes[..] {
            [Success(rumqttc::QoS::AtLeastOnce)] => Packet::Subscribed,
            ref codes => refused_subscription(&codes),
        },
        v4::Packet::Publish(it) => Packet::Publish(Publish {
            id: packet_id(it.qos as u8, it.pkid)?,
            is_duplicate: it.dup,
            is_retained: it.retain,
            topic: it.topic,
            headers: Vec::new(),
            payload: it.payload,
            omitted_bytes,
        }),
        v4::Packet::PingResp => Packet::Pong,
        _ => Packet::Refused("it ended the connection".into()),
    })
}

fn read_v5(frame: &mut BytesMut, omitted_bytes: usize) -> Result<Packet, String> {
    use v5::{ConnectReturnCode as Code, SubscribeReasonCode::Success};
    Ok(match v5::Packet::read(frame, None).map_err(|why| why.to_string())? {
        v5::Packet::ConnAck(answer) => match answer.code {
            Code::Success => Packet::Connected { has_session: answer.session_present },
            Code::UnsupportedProtocolVersion => Packet::UnsupportedVersion,
            code => refused_connection(&code),
        },
        v5::Packet::SubAck(answer) => match answer.return_codes[..] {
            [Success(v5_bytes::QoS::AtLeastOnce)] => Packet::Subscribed,
            ref codes => refused_subscription(&codes),
        },
        v5::Packet::Publish(it) => {
            let properties = it.properties.into_iter().flat_map(|it| it.user_properties);
            Packet::Publish(Publish {
                id: packet_id(it.qos as u8, it.pkid)?,
                is_duplicate: it.dup,
                is_retained: it.retain,
                topic: String::from_utf8_lossy(&it.topic).into(),
                headers: properties.map(|(name, value)| (name, Some(value.into()))).collect(),
                payload: it.payload,
                omitted_bytes,
            })
        }
        v5::Packet::PingResp(_) => Packet::Pong,
        v5::Packet::Disconnect(it) => {
            Packet::Refused(format!("it ended the connection ({:?})", it.reason_code))
        }
        _ => Packet::Refused("it ended the connection".into()),
    })
}

fn packet_id(qos: u8, id: u16) -> Result<Option<u16>, String> {
    match qos {
        0 | 1 => Ok((qos == 1).then_some(id)),
        _ => Err("a message at QoS 2, of another subscription; choose a new client.id".into()),
    }
}

fn refused_connection(code: &dyn std::fmt::Debug) -> Packet {
    Packet::Refused(format!(
        "it refused the connection ({code:?}); check the user and the password"
    ))
}

fn refused_subscription(codes: &dyn std::fmt::Debug) -> Packet {
    Packet::Refused(format!(
        "it refused a subscription at QoS 1 ({codes:?}); check its ACLs and its limits"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_past_the_limit_keeps_its_start_and_the_next_is_read() {
        let mut bytes = BytesMut::new();
        for size in [MAX_PACKET_BYTES + 1, 3] {
            let publish = v4::Publish::new("a/b", rumqttc::QoS::AtLeastOnce, vec![7; size]);
            v4::Publish { pkid: 9, ..publish }.write(&mut bytes).unwrap();
        }
        let (mut reader, mut sizes) = (PacketReader::new(Version::Three), Vec::new());
        for piece in bytes.chunks(100_003) {
            reader.buffer().put(piece);
            while let Some(Packet::Publish(it)) = reader.next_packet().unwrap() {
                assert!(it.payload.len() <= KEPT_BYTES && it.id == Some(9));
                sizes.push(it.payload.len() + it.omitted_bytes);
            }
            assert!(reader.input.capacity() < 4 * KEPT_BYTES);
        }
        assert_eq!(sizes, [MAX_PACKET_BYTES + 1, 3]);
    }
}
