//! `sonde user`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use bson::{Bson, Document, doc};
use clap::Subcommand;

use super::Session;
use super::access::new_password;
use super::output::Format;
use crate::access::scram::Verifier;
use crate::client::Answer;
use crate::operations::check_name;
use crate::operations::users::FIRST_ADMIN;
use crate::v1::{self, Grant, Right, User};

#[derive(Subcommand)]
pub enum Command {
    /// Add a user, whose password is typed or piped in
    Add {
        name: String,
        /// Like plant=read. A right is read, write or admin, and * is every database
        #[arg(value_name = "DB=RIGHT", value_parser = grant)]
        grants: Vec<Grant>,
    },
    /// List the users and their rights
    #[command(alias = "ls")]
    List,
    /// Remove a user, whose open connections can then do nothing
    Remove { name: String },
    /// Set a user's right on a database
    Grant {
        name: String,
        /// Like plant=read. A right is read, write or admin, and * is every database
        #[arg(value_name = "DB=RIGHT", value_parser = grant)]
        grant: Grant,
    },
    /// Take away a user's right on a database
    Revoke {
        name: String,
        #[arg(value_name = "DB")]
        database: String,
    },
    /// Change a user's password to one that is typed or piped in
    Passwd { name: String },
    /// Replace a lost admin password, through the data folder of a stopped node
    ///
    /// The password is typed or piped in. When the node next starts, the user gets it and every
    /// right, and is added if missing.
    ResetAdmin {
        #[arg(default_value = FIRST_ADMIN)]
        name: String,
        /// The folder of any data node of the cluster
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
    },
    /// Let anyone in again, until a node starts with --auth. The users stay
    DisableAuth,
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let (done, key, name) = match self {
            Self::ResetAdmin { name, data } => {
                reset_admin(&name, &data).await?;
                ("Start the node to finish resetting", "reset", name)
            }
            Self::DisableAuth => {
                session.admin().await?.disable_auth(()).await.answer()?;
                return session.output.report("The cluster lets anyone in", doc! { "auth": false });
            }
            Self::List => {
                let users = session.admin().await?.list_users(()).await.answer()?.users;
                return session.output.print(users.iter().map(|user| row(session, user)));
            }
            Self::Add { name, grants } => {
                let mut admin = session.admin().await?;
                let password = new_password(&name)?;
                let request = v1::AddUserRequest { name: name.clone(), password, grants };
                admin.add_user(request).await.answer()?;
                ("Added user", "added", name)
            }
            Self::Remove { name } => {
                let request = v1::RemoveUserRequest { name: name.clone() };
                session.admin().await?.remove_user(request).await.answer()?;
                ("Removed user", "removed", name)
            }
            Self::Grant { name, grant } => {
                let request = v1::GrantRightRequest { name: name.clone(), grant: Some(grant) };
                session.admin().await?.grant_right(request).await.answer()?;
                ("Changed the rights of", "changed", name)
            }
            Self::Revoke { name, database } => {
                let request = v1::RevokeRightRequest { name: name.clone(), database };
                session.admin().await?.revoke_right(request).await.answer()?;
                ("Changed the rights of", "changed", name)
            }
            Self::Passwd { name } => {
                let mut admin = session.admin().await?;
                let password = new_password(&name)?;
                let request = v1::SetPasswordRequest { name: name.clone(), password };
                admin.set_password(request).await.answer()?;
                ("Changed the password of", "changed", name)
            }
        };
        session.output.report(&format!("{done} {name}"), doc! { key: name })
    }
}

async fn reset_admin(name: &str, data: &Path) -> Result<()> {
    check_name("user", name)?;
    let verifier = Verifier::new(&new_password(name)?).map_err(|why| anyhow!(why))?;
    let user = crate::access::User::admin(name.into(), verifier.to_string());
    Ok(sonde_cluster::request_admin_reset(data, &user).await?)
}

fn row(session: &Session, user: &User) -> Document {
    let rights =
        user.grants.iter().map(|it| (it.database.clone(), it.right().as_str_name().to_lowercase()));
    let rights: Bson = match session.output.format() {
        Format::Json => Document::from_iter(rights.map(|(on, it)| (on, Bson::String(it)))).into(),
        _ => Vec::from_iter(rights.map(|(on, it)| format!("{on}={it}"))).join(" ").into(),
    };
    doc! { "name": &user.name, "rights": rights }
}

fn grant(text: &str) -> Result<Grant, &'static str> {
    let (database, right) = text.rsplit_once('=').unwrap_or_default();
    match Right::from_str_name(&right.to_uppercase()) {
        None | Some(Right::Unspecified) => Err("write it like plant=read, plant=write or *=admin"),
        Some(right) => Ok(Grant { database: database.into(), right: right.into() }),
    }
}
