//! Users: signing in, and adding and changing them.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sonde_model::Namespace;

use super::{Caller, Error, Kind, Operations, Result, blocking, check_name};
use crate::access::rules::Rule;
use crate::access::scram::Verifier;
use crate::access::{ALL_DATABASES, Right, User, UserChange};
use crate::access::{Attempt, AuthSetting};

pub const FIRST_ADMIN: &str = "admin";
const AUTHENTICATION_FAILED: i32 = 18;

/// The same for an unknown name as for a wrong password.
pub fn wrong_password() -> Error {
    let why = "authentication failed: the user or the password is wrong; check both";
    Error { code: AUTHENTICATION_FAILED, ..Kind::Unauthenticated.error(why) }
}

impl Operations {
    /// The operations of whoever an `Authorization` header names, if `rule` admits them.
    pub async fn enter(
        &self,
        rule: Rule,
        authorization: Option<&[u8]>,
        peer: SocketAddr,
    ) -> Result<Self> {
        let entered = match authorization.filter(|_| rule != Rule::Open) {
            Some(header) => {
                self.on_behalf_of(Caller::User(Arc::new(self.sign_in(header, peer).await?)))
            }
            None => self.clone(),
        };
        entered.confirm_rights(rule).await?;
        entered.admit(rule).map(|()| entered)
    }

    async fn sign_in(&self, header: &[u8], peer: SocketAddr) -> Result<User> {
        let (name, password) = parse_basic(header).ok_or_else(|| {
            let why = "cannot read the credentials; send `Basic `, then USER:PASSWORD in base64";
            Kind::Unauthenticated.error(why)
        })?;
        if let Some(user) = self.router.catalog().record::<User>(&name)
            && self.passwords.remembers(user, &password, peer)
        {
            return Ok(user.clone());
        }
        let attempt = self.begin_sign_in(peer.ip()).await?;
        let catalog = self.catalog().await;
        let user = catalog.record::<User>(&name);
        let is_right = self.passwords.check(user, &password, peer).await;
        let user = user.filter(|_| is_right).ok_or_else(wrong_password)?;
        attempt.succeed();
        Ok(user.clone())
    }

    /// A listener calls this for each connection that it accepts, before any of its requests.
    pub fn note_connection(&self, peer: SocketAddr) {
        self.passwords.forget_connection(peer);
    }

    /// Waits until a password from that address may be checked.
    pub async fn begin_sign_in(&self, address: IpAddr) -> Result<Attempt> {
        self.throttle.begin(address).await.ok_or_else(|| {
            Kind::Unavailable.error(format!(
                "too many wrong passwords have come from {address}, so this one was not checked; \
                 stop the client that sends them, and try again"
            ))
        })
    }

    /// What a SCRAM client must prove itself against, and who it is if it does.
    pub async fn verifier_of(&self, name: &str) -> (Verifier, Caller) {
        let catalog = self.catalog().await;
        let known = catalog.record::<User>(name).and_then(|user| {
            Some((Verifier::parse(&user.verifier)?, Caller::User(Arc::new(user.clone()))))
        });
        known.unwrap_or_else(|| (Verifier::decoy(&catalog.cluster_id, name), Caller::Stranger))
    }

    /// Gives the catalog what this node's flags and folder say about access, trying until it has a
    /// primary. `first_admin` is the verifier for a cluster that has no users.
    pub async fn record_access(self, first_admin: Option<String>) {
        while let Err(error) = self.try_record_access(first_admin.clone()).await {
            tracing::warn!("cannot record this node's access settings yet: {error}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let catalog = self.router.catalog();
        match (self.auth.requires_auth(&catalog), catalog.records::<User>().next().is_none()) {
            (true, true) => {
                tracing::warn!(
                    "the cluster has no users to sign in; start with --admin-password-file"
                );
            }
            (false, false) => {
                tracing::warn!(
                    "the cluster has users, but lets anyone in; start a node with --auth"
                );
            }
            _ => {}
        }
    }

    async fn try_record_access(&self, first_admin: Option<String>) -> Result<()> {
        let catalog = self.router.catalog();
        let recorded = AuthSetting::of(&catalog);
        if self.auth.is_forced && recorded != Some(true) {
            AuthSetting::update(&self.router, |_| true).await?;
        } else if recorded.is_none() {
            AuthSetting::update(&self.router, |old| old.unwrap_or(self.auth.is_presumed)).await?;
        }
        if let Some(verifier) = first_admin.filter(|_| catalog.records::<User>().next().is_none()) {
            let user = User::admin(FIRST_ADMIN.into(), verifier);
            UserChange::AddFirst(user).commit(&self.router, FIRST_ADMIN).await?;
        }
        if let Some(user) = self.router.host().admin_reset::<User>()? {
            let name = user.name.clone();
            UserChange::Put(user).commit(&self.router, &name).await?;
            tracing::warn!(
                "the user {name:?} has a new password and every right, by `user reset-admin`"
            );
            self.router.host().clear_admin_reset()?;
        }
        Ok(())
    }

    /// The users stay. Any node that starts with `--auth` turns it on again.
    pub async fn disable_auth(&self) -> Result<()> {
        self.admit(Rule::Cluster(Right::Admin))?;
        if self.auth.is_forced {
            return Err(Kind::Conflict
                .error("this node runs with --auth; first restart every node without it"));
        }
        Ok(AuthSetting::update(&self.router, |_| false).await?)
    }

    pub async fn users(&self) -> Result<Vec<User>> {
        self.admit(Rule::Cluster(Right::Admin))?;
        Ok(self.catalog().await.records().cloned().collect())
    }

    pub async fn add_user(
        &self,
        name: String,
        password: String,
        rights: BTreeMap<String, Right>,
    ) -> Result<()> {
        check_name("user", &name)?;
        rights.keys().try_for_each(|database| check_database(database))?;
        let user = User { name: name.clone(), verifier: verifier(password).await?, rights };
        self.change_user(&name, UserChange::Add(user)).await
    }

    pub async fn remove_user(&self, name: String) -> Result<()> {
        self.change_user(&name, UserChange::Remove).await
    }

    /// Replaces the user's right on that database.
    pub async fn grant(&self, name: String, database: String, right: Option<Right>) -> Result<()> {
        check_database(&database)?;
        self.change_user(&name, UserChange::Grant { database, right }).await
    }

    /// Users may change their own.
    pub async fn set_password(&self, name: String, password: String) -> Result<()> {
        let is_own = self.user_name() == Some(name.as_str());
        self.admit(if is_own { Rule::User } else { Rule::Cluster(Right::Admin) })?;
        let verifier = verifier(password).await?;
        Ok(UserChange::SetVerifier(verifier).commit(&self.router, &name).await?)
    }

    async fn change_user(&self, name: &str, change: UserChange) -> Result<()> {
        self.admit(Rule::Cluster(Right::Admin))?;
        Ok(change.commit(&self.router, name).await?)
    }
}

fn parse_basic(header: &[u8]) -> Option<(String, String)> {
    let (scheme, encoded) = std::str::from_utf8(header).ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.into(), password.into()))
}

async fn verifier(password: String) -> Result<String> {
    let derived = blocking(move || Verifier::new(&password)).await?;
    Ok(derived.map_err(|why| Kind::Invalid.error(why))?.to_string())
}

fn check_database(name: &str) -> Result<()> {
    let is_pattern = name != ALL_DATABASES && name.contains('*');
    if is_pattern || name.contains('.') || format!("{name}.c").parse::<Namespace>().is_err() {
        return Err(Kind::Invalid.error(format!(
            "{name:?} is not a database; a right is on a whole one, like plant, or on * for all"
        )));
    }
    Ok(())
}
