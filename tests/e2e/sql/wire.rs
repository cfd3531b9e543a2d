//! Messages that no client would send.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::process::Sonde;

fn framed(kind: &[u8], body: &[u8]) -> Vec<u8> {
    [kind, &(body.len() as u32 + 4).to_be_bytes(), body].concat()
}

#[test]
fn a_damaged_message_ends_only_its_own_connection() {
    let sonde = Sonde::start(&["--postgres", "127.0.0.1:0"]);
    let startup = framed(b"", b"\0\x03\0\0user\0ann\0\0");
    let exchange = |bytes: &[u8]| {
        let mut stream = TcpStream::connect(sonde.postgres_address()).unwrap();
        stream.write_all(&[&startup, bytes].concat()).unwrap();
        let mut reply = Vec::new();
        // A reset is as good as an end, once the error has come.
        drop(stream.read_to_end(&mut reply));
        drop(stream.shutdown(Shutdown::Both));
        String::from_utf8_lossy(&reply).into_owned()
    };
    let damaged = [
        framed(b"B", b"\0\0\0\0\0\x01\x7f\xff\xff\xff"),
        framed(b"P", b"\0SELECT 1\0\0\x09"),
        framed(b"E", b""),
        framed(b"?", b"x"),
        b"Q\x7f\xff\xff\xff".to_vec(),
        b"Q\0\0\0\0".to_vec(),
    ];
    for message in damaged {
        let reply = exchange(&message);
        assert!(reply.contains("FATAL") && reply.contains("08P01"), "{message:?}: {reply:?}");
    }
    let sound = exchange(&[framed(b"Q", b"SELECT 'still' || ' up'\0"), framed(b"X", b"")].concat());
    assert!(sound.contains("still up"), "{sound:?}");
}
