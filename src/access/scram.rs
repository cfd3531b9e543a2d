//! SCRAM-SHA-256 (RFC 5802 and 7677): the stored form of a password, and the server's half of a
//! sign-in.

use std::fmt;
use std::num::NonZeroU32;

use aws_lc_rs::{constant_time, digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

pub const MECHANISM: &str = "SCRAM-SHA-256";
/// MongoDB's. A driver pays for them at each new connection, unless it keeps the result.
const ITERATIONS: NonZeroU32 = NonZeroU32::new(15_000).expect("not zero");
/// MongoDB's, and its C driver takes no other.
const SALT_BYTES: usize = 28;
const MAX_PASSWORD_BYTES: usize = 1024;

/// The stored form of a password. It can check a password, but cannot be used to sign in.
pub struct Verifier {
    iterations: NonZeroU32,
    salt: Vec<u8>,
    stored_key: Vec<u8>,
    server_key: Vec<u8>,
}

fn sign(key: &[u8], text: &[u8]) -> Vec<u8> {
    hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), text).as_ref().into()
}

fn hash(bytes: &[u8]) -> Vec<u8> {
    digest::digest(&digest::SHA256, bytes).as_ref().into()
}

impl Verifier {
    /// Hashes a password with a new salt. This is slow by design, as is [`Self::accepts`].
    pub fn new(password: &str) -> Result<Self, &'static str> {
        Self::derive(password, super::secret_bytes::<SALT_BYTES>().into(), ITERATIONS)
    }

    /// A verifier that accepts nothing, so that an unknown name fails just as a wrong password
    /// does.
    pub fn decoy(secret: &str, name: &str) -> Self {
        let salt = sign(secret.as_bytes(), name.as_bytes())[..SALT_BYTES].into();
        Self { iterations: ITERATIONS, salt, stored_key: Vec::new(), server_key: Vec::new() }
    }

    fn derive(password: &str, salt: Vec<u8>, iterations: NonZeroU32) -> Result<Self, &'static str> {
        if password.len() > MAX_PASSWORD_BYTES {
            return Err("the password is over 1,024 bytes; choose a shorter one");
        }
        let password = stringprep::saslprep(password).map_err(|_| {
            "the password has a character that SCRAM forbids, such as a tab, a line break or an \
             emoji; choose another"
        })?;
        if password.is_empty() {
            return Err("the password is empty; choose one");
        }
        let (algorithm, mut salted) = (pbkdf2::PBKDF2_HMAC_SHA256, [0; 32]);
        pbkdf2::derive(algorithm, iterations, &salt, password.as_bytes(), &mut salted);
        let stored_key = hash(&sign(&salted, b"Client Key"));
        Ok(Self { iterations, salt, stored_key, server_key: sign(&salted, b"Server Key") })
    }

    pub fn accepts(&self, password: &str) -> bool {
        let given = Self::derive(password, self.salt.clone(), self.iterations);
        given.is_ok_and(|given| self.has_key(&given.stored_key))
    }

    fn has_key(&self, stored_key: &[u8]) -> bool {
        constant_time::verify_slices_are_equal(&self.stored_key, stored_key).is_ok()
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (cost, keys) = text.strip_prefix(MECHANISM)?.strip_prefix('$')?.split_once('$')?;
        let ((iterations, salt), (stored, server)) = (cost.split_once(':')?, keys.split_once(':')?);
        let [salt, stored_key, server_key] =
            [salt, stored, server].map(|it| BASE64.decode(it).ok());
        Some(Self {
            iterations: iterations.parse().ok()?,
            salt: salt?,
            stored_key: stored_key?,
            server_key: server_key?,
        })
    }
}

/// The text form of RFC 5803.
impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] =
            [&self.salt, &self.stored_key, &self.server_key].map(|it| BASE64.encode(it));
        write!(f, "{MECHANISM}${}:{salt}${stored}:{server}", self.iterations)
    }
}

/// A client's first message.
pub struct ClientFirst {
    /// As sent. No user's name has a character that SCRAM would escape.
    pub name: String,
    nonce: String,
    header: &'static str,
    bare: String,
}

impl ClientFirst {
    /// There is no channel binding, and no acting for another user.
    pub fn parse(message: &str) -> Option<Self> {
        let header = ["n,,", "y,,"].into_iter().find(|header| message.starts_with(header))?;
        let bare = &message[header.len()..];
        let mut parts = bare.split(',');
        let (name, nonce) = (parts.next()?.strip_prefix("n=")?, parts.next()?.strip_prefix("r=")?);
        Some(Self { name: name.into(), nonce: nonce.into(), header, bare: bare.into() })
    }

    /// Returns the state that checks the client's proof, and the server's first message.
    pub fn challenge(self, verifier: Verifier) -> (Challenge, String) {
        let nonce = format!("{}{}", self.nonce, BASE64.encode(super::secret_bytes::<24>()));
        let (salt, iterations) = (BASE64.encode(&verifier.salt), verifier.iterations);
        let reply = format!("r={nonce},s={salt},i={iterations}");
        let echo = format!("c={},r={nonce}", BASE64.encode(self.header));
        let transcript = format!("{},{reply},{echo}", self.bare);
        (Challenge { verifier, echo, transcript }, reply)
    }
}

pub struct Challenge {
    verifier: Verifier,
    /// The client's last message, but for its proof.
    echo: String,
    transcript: String,
}

impl Challenge {
    /// The server's own proof, if the client's holds.
    pub fn verify(self, message: &str) -> Option<String> {
        let proof = BASE64.decode(message.strip_prefix(&self.echo)?.strip_prefix(",p=")?).ok()?;
        let verifier = &self.verifier;
        let transcript = self.transcript.as_bytes();
        let signature = sign(&verifier.stored_key, transcript);
        let client_key: Vec<_> = proof.iter().zip(&signature).map(|(a, b)| a ^ b).collect();
        (proof.len() == signature.len() && verifier.has_key(&hash(&client_key)))
            .then(|| format!("v={}", BASE64.encode(sign(&verifier.server_key, transcript))))
    }
}
