//! A node's certificate, and how it tells other nodes by theirs.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::client::verify_server_name;
use tokio_rustls::rustls::crypto::{CryptoProvider, aws_lc_rs};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use tonic::transport::{Certificate, ClientTlsConfig, Identity, ServerTlsConfig};

/// Every node's certificate has this among its DNS names. The authority's signature is not enough,
/// since it may sign for clients and other servers too.
const NODE_NAME: &str = "sonde-node";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Tls {
    identity: Identity,
    /// The authority that signs the nodes' certificates. Without one, the node has no peers.
    authority: Option<Certificate>,
    acceptor: TlsAcceptor,
}

impl Tls {
    pub fn load(certificate: &Path, key: &Path, authority: Option<&Path>) -> Result<Self> {
        let (chain_pem, chain) = read_certificates(certificate, "--tls-cert")?;
        let key_pem = read(key, "--tls-key")?;
        let secret = PrivateKeyDer::from_pem_slice(&key_pem).map_err(|_| {
            anyhow!(
                "{} holds no private key; give --tls-key an unencrypted one in PEM",
                key.display()
            )
        })?;
        let provider = Arc::new(aws_lc_rs::default_provider());
        let authority =
            authority.map(|path| verify_chain(path, &chain, provider.clone())).transpose()?;
        let config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, secret)
            .map_err(|why| {
                anyhow!(
                    "cannot use --tls-cert with --tls-key: {why}; give an X.509 v3 certificate, \
                     first in its file, and its own key"
                )
            })?;
        let identity = Identity::from_pem(chain_pem, key_pem);
        Ok(Self { identity, authority, acceptor: Arc::new(config).into() })
    }

    pub fn has_authority(&self) -> bool {
        self.authority.is_some()
    }

    /// The server's side of gRPC. It asks for a client certificate, which only nodes need to give.
    pub fn for_grpc(&self) -> ServerTlsConfig {
        let config =
            ServerTlsConfig::new().identity(self.identity.clone()).timeout(HANDSHAKE_TIMEOUT);
        match self.authority.clone() {
            Some(authority) => config.client_ca_root(authority).client_auth_optional(true),
            None => config,
        }
    }

    /// The client's side of calls to other nodes. With no authority, it trusts nobody.
    pub fn for_peers(&self) -> ClientTlsConfig {
        ClientTlsConfig::new()
            .identity(self.identity.clone())
            .ca_certificates(self.authority.clone())
            .domain_name(NODE_NAME)
            .timeout(HANDSHAKE_TIMEOUT)
    }
}

/// Whether a certificate is a node's. The caller must have checked its signature.
pub fn names_a_node(certificate: &CertificateDer<'_>) -> bool {
    let parts =
        ParsedCertificate::try_from(certificate).ok().zip(ServerName::try_from(NODE_NAME).ok());
    parts.is_some_and(|(certificate, name)| verify_server_name(&certificate, &name).is_ok())
}

/// Reads the authority, and checks that other nodes will take this chain for a node's.
fn verify_chain(
    authority: &Path,
    chain: &[CertificateDer<'_>],
    provider: Arc<CryptoProvider>,
) -> Result<Certificate> {
    let (pem, certificates) = read_certificates(authority, "--tls-ca")?;
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build();
    let verifier = verifier.context("--tls-ca is no authority's certificate")?;
    let (own, between) = chain.split_first().context("--tls-cert is empty")?;
    verifier.verify_client_cert(own, between, UnixTime::now()).map_err(|why| {
        anyhow!(
            "other nodes would refuse --tls-cert: {why}; it must be current, signed by --tls-ca, \
             and for both serverAuth and clientAuth"
        )
    })?;
    ensure!(
        names_a_node(own),
        "--tls-cert is not a node's certificate; add DNS:{NODE_NAME} to its subjectAltName"
    );
    Ok(Certificate::from_pem(pem))
}

fn read(path: &Path, flag: &str) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {flag} {}", path.display()))
}

/// The file's text, and the certificates in it.
pub fn read_certificates(
    path: &Path,
    flag: &str,
) -> Result<(Vec<u8>, Vec<CertificateDer<'static>>)> {
    let pem = read(path, flag)?;
    let all = CertificateDer::pem_slice_iter(&pem).collect::<Result<Vec<_>, _>>();
    let all = all.unwrap_or_default();
    ensure!(!all.is_empty(), "{} holds no certificate; give {flag} one in PEM", path.display());
    Ok((pem, all))
}

/// A client's connection, with or without TLS.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// Shakes hands, if there is TLS.
pub async fn accept(tls: Option<Tls>, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
    let Some(Tls { acceptor, .. }) = tls else { return Ok(Box::new(stream)) };
    Ok(Box::new(tokio::time::timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await??))
}
