//! Lets a router send a command again after an election, and have it applied once and in order.
//!
//! Each command carries a [`RequestId`]. A group keeps its replies to the requests that a router
//! still waits for, so a second copy only repeats the reply. A copy that arrives after the router
//! has stopped waiting is refused, so it cannot undo a later write.

use std::collections::{BTreeMap, BTreeSet};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Reply;
use crate::error::Error;
use crate::ids::GroupId;

/// Every start of a process is a new session, so the least recently used are evicted.
const MAX_SESSIONS: usize = 1024;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct RequestId {
    session: i64,
    number: u64,
    /// The router waits for no lower number.
    floor: u64,
    /// Requests above the floor that the router has abandoned.
    given_up: Vec<u64>,
}

/// Numbers one router's requests to each group.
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

/// The router waits for the request until this is dropped.
pub(crate) struct PendingRequest<'a> {
    pub request_id: RequestId,
    pub is_answered: bool,
    group: GroupId,
    session: &'a ClientSession,
}

impl ClientSession {
    pub fn new() -> Self {
        Self { session: crate::clock::random(), groups: Mutex::default() }
    }

    pub fn issue(&self, group: GroupId) -> PendingRequest<'_> {
        let mut groups = self.groups.lock();
        let requests = groups.entry(group).or_default();
        requests.issued += 1;
        requests.in_use.insert(requests.issued);
        let number = requests.issued;
        let floor = requests.in_use.first().copied().unwrap_or(number);
        requests.given_up.retain(|&number| number > floor);
        let request_id =
            RequestId { session: self.session, number, floor, given_up: requests.given_up.clone() };
        PendingRequest { request_id, is_answered: false, group, session: self }
    }
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let mut groups = self.session.groups.lock();
        let requests = groups.entry(self.group).or_default();
        requests.in_use.remove(&self.request_id.number);
        requests.given_up.extend((!self.is_answered).then_some(self.request_id.number));
    }
}

/// The replies that routers may still ask for. It is part of the group's replicated state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct SessionTable(Vec<Session>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Session {
    id: i64,
    floor: u64,
    given_up: BTreeSet<u64>,
    replies: Vec<(u64, Reply)>,
}

impl SessionTable {
    /// The reply to a duplicate or abandoned request. `None` if the command should be applied.
    pub fn cached_reply(&self, request_id: &RequestId) -> Option<Reply> {
        fail::fail_point!("apply-retries-again", |_| None);
        let session = self.0.iter().rfind(|session| session.id == request_id.session)?;
        if request_id.number < session.floor || session.given_up.contains(&request_id.number) {
            return Some(Err(Error::Unavailable("its sender gave the write up".into()).into()));
        }
        let known = session.replies.iter().find(|(number, _)| *number == request_id.number);
        known.map(|(_, reply)| reply.clone())
    }

    pub fn record_reply(&mut self, request_id: &RequestId, reply: Reply) {
        let mut session = match self.0.iter().rposition(|session| session.id == request_id.session)
        {
            Some(at) => self.0.remove(at),
            None => Session { id: request_id.session, ..Session::default() },
        };
        session.floor = session.floor.max(request_id.floor);
        session.given_up.extend(&request_id.given_up);
        session.given_up.retain(|number| *number >= session.floor);
        session.replies.retain(|(number, _)| *number >= session.floor);
        session.replies.push((request_id.number, reply));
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
        let copies = [lost.request_id.clone(), first.request_id.clone()];
        sessions.record_reply(&beside.request_id, Err(Refusal::Unadopted));
        assert!(
            sessions.cached_reply(&first.request_id).is_none(),
            "it was overtaken, but is still awaited"
        );
        sessions.record_reply(&first.request_id, Ok(()));
        assert!(matches!(sessions.cached_reply(&first.request_id), Some(Ok(()))));
        assert!(matches!(sessions.cached_reply(&beside.request_id), Some(Err(Refusal::Unadopted))));

        drop((lost, first, beside));
        sessions.record_reply(&session.issue(GroupId::Catalog).request_id, Ok(()));
        for late in copies {
            assert!(matches!(sessions.cached_reply(&late), Some(Err(Refusal::Error(_)))));
        }
        assert_eq!(sessions.0[0].replies.len(), 1);
    }

    #[test]
    fn a_write_that_was_given_up_is_refused_though_an_earlier_one_is_still_awaited() {
        let (session, mut sessions) = (ClientSession::new(), SessionTable::default());
        let slow = session.issue(GroupId::Catalog);
        let late = session.issue(GroupId::Catalog).request_id.clone();
        sessions.record_reply(&session.issue(GroupId::Catalog).request_id, Ok(()));
        assert!(
            sessions.cached_reply(&slow.request_id).is_none()
                && sessions.cached_reply(&late).is_some()
        );
    }
}
