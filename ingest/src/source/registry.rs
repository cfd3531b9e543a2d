//! A client of Confluent's schema registry.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use serde::Deserialize;
use ureq::Agent;

use super::web;
use crate::decode::{Decoder, Envelope, Schema, SchemaId};
use crate::{Error, Result};

const MAX_ANSWER_BYTES: u64 = 8 << 20;
const MAX_REFERENCES: usize = 200;
/// The registry's codes for a subject, a version and a schema that it does not have. Any other 404
/// comes from a wrong path or a proxy, and says nothing of the schema.
const NOT_FOUND: [i64; 3] = [40401, 40402, 40403];
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Reference {
    /// What a Protobuf schema imports it as.
    #[serde(default)]
    name: String,
    subject: String,
    version: i64,
}

enum FetchError {
    /// The message is at fault, and should become a dead letter.
    Unusable(String),
    /// The registry is at fault, and the message should wait.
    Unavailable(String),
}

/// Fetches schemas, and caches them. Its errors never show a password.
pub(crate) struct Registry {
    /// Without credentials.
    url: String,
    authorization: Option<String>,
    agent: Agent,
    cache: Mutex<HashMap<SchemaId, Arc<Schema>>>,
}

impl Registry {
    /// `authorities` are certificates in PEM, to trust in place of the public ones.
    pub(crate) fn new(url: &str, authorities: Option<&str>) -> Result<Self> {
        let (scheme, credentials, place) = web::split(url);
        let url = format!("{scheme}://{}", place.trim_end_matches('/'));
        if !web::is_url(&url) || place.contains(['?', '#']) {
            return Err(Error::Invalid(
                "--schema-registry is not a URL like https://registry:8081 or \
                 https://user:password@registry:8081"
                    .into(),
            ));
        }
        let authorization = credentials.map(|credentials| {
            let plain: Vec<u8> = percent_decode_str(credentials).collect();
            format!("Basic {}", BASE64_STANDARD.encode(plain))
        });
        let agent = web::agent(authorities, "--schema-registry-ca")?;
        Ok(Self { url, authorization, agent, cache: Mutex::default() })
    }

    /// Gives the decoder the schemas that it needs for a record, and returns them. It blocks.
    pub(crate) fn supply(
        &self,
        decoder: &mut Decoder,
        message: &[u8],
        envelope: &Envelope<'_>,
    ) -> Result<Vec<(SchemaId, Arc<Schema>)>, String> {
        let mut supplied = Vec::new();
        while let Some(id) = decoder.wanted_schema(message, envelope) {
            let schema = self.schema(id)?;
            decoder.add_schema(id, schema.clone());
            supplied.push((id, schema));
        }
        Ok(supplied)
    }

    pub(crate) fn cached(&self, id: SchemaId) -> Option<Arc<Schema>> {
        self.cache.lock().get(&id).cloned()
    }

    /// Fails only if the registry does. An id that it does not know gives a schema that rejects
    /// every message, and is asked for again next time. It blocks.
    pub(crate) fn schema(&self, id: SchemaId) -> Result<Arc<Schema>, String> {
        if let Some(schema) = self.cached(id) {
            return Ok(schema);
        }
        let keep = |schema| Ok(self.cache.lock().entry(id).or_insert(Arc::new(schema)).clone());
        match self.fetch(id) {
            Ok(schema) => keep(schema),
            // The key is a long, and asking about it at every write would flood the registry.
            Err(FetchError::Unusable(why)) if matches!(id, SchemaId::Unconfirmed(_)) => {
                keep(Schema::unusable(why))
            }
            Err(FetchError::Unusable(why)) => Ok(Arc::new(Schema::unusable(why))),
            Err(FetchError::Unavailable(why)) => Err(format!(
                "cannot get schema {id} from the schema registry at {}: {why}",
                self.url
            )),
        }
    }

    fn fetch(&self, id: SchemaId) -> Result<Schema, FetchError> {
        let entry = match id {
            SchemaId::Guid(guid) => self.get(&format!("schemas/guids/{guid}"))?,
            // A registry's ids are signed, and it takes a larger one for a wrong path.
            SchemaId::Number(number) if i32::try_from(number).is_err() => None,
            _ => self.get(&format!("schemas/ids/{id}"))?,
        };
        let entry = entry.ok_or_else(|| {
            FetchError::Unusable(format!(
                "the schema registry has no schema {id}; check that the producer uses {}",
                self.url
            ))
        })?;
        let (kind, mut references) = (entry.schema_type.as_deref().unwrap_or("AVRO"), Vec::new());
        // JSON is read without its schema.
        if kind != "JSON" {
            self.fetch_references(id, &entry, &mut BTreeSet::new(), &mut references)?;
        }
        Ok(Schema::parse(kind, &entry.schema, &references).unwrap_or_else(Schema::unusable))
    }

    /// Adds the schemas that `entry` refers to, directly or not, each once.
    fn fetch_references(
        &self,
        id: SchemaId,
        entry: &Entry,
        seen: &mut BTreeSet<Reference>,
        texts: &mut Vec<(String, String)>,
    ) -> Result<(), FetchError> {
        for reference @ Reference { subject, version, .. } in entry.references.iter().flatten() {
            if !seen.insert(reference.clone()) {
                continue;
            }
            if seen.len() > MAX_REFERENCES {
                return Err(FetchError::Unusable(format!(
                    "schema {id} refers to more than {MAX_REFERENCES} others; use fewer"
                )));
            }
            let name = utf8_percent_encode(subject, ESCAPED);
            let entry = self.get(&format!("subjects/{name}/versions/{version}?deleted=true"))?;
            let entry = entry.ok_or_else(|| {
                FetchError::Unusable(format!(
                    "schema {id} refers to version {version} of {subject:?}, which the schema \
                     registry does not have; register it"
                ))
            })?;
            self.fetch_references(id, &entry, seen, texts)?;
            texts.push((reference.name.clone(), entry.schema));
        }
        Ok(())
    }

    /// `None` if the registry says that it has no such thing.
    fn get(&self, path: &str) -> Result<Option<Entry>, FetchError> {
        let mut request = self.agent.get(format!("{}/{path}", self.url));
        request =
            request.header("Accept", "application/vnd.schemaregistry.v1+json, application/json");
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let unavailable = |error: ureq::Error| match error.to_string() {
            why if why.contains("UnknownIssuer") => FetchError::Unavailable(format!(
                "{why}; name its authority with --schema-registry-ca"
            )),
            why => FetchError::Unavailable(why),
        };
        let mut response = request.call().map_err(unavailable)?;
        let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
        let (status, body) = (response.status(), body.map_err(unavailable)?);
        let code =
            || serde_json::from_slice::<serde_json::Value>(&body).ok()?["error_code"].as_i64();
        // The body is never shown, since it may echo the request.
        let why = match status.as_u16() {
            200 => match serde_json::from_slice(&body) {
                Ok(entry) => return Ok(Some(entry)),
                Err(_) => "its answer is not a schema; check the URL".into(),
            },
            404 if code().is_some_and(|code| NOT_FOUND.contains(&code)) => return Ok(None),
            401 | 403 => format!("it answered {status}; check the user and password in the URL"),
            300..500 => format!("it answered {status}; check the URL"),
            _ => format!("it answered {status}"),
        };
        Err(FetchError::Unavailable(why))
    }
}
