//! Conversions for the messages of `users.proto`.

use crate::access::{Right, User};
use crate::operations::{Kind, Result};
use crate::v1;

pub fn grant(grant: v1::Grant) -> Result<(String, Right)> {
    let right = match grant.right() {
        v1::Right::Read => Right::Read,
        v1::Right::Write => Right::Write,
        v1::Right::Admin => Right::Admin,
        v1::Right::Unspecified => {
            return Err(Kind::Invalid.error("a grant has no right; use READ, WRITE or ADMIN"));
        }
    };
    Ok((grant.database, right))
}

impl From<User> for v1::User {
    fn from(User { name, rights, .. }: User) -> Self {
        let grants = rights.into_iter().map(|(database, right)| {
            let right = match right {
                Right::Read => v1::Right::Read,
                Right::Write => v1::Right::Write,
                Right::Admin => v1::Right::Admin,
            };
            v1::Grant { database, right: right.into() }
        });
        Self { name, grants: grants.collect() }
    }
}
