//! The MongoDB protocol as bytes, and what no driver would send.

use std::io::{Read, Write};
use std::net::TcpStream;

use bson::{Document, doc};
use serde_json::json;

use crate::process::{Sonde, assert_refused, success, until};

const OP_QUERY: u32 = 2004;
const OP_MSG: u32 = 2013;

fn frame(operation: u32, parts: &[&[u8]]) -> Vec<u8> {
    let rest = parts.concat();
    let header = [16 + rest.len() as u32, 1, 0, operation].map(u32::to_le_bytes);
    [header.as_flattened(), &rest].concat()
}

/// The document of the reply, which begins so many bytes in.
fn exchange(mut stream: &TcpStream, message: &[u8], offset: usize) -> Document {
    stream.write_all(message).unwrap();
    stream.read_exact(&mut vec![0; offset]).unwrap();
    Document::from_reader(stream).unwrap()
}

fn message(mut command: Document) -> Vec<u8> {
    command.insert("$db", "plant");
    frame(OP_MSG, &[&[0; 5], &command.to_vec().unwrap()])
}

/// `{a: {a: ...}}`, built without recursion.
fn nested(depth: u32) -> Vec<u8> {
    let openings =
        (1..depth).rev().map(|below| [&(5 + 8 * below).to_le_bytes()[..], b"\x03a\0"].concat());
    openings.flatten().chain([5, 0, 0, 0]).chain((0..depth).map(|_| 0)).collect()
}

#[test]
fn a_bad_message_closes_only_its_connection() {
    let mut sonde = Sonde::start(&["--mongo", "127.0.0.1:0"]);
    let address = sonde.mongo_address();
    let bystander = TcpStream::connect(&address).unwrap();
    let ping = message(doc! { "ping": 1 });
    let command = &ping[21..];
    for (bytes, cause) in [
        (b"GET / HTTP/1.1\r\n\r\n".to_vec(), "only the MongoDB protocol"),
        (48_000_001_u32.to_le_bytes().to_vec(), "claims 48000001 bytes"),
        (3_u32.to_le_bytes().to_vec(), "claims 3 bytes"),
        (frame(2002, &[command]), "operation 2002"),
        (frame(OP_MSG, &[&[0; 5], &command[..command.len() - 1]]), "cut short"),
        (frame(OP_MSG, &[&[1, 0, 0, 0, 0], command, &[0; 4]]), "checksum is wrong"),
        (message(doc! { "ping": "x".repeat(17 << 20) }), "larger than 16 MiB"),
    ] {
        let mut stream = TcpStream::connect(&address).unwrap();
        stream.write_all(&bytes).unwrap();
        assert!(matches!(stream.read(&mut [0]), Ok(0) | Err(_)), "{cause}");
        until("the cause to be logged", || sonde.log().contains(cause).then_some(()));
        assert_eq!(exchange(&bystander, &ping, 21), doc! { "ok": 1.0 });
    }
    let deep = exchange(&bystander, &frame(OP_MSG, &[&[0; 5], &nested(100_000)]), 21);
    assert!(deep.get_str("errmsg").unwrap().contains("levels deep"), "{deep}");
    // Neither an idle client nor one that is halfway through a message keeps the server up.
    let mut halfway = TcpStream::connect(&address).unwrap();
    halfway.write_all(&ping[..10]).unwrap();
    sonde.stop("TERM");
}

#[test]
fn only_hello_may_come_as_op_query() {
    let sonde = Sonde::start(&["--mongo", "127.0.0.1:0"]);
    let stream = TcpStream::connect(sonde.mongo_address()).unwrap();
    let query = |command: Document| {
        let parts: [&[u8]; 4] = [&[0; 4], b"admin.$cmd\0", &[0; 8], &command.to_vec().unwrap()];
        exchange(&stream, &frame(OP_QUERY, &parts), 36)
    };
    let hello = query(doc! { "$query": {"isMaster": 1}, "$readPreference": {"mode": "nearest"} });
    assert!(hello.get_bool("ismaster").unwrap(), "{hello}");
    assert!(!hello.contains_key("logicalSessionTimeoutMinutes"), "drivers would retry writes");
    assert_eq!(query(doc! { "ping": 1 }).get_i32("code").unwrap(), 352);

    let taken = ["--data", "other", "--listen", "127.0.0.1:0", "--mongo", &sonde.mongo_address()];
    assert_refused(&sonde.run(&[&["serve"], &taken[..]].concat()), &["in use", "--mongo"]);
    assert!(!sonde.path("other").exists());
}

#[test]
fn status_warns_of_readings_in_a_plain_collection_but_not_of_a_registry() {
    let sonde = Sonde::start(&[]);
    for (name, devices, count) in
        [("a.registry", 1000, 1000), ("a.few", 5, 999), ("a.many", 5, 1000)]
    {
        let line =
            |n| json!({"meta": {"sensorId": n % devices}, "createdAt": n}).to_string() + "\n";
        success(sonde.import(name, &(0..count).map(line).collect::<String>(), &["--plain"]));
    }
    let warnings = until("a warning", || {
        Some(sonde.status()["warnings"].to_string()).filter(|all| all.contains("a.many"))
    });
    assert!(warnings.contains("--device-field meta.sensorId --time-field createdAt"), "{warnings}");
    assert!(!warnings.contains("a.registry") && !warnings.contains("a.few"), "{warnings}");
}
