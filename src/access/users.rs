//! Users, their rights, and whether clients must sign in, as the catalog records them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};
use sonde_cluster::{Catalog, Entity, Error, Result, Router};

/// In a grant, it stands for every database, and for the cluster itself.
pub const ALL_DATABASES: &str = "*";

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Right {
    Read,
    Write,
    Admin,
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    /// What a password is checked against.
    pub verifier: String,
    /// By database.
    pub rights: BTreeMap<String, Right>,
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name, self.rights)
    }
}

impl Entity for User {
    const KIND: &str = "user";
}

impl User {
    /// One with every right.
    pub fn admin(name: String, verifier: String) -> Self {
        Self { name, verifier, rights: [(ALL_DATABASES.into(), Right::Admin)].into() }
    }

    pub fn may(&self, right: Right, database: &str) -> bool {
        self.rights.get(database).max(self.rights.get(ALL_DATABASES)) >= Some(&right)
    }

    pub fn can_manage_users(&self) -> bool {
        self.may(Right::Admin, ALL_DATABASES)
    }
}

pub enum UserChange {
    Add(User),
    /// Has no effect on a cluster that has users.
    AddFirst(User),
    /// Adds the user, or replaces the one of that name.
    Put(User),
    Remove,
    /// `None` takes the right on that database away.
    Grant {
        database: String,
        right: Option<Right>,
    },
    SetVerifier(String),
}

impl UserChange {
    /// Changes the user of that name, unless nobody would be left to manage users.
    pub async fn commit(&self, router: &Router, name: &str) -> Result<()> {
        let update = |catalog: &Catalog, old: Option<User>| {
            let was_admin = old.as_ref().is_some_and(User::can_manage_users);
            let new = self.applied(catalog, name, old)?;
            let others = catalog.records::<User>().filter(|user| user.name != name);
            if was_admin && !others.chain(&new).any(User::can_manage_users) {
                let why =
                    "that would leave nobody to manage users; first grant another user *=admin";
                return Err(Error::Conflict(why.into()));
            }
            Ok(new)
        };
        router.update_record(name, update).await
    }

    fn applied(&self, catalog: &Catalog, name: &str, old: Option<User>) -> Result<Option<User>> {
        match (self, old) {
            (Self::AddFirst(_), old) if catalog.records::<User>().next().is_some() => Ok(old),
            (Self::Add(_), Some(_)) => Err(Error::AlreadyExists(format!(
                "the user {name:?} exists; change it with `sonde user grant` or `passwd`"
            ))),
            (Self::Add(user) | Self::AddFirst(user) | Self::Put(user), _) => Ok(Some(user.clone())),
            (_, None) => {
                Err(Error::NotFound(format!("there is no user {name:?}; see `sonde user list`")))
            }
            (Self::Remove, _) => Ok(None),
            (Self::SetVerifier(new), Some(user)) => {
                Ok(Some(User { verifier: new.clone(), ..user }))
            }
            (Self::Grant { database, right }, Some(mut user)) => {
                if let Some(right) = right {
                    user.rights.insert(database.clone(), *right);
                } else if user.rights.remove(database).is_none() {
                    return Err(Error::NotFound(format!(
                        "{name:?} was granted no right on {database:?}; see `sonde user list`"
                    )));
                }
                Ok(Some(user))
            }
        }
    }
}

/// Whether every node makes its clients sign in. Format 2 did not record it.
#[derive(Clone, Serialize, Deserialize)]
pub struct AuthSetting {
    is_required: bool,
}

impl Entity for AuthSetting {
    const KIND: &str = "setting";
}

impl AuthSetting {
    const NAME: &str = "auth";

    pub fn of(catalog: &Catalog) -> Option<bool> {
        catalog.record::<Self>(Self::NAME).map(|setting| setting.is_required)
    }

    /// Records what `choose` makes of the present setting.
    pub async fn update(router: &Router, choose: impl Fn(Option<bool>) -> bool) -> Result<()> {
        let update =
            |catalog: &Catalog, _| Ok(Some(Self { is_required: choose(Self::of(catalog)) }));
        router.update_record(Self::NAME, update).await
    }
}
