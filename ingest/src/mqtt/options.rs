//! How to reach an MQTT broker: its URL, and the source's `-X` properties.

use std::sync::Arc;

use percent_encoding::percent_decode_str;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use ureq::http::uri::Authority;

use super::packet::Version;
use super::topic::TopicFilter;
use crate::source::settings::SourceSettings;
use crate::source::web;
use crate::{Error, Result};

const PROPERTIES: [&str; 10] = [
    "username",
    "password",
    "client.id",
    "protocol.version",
    "ssl.ca.location",
    "ssl.ca.pem",
    "ssl.certificate.location",
    "ssl.certificate.pem",
    "ssl.key.location",
    "ssl.key.pem",
];
/// MQTT's strings have a length of 16 bits.
const MAX_TEXT_BYTES: usize = u16::MAX as usize;

pub struct Options {
    pub(super) host: String,
    pub(super) port: u16,
    pub(super) tls: Option<Arc<ClientConfig>>,
    /// A user and a password.
    pub(super) login: Option<(String, String)>,
    /// Those to try, in order.
    pub(super) versions: &'static [Version],
}

impl Options {
    /// Refuses settings that cannot be used. It reads the certificates' files, and contacts no broker.
    pub fn new(settings: &SourceSettings) -> Result<Self> {
        check(settings).map_err(Error::Invalid)?;
        let refuse = |why: &str| Error::Invalid(why.into());
        let (scheme, credentials, place) = web::split(&settings.brokers);
        let authority = place.trim_end_matches('/').parse::<Authority>().ok().filter(|it| {
            !it.host().is_empty()
                && !place.contains(',')
                && (it.port().is_some() || it.as_str() == it.host())
        });
        let authority = authority.ok_or_else(|| {
            refuse("--brokers is not one URL like mqtt://broker:1883 or mqtts://user:password@broker:8883")
        })?;
        let is_secure = scheme.eq_ignore_ascii_case("mqtts");
        if !is_secure && settings.properties.iter().any(|(name, _)| name.starts_with("ssl.")) {
            return Err(refuse(
                "mqtt:// has no TLS; write mqtts://, or leave out the ssl. properties",
            ));
        }
        let in_url = credentials.map(|both| both.split_once(':').unwrap_or((both, "")));
        let given = |name: &str, in_url: Option<&str>| match settings.property(name) {
            Some(value) => Some(value.to_owned()),
            None => Some(percent_decode_str(in_url?).decode_utf8_lossy().into_owned()),
        };
        let login = match (
            given("username", in_url.map(|it| it.0)),
            given("password", in_url.map(|it| it.1)),
        ) {
            (Some(user), password) => Some((user, password.unwrap_or_default())),
            (None, Some(_)) => return Err(refuse("-X password needs -X username")),
            (None, None) => None,
        };
        Ok(Self {
            host: authority.host().trim_matches(['[', ']']).into(),
            port: authority.port_u16().unwrap_or(if is_secure { 8883 } else { 1883 }),
            tls: is_secure.then(|| tls(settings)).transpose()?,
            login,
            versions: match settings.property("protocol.version") {
                None => &[Version::Five, Version::Three],
                Some("5" | "5.0") => &[Version::Five],
                Some("3.1.1") => &[Version::Three],
                Some(_) => return Err(refuse("-X protocol.version is 3.1.1 or 5")),
            },
        })
    }
}

fn check(settings: &SourceSettings) -> Result<(), String> {
    let SourceSettings { topic, brokers, properties, .. } = settings;
    let mut texts = properties
        .iter()
        .filter(|it| !it.0.ends_with(".pem"))
        .map(|it| &it.1)
        .chain([topic, brokers]);
    Err(if let Some((name, _)) = properties.iter().find(|it| !PROPERTIES.contains(&&*it.0)) {
        format!("-X {name} is not a property of an MQTT source; use {}", PROPERTIES.join(", "))
    } else if texts.any(|text| text.len() > MAX_TEXT_BYTES || text.contains('\0')) {
        "a setting has a NUL or is over MQTT's limit of 65,535 bytes; shorten it".into()
    } else if settings.property("client.id") == Some("") {
        "-X client.id is empty; leave it out".into()
    } else if !rumqttc::valid_filter(topic) {
        format!("{topic:?} is not a topic filter; write it like sensors/+/temperature or sensors/#")
    } else if settings.start.as_ref().is_some_and(|start| start != "latest") {
        "an MQTT broker keeps no history, so a source starts when it is added; leave out --start"
            .into()
    } else if settings.device_level == Some(0) || !TopicFilter::of(settings).has_device_level() {
        format!("the topics of {topic:?} have no such --device-level; count the levels from 1")
    } else {
        return Ok(());
    })
}

fn tls(settings: &SourceSettings) -> Result<Arc<ClientConfig>> {
    let unusable =
        |name: &str| Error::Invalid(format!("-X {name} cannot be used; give it a file in PEM"));
    let certificates = |name: &str| -> Result<Option<Vec<CertificateDer<'static>>>> {
        let Some(pem) = settings.pem(name)? else { return Ok(None) };
        let all = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
        all.ok().filter(|all| !all.is_empty()).map(Some).ok_or_else(|| unusable(name))
    };
    let mut roots = RootCertStore::empty();
    match certificates("ssl.ca")? {
        Some(own) => _ = roots.add_parsable_certificates(own),
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    let failed =
        |why: rustls::Error| Error::Invalid(format!("the ssl. properties cannot be used: {why}"));
    let builder =
        ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let builder = builder
        .with_safe_default_protocol_versions()
        .map_err(failed)?
        .with_root_certificates(roots);
    Ok(Arc::new(match (certificates("ssl.certificate")?, settings.pem("ssl.key")?) {
        (None, None) => builder.with_no_client_auth(),
        (Some(chain), Some(key)) => {
            let key =
                PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| unusable("ssl.key"))?;
            builder.with_client_auth_cert(chain, key).map_err(failed)?
        }
        _ => {
            return Err(Error::Invalid(
                "give both -X ssl.certificate.location and ssl.key.location".into(),
            ));
        }
    }))
}
