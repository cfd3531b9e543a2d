//! Users, their rights, and whether clients must sign in. The catalog only keeps these: the
//! adapters enforce them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::error::{Error, Result};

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
    /// What a password is checked against, which the catalog does not read.
    pub verifier: String,
    /// By database.
    pub rights: BTreeMap<String, Right>,
}

impl fmt::Debug for User {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.name, self.rights)
    }
}

impl User {
    /// One with every right.
    pub fn admin(name: String, verifier: String) -> Self {
        Self { name, verifier, rights: [(ALL_DATABASES.into(), Right::Admin)].into() }
    }

    pub fn may(&self, right: Right, database: &str) -> bool {
        self.rights.get(database).max(self.rights.get(ALL_DATABASES)) >= Some(&right)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum UserChange {
    Add {
        user: User,
    },
    /// Has no effect on a cluster that has users.
    AddFirst {
        user: User,
    },
    Remove {
        name: String,
    },
    /// `None` takes the right on that database away.
    Grant {
        name: String,
        database: String,
        right: Option<Right>,
    },
    SetVerifier {
        name: String,
        verifier: String,
    },
    /// Adds the user, or replaces the one of that name.
    Put {
        user: User,
    },
    RequireAuth {
        is_required: bool,
    },
    /// The same, but it has no effect on a catalog that has recorded the setting.
    InitializeAuth {
        is_required: bool,
    },
}

impl Catalog {
    pub fn user(&self, name: &str) -> Option<&User> {
        self.user_position(name).ok().map(|at| &self.users[at])
    }

    fn user_position(&self, name: &str) -> std::result::Result<usize, usize> {
        self.users.binary_search_by(|user| user.name.as_str().cmp(name))
    }

    /// Whether someone can manage the users.
    pub fn has_admin(&self) -> bool {
        self.users.iter().any(|user| user.may(Right::Admin, ALL_DATABASES))
    }

    pub(super) fn change_user(&mut self, change: UserChange) -> Result<()> {
        let had_admin = self.has_admin();
        let find = |catalog: &Self, name: &str| {
            catalog.user_position(name).map_err(|_| {
                Error::NotFound(format!("there is no user {name:?}; see `sonde user list`"))
            })
        };
        match change {
            UserChange::AddFirst { .. } if !self.users.is_empty() => {}
            UserChange::Add { user } | UserChange::AddFirst { user } => {
                let Err(at) = self.user_position(&user.name) else {
                    return Err(Error::AlreadyExists(format!(
                        "the user {:?} exists; change it with `sonde user grant` or `passwd`",
                        user.name
                    )));
                };
                self.users.insert(at, user);
            }
            UserChange::Remove { name } => {
                let at = find(self, &name)?;
                self.users.remove(at);
            }
            UserChange::Grant { name, database, right } => {
                let at = find(self, &name)?;
                let rights = &mut self.users[at].rights;
                if let Some(right) = right {
                    rights.insert(database, right);
                } else if rights.remove(&database).is_none() {
                    return Err(Error::NotFound(format!(
                        "{name:?} was granted no right on {database:?}; see `sonde user list`"
                    )));
                }
            }
            UserChange::SetVerifier { name, verifier } => {
                let at = find(self, &name)?;
                self.users[at].verifier = verifier;
            }
            UserChange::Put { user } => match self.user_position(&user.name) {
                Ok(at) => self.users[at] = user,
                Err(at) => self.users.insert(at, user),
            },
            UserChange::RequireAuth { is_required } => self.requires_auth = Some(is_required),
            UserChange::InitializeAuth { is_required } => {
                self.requires_auth = self.requires_auth.or(Some(is_required));
            }
        }
        if had_admin && !self.has_admin() {
            let why = "that would leave nobody to manage users; first grant another user *=admin";
            return Err(Error::Conflict(why.into()));
        }
        Ok(())
    }
}
