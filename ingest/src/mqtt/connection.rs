//! A connection to a broker, from its handshake on.

use std::time::Duration;

use bytes::BytesMut;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::options::Options;
use super::packet::{Packet, PacketReader, Request, Version};

/// For the handshake, and for the broker to take what is sent.
const TIMEOUT: Duration = Duration::from_secs(5);
/// The broker takes a client that is silent for half as long again to be gone.
const KEEP_ALIVE_SECONDS: u16 = 60;

trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

#[derive(Clone, Copy, PartialEq)]
pub enum SessionKind {
    /// The broker keeps the subscription and its messages between connections.
    Persistent,
    /// It forgets any session of that name, and this one when the connection ends.
    Clean,
}

/// Its errors name the broker.
pub struct Connection {
    stream: Box<dyn Stream>,
    address: String,
    version: Version,
    reader: PacketReader,
    output: BytesMut,
    /// Whether the broker still had the session.
    pub has_session: bool,
}

impl Connection {
    pub async fn open(
        options: &Options,
        client_id: &str,
        kind: SessionKind,
    ) -> Result<Self, String> {
        let address = format!("{}:{}", options.host, options.port);
        let unreachable = |why: String| format!("cannot reach the broker at {address}: {why}");
        let mut refusal = String::new();
        for &version in options.versions {
            let stream = timeout(TIMEOUT, connect(options))
                .await
                .map_err(|_| unreachable("timed out".into()))?;
            let mut connection = Self {
                stream: stream.map_err(|why| unreachable(why.to_string()))?,
                address: address.clone(),
                version,
                reader: PacketReader::new(version),
                output: BytesMut::new(),
                has_session: false,
            };
            let (login, is_clean) = (options.login.as_ref(), kind == SessionKind::Clean);
            let hello =
                Request::Connect { client_id, login, is_clean, keep_alive: KEEP_ALIVE_SECONDS };
            let answer = async {
                connection.send([hello]).await?;
                connection.receive().await
            };
            // A broker of version 3 may answer version 5 in its own, or hang up.
            refusal = match timeout(TIMEOUT, answer)
                .await
                .map_err(|_| unreachable("timed out".into()))?
            {
                Ok(Packet::Connected { has_session }) => {
                    return Ok(Self { has_session, ..connection });
                }
                Ok(Packet::Refused(why)) => return Err(connection.failure(why)),
                Ok(_) => {
                    connection.failure("it lacks that version of MQTT; leave out protocol.version")
                }
                Err(why) => why,
            };
        }
        Err(refusal)
    }

    pub fn failure(&self, why: impl std::fmt::Display) -> String {
        format!("cannot read from the broker at {}: {why}", self.address)
    }

    /// Sends them in one write.
    pub async fn send(
        &mut self,
        requests: impl IntoIterator<Item = Request<'_>>,
    ) -> Result<(), String> {
        self.output.clear();
        requests.into_iter().try_for_each(|it| it.write(self.version, &mut self.output))?;
        let write =
            async { self.stream.write_all(&self.output).await.and(self.stream.flush().await) };
        match timeout(TIMEOUT, write).await {
            Ok(written) => written.map_err(|why| self.failure(why)),
            Err(_) => Err(self.failure("it has stopped reading")),
        }
    }

    /// The next packet that has already come.
    pub fn buffered(&mut self) -> Result<Option<Packet>, String> {
        self.reader.next_packet().map_err(|why| self.failure(why))
    }

    /// The size of the packet that is arriving.
    pub fn expected_bytes(&self) -> usize {
        self.reader.expected_bytes()
    }

    /// Waits for more bytes. Nothing is lost if it is cancelled.
    pub async fn fill(&mut self) -> Result<(), String> {
        match self.stream.read_buf(self.reader.buffer()).await {
            Ok(0) => Err(self.failure("it closed the connection")),
            Ok(_) => Ok(()),
            Err(why) => Err(self.failure(why)),
        }
    }

    pub async fn receive(&mut self) -> Result<Packet, String> {
        loop {
            if let Some(packet) = self.buffered()? {
                return Ok(packet);
            }
            self.fill().await?;
        }
    }

    /// Waits briefly for the broker to hang up. Closing first with bytes unread would reset the
    /// connection, and could discard the last acknowledgements.
    pub async fn close(mut self) {
        if self.send([Request::Disconnect]).await.is_ok() {
            let mut sink = tokio::io::sink();
            timeout(TIMEOUT / 5, tokio::io::copy(&mut self.stream, &mut sink)).await.ok();
        }
    }
}

async fn connect(options: &Options) -> std::io::Result<Box<dyn Stream>> {
    let stream = TcpStream::connect((&*options.host, options.port)).await?;
    stream.set_nodelay(true)?;
    let Some(tls) = options.tls.clone() else { return Ok(Box::new(stream)) };
    let name = ServerName::try_from(options.host.clone()).map_err(std::io::Error::other)?;
    let explain = |why: std::io::Error| match why.to_string() {
        text if text.contains("UnknownIssuer") => {
            std::io::Error::other(format!("{text}; name its authority with -X ssl.ca.location"))
        }
        _ => why,
    };
    Ok(Box::new(TlsConnector::from(tls).connect(name, stream).await.map_err(explain)?))
}
