//! Wrong passwords slow the address that sends them, and nobody else.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{mongo_refusal, with_input};
use crate::process::{Sonde, assert_refused, success, until};

fn start() -> Sonde {
    let ports = ["--http", "127.0.0.1:0", "--mongo", "127.0.0.1:0"];
    let flags = [&ports[..], &["--auth", "--admin-password-file", "password"]].concat();
    let mut sonde = Sonde::new("127.0.0.1:0", &flags);
    std::fs::write(sonde.path("password"), "right").unwrap();
    sonde.restart();
    sonde
}

/// The status of an HTTP request that `admin` sends from that loopback address.
fn sign_in(sonde: &Sonde, from: &str, password: &str) -> u16 {
    sign_in_as(sonde, from, &format!("admin:{password}"))
}

fn sign_in_as(sonde: &Sonde, from: &str, credentials: &str) -> u16 {
    let mut curl = Command::new("curl");
    curl.args(["-q", "-sSi", "--noproxy", "*", "--interface", from]);
    curl.args(["--user", credentials]);
    let url = format!("http://{}/v1/collections", sonde.http_address());
    success(curl.arg(url).output().unwrap())[9..12].parse().unwrap()
}

#[test]
fn every_protocol_gets_one_guess_a_second() {
    let sonde = start();
    let over_http = || assert_eq!(sign_in(&sonde, "127.0.0.1", "wrong"), 401);
    let over_grpc = || {
        let mut status = sonde.command(&["status", "--user", "admin"]);
        assert_refused(&status.env("SONDE_PASSWORD", "wrong").output().unwrap(), &["is wrong"]);
    };
    let over_mongo =
        || assert_eq!(mongo_refusal(&sonde.mongo_address(), "admin:wrong@", ""), Some(18));
    (0..8).for_each(|_| over_http());
    for guess in [&over_http as &dyn Fn(), &over_grpc, &over_mongo] {
        // A slow machine only makes this longer. A right password in between forgives nothing.
        let began = Instant::now();
        guess();
        assert_eq!(sign_in(&sonde, "127.0.0.1", "right"), 200);
        guess();
        assert!(began.elapsed() >= Duration::from_secs(1));
    }
    assert_eq!(mongo_refusal(&sonde.mongo_address(), "admin:right@", ""), None);
}

#[test]
fn a_right_guess_waits_too_at_an_address_that_has_signed_in() {
    let sonde = start();
    assert_eq!(sign_in(&sonde, "127.0.0.1", "right"), 200);
    (0..8).for_each(|_| assert_eq!(sign_in(&sonde, "127.0.0.1", "wrong"), 401));
    // The first right password does not open the shortcut again.
    for _ in 0..2 {
        // A slow machine only makes this longer. Each wrong one waits for nothing.
        thread::sleep(Duration::from_secs(1));
        let began = Instant::now();
        assert_eq!(sign_in(&sonde, "127.0.0.1", "wrong"), 401);
        assert_eq!(sign_in(&sonde, "127.0.0.1", "right"), 200);
        assert!(began.elapsed() >= Duration::from_secs(1));
    }
}

/// The status of a request that `admin` sends on a connection which stays open.
fn ask_on(mut connection: &TcpStream) -> u16 {
    let credentials = BASE64_STANDARD.encode("admin:right");
    let headers = format!("Host: localhost\r\nAuthorization: Basic {credentials}");
    write!(connection, "HEAD /v1/collections HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
    let lines = BufReader::new(connection).lines().map(Result::unwrap);
    Vec::from_iter(lines.take_while(|line| !line.is_empty()))[0][9..12].parse().unwrap()
}

#[test]
fn a_flood_is_turned_away_while_others_sign_in_and_work() {
    let (sonde, is_turned_away) = (start(), AtomicBool::new(false));
    let mut add = sonde.command(&["user", "add", "ann", "--user", "admin"]);
    add.env("SONDE_PASSWORD", "right");
    success(with_input(add, "hers"));
    let open = TcpStream::connect(sonde.http_address()).unwrap();
    let neighbours = || [ask_on(&open), sign_in_as(&sonde, "127.0.0.1", "ann:hers")];
    assert_eq!(neighbours(), [200, 200]);
    thread::scope(|scope| {
        for _ in 0..30 {
            scope.spawn(|| {
                for _ in (0..5).take_while(|_| !is_turned_away.load(Relaxed)) {
                    match sign_in(&sonde, "127.0.0.1", "wrong") {
                        503 => is_turned_away.store(true, Relaxed),
                        status => assert_eq!(status, 401),
                    }
                }
            });
        }
        until("the flood to be slowed", || sonde.log().contains("from 127.0.0.1").then_some(()));
        // Behind the flood, these would be turned away too.
        for host in 2..8 {
            assert_eq!(neighbours(), [200, 200]);
            assert_eq!(sign_in(&sonde, &format!("127.0.0.{host}"), "right"), 200);
        }
    });
    assert!(is_turned_away.into_inner());
}
