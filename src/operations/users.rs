//! Adding and changing users, and the setting that makes them sign in.

use std::time::Duration;

use sonde_model::Namespace;

use super::{Context, blocking, check_name};
use crate::access::rules::Rule;
use crate::access::scram::Verifier;
use crate::access::{ALL_DATABASES, AuthSetting, Right, User, UserChange};
use crate::error::{Kind, Result, refuse};
use crate::v1::{
    self, AddUserRequest, GrantRightRequest, ListUsersResponse, RemoveUserRequest,
    RevokeRightRequest, SetPasswordRequest,
};

pub const FIRST_ADMIN: &str = "admin";

/// Gives the catalog what this node's flags and folder say about access, trying until it has a
/// primary. `first_admin` is the verifier for a cluster that has no users.
pub async fn record_access(cx: Context, first_admin: Option<String>) {
    while let Err(error) = try_record_access(&cx, first_admin.clone()).await {
        tracing::warn!("cannot record this node's access settings yet: {error}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    let catalog = cx.router.catalog();
    match (cx.rights.auth.requires_auth(&catalog), catalog.records::<User>().next().is_none()) {
        (true, true) => {
            tracing::warn!("the cluster has no users to sign in; start with --admin-password-file");
        }
        (false, false) => {
            tracing::warn!("the cluster has users, but lets anyone in; start a node with --auth");
        }
        _ => {}
    }
}

async fn try_record_access(cx: &Context, first_admin: Option<String>) -> Result<()> {
    let catalog = cx.router.catalog();
    let recorded = AuthSetting::of(&catalog);
    if cx.rights.auth.is_forced && recorded != Some(true) {
        AuthSetting::update(&cx.router, |_| true).await?;
    } else if recorded.is_none() {
        AuthSetting::update(&cx.router, |old| old.unwrap_or(cx.rights.auth.is_presumed)).await?;
    }
    if let Some(verifier) = first_admin.filter(|_| catalog.records::<User>().next().is_none()) {
        let user = User::admin(FIRST_ADMIN.into(), verifier);
        UserChange::AddFirst(user).commit(&cx.router, FIRST_ADMIN).await?;
    }
    if let Some(user) = cx.router.host().admin_reset::<User>()? {
        let name = user.name.clone();
        UserChange::Put(user).commit(&cx.router, &name).await?;
        tracing::warn!(
            "the user {name:?} has a new password and every right, by `user reset-admin`"
        );
        cx.router.host().clear_admin_reset()?;
    }
    Ok(())
}

/// The users stay. Any node that starts with `--auth` turns it on again.
pub async fn disable_auth(cx: &Context) -> Result<()> {
    cx.rights.admit(Rule::Cluster(Right::Admin))?;
    if cx.rights.auth.is_forced {
        refuse!(Kind::Conflict, "this node runs with --auth; first restart every node without it");
    }
    Ok(AuthSetting::update(&cx.router, |_| false).await?)
}

pub async fn list(cx: &Context) -> Result<ListUsersResponse> {
    cx.rights.admit(Rule::Cluster(Right::Admin))?;
    let users = cx.catalog().await.records::<User>().cloned().map(Into::into).collect();
    Ok(ListUsersResponse { users })
}

pub async fn add(cx: &Context, request: AddUserRequest) -> Result<()> {
    let AddUserRequest { name, password, grants } = request;
    check_name("user", &name)?;
    let rights = grants.into_iter().map(read_grant).collect::<Result<_>>()?;
    let user = User { name: name.clone(), verifier: verifier(password).await?, rights };
    change_user(cx, &name, UserChange::Add(user)).await
}

pub async fn remove(cx: &Context, request: RemoveUserRequest) -> Result<()> {
    change_user(cx, &request.name, UserChange::Remove).await
}

pub async fn grant(cx: &Context, request: GrantRightRequest) -> Result<()> {
    let (database, right) = read_grant(request.grant.unwrap_or_default())?;
    change_user(cx, &request.name, UserChange::Grant { database, right: Some(right) }).await
}

pub async fn revoke(cx: &Context, request: RevokeRightRequest) -> Result<()> {
    let RevokeRightRequest { name, database } = request;
    check_database(&database)?;
    change_user(cx, &name, UserChange::Grant { database, right: None }).await
}

/// Users may change their own.
pub async fn set_password(cx: &Context, request: SetPasswordRequest) -> Result<()> {
    let SetPasswordRequest { name, password } = request;
    let is_own = cx.rights.user_name() == Some(name.as_str());
    cx.rights.admit(if is_own { Rule::User } else { Rule::Cluster(Right::Admin) })?;
    let verifier = verifier(password).await?;
    Ok(UserChange::SetVerifier(verifier).commit(&cx.router, &name).await?)
}

async fn change_user(cx: &Context, name: &str, change: UserChange) -> Result<()> {
    cx.rights.admit(Rule::Cluster(Right::Admin))?;
    Ok(change.commit(&cx.router, name).await?)
}

async fn verifier(password: String) -> Result<String> {
    let derived = blocking(move || Verifier::new(&password)).await?;
    Ok(derived.map_err(|why| Kind::Invalid.error(why))?.to_string())
}

const RIGHTS: [(v1::Right, Right); 3] = [
    (v1::Right::Read, Right::Read),
    (v1::Right::Write, Right::Write),
    (v1::Right::Admin, Right::Admin),
];

fn read_grant(grant: v1::Grant) -> Result<(String, Right)> {
    let Some(&(_, right)) = RIGHTS.iter().find(|known| known.0 == grant.right()) else {
        refuse!(Kind::Invalid, "a grant has no right; use READ, WRITE or ADMIN");
    };
    check_database(&grant.database).map(|()| (grant.database, right))
}

impl From<User> for v1::User {
    fn from(User { name, rights, .. }: User) -> Self {
        let grants = rights.into_iter().filter_map(|(database, right)| {
            let &(right, _) = RIGHTS.iter().find(|known| known.1 == right)?;
            Some(v1::Grant { database, right: right.into() })
        });
        Self { name, grants: grants.collect() }
    }
}

fn check_database(name: &str) -> Result<()> {
    let is_pattern = name != ALL_DATABASES && name.contains('*');
    if is_pattern || name.contains('.') || format!("{name}.c").parse::<Namespace>().is_err() {
        refuse!(
            Kind::Invalid,
            "{name:?} is not a database; a right is on a whole one, like plant, or on * for all"
        );
    }
    Ok(())
}
