//! Errors as replies.

use bson::{Document, RawDocumentBuf, doc, rawdoc};

use crate::error::{Code, Error};

/// A reply must fit in a document, and a message may quote one.
const MAX_MESSAGE_CHARS: usize = 2_000;
/// Later failures have only their codes, so that any number of them fits a reply.
const EXPLAINED_FAILURES: usize = 1_000;

pub fn brief(error: &Error) -> String {
    error.message.chars().take(MAX_MESSAGE_CHARS).collect()
}

pub fn reply(error: &Error) -> RawDocumentBuf {
    let name = name(error.code).unwrap_or_else(|| format!("Location{}", error.code));
    rawdoc! { "ok": 0.0, "errmsg": brief(error), "code": error.code, "codeName": name }
}

/// Adds the failures of a batch, each after its place in it.
pub fn with_write_errors(mut reply: Document, failures: &[(usize, Error)]) -> Document {
    let describe = |(nth, (index, why)): (usize, &(usize, Error))| {
        let message = if nth < EXPLAINED_FAILURES { brief(why) } else { String::new() };
        doc! { "index": *index as i32, "code": why.code, "errmsg": message }
    };
    if !failures.is_empty() {
        reply.insert("writeErrors", Vec::from_iter(failures.iter().enumerate().map(describe)));
    }
    reply
}

/// Says that a write is, or may be, stored without the copies that were asked for. An earlier such
/// error stays.
pub fn with_concern_error(mut reply: Document, why: Option<&Error>) -> Document {
    if let Some(why) = why.filter(|_| !reply.contains_key("writeConcernError")) {
        let error = doc! {
            "code": why.code,
            "codeName": name(why.code),
            "errmsg": brief(why),
            "errInfo": { "wtimeout": true },
        };
        reply.insert("writeConcernError", error);
    }
    reply
}

fn name(code: i32) -> Option<String> {
    Code::try_from(code).ok().map(|code| format!("{code:?}"))
}
