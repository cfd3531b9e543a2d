//! Compiles `proto/` with protox, so that a build needs no `protoc`.

use std::path::PathBuf;

use prost::Message;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["admin", "alerts", "backup", "ingest", "letters", "query", "sharding"]
        .map(|name| format!("sonde/v1/{name}.proto"));
    let descriptors = protox::compile(files, ["proto"])?;
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    std::fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    // HTTP reports the same messages as JSON.
    let as_json = r#"#[derive(serde::Serialize)] #[serde(rename_all = "camelCase")]"#;
    let mut messages = tonic_prost_build::configure().bytes(".sonde.v1");
    // A message with no fields is `()` in Rust. It has a name of its own so that it can gain some.
    let all = descriptors.file.iter().flat_map(|file| &file.message_type);
    for empty in all.filter(|message| message.field.is_empty()) {
        messages = messages.extern_path(format!(".sonde.v1.{}", empty.name()), "()");
    }
    messages.type_attribute(".sonde.v1", as_json).compile_fds(descriptors)?;
    Ok(())
}
