//! Dead letters: the documents in `DB.COLL.rejected` that keep what could not be stored.
//!
//! ```text
//! { _id: {topic: "t", partition: 0, offset: 7, item: 2, ..}, reason: "..", length: 21, bytes: .. }
//! ```
//!
//! A letter's `_id` is its origin, so a message that is rejected twice leaves one letter.
//! `write.rs` makes letters for sources and migrations, `read.rs` reads them back for a replay, and
//! `caps.rs` says how many bytes of them a collection may have. docs/dead-letters.md lists their
//! fields.

mod caps;
mod read;
mod write;

pub use caps::{LetterCap, LetterCaps};
pub(crate) use read::{Letter, LetterKind, have_one_origin};
pub(crate) use write::{into_pieces, of_document, of_record};
