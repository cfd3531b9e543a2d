//! The caller's deadline.

use std::time::Duration;

use sonde_cluster::clock::Instant;
use tonic::Request;

/// Retries end this much sooner, so that the caller hears why and not just that time is up.
const MARGIN: Duration = Duration::from_millis(250);

pub fn of<T>(request: &Request<T>) -> Option<Instant> {
    let given = parse(request.metadata().get("grpc-timeout")?.to_str().ok()?)?;
    Instant::now().checked_add(given - MARGIN.min(given / 10))
}

fn parse(header: &str) -> Option<Duration> {
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
