//! `sonde user`.

use anyhow::Result;
use bson::{Bson, Document, doc};
use clap::Subcommand;

use super::Session;
use super::access::new_password;
use super::output::Format;
use crate::client::Answer;
use crate::v1::{
    AddUserRequest, Grant, GrantRightRequest, ListUsersRequest, RemoveUserRequest,
    RevokeRightRequest, Right, SetPasswordRequest, User,
};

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
}

impl Command {
    pub async fn run(self, session: &Session) -> Result<()> {
        let mut admin = session.connect().await?.admin();
        let (done, key, name) = match self {
            Self::List => {
                let users = admin.list_users(ListUsersRequest {}).await.answer()?.users;
                return session.output.print(users.iter().map(|user| row(session, user)));
            }
            Self::Add { name, grants } => {
                let password = new_password(&name)?;
                let request = AddUserRequest { name: name.clone(), password, grants };
                admin.add_user(request).await.answer()?;
                ("Added user", "added", name)
            }
            Self::Remove { name } => {
                admin.remove_user(RemoveUserRequest { name: name.clone() }).await.answer()?;
                ("Removed user", "removed", name)
            }
            Self::Grant { name, grant } => {
                let request = GrantRightRequest { name: name.clone(), grant: Some(grant) };
                admin.grant_right(request).await.answer()?;
                ("Changed the rights of", "changed", name)
            }
            Self::Revoke { name, database } => {
                let request = RevokeRightRequest { name: name.clone(), database };
                admin.revoke_right(request).await.answer()?;
                ("Changed the rights of", "changed", name)
            }
            Self::Passwd { name } => {
                let password = new_password(&name)?;
                let request = SetPasswordRequest { name: name.clone(), password };
                admin.set_password(request).await.answer()?;
                ("Changed the password of", "changed", name)
            }
        };
        session.output.report(&format!("{done} {name}"), doc! { key: name })
    }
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
