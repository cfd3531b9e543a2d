//! A stand-in for Confluent's schema registry, or an OIDC token endpoint, on loopback. One port
//! speaks both HTTP and HTTPS.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};

use crate::authority::Authority;

#[derive(Default)]
struct State {
    entries: BTreeMap<String, Value>,
    outage: Option<u16>,
    requests: usize,
}

/// It answers until the test's process ends.
pub struct Registry {
    pub address: SocketAddr,
    /// It has signed the certificate for HTTPS.
    pub authority: Authority,
    state: Arc<Mutex<State>>,
}

impl Registry {
    /// It refuses a request without that `Authorization` header.
    pub fn start(authorization: &'static str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let address = listener.local_addr().expect("a bound address");
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let authority = Authority::new();
        let tls = tls_settings(&authority);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                const HANDSHAKE: u8 = 22;
                let mut first = [0];
                if stream.peek(&mut first).is_ok() && first == [HANDSHAKE] {
                    let connection = ServerConnection::new(tls.clone()).expect("a TLS connection");
                    answer(StreamOwned::new(connection, stream), &shared, authorization);
                } else {
                    answer(stream, &shared, authorization);
                }
            }
        });
        Self { address, authority, state }
    }

    pub fn put(&self, path: &str, entry: Value) {
        self.state.lock().entries.insert(path.into(), entry);
    }

    /// Answers everything with that status, as a proxy would, or with 0 hangs up. `None` ends it.
    pub fn fail(&self, status: Option<u16>) {
        self.state.lock().outage = status;
    }

    pub fn requests(&self) -> usize {
        self.state.lock().requests
    }
}

fn tls_settings(authority: &Authority) -> Arc<ServerConfig> {
    let certificate =
        CertificateDer::from_pem_file(authority.path("node.pem")).expect("a certificate");
    let key = PrivateKeyDer::from_pem_file(authority.path("node.key")).expect("a key");
    let config =
        ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|it| it.with_no_client_auth().with_single_cert(vec![certificate], key));
    config.expect("TLS settings").into()
}

fn answer(mut stream: impl Read + Write, state: &Mutex<State>, authorization: &str) {
    let mut reader = BufReader::new(&mut stream);
    let head = Vec::from_iter(
        (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()),
    );
    let length = head
        .iter()
        .find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    reader.read_exact(&mut vec![0; length.unwrap_or(0)]).ok();
    let Some(path) = head.first().and_then(|line| line.split([' ', '?']).nth(1)) else { return };
    let mut state = state.lock();
    state.requests += 1;
    let (status, body) = match (state.outage, state.entries.get(path)) {
        (Some(0), _) => return,
        (Some(status), _) => (status, "<html>No</html>".into()),
        _ if !head.iter().any(|line| line.ends_with(authorization)) => (401, String::new()),
        (_, Some(entry)) => (200, entry.to_string()),
        (_, None) => (404, json!({"error_code": 40403, "message": "Schema not found"}).to_string()),
    };
    let length = body.len();
    let head = format!("HTTP/1.1 {status} X\r\nContent-Length: {length}\r\nConnection: close");
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).and_then(|()| stream.flush()).ok();
}
