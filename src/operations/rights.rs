//! The one place where rights are checked, for every protocol.

use std::sync::{Arc, Weak};
use std::time::Duration;

use bson::Bson;
use parking_lot::Mutex;
use sonde_cluster::GroupId;
use sonde_cluster::Router;
use sonde_cluster::clock::Instant;
use sonde_model::Namespace;
use sonde_query::{Job, Request};

use crate::access::rules::Rule;
use crate::access::{ALL_DATABASES, AuthPolicy, Right, User};
use crate::error::{Kind, Result, refuse};

/// How long a node goes by its cached users after it last heard from the catalog's primary.
const RIGHTS_LEASE: Duration = Duration::from_secs(600);
const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub enum Caller {
    /// The node itself.
    Trusted,
    /// Has not signed in, and so may do everything or nothing, as the cluster is set.
    Anonymous,
    /// The user at sign-in. Only the name and the verifier count: the rights may have changed
    /// since.
    User(Arc<User>),
}

#[derive(Clone)]
pub struct Authorizer {
    pub(super) caller: Caller,
    pub(super) auth: AuthPolicy,
    router: Router,
    /// When the node last heard from the catalog's primary, or else when it started.
    lease_start: Arc<Mutex<Instant>>,
}

impl Authorizer {
    pub(super) fn new(router: Router, auth: AuthPolicy) -> Self {
        let lease_start = Arc::new(Mutex::new(Instant::now()));
        tokio::spawn(renew_lease(router.clone(), Arc::downgrade(&lease_start)));
        Self { caller: Caller::Trusted, auth, router, lease_start }
    }

    /// Whether the caller needs rights. That can change at any time, since another node may turn
    /// authentication on.
    pub fn are_checked(&self) -> bool {
        !matches!(self.caller, Caller::Trusted) && self.auth.requires_auth(&self.router.catalog())
    }

    pub fn user_name(&self) -> Option<&str> {
        match &self.caller {
            Caller::User(user) => Some(&user.name),
            Caller::Trusted | Caller::Anonymous => None,
        }
    }

    /// Refuses a user if this node has long been unable to learn whether their rights have changed.
    /// The status stays readable, since it is needed to find out why.
    pub fn confirm(&self, rule: Rule) -> Result<()> {
        if self.user_name().is_none()
            || matches!(rule, Rule::Open | Rule::Cluster(Right::Read))
            || self.lease_start.lock().elapsed() < rights_lease()
            || !self.are_checked()
        {
            return Ok(());
        }
        refuse!(
            Kind::Unavailable,
            "this node cannot confirm your rights, since it has not heard from the catalog's primary \
             for 10 minutes; use another node, or see `sonde status`"
        );
    }

    /// Refuses a caller who could not be allowed, whichever database the request names.
    pub fn admit(&self, rule: Rule) -> Result<()> {
        match rule {
            Rule::Open => Ok(()),
            Rule::User => self.require(|_| None),
            Rule::Database(right) => self.require(|user| {
                let has_it = user.rights.values().any(|&held| held >= right);
                (!has_it).then(|| format!("{right} on the database"))
            }),
            Rule::Cluster(right) => self.allow_database(right, ALL_DATABASES),
        }
    }

    pub fn allow(&self, right: Right, name: &Namespace) -> Result<()> {
        self.allow_database(right, name.database())
    }

    pub fn allow_database(&self, right: Right, database: &str) -> Result<()> {
        self.require(|user| (!user.may(right, database)).then(|| format!("{right} on {database}")))
    }

    pub fn may_read(&self, name: &Namespace) -> bool {
        self.allow(Right::Read, name).is_ok()
    }

    /// `$lookup` and `$unionWith` cannot leave the database, nor hold a stage that writes.
    pub(super) fn allow_query(&self, request: &Request) -> Result<()> {
        self.allow(Right::Read, &request.collection)?;
        let stages = request.pipeline.iter().filter_map(Bson::as_document).flatten();
        for (_, operand) in stages.filter(|(name, _)| matches!(name.as_str(), "$out" | "$merge")) {
            let target = operand.as_document().and_then(|it| it.get("into")).unwrap_or(operand);
            let database = target.as_document().and_then(|it| it.get_str("db").ok());
            self.allow_database(Right::Write, database.unwrap_or(request.collection.database()))?;
        }
        Ok(())
    }

    /// A job goes on copying whatever becomes of its maker's rights, so it is for those who
    /// administer both its ends.
    pub(super) fn allow_job_between(&self, from: &Namespace, into: &Namespace) -> Result<()> {
        self.allow(Right::Admin, from)?;
        self.allow(Right::Admin, into)
    }

    pub(super) async fn allow_job(&self, name: &str) -> Result<()> {
        if !self.are_checked() {
            return Ok(());
        }
        let catalog = self.router.latest_catalog().await?;
        let job = Job::named(&catalog, name)?;
        self.allow_job_between(&job.from, &job.into)
    }

    /// `lacks` names the right that the user would need, if any.
    fn require(&self, lacks: impl FnOnce(&User) -> Option<String>) -> Result<()> {
        if !self.are_checked() {
            return Ok(());
        }
        let Caller::User(signed_in) = &self.caller else {
            refuse!(
                Kind::Unauthenticated,
                "this server requires authentication; give a user and a password, as with --user \
                 and SONDE_PASSWORD"
            );
        };
        let catalog = self.router.catalog();
        let name = &signed_in.name;
        let Some(user) =
            catalog.record::<User>(name).filter(|it| it.verifier == signed_in.verifier)
        else {
            refuse!(
                Kind::Unauthenticated,
                "the user {name:?} was removed, or has a new password; sign in again"
            );
        };
        lacks(user).map_or(Ok(()), |right| {
            Err(Kind::Forbidden.error(format!(
                "{name:?} is not authorized: this needs {right}; an admin can give it with `sonde \
                 user grant`"
            )))
        })
    }
}

fn rights_lease() -> Duration {
    fail::fail_point!("rights-lease", |seconds: Option<String>| {
        seconds.and_then(|it| it.parse().ok()).map_or(RIGHTS_LEASE, Duration::from_secs)
    });
    RIGHTS_LEASE
}

/// Ends with the last [`Authorizer`].
async fn renew_lease(router: Router, lease_start: Weak<Mutex<Instant>>) {
    loop {
        tokio::time::sleep(RENEWAL_INTERVAL).await;
        let Some(lease_start) = lease_start.upgrade() else { return };
        // That primary's answers to pings carry the catalog's changes.
        if router.hears_primary(GroupId::Catalog) {
            *lease_start.lock() = Instant::now();
        }
    }
}
