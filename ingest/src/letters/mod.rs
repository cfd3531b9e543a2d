//! Dead letters, read back: what they were rejected for, and a second try at storing them.

mod caps;
mod headers;
mod letter;
mod reader;
mod reasons;
mod rename;
mod replay;

pub use caps::{LetterCap, LetterCaps};
pub(crate) use headers::stored_headers;
pub(crate) use letter::{LETTER_KEY_BYTES, into_pieces};
pub use reasons::{Reason, Reasons};
pub use replay::{Replay, ReplayOptions, ReplayReport};
