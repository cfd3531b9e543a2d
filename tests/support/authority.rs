//! Certificates, made with the openssl program as docs/access.md makes them.

use std::process::Command;

use tempfile::TempDir;

use crate::process::success;

pub const NODE_NAMES: &str = "subjectAltName=DNS:sonde-node,IP:127.0.0.1";

/// It has signed `node.pem`.
pub struct Authority(TempDir);

impl Authority {
    pub fn new() -> Self {
        let this = Self(tempfile::tempdir().unwrap());
        this.make("ca", &[]);
        this.sign("node", NODE_NAMES);
        this
    }

    pub fn sign(&self, name: &str, names: &str) {
        let signer = ["-CA", "ca.pem", "-CAkey", "ca.key"];
        let extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", names];
        self.make(name, &[signer, extensions].concat());
    }

    fn make(&self, name: &str, words: &[&str]) {
        let mut openssl = Command::new("openssl");
        openssl.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes".split(' '));
        openssl.args(["-subj", &format!("/CN={name}"), "-keyout", &format!("{name}.key")]);
        openssl.args(["-out", &format!("{name}.pem")]).args(words);
        success(openssl.current_dir(&self.0).output().expect("the openssl program"));
    }

    pub fn path(&self, file: &str) -> String {
        self.0.path().join(file).to_str().unwrap().into()
    }

    /// For `serve`.
    pub fn flags(&self, name: &str) -> Vec<String> {
        vec![
            format!("--tls-cert={}", self.path(&format!("{name}.pem"))),
            format!("--tls-key={}", self.path(&format!("{name}.key"))),
            format!("--tls-ca={}", self.path("ca.pem")),
        ]
    }
}
