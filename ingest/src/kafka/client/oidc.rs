//! Tokens for `OAUTHBEARER`, from an OpenID Connect provider's client credentials grant.
//!
//! librdkafka fetches them only if it is built with libcurl. Its properties for that keep their names.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use parking_lot::Mutex;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use serde_json::Value;
use sonde_cluster::clock::{self, Instant};
use ureq::Agent;

use super::native;
use crate::source::settings::SourceSettings;
use crate::source::web;
use crate::{Error, Result};

const ENDPOINT: &str = "sasl.oauthbearer.token.endpoint.url";
const CLIENT_ID: &str = "sasl.oauthbearer.client.id";
const CLIENT_SECRET: &str = "sasl.oauthbearer.client.secret";
const METHOD: &str = "sasl.oauthbearer.method";
const SCOPE: &str = "sasl.oauthbearer.scope";
const EXTENSIONS: &str = "sasl.oauthbearer.extensions";
const MAX_ANSWER_BYTES: u64 = 1 << 20;
const RETRY_DELAY: Duration = Duration::from_secs(5);
/// For a token that does not say how long it lasts, and the longest that one is kept.
const USUAL_LIFETIME_SECONDS: i64 = 300;
const MAX_LIFETIME_SECONDS: i64 = 86_400;

pub struct Oidc {
    agent: Agent,
    endpoint: String,
    authorization: String,
    scope: Option<String>,
    /// Names and values in turn.
    extensions: Vec<String>,
}

impl Oidc {
    /// Those that librdkafka is not given.
    pub const PROPERTIES: [&str; 8] = [
        ENDPOINT,
        CLIENT_ID,
        CLIENT_SECRET,
        METHOD,
        SCOPE,
        EXTENSIONS,
        "https.ca.location",
        "https.ca.pem",
    ];

    /// `None` for any other mechanism.
    pub fn new(settings: &SourceSettings) -> Result<Option<Self>> {
        let mechanism =
            settings.property("sasl.mechanism").or(settings.property("sasl.mechanisms"));
        if !mechanism.is_some_and(|name| name.eq_ignore_ascii_case("OAUTHBEARER")) {
            return Ok(None);
        }
        let is_oidc = settings.property(METHOD).is_none_or(|it| it.eq_ignore_ascii_case("oidc"));
        let given = [ENDPOINT, CLIENT_ID, CLIENT_SECRET].map(|name| settings.property(name));
        let (true, [Some(endpoint), Some(id), Some(secret)]) = (is_oidc, given) else {
            return Err(Error::Invalid(format!(
                "OAUTHBEARER gets its tokens by OIDC; give -X {METHOD}=oidc, {ENDPOINT}, \
                 {CLIENT_ID} and {CLIENT_SECRET}"
            )));
        };
        if !web::is_url(endpoint) {
            let why = format!("-X {ENDPOINT} is not a URL like https://login.example.com/token");
            return Err(Error::Invalid(why));
        }
        let pairs = settings.property(EXTENSIONS).into_iter().flat_map(|list| list.split(','));
        let pairs: Option<Vec<_>> = pairs.map(|pair| pair.split_once('=')).collect();
        let malformed =
            || Error::Invalid(format!("write -X {EXTENSIONS} like name=value,other=value"));
        let extensions = pairs.ok_or_else(malformed)?.into_iter().flat_map(<[&str; 2]>::from);
        Ok(Some(Self {
            agent: web::agent(settings.pem("https.ca")?.as_deref(), "-X https.ca.location")?,
            endpoint: endpoint.into(),
            authorization: format!("Basic {}", BASE64_STANDARD.encode(format!("{id}:{secret}"))),
            scope: settings.property(SCOPE).map(String::from),
            extensions: extensions.map(|text| text.trim().into()).collect(),
        }))
    }

    /// A token, and the seconds that it lasts. No error shows the answer, which may echo the secret.
    fn fetch(&self) -> Result<(String, i64), String> {
        let scope = self.scope.as_deref().map(|scope| ("scope", scope));
        let request = self.agent.post(&self.endpoint).header("Authorization", &self.authorization);
        let form = [("grant_type", "client_credentials")].into_iter().chain(scope);
        let mut response = request.send_form(form).map_err(|why| why.to_string())?;
        if !response.status().is_success() {
            let status = response.status();
            return Err(format!(
                "it answered {status}; check the client's id, its secret and the scope"
            ));
        }
        let body = response.body_mut().with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
        let answer: Value =
            serde_json::from_slice(&body.map_err(|why| why.to_string())?).unwrap_or_default();
        let token = answer["access_token"]
            .as_str()
            .ok_or("its answer has no access_token; check the URL")?;
        let seconds = answer["expires_in"].as_i64().or_else(|| seconds_left(token));
        Ok((token.into(), seconds.unwrap_or(USUAL_LIFETIME_SECONDS).clamp(1, MAX_LIFETIME_SECONDS)))
    }
}

/// By the `exp` of a JSON Web Token.
fn seconds_left(token: &str) -> Option<i64> {
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    let expires = serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_i64()?;
    expires.checked_sub(clock::now().timestamp_millis() / 1000)
}

/// Keeps one client's token fresh. With no provider it does nothing.
pub struct TokenRefresh {
    provider: Option<Oidc>,
    due: Mutex<Instant>,
    failure: Mutex<Option<String>>,
}

impl TokenRefresh {
    pub fn new(provider: Option<Oidc>) -> Self {
        Self { provider, due: Mutex::new(Instant::now()), failure: Mutex::default() }
    }

    /// Call it often. It blocks to fetch a token when half of the last one's life is over.
    pub fn serve(&self, consumer: &BaseConsumer<impl ConsumerContext>) {
        let Some((provider, mut due)) = self.provider.as_ref().zip(self.due.try_lock()) else {
            return;
        };
        if Instant::now() < *due {
            return;
        }
        let renewed = provider.fetch().and_then(|(token, seconds)| {
            let expires = clock::now().timestamp_millis() + 1000 * seconds;
            native::set_token(consumer, &token, expires, &provider.extensions)?;
            Ok(Duration::from_millis(500 * seconds.unsigned_abs()))
        });
        *due = Instant::now() + *renewed.as_ref().unwrap_or(&RETRY_DELAY);
        *self.failure.lock() =
            renewed.err().map(|why| format!("cannot get a token from the OIDC provider: {why}"));
    }

    /// Why the last try failed, if it did.
    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }
}
