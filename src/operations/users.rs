//! Users: signing in, and adding and changing them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use sonde_cluster::{ALL_DATABASES, Right, User, UserChange};
use sonde_model::Namespace;

use super::{Caller, Error, Kind, Operations, Result, blocking, check_name};
use crate::access::rules::Rule;
use crate::access::scram::Verifier;

const FIRST_ADMIN: &str = "admin";
const AUTHENTICATION_FAILED: i32 = 18;

/// The same for an unknown name as for a wrong password.
pub fn wrong_password() -> Error {
    let why = "authentication failed: the user or the password is wrong; check both";
    Error { code: AUTHENTICATION_FAILED, ..Kind::Unauthenticated.error(why) }
}

impl Operations {
    /// The operations of whoever an `Authorization` header names, if `rule` admits them.
    pub async fn enter(&self, rule: Rule, authorization: Option<&[u8]>) -> Result<Self> {
        let entered = match authorization.filter(|_| rule != Rule::Open) {
            Some(header) => self.sign_in(header).await?,
            None => self.clone(),
        };
        entered.admit(rule).map(|()| entered)
    }

    async fn sign_in(&self, header: &[u8]) -> Result<Self> {
        let (name, password) = parse_basic(header).ok_or_else(|| {
            let why = "cannot read the credentials; send `Basic `, then USER:PASSWORD in base64";
            Kind::Unauthenticated.error(why)
        })?;
        let catalog = self.router.catalog();
        if let Some(user) = catalog.user(&name).filter(|it| self.passwords.remembers(it, &password))
        {
            return Ok(self.on_behalf_of(Caller::User(Arc::new(user.clone()))));
        }
        let catalog = self.catalog().await;
        let user = catalog.user(&name);
        let is_right = self.passwords.check(user, &password).await;
        let user = user.filter(|_| is_right).ok_or_else(wrong_password)?;
        Ok(self.on_behalf_of(Caller::User(Arc::new(user.clone()))))
    }

    /// What a SCRAM client must prove itself against, and who it is if it does.
    pub async fn verifier_of(&self, name: &str) -> (Verifier, Caller) {
        let catalog = self.catalog().await;
        let known = catalog.user(name).and_then(|user| {
            Some((Verifier::parse(&user.verifier)?, Caller::User(Arc::new(user.clone()))))
        });
        known.unwrap_or_else(|| (Verifier::decoy(&catalog.cluster_id, name), Caller::Stranger))
    }

    /// Tries until the catalog has a primary. A cluster that has users stays as it is.
    pub async fn add_first_admin(self, verifier: String) {
        let rights = [(ALL_DATABASES.into(), Right::Admin)].into();
        let user = User { name: FIRST_ADMIN.into(), verifier, rights };
        while self.router.catalog().users.is_empty() {
            let change = UserChange::AddFirst { user: user.clone() };
            if let Err(error) = self.router.change_user(change).await {
                tracing::warn!("cannot add the user {FIRST_ADMIN} yet: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        }
    }

    pub async fn users(&self) -> Result<Vec<User>> {
        self.admit(Rule::Cluster(Right::Admin))?;
        Ok(self.catalog().await.users.clone())
    }

    pub async fn add_user(
        &self,
        name: String,
        password: String,
        rights: BTreeMap<String, Right>,
    ) -> Result<()> {
        check_name("user", &name)?;
        rights.keys().try_for_each(|database| check_database(database))?;
        let user = User { name, verifier: verifier(password).await?, rights };
        self.change_user(UserChange::Add { user }).await
    }

    pub async fn remove_user(&self, name: String) -> Result<()> {
        self.change_user(UserChange::Remove { name }).await
    }

    /// Replaces the user's right on that database.
    pub async fn grant(&self, name: String, database: String, right: Option<Right>) -> Result<()> {
        check_database(&database)?;
        self.change_user(UserChange::Grant { name, database, right }).await
    }

    /// Users may change their own.
    pub async fn set_password(&self, name: String, password: String) -> Result<()> {
        let is_own = self.user_name() == Some(name.as_str());
        self.admit(if is_own { Rule::User } else { Rule::Cluster(Right::Admin) })?;
        let verifier = verifier(password).await?;
        Ok(self.router.change_user(UserChange::SetVerifier { name, verifier }).await?)
    }

    async fn change_user(&self, change: UserChange) -> Result<()> {
        self.admit(Rule::Cluster(Right::Admin))?;
        Ok(self.router.change_user(change).await?)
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
