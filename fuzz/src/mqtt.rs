//! What an MQTT broker sends. The first byte picks the version, and the size of the pieces.

use anyhow::{Result, ensure};
use sonde_ingest::{MqttVersion, PacketReader};

use crate::Target;

pub struct Mqtt;

impl Target for Mqtt {
    fn seeds(&self) -> Result<Vec<Vec<u8>>> {
        // CONNACK, SUBACK, PUBLISH and PINGRESP; in version 5 with properties, and DISCONNECT.
        let three =
            b"\x02\x20\x02\x01\x00\x90\x03\x00\x01\x01\x3a\x0b\x00\x03a/b\x00\x0721.5\xd0\x00";
        let five = b"\x03\x20\x06\x01\x00\x03\x21\x00\x14\x90\x04\x00\x01\x00\x01\
            \x32\x18\x00\x03a/b\x00\x07\x0c\x26\x00\x01k\x00\x01v\x02\x00\x00\x00\x0921.5\
            \xd0\x00\xe0\x02\x8e\x00";
        Ok(vec![three.into(), five.into()])
    }

    fn run(&mut self, input: &[u8]) -> Result<bool> {
        let Some((&choice, bytes)) = input.split_first() else { return Ok(false) };
        let version = if choice % 2 == 0 { MqttVersion::Three } else { MqttVersion::Five };
        let whole = read(version, bytes, bytes.len());
        ensure!(whole == read(version, bytes, usize::from(choice / 2)), "the pieces' size matters");
        Ok(!whole.is_empty() && whole.iter().all(Result::is_ok))
    }
}

/// The packets, up to the first error.
fn read(version: MqttVersion, bytes: &[u8], piece_bytes: usize) -> Vec<Result<String, String>> {
    let (mut reader, mut packets) = (PacketReader::new(version), Vec::new());
    for piece in bytes.chunks(piece_bytes.max(1)) {
        reader.buffer().extend_from_slice(piece);
        while let Some(packet) = reader.next_packet().transpose() {
            packets.push(packet.map(|it| format!("{it:?}")));
            if packets.last().is_some_and(Result::is_err) {
                return packets;
            }
        }
    }
    packets
}
