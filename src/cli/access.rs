//! The flags by which a node keeps strangers out, and by which a client gets in.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use clap::builder::{OsStringValueParser, TypedValueParser};

use crate::access::scram::Verifier;
use crate::access::tls::Tls;
use crate::access::{AccessOptions, PEERS_NEED_TLS};
use crate::client::Login;

const PASSWORD_VARIABLE: &str = "SONDE_PASSWORD";

#[derive(Args)]
pub struct Flags {
    /// Serve every port over TLS with this certificate, and any intermediates after it, in PEM
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// The authority that signs the nodes' certificates, by which they know each other
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
    /// Require a user and a password of every client, on every node of the cluster and from now on
    #[arg(long)]
    auth: bool,
    /// If the cluster has no users, add `admin`, with every right and the password in this file
    #[arg(long, value_name = "FILE")]
    admin_password_file: Option<PathBuf>,
    /// Allow listening beyond loopback without both TLS and --auth
    #[arg(long)]
    insecure: bool,
}

impl Flags {
    pub fn options(&self, joins: bool) -> Result<AccessOptions> {
        let authority = unless_empty(&self.tls_ca);
        let tls = match (&self.tls_cert, &self.tls_key, authority.as_deref()) {
            (Some(certificate), Some(key), ca) => Some(Tls::load(certificate, key, ca)?),
            (None, None, None) => None,
            (None, None, Some(_)) => {
                bail!(
                    "--tls-ca or SONDE_TLS_CA is set; give --tls-cert and --tls-key too, or unset it"
                )
            }
            _ => bail!("--tls-cert and --tls-key go together; give both"),
        };
        ensure!(!joins || authority.is_some() || !(self.auth || tls.is_some()), PEERS_NEED_TLS);
        ensure!(
            self.auth || self.admin_password_file.is_none(),
            "--admin-password-file is for a node with --auth; give that too, or leave it out"
        );
        let first_admin = self.admin_password_file.as_deref().map(read_verifier).transpose()?;
        Ok(AccessOptions { tls, requires_auth: self.auth, first_admin, is_insecure: self.insecure })
    }
}

/// An empty variable counts as unset.
fn unless_empty(path: &Option<PathBuf>) -> Option<PathBuf> {
    path.clone().filter(|path| !path.as_os_str().is_empty())
}

fn read_verifier(path: &Path) -> Result<String> {
    let unusable = || format!("cannot use --admin-password-file {}", path.display());
    let text = std::fs::read_to_string(path).with_context(unusable)?;
    let verifier = Verifier::new(without_line_end(&text)).map_err(|why| anyhow!(why));
    Ok(verifier.with_context(unusable)?.to_string())
}

fn without_line_end(text: &str) -> &str {
    text.trim_end_matches(['\r', '\n'])
}

#[derive(Args)]
pub struct LoginFlags {
    /// Connect over TLS, trusting this authority, in PEM
    #[arg(long, global = true, value_name = "FILE", env = "SONDE_TLS_CA")]
    #[arg(value_parser = OsStringValueParser::new().map(PathBuf::from))]
    tls_ca: Option<PathBuf>,
    /// Sign in as this user, with the password in SONDE_PASSWORD or typed at the terminal
    #[arg(long, global = true, value_name = "NAME", env = "SONDE_USER")]
    user: Option<String>,
}

impl LoginFlags {
    pub fn login(&self) -> Result<Login> {
        let with_password = |name: &String| {
            let password = match std::env::var(PASSWORD_VARIABLE) {
                Ok(password) => password,
                Err(_) if is_interactive() => ask(&format!("Password of {name}"))?,
                Err(_) => bail!("the user {name:?} needs a password; set {PASSWORD_VARIABLE}"),
            };
            Ok((name.clone(), password))
        };
        let user = self.user.as_ref().filter(|name| !name.is_empty());
        Ok(Login {
            authority: unless_empty(&self.tls_ca),
            user: user.map(with_password).transpose()?,
        })
    }
}

/// Typed twice at a terminal, or else piped in. On a command line, anyone could read it.
pub fn new_password(name: &str) -> Result<String> {
    if !is_interactive() {
        let mut line = String::new();
        std::io::stdin().read_line(&mut line).context("cannot read the password")?;
        let password = without_line_end(&line);
        ensure!(!password.is_empty(), "there is no password; pipe it to standard input");
        return Ok(password.into());
    }
    let password = ask(&format!("New password of {name}"))?;
    ensure!(ask("Again")? == password, "the two passwords differ; try again");
    Ok(password)
}

fn is_interactive() -> bool {
    std::io::stdin().is_terminal() && std::io::stderr().is_terminal()
}

fn ask(prompt: &str) -> Result<String> {
    let terminal = console::Term::stderr();
    terminal.write_str(&format!("{prompt}: "))?;
    terminal.read_secure_line().context("cannot read the password")
}
