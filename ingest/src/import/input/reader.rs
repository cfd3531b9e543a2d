//! Fills a buffer from memory, a file or a pipe.

use std::io::{self, Read};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use bytes::Bytes;
use sonde_cluster::clock::Instant;

use super::unpack::Reader;

/// How long the first bytes from a pipe wait for others to join them.
const PIPE_LINGER: Duration = Duration::from_millis(250);
/// A pipe's usual capacity, and how many such reads may wait.
const BLOCK: usize = 64 << 10;
const BLOCKS_AHEAD: usize = 64;
const STORED_BLOCK: usize = 256 << 10;
/// The memory that text needs, in copies: itself, its rows, those by shard, and log entries.
const COPIES: usize = 4;

/// How long to wait for a pipe that has nothing to give.
#[derive(Clone, Copy)]
pub(crate) enum Wait {
    ForBytes,
    Briefly,
}

pub(super) enum ByteStream {
    /// UTF-8 that is already in memory, of which the first `read` bytes have been given out.
    Memory { text: Bytes, read: usize },
    /// A file or a compressed body, whose reads never wait for a writer.
    Stored(Reader),
    /// A read cannot time out, so a thread of its own does the reading.
    Pipe(Receiver<io::Result<Vec<u8>>>),
}

impl ByteStream {
    pub(super) fn pipe(mut pipe: Reader) -> Self {
        let (sender, receiver) = mpsc::sync_channel(BLOCKS_AHEAD);
        std::thread::spawn(move || {
            let mut buffer = vec![0; BLOCK];
            loop {
                let block = match pipe.read(&mut buffer) {
                    Ok(0) => return,
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    read => read.map(|length| buffer[..length].to_vec()),
                };
                let has_failed = block.is_err();
                if sender.send(block).is_err() || has_failed {
                    return;
                }
            }
        });
        Self::Pipe(receiver)
    }

    /// Appends about `wanted` bytes, or what a slow pipe has. Returns whether more may follow.
    pub(super) fn fill(
        &mut self,
        unread: &mut Bytes,
        wanted: usize,
        wait: Wait,
    ) -> io::Result<bool> {
        match self {
            Self::Memory { text, read } => {
                let start = *read - unread.len();
                *read = text.len().min(*read + wanted);
                *unread = text.slice(start..*read);
                sonde_cluster::memory::charge(COPIES * unread.len());
                Ok(*read < text.len())
            }
            Self::Stored(file) => edit(unread, |buffer| read_stored(file, buffer, wanted)),
            Self::Pipe(blocks) => edit(unread, |buffer| read_pipe(blocks, buffer, wanted, wait)),
        }
    }
}

/// Changes `bytes` in place, or a copy of them if they are shared.
pub(super) fn edit<T>(bytes: &mut Bytes, change: impl FnOnce(&mut Vec<u8>) -> T) -> T {
    let mut buffer = Vec::from(std::mem::take(bytes));
    let outcome = change(&mut buffer);
    *bytes = buffer.into();
    outcome
}

fn read_pipe(
    blocks: &Receiver<io::Result<Vec<u8>>>,
    buffer: &mut Vec<u8>,
    wanted: usize,
    wait: Wait,
) -> io::Result<bool> {
    buffer.reserve(wanted + BLOCK);
    let full = buffer.len() + wanted;
    if let Wait::ForBytes = wait {
        let Ok(first) = blocks.recv() else { return Ok(false) };
        buffer.extend(first?);
    }
    let deadline = Instant::now() + PIPE_LINGER;
    while buffer.len() < full {
        match blocks.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(block) => buffer.extend(block?),
            Err(RecvTimeoutError::Timeout) => break,
            Err(RecvTimeoutError::Disconnected) => return Ok(false),
        }
    }
    Ok(true)
}

/// Reserves for each block as it comes, since a compressed file may hold any amount.
fn read_stored(file: &mut Reader, buffer: &mut Vec<u8>, wanted: usize) -> io::Result<bool> {
    buffer.reserve(wanted + BLOCK);
    let full = buffer.len() + wanted;
    while buffer.len() < full {
        let block = STORED_BLOCK.min(full - buffer.len());
        if file.take(block as u64).read_to_end(buffer)? < block {
            return Ok(false);
        }
        sonde_cluster::memory::charge(COPIES * buffer.len());
    }
    Ok(true)
}
