//! URLs that may hold a password, and the HTTP client for a source's registry and token endpoint.

use std::time::Duration;

use ureq::Agent;
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};

use crate::{Error, Result};

/// Shown in place of a secret.
pub const MASK: &str = "[hidden]";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// `authorities` are certificates in PEM, to trust in place of the public ones. `flag` gave them.
pub fn agent(authorities: Option<&str>, flag: &str) -> Result<Agent> {
    let roots = authorities.map_or(Ok(RootCerts::WebPki), |pem| certificates(pem, flag))?;
    let config = Agent::config_builder()
        .timeout_global(Some(REQUEST_TIMEOUT))
        .http_status_as_error(false)
        // The credentials are for this server alone.
        .max_redirects(0)
        .proxy(None)
        .tls_config(TlsConfig::builder().root_certs(roots).build());
    Ok(config.build().into())
}

pub fn is_url(text: &str) -> bool {
    text.parse::<Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|it| !it.is_empty())
    })
}

/// A URL's scheme, credentials and the rest. Passwords are often pasted with a `/` or an `@`
/// unescaped, so the credentials run to the last `@`.
pub fn split(url: &str) -> (&str, Option<&str>, &str) {
    let (scheme, rest) = url.trim().split_once("://").unwrap_or(("", url));
    match rest.rsplit_once('@') {
        Some((credentials, place)) => (scheme, Some(credentials), place),
        None => (scheme, None, rest),
    }
}

/// A URL that is fit to be shown.
pub fn masked(url: &str) -> String {
    match split(url) {
        (scheme, Some(_), place) => format!("{scheme}://{MASK}@{place}"),
        _ => url.into(),
    }
}

fn certificates(pem: &str, flag: &str) -> Result<RootCerts> {
    let certificates =
        parse_pem(pem.as_bytes()).map_while(Result::ok).filter_map(|item| match item {
            PemItem::Certificate(certificate) => Some(certificate),
            _ => None,
        });
    let certificates: Vec<_> = certificates.collect();
    if certificates.is_empty() {
        return Err(Error::Invalid(format!("{flag} holds no certificate; give it a file in PEM")));
    }
    Ok(certificates.into())
}
