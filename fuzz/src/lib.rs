//! Arbitrary bytes for each parser that the project wrote.
//!
//! A [`Target`] is one way in, with seeds from the project's test data. `tests/properties.rs` gives
//! it seeded mutations of those, and `fuzzer.rs` lets libFuzzer choose. Both call [`Target::run`],
//! which panics if the product does, and returns an error if it breaks a promise.

mod formats;
mod mongo;
mod mqtt;
mod mutation;
mod pipelines;
mod plant;
mod segments;

use anyhow::{Result, bail};
use rand::rngs::StdRng;

pub use mutation::damage;

pub trait Target: Send {
    fn seeds(&self) -> Result<Vec<Vec<u8>>>;

    /// Returns whether the product accepted the input. An error is a failure, as a panic is.
    fn run(&mut self, input: &[u8]) -> Result<bool>;

    /// Another input that keeps this one's syntax, and so gets past the first parser.
    fn vary(&self, _input: &[u8], _rng: &mut StdRng) -> Option<Vec<u8>> {
        None
    }
}

pub fn open(name: &str) -> Result<Box<dyn Target>> {
    Ok(match name {
        "formats" => Box::new(formats::Formats),
        "segments" => Box::new(segments::Segments::open()?),
        "pipelines" => Box::new(pipelines::Pipelines::open()?),
        "mongo" => Box::new(mongo::Mongo::open()?),
        "mqtt" => Box::new(mqtt::Mqtt),
        _ => bail!("there is no target {name:?}; use formats, segments, pipelines, mongo or mqtt"),
    })
}
