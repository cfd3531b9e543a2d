//! A real Mosquitto on loopback, and a publisher for it.

// Each test uses its own part of this module.
#![allow(dead_code)]

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use bytes::BytesMut;
use rumqttc::{Connect, Packet, Publish, QoS};
use tempfile::TempDir;

use crate::kafka::tools;
use crate::process::{signal, until};

/// It is killed, and its data removed, when this is dropped.
pub struct Mosquitto {
    folder: TempDir,
    pub port: u16,
    /// For a listener with the settings given to [`Self::with`].
    pub other_port: u16,
    process: Option<Child>,
}

impl Mosquitto {
    pub fn start() -> Self {
        Self::with("")
    }

    pub fn with(other_listener: &str) -> Self {
        let folder = tempfile::tempdir().expect("a folder");
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").expect("a free port"));
        let [port, other_port] = listeners.map(|it| it.local_addr().expect("an address").port());
        // Run as root, it would otherwise become a user who cannot read its folder.
        let settings = format!(
            "user root\npersistence true\nmax_queued_messages 0\n\
             listener {port} 127.0.0.1\nallow_anonymous true\n\
             listener {other_port} 127.0.0.1\n{other_listener}\n"
        );
        fs::write(folder.path().join("mosquitto.conf"), settings).expect("a settings file");
        let mut broker = Self { folder, port, other_port, process: None };
        broker.restart();
        broker
    }

    pub fn url(&self) -> String {
        format!("mqtt://127.0.0.1:{}", self.port)
    }

    /// Stops it as a service manager would, so that it saves its sessions.
    pub fn stop(&mut self) {
        if let Some(mut process) = self.process.take() {
            signal(process.id(), "TERM");
            process.wait().expect("mosquitto to stop");
        }
    }

    pub fn restart(&mut self) {
        self.stop();
        let log = self.folder.path().join("log");
        let mut broker = Command::new(tools().join("bin/mosquitto"));
        broker.args(["-c", "mosquitto.conf"]).current_dir(&self.folder).stdin(Stdio::null());
        let process = self
            .process
            .insert(broker.stderr(File::create(&log).expect("a log")).spawn().expect("mosquitto"));
        until("mosquitto to listen", || {
            let text = fs::read_to_string(&log).expect("its log");
            assert!(process.try_wait().expect("its status").is_none(), "{text}");
            text.contains(" running").then_some(())
        });
    }

    pub fn publish(
        &self,
        messages: impl IntoIterator<Item = (impl Into<String>, impl Into<Vec<u8>>)>,
    ) {
        self.send(
            messages
                .into_iter()
                .map(|(topic, payload)| Publish::new(topic, QoS::AtLeastOnce, payload)),
        );
    }

    pub fn retain(&self, topic: &str, payload: &str) {
        self.send(
            [Publish { retain: true, ..Publish::new(topic, QoS::AtLeastOnce, payload) }]
                .into_iter(),
        );
    }

    /// Returns once the broker has acknowledged them all.
    fn send(&self, mut messages: impl Iterator<Item = Publish>) {
        const ANSWER_BYTES: usize = 4;
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).expect("the broker");
        let mut packets = vec![Packet::Connect(Connect::new(""))];
        while !packets.is_empty() {
            let mut bytes = BytesMut::new();
            packets.iter().for_each(|it| _ = it.write(&mut bytes, usize::MAX).expect("a packet"));
            stream.write_all(&bytes).expect("the broker to read");
            stream.read_exact(&mut vec![0; packets.len() * ANSWER_BYTES]).expect("its answers");
            packets = (1..=5_000)
                .zip(&mut messages)
                .map(|(pkid, it)| Packet::Publish(Publish { pkid, ..it }))
                .collect();
        }
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            // These fail only if it has already gone.
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
