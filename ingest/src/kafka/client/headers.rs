//! A fetched record's headers. librdkafka parses them at the first question, so a record whose
//! headers are not needed costs nothing. rdkafka's own calls panic on a name that is not UTF-8.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::{fmt, ptr, slice};

use rdkafka::bindings as native;
use rdkafka::types::RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR as NO_ERROR;

use crate::decode::{Headers, OwnedHeaders};

pub struct RecordHeaders<'a>(&'a native::rd_kafka_message_t);

impl<'a> RecordHeaders<'a> {
    /// # Safety
    ///
    /// `message` must be one that librdkafka delivered, in its place.
    pub unsafe fn of(message: &'a native::rd_kafka_message_t) -> Self {
        Self(message)
    }

    fn iter(&self) -> impl Iterator<Item = (&'a CStr, Option<&'a [u8]>)> {
        let mut headers = ptr::null_mut();
        // SAFETY: the message is alive, and keeps the headers that this parses.
        let has_any = unsafe { native::rd_kafka_message_headers(self.0, &mut headers) } == NO_ERROR;
        (0..).take_while(move |_| has_any).map_while(move |index| {
            let (mut name, mut value, mut size) = (ptr::null(), ptr::null(), 0);
            // SAFETY: the headers live as long as the message. A name ends with a NUL, and a value
            // that is not null has `size` bytes.
            unsafe {
                let code = native::rd_kafka_header_get_all(
                    headers, index, &mut name, &mut value, &mut size,
                );
                (code == NO_ERROR).then(|| {
                    let bytes = || slice::from_raw_parts(value.cast::<u8>(), size);
                    (CStr::from_ptr(name), (!value.is_null()).then(bytes))
                })
            }
        })
    }
}

impl Headers for RecordHeaders<'_> {
    fn last(&self, name: &str) -> Option<&[u8]> {
        self.iter().filter(|header| header.0.to_bytes() == name.as_bytes()).last()?.1
    }

    fn to_vec(&self) -> OwnedHeaders {
        let own = |(name, value): (&CStr, Option<&[u8]>)| {
            (name.to_string_lossy().into(), value.map(Vec::from))
        };
        self.iter().map(own).collect()
    }
}

impl fmt::Debug for RecordHeaders<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}
