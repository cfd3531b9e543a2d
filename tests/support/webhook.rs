//! A webhook on loopback, which keeps what it is sent.

// The tests and the benchmark each use their own part of this module.
#![allow(dead_code)]

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::Value;

#[derive(Default)]
pub struct Received {
    /// The status to refuse requests with. A redirect leads to `/elsewhere`.
    pub refusal: Option<u16>,
    /// The request line and the headers of every request.
    pub heads: Vec<String>,
    pub events: Vec<(Instant, Value)>,
}

/// It answers until the process ends.
pub struct Webhook {
    pub address: String,
    pub received: Arc<Mutex<Received>>,
}

impl Webhook {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("a bound address").to_string();
        let received = Arc::<Mutex<Received>>::default();
        let shared = received.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| _ = answer(&stream, &shared))
        });
        Self { address, received }
    }

    pub fn url(&self) -> String {
        format!("http://{}/hook", self.address)
    }

    pub fn events(&self) -> Vec<Value> {
        self.received.lock().events.iter().map(|it| it.1.clone()).collect()
    }
}

fn answer(mut stream: &TcpStream, received: &Mutex<Received>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let head = Vec::from_iter(
        reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    let mut received = received.lock();
    received.heads.push(head.join("\n"));
    if received.refusal.is_none() {
        let body: Value = serde_json::from_slice(&body).ok()?;
        received
            .events
            .extend(body["events"].as_array()?.iter().map(|it| (Instant::now(), it.clone())));
    }
    let status = received.refusal.unwrap_or(200);
    write!(stream, "HTTP/1.1 {status} X\r\nLocation: /elsewhere\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").ok()
}
