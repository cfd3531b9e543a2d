//! Lets a router send a command again after an election, and have it applied once and in order.
//!
//! Each command carries a [`Ticket`]. A group remembers its replies to the tickets that a router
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

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ticket {
    session: i64,
    number: u64,
    /// The router waits for no lower number.
    floor: u64,
}

/// A router's side.
pub(crate) struct Tickets {
    session: i64,
    /// For each group, how many were issued, and those still in use.
    issued: Mutex<BTreeMap<GroupId, (u64, BTreeSet<u64>)>>,
}

/// A ticket is in use until this is dropped.
pub(crate) struct Issued<'a> {
    pub ticket: Ticket,
    group: GroupId,
    tickets: &'a Tickets,
}

impl Tickets {
    pub fn new() -> Self {
        Self { session: rand::random(), issued: Mutex::default() }
    }

    pub fn issue(&self, group: GroupId) -> Issued<'_> {
        let mut issued = self.issued.lock();
        let (number, in_use) = issued.entry(group).or_default();
        *number += 1;
        in_use.insert(*number);
        let floor = in_use.first().copied().unwrap_or(*number);
        let ticket = Ticket { session: self.session, number: *number, floor };
        Issued { ticket, group, tickets: self }
    }
}

impl Drop for Issued<'_> {
    fn drop(&mut self) {
        let mut issued = self.tickets.issued.lock();
        issued.entry(self.group).or_default().1.remove(&self.ticket.number);
    }
}

/// A group's side, which is part of its replicated state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Sessions(Vec<Session>);

#[derive(Clone, Serialize, Deserialize)]
struct Session {
    id: i64,
    floor: u64,
    replies: Vec<(u64, Reply)>,
}

impl Sessions {
    /// The reply to a command that must not be applied.
    pub fn recall(&self, ticket: Ticket) -> Option<Reply> {
        let session = self.0.iter().rfind(|session| session.id == ticket.session)?;
        if ticket.number < session.floor {
            return Some(Err(Error::Unavailable("its sender gave the write up".into()).into()));
        }
        let known = session.replies.iter().find(|(number, _)| *number == ticket.number);
        known.map(|(_, reply)| reply.clone())
    }

    pub fn remember(&mut self, ticket: Ticket, reply: Reply) {
        let mut session = match self.0.iter().rposition(|session| session.id == ticket.session) {
            Some(at) => self.0.remove(at),
            None => Session { id: ticket.session, floor: 0, replies: Vec::new() },
        };
        session.floor = session.floor.max(ticket.floor);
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
        let (tickets, mut sessions) = (Tickets::new(), Sessions::default());
        let [lost, first, beside] = [(); 3].map(|()| tickets.issue(GroupId::Catalog));
        let copies = [lost.ticket, first.ticket];
        sessions.remember(beside.ticket, Err(Refusal::Unadopted));
        assert!(sessions.recall(first.ticket).is_none(), "it was overtaken, but is still awaited");
        sessions.remember(first.ticket, Ok(()));
        assert!(matches!(sessions.recall(first.ticket), Some(Ok(()))));
        assert!(matches!(sessions.recall(beside.ticket), Some(Err(Refusal::Unadopted))));

        drop((lost, first, beside));
        sessions.remember(tickets.issue(GroupId::Catalog).ticket, Ok(()));
        for late in copies {
            assert!(matches!(sessions.recall(late), Some(Err(Refusal::Error(_)))));
        }
        assert_eq!(sessions.0[0].replies.len(), 1);
    }
}
