//! The network between the machines.
//!
//! A call is a request packet, a packet for each response, and one that ends the stream. Each takes
//! a random time, so calls overtake each other, though one call's responses stay in order. A packet
//! that meets a partition waits for it to heal, as TCP's would, and may then arrive long after its
//! sender gave up. A lost packet breaks its call, and the caller cannot tell how far that had got.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use sonde_cluster::rpc::{Endpoint, Lane, Request, Responses, Transport};
use sonde_cluster::{Error, Result};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;

use crate::world::{self, Machine, trace};

pub static NETWORK: LazyLock<Mutex<Network>> = LazyLock::new(Mutex::default);

type CallId = u64;

#[derive(Clone, Copy, Debug)]
enum Packet {
    Request,
    Response,
    /// The caller has left.
    Cancel,
}

struct Call {
    from: Machine,
    to: Machine,
    /// Until it is delivered.
    request: Option<(Lane, Request)>,
    handler: Option<AbortHandle>,
    /// Those that are on their way. `None` ends the stream.
    responses: VecDeque<Option<Result<Bytes>>>,
    caller: mpsc::UnboundedSender<Result<Bytes>>,
}

#[derive(Default)]
pub struct Network {
    /// The chance that a packet is lost, and that one takes up to two seconds.
    pub loss: f64,
    pub lateness: f64,
    /// No packet gets from the first of a pair to the second.
    cut: BTreeSet<(Machine, Machine)>,
    listeners: BTreeMap<Machine, (Handle, Arc<dyn Endpoint>)>,
    calls: BTreeMap<CallId, Call>,
    last_call: CallId,
    /// By the time of their arrival.
    in_flight: BTreeMap<u64, Vec<(CallId, Packet)>>,
    held: Vec<(CallId, Packet)>,
}

pub fn address(machine: Machine) -> String {
    format!("m{machine}")
}

impl Network {
    /// Calls to the machine now go to `node`, on the current runtime.
    pub fn listen(&mut self, machine: Machine, node: Arc<dyn Endpoint>) {
        self.listeners.insert(machine, (Handle::current(), node));
    }

    /// Resets the connections of a machine that has crashed.
    pub fn disconnect(&mut self, machine: Machine) {
        // A crash runs no destructors.
        std::mem::forget(self.listeners.remove(&machine));
        for id in Vec::from_iter(self.calls.keys().copied()) {
            let call = &self.calls[&id];
            if call.to == machine && call.handler.is_some() {
                self.respond(id, Some(Err(reset(machine))));
            } else if call.from == machine {
                self.send(id, Packet::Cancel);
            }
        }
    }

    pub fn cut(&mut self, from: Machine, to: Machine) {
        self.cut.insert((from, to));
    }

    pub fn heal(&mut self) {
        self.cut.clear();
        for (id, packet) in std::mem::take(&mut self.held) {
            if rand::random_bool(0.5) {
                self.lose(id);
            } else {
                self.send_after(rand::random_range(0..1000), id, packet);
            }
        }
    }

    /// Delivers the packets whose time has come.
    pub fn deliver(&mut self) {
        while let Some(due) = self.in_flight.first_entry().filter(|it| *it.key() <= world::now()) {
            for (id, packet) in due.remove() {
                self.arrive(id, packet);
            }
        }
    }

    fn send(&mut self, id: CallId, packet: Packet) {
        let longest = if rand::random_bool(self.lateness) { 2000 } else { 6 };
        self.send_after(rand::random_range(0..longest), id, packet);
    }

    fn send_after(&mut self, millis: u64, id: CallId, packet: Packet) {
        self.in_flight.entry(world::now() + millis).or_default().push((id, packet));
    }

    fn respond(&mut self, id: CallId, response: Option<Result<Bytes>>) {
        if let Some(call) = self.calls.get_mut(&id) {
            call.responses.push_back(response);
            self.send(id, Packet::Response);
        }
    }

    fn arrive(&mut self, id: CallId, packet: Packet) {
        let Some(call) = self.calls.get_mut(&id) else { return };
        let link = match packet {
            Packet::Response => (call.to, call.from),
            Packet::Request | Packet::Cancel => (call.from, call.to),
        };
        if self.cut.contains(&link) {
            return self.held.push((id, packet));
        }
        if rand::random_bool(self.loss) {
            return self.lose(id);
        }
        match packet {
            Packet::Request => self.serve(id),
            Packet::Response => {
                let response = call.responses.pop_front().unwrap();
                let is_last = !matches!(response, Some(Ok(_)));
                let is_unheard = response.is_some_and(|it| call.caller.send(it).is_err());
                if is_last || is_unheard {
                    self.close(id);
                }
            }
            // A request that is still on its way is served all the same.
            Packet::Cancel if call.request.is_some() => {}
            Packet::Cancel => self.close(id),
        }
    }

    fn serve(&mut self, id: CallId) {
        let call = self.calls.get_mut(&id).unwrap();
        let (lane, request) = call.request.take().unwrap();
        trace!("call {id} m{} > m{} {}", call.from, call.to, request.method);
        let Some((runtime, node)) = self.listeners.get(&call.to).cloned() else {
            let refused = Error::Unavailable(format!("m{} refuses connections", call.to));
            return self.respond(id, Some(Err(refused)));
        };
        let handler = runtime.spawn(async move {
            let mut responses = node.call(lane, request);
            while let Some(response) = responses.next().await {
                NETWORK.lock().respond(id, Some(response));
            }
            NETWORK.lock().respond(id, None);
        });
        call.handler = Some(handler.abort_handle());
    }

    fn lose(&mut self, id: CallId) {
        if let Some(call) = self.calls.get(&id) {
            trace!("call {id} is lost");
            call.caller.send(Err(reset(call.to))).ok();
            self.close(id);
        }
    }

    fn close(&mut self, id: CallId) {
        if let Some(handler) = self.calls.remove(&id).and_then(|call| call.handler) {
            handler.abort();
        }
    }
}

fn reset(machine: Machine) -> Error {
    Error::OutcomeUnknown(format!("the connection to m{machine} was reset"))
}

/// One machine's way to the others.
pub struct Interface(pub Machine);

impl Transport for Interface {
    fn connect(&self, address: &str) -> Result<Arc<dyn Endpoint>> {
        Ok(Arc::new(Link { from: self.0, to: address[1..].parse().unwrap() }))
    }
}

struct Link {
    from: Machine,
    to: Machine,
}

impl Endpoint for Link {
    fn call(&self, lane: Lane, request: Request) -> Responses<Bytes> {
        let (caller, responses) = mpsc::unbounded_channel();
        let call = Call {
            from: self.from,
            to: self.to,
            request: Some((lane, request)),
            handler: None,
            responses: VecDeque::new(),
            caller,
        };
        let mut network = NETWORK.lock();
        network.last_call += 1;
        let id = network.last_call;
        network.calls.insert(id, call);
        network.send(id, Packet::Request);
        let mut open = OpenCall { id, responses };
        stream::poll_fn(move |context| {
            // Naming it whole moves it whole into the closure.
            let open = &mut open;
            open.responses.poll_recv(context)
        })
        .boxed()
    }
}

/// Dropping it cancels the call.
struct OpenCall {
    id: CallId,
    responses: mpsc::UnboundedReceiver<Result<Bytes>>,
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        if !self.responses.is_closed() {
            NETWORK.lock().send(self.id, Packet::Cancel);
        }
    }
}
