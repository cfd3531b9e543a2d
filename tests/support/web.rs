//! Just enough of an HTTP client to send any header.

// Each test uses its own part of this module.
#![allow(dead_code)]

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::Value;

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).expect("a body of JSON")
    }
}

pub fn get(address: &str, path: &str) -> Response {
    request(address, &format!("GET {path}"), &[], b"")
}

pub fn post(address: &str, path: &str, body: impl AsRef<[u8]>) -> Response {
    request(address, &format!("POST {path}"), &[], body.as_ref())
}

/// `headers` are whole lines, and take the place of the usual `Host` and `Content-Length`.
pub fn request(address: &str, line: &str, headers: &[&str], body: &[u8]) -> Response {
    let usual = [format!("Host: {address}"), format!("Content-Length: {}", body.len())];
    let is_kept =
        |own: &&str| headers.iter().all(|it| it.split(':').next() != own.split(':').next());
    let all = usual.iter().map(String::as_str).filter(is_kept).chain(headers.iter().copied());
    // In HTTP/1.0 an answer ends with its connection, and is never chunked.
    let head = format!("{line} HTTP/1.0\r\n{}\r\n\r\n", Vec::from_iter(all).join("\r\n"));
    let (mut stream, mut answer) = (TcpStream::connect(address).expect("a server"), String::new());
    stream.write_all(&[head.as_bytes(), body].concat()).expect("the request to be taken");
    stream.read_to_string(&mut answer).expect("an answer in UTF-8");
    let (head, body) = answer.split_once("\r\n\r\n").expect("an answer");
    Response {
        status: head[9..12].parse().expect("a status"),
        head: head.into(),
        body: body.into(),
    }
}
