//! Lets a router send a command again after an election, and have it applied once and in order.
//!
//! Each command carries a [`RequestId`]. A group remembers its replies to the tickets that a router
//! still waits for, so a second copy only repeats the reply. A copy that arrives after the router
//! has moved on is refused, so it cannot undo a later write.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Reply;
use crate::error::Error;
use crate::ids::GroupId;

/// Every start of a process is a new session, so the longest unused are forgotten.
const MAX_SESSIONS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RequestId {
    session: i64,
    number: u64,
    /// The router waits for no lower number.
    floor: u64,
    /// Nor for these, which it gave up while a lower one was still in use.
    given_up: Vec<u64>,
}

/// A router's side.
pub(crate) struct ClientSession {
    session: i64,
    groups: Mutex<BTreeMap<GroupId, GroupRequests>>,
}

#[derive(Default)]
struct GroupRequests {
    issued: u64,
    in_use: BTreeSet<u64>,
    given_up: Vec<u64>,
}

/// A ticket is in use until this is dropped.
pub(crate) struct Issued<'a> {
    pub ticket: RequestId,
    pub is_answered: bool,
    group: GroupId,
    session: &'a ClientSession,
}

impl ClientSession {
    pub fn new() -> Self {
        Self { session: crate::clock::random(), groups: Mutex::default() }
    }

    pub fn issue(&self, group: GroupId) -> Issued<'_> {
        let mut groups = self.groups.lock();
        let requests = groups.entry(group).or_default();
        requests.issued += 1;
        requests.in_use.insert(requests.issued);
        let (number, floor) =
            (requests.issued, requests.in_use.first().copied().unwrap_or(requests.issued));
        requests.given_up.retain(|&number| number > floor);
        let ticket =
            RequestId { session: self.session, number, floor, given_up: requests.given_up.clone() };
        Issued { ticket, is_answered: false, group, session: self }
    }
}

impl Drop for Issued<'_> {
    fn drop(&mut self) {
        let mut groups = self.session.groups.lock();
        let requests = groups.entry(self.group).or_default();
        requests.in_use.remove(&self.ticket.number);
        requests.given_up.extend((!self.is_answered).then_some(self.ticket.number));
    }
}

/// A group's side, which is part of its replicated state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SessionTable(Vec<Session>);

#[derive(Clone, Serialize, Deserialize)]
struct Session {
    id: i64,
    floor: u64,
    given_up: BTreeSet<u64>,
    replies: Vec<(u64, Reply)>,
}

impl SessionTable {
    /// The reply to a command that must not be applied.
    pub fn recall(&self, ticket: &RequestId) -> Option<Reply> {
        let session = self.0.iter().rfind(|session| session.id == ticket.session)?;
        if ticket.number < session.floor || session.given_up.contains(&ticket.number) {
            return Some(Err(Error::Unavailable("its sender gave the write up".into()).into()));
        }
        let known = session.replies.iter().find(|(number, _)| *number == ticket.number);
        known.map(|(_, reply)| reply.clone())
    }

    pub fn remember(&mut self, ticket: &RequestId, reply: Reply) {
        let mut session = match self.0.iter().rposition(|session| session.id == ticket.session) {
            Some(at) => self.0.remove(at),
            None => Session {
                id: ticket.session,
                floor: 0,
                given_up: BTreeSet::new(),
                replies: Vec::new(),
            },
        };
        session.floor = session.floor.max(ticket.floor);
        session.given_up.extend(&ticket.given_up);
        session.given_up.retain(|number| *number >= session.floor);
        session.replies.retain(|(number, _)| *number >= session.floor);
        session.replies.push((ticket.number, reply));
        self.0.push(session);
        self.0.drain(..self.0.len().saturating_sub(MAX_SESSIONS));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::raft::Refusal;

    #[test]
    fn a_copy_repeats_its_reply_until_the_router_moves_on_and_is_refused_after() {
        let (session, mut sessions) = (ClientSession::new(), SessionTable::default());
        let [lost, first, beside] = [(); 3].map(|()| session.issue(GroupId::Catalog));
        let copies = [lost.ticket.clone(), first.ticket.clone()];
        sessions.remember(&beside.ticket, Err(Refusal::Unadopted));
        assert!(sessions.recall(&first.ticket).is_none(), "it was overtaken, but is still awaited");
        sessions.remember(&first.ticket, Ok(()));
        assert!(matches!(sessions.recall(&first.ticket), Some(Ok(()))));
        assert!(matches!(sessions.recall(&beside.ticket), Some(Err(Refusal::Unadopted))));

        drop((lost, first, beside));
        sessions.remember(&session.issue(GroupId::Catalog).ticket, Ok(()));
        for late in copies {
            assert!(matches!(sessions.recall(&late), Some(Err(Refusal::Error(_)))));
        }
        assert_eq!(sessions.0[0].replies.len(), 1);
    }

    #[test]
    fn a_write_that_was_given_up_is_refused_though_an_earlier_one_is_still_awaited() {
        let (session, mut sessions) = (ClientSession::new(), SessionTable::default());
        let slow = session.issue(GroupId::Catalog);
        let late = session.issue(GroupId::Catalog).ticket.clone();
        sessions.remember(&session.issue(GroupId::Catalog).ticket, Ok(()));
        assert!(sessions.recall(&slow.ticket).is_none() && sessions.recall(&late).is_some());
    }
}
