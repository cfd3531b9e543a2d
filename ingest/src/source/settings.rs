//! A source's settings. `kafka/config.rs` and `mqtt/options.rs` make a client's of them.

use std::fmt;

use bson::spec::BinarySubtype;
use bson::{Binary, Document};
use serde::{Deserialize, Serialize};
use sonde_model::Precision;

use super::progress::{Progress, ProgressMap, TopicPartition};
use super::registry::Registry;
use super::web::{self, MASK};
use crate::decode::{Decoding, ProtobufType, parse_pipeline};
use crate::{Error, Result, time};

const SECRET_WORDS: [&str; 8] = [
    "password",
    "passphrase",
    "secret",
    "token",
    "key.pem",
    "ssl_key",
    "jaas",
    "oauthbearer.config",
];

/// The first offset to read of a partition.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Position {
    pub topic: String,
    pub partition: i32,
    pub offset: i64,
    /// The offset does not hold for a later topic of the same name.
    pub topic_id: Option<String>,
}

/// How to reach a topic, and read its messages. Its `Debug` hides secrets.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SourceSettings {
    /// Kafka's bootstrap servers, or an MQTT broker's URL, which may hold a password.
    pub brokers: String,
    /// A name, a regular expression that begins with `^`, or an MQTT topic filter.
    pub topic: String,
    /// The client's properties, from `-X`. The catalog has them as a document.
    #[serde(skip)]
    pub properties: Vec<(String, String)>,
    /// `earliest`, `latest` or a time, as the user wrote it. It takes effect through `positions`.
    pub start: Option<String>,
    /// Where to begin while the source has neither a commit nor progress of its own. Any other
    /// partition is read from its earliest offset.
    pub positions: Vec<Position>,
    /// A URL, which may hold a password.
    pub schema_registry: Option<String>,
    /// Certificates in PEM.
    pub schema_registry_ca: Option<String>,
    pub unwind: Option<String>,
    pub time_unit: Option<Precision>,
    pub timezone: Option<String>,
    /// The stages of `--pipeline`, as JSON.
    pub pipeline: Option<String>,
    /// An encoded `FileDescriptorSet`. The catalog has it as binary.
    #[serde(skip)]
    pub proto: Option<Vec<u8>>,
    pub proto_message: Option<String>,
    /// The level of an MQTT topic that is the device, from 1.
    pub device_level: Option<u32>,
}

impl SourceSettings {
    pub fn is_mqtt(&self) -> bool {
        let scheme = web::split(&self.brokers).0;
        ["mqtt", "mqtts"].iter().any(|known| scheme.eq_ignore_ascii_case(known))
    }

    /// Refuses what no broker's messages could be read with.
    pub(crate) fn check_decoding(&self) -> Result<()> {
        let refuse = |why: &str| Err(Error::Invalid(why.into()));
        if self.unwind.as_ref().is_some_and(|path| path.split('.').any(str::is_empty)) {
            refuse("--unwind needs the path of an array, like data.readings")
        } else if self.schema_registry_ca.is_some() && self.schema_registry.is_none() {
            refuse("--schema-registry-ca needs --schema-registry")
        } else if self.proto_message.is_some() && self.proto.is_none() {
            refuse("--proto-message needs --proto")
        } else {
            self.decoding().and(self.registry()).map(drop)
        }
    }

    /// As the catalog keeps it.
    pub fn to_document(&self) -> Document {
        let mut document = bson::serialize_to_document(self).unwrap_or_default();
        let properties = self.properties.iter().map(|(k, v)| (k.clone(), v.into()));
        document.insert("properties", Document::from_iter(properties));
        if let Some(bytes) = self.proto.clone() {
            document.insert("proto", Binary { subtype: BinarySubtype::Generic, bytes });
        }
        document
    }

    pub fn from_document(document: &Document) -> Self {
        let properties = document.get_document("properties").into_iter().flatten();
        let properties = properties.filter_map(|(k, v)| Some((k.clone(), v.as_str()?.to_owned())));
        let rest = bson::deserialize_from_document(document.clone()).unwrap_or_default();
        let proto = document.get_binary_generic("proto").ok().cloned();
        Self { properties: properties.collect(), proto, ..rest }
    }

    /// The positions, as progress that has counted nothing.
    pub(crate) fn start_progress(&self) -> ProgressMap {
        let entries = self.positions.iter().map(|it| {
            let progress = Progress::starting(it.topic_id.clone(), it.offset);
            (TopicPartition::new(&it.topic, it.partition), progress)
        });
        ProgressMap(entries.collect())
    }

    pub(crate) fn decoding(&self) -> Result<Decoding> {
        let zone = time::zone(self.timezone.as_deref().unwrap_or("UTC"))?;
        let protobuf =
            self.proto.as_ref().map(|it| ProtobufType::new(it, self.proto_message.as_deref()));
        Ok(Decoding {
            transform: self.pipeline.as_deref().map(parse_pipeline).transpose()?.flatten(),
            protobuf: protobuf.transpose().map_err(Error::Invalid)?,
            zone,
            time_unit: self.time_unit,
            unwind: self.unwind.clone(),
            ..Decoding::default()
        })
    }

    pub(crate) fn registry(&self) -> Result<Option<Registry>> {
        let authorities = self.schema_registry_ca.as_deref();
        self.schema_registry.as_ref().map(|url| Registry::new(url, authorities)).transpose()
    }

    pub(crate) fn property(&self, name: &str) -> Option<&str> {
        self.properties.iter().rfind(|property| property.0 == name).map(|property| &*property.1)
    }

    /// The text of the property `NAME.pem`, or of the file that `NAME.location` names.
    pub(crate) fn pem(&self, name: &str) -> Result<Option<String>> {
        let read = |path: &str| {
            std::fs::read_to_string(path).map_err(|cause| Error::Read { name: path.into(), cause })
        };
        match self.property(&format!("{name}.pem")) {
            Some(text) => Ok(Some(text.into())),
            None => self.property(&format!("{name}.location")).map(read).transpose(),
        }
    }

    /// The property with the name under which the broker keeps the source's position.
    pub(crate) fn group_property(&self) -> &'static str {
        if self.is_mqtt() { "client.id" } else { "group.id" }
    }

    /// A new source gets a new group, and so reads its topic from its own start.
    pub(crate) fn group(&self, cluster: &str, source: u32) -> String {
        self.property(self.group_property()).map_or_else(|| label(cluster, source), String::from)
    }

    pub(crate) fn masked_properties(&self) -> Vec<(String, String)> {
        let mask = |name: &str, value: &str| if is_secret(name) { MASK } else { value }.to_owned();
        self.properties.iter().map(|(name, value)| (name.clone(), mask(name, value))).collect()
    }
}

/// Tells a source from every other, in any cluster.
pub(crate) fn label(cluster: &str, source: u32) -> String {
    format!("sonde-{cluster}-{source}")
}

pub(crate) fn is_secret(name: &str) -> bool {
    SECRET_WORDS.iter().any(|word| name.to_ascii_lowercase().contains(word))
}

impl fmt::Debug for SourceSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} at {} with {:?}",
            self.topic,
            web::masked(&self.brokers),
            self.masked_properties()
        )
    }
}
