//! Partitions without root. Each node advertises a TCP proxy, which learns from `/proc` which node
//! is calling, and holds back the bytes of a path that is cut. As with TCP over a network that
//! drops packets, neither end is told, and the bytes arrive once the path is whole again.

use std::collections::{HashMap, HashSet};
use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{fs, mem};

use crate::process::until;

/// One direction of the connections that one node makes to another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Path {
    Calls { caller: usize, callee: usize },
    Answers { caller: usize, callee: usize },
}

#[derive(Default)]
struct Shared {
    pids: Mutex<HashMap<usize, u32>>,
    cuts: Mutex<HashSet<Path>>,
    healed: Condvar,
}

#[derive(Default)]
pub struct Network(Arc<Shared>);

impl Network {
    /// `launch` gives the node's process id. No caller is looked up meanwhile.
    pub fn admit(&self, node: usize, launch: impl FnOnce() -> u32) {
        let mut pids = lock(&self.0.pids);
        pids.insert(node, launch());
    }

    pub fn mute(&self, from: usize, to: usize) {
        lock(&self.0.cuts).extend([
            Path::Calls { caller: from, callee: to },
            Path::Answers { caller: to, callee: from },
        ]);
    }

    pub fn block_calls(&self, caller: usize, callee: usize) {
        let paths = [Path::Calls { caller, callee }, Path::Answers { caller, callee }];
        lock(&self.0.cuts).extend(paths);
    }

    pub fn heal(&self) {
        lock(&self.0.cuts).clear();
        self.0.healed.notify_all();
    }

    /// Passes connections to `address` on to `node`, which listens at `target`.
    pub fn proxy(&self, node: usize, address: &str, target: &str) -> Proxy {
        // A child process that is being started may hold the last listener for a moment.
        let listener = until("the proxy's port", || TcpListener::bind(address).ok());
        let is_closed = Arc::new(AtomicBool::new(false));
        let (shared, closed, target) = (self.0.clone(), is_closed.clone(), target.to_owned());
        let thread = thread::spawn(move || {
            let open = listener.incoming().take_while(|_| !closed.load(Ordering::SeqCst));
            for near in open.flatten() {
                let (shared, target) = (shared.clone(), target.clone());
                thread::spawn(move || shared.relay(&near, node, &target));
            }
        });
        Proxy { address: address.into(), is_closed, thread: Some(thread) }
    }
}

impl Drop for Network {
    /// Lets the threads of cut paths end.
    fn drop(&mut self) {
        self.heal();
    }
}

/// Once it is dropped, connections are refused, as a dead node's are.
pub struct Proxy {
    address: String,
    is_closed: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.is_closed.store(true, Ordering::SeqCst);
        if TcpStream::connect(&self.address).is_ok() {
            mem::take(&mut self.thread).map(JoinHandle::join);
        }
    }
}

impl Shared {
    /// A connection from anything but a running node is closed.
    fn relay(&self, near: &TcpStream, callee: usize, target: &str) -> Option<()> {
        // `/proc/net/tcp` can skip a line while sockets come and go.
        let caller = (0..5).find_map(|_| self.caller(near))?;
        self.wait_for(Path::Calls { caller, callee });
        let far = TcpStream::connect(target).ok()?;
        near.set_nodelay(true).and(far.set_nodelay(true)).ok()?;
        thread::scope(|scope| {
            scope.spawn(|| self.copy(near, &far, Path::Calls { caller, callee }));
            self.copy(&far, near, Path::Answers { caller, callee });
        });
        Some(())
    }

    fn copy(&self, mut from: &TcpStream, mut to: &TcpStream, path: Path) {
        let mut buffer = vec![0; 64 << 10];
        loop {
            let length = from.read(&mut buffer).unwrap_or(0);
            self.wait_for(path);
            if length == 0 || to.write_all(&buffer[..length]).is_err() {
                // It fails only if the connection has already gone.
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
        }
    }

    fn wait_for(&self, path: Path) {
        drop(self.healed.wait_while(lock(&self.cuts), |cuts| cuts.contains(&path)));
    }

    /// The node that holds the other end of a connection.
    fn caller(&self, stream: &TcpStream) -> Option<usize> {
        let ends = [spelled(stream.peer_addr().ok()?)?, spelled(stream.local_addr().ok()?)?];
        let table = fs::read_to_string("/proc/net/tcp").expect("Linux, which partitions need");
        let rows = table.lines().filter(|line| line.contains(&ends[0]));
        let mut rows = rows.map(|line| line.split_whitespace().collect::<Vec<_>>());
        let socket = format!("socket:[{}]", rows.find(|row| row[1..3] == ends)?[9]);
        let holds = |pid: u32| {
            let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
            files.flat_map(|file| fs::read_link(file.path())).any(|to| *to.as_os_str() == *socket)
        };
        let pids = lock(&self.pids).clone();
        pids.into_iter().find_map(|(node, pid)| holds(pid).then_some(node))
    }
}

/// An address as `/proc/net/tcp` has it.
fn spelled(address: SocketAddr) -> Option<String> {
    let SocketAddr::V4(address) = address else { return None };
    Some(format!("{:08X}:{:04X}", u32::from_ne_bytes(address.ip().octets()), address.port()))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
