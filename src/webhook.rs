//! Posts alerts' events over HTTP. A webhook's user, path and query may be secrets, so no message has them.

use std::sync::LazyLock;
use std::time::Duration;

use ureq::Agent;
use ureq::http::Uri;

use crate::error::{Kind, Result};

const TIMEOUT: Duration = Duration::from_secs(10);

static AGENT: LazyLock<Agent> = LazyLock::new(|| {
    // A redirect or a proxy would send the events to a server that no admin has named.
    let config = Agent::config_builder().timeout_global(Some(TIMEOUT)).http_status_as_error(false);
    config.max_redirects(0).proxy(None).build().into()
});

fn parse(url: &str) -> Option<Uri> {
    let is_whole = |uri: &Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|it| !it.is_empty())
    };
    url.parse().ok().filter(is_whole)
}

pub fn check(url: &str) -> Result<()> {
    let message =
        "--webhook is not an HTTP or HTTPS URL; write it like https://hooks.example.com/sonde";
    parse(url).map(drop).ok_or_else(|| Kind::Invalid.error(message))
}

/// The URL's scheme, host and port.
pub fn masked(url: &str) -> String {
    let Some(uri) = parse(url) else { return String::new() };
    let port = uri.port_u16().map(|port| format!(":{port}")).unwrap_or_default();
    format!(
        "{}://{}{port}/***",
        uri.scheme_str().unwrap_or_default(),
        uri.host().unwrap_or_default()
    )
}

/// It blocks.
pub fn post(url: &str, json: &str) -> Result<(), String> {
    match AGENT
        .post(url)
        .content_type("application/json")
        .send(json)
        .map(|response| response.status())
    {
        Ok(status) if status.is_success() => Ok(()),
        Ok(status) if status.is_redirection() => {
            Err(format!("it answered {status}, and no redirect is followed"))
        }
        Ok(status) => Err(format!("it answered {status}")),
        Err(ureq::Error::BadUri(_)) => Err("its URL is not valid".into()),
        Err(why) => Err(why.to_string()),
    }
}
