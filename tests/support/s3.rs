//! A real MinIO on loopback, behind a proxy that can refuse requests.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;

use tempfile::TempDir;

use crate::kafka::tools;
use crate::process::until;

pub const BUCKET: &str = "backups";
const KEYS: [&str; 2] = ["sonde-test", "a-long-test-secret"];

/// It is killed, and its data removed, when this is dropped.
pub struct S3 {
    folder: TempDir,
    process: Child,
    proxy: String,
    /// How many more connections get a 503.
    pub refusals: Arc<AtomicU32>,
}

impl S3 {
    pub fn start() -> Self {
        let (folder, free) =
            (tempfile::tempdir().unwrap(), || TcpListener::bind("127.0.0.1:0").unwrap());
        fs::create_dir_all(folder.path().join("data").join(BUCKET)).unwrap();
        let (proxy, address) = (free(), free().local_addr().unwrap().to_string());
        let mut minio = Command::new(tools().join("bin/minio"));
        minio.args(["server", "data", "--quiet", "--certs-dir", "certs", "--address", &address]);
        minio.envs([("MINIO_ROOT_USER", KEYS[0]), ("MINIO_ROOT_PASSWORD", KEYS[1])]);
        minio.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")]);
        let process =
            minio.current_dir(&folder).stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
        let s3 = Self {
            folder,
            process,
            proxy: proxy.local_addr().unwrap().to_string(),
            refusals: Arc::default(),
        };
        until("MinIO to be ready", || {
            TcpStream::connect(&address).ok()?;
            (crate::web::get(&address, "/minio/health/cluster").status == 200).then_some(())
        });
        let refusals = s3.refusals.clone();
        thread::spawn(move || {
            proxy.incoming().flatten().for_each(|it| drop(forward(it, &address, &refusals)))
        });
        s3
    }

    /// What a client of it needs in its environment.
    pub fn environment(&self) -> [(&'static str, String); 4] {
        [
            ("AWS_ENDPOINT_URL", format!("http://{}", self.proxy)),
            ("AWS_ACCESS_KEY_ID", KEYS[0].into()),
            ("AWS_SECRET_ACCESS_KEY", KEYS[1].into()),
            ("NO_PROXY", "127.0.0.1".into()),
        ]
    }

    /// Where it keeps an object, as a folder.
    pub fn path(&self, key: &str) -> PathBuf {
        self.folder.path().join("data").join(BUCKET).join(key)
    }
}

fn forward(mut client: TcpStream, address: &str, refusals: &AtomicU32) -> io::Result<()> {
    if refusals.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() {
        client.read(&mut [0; 8192]).map(drop)?;
        return client.write_all(
            b"HTTP/1.1 503 Slow Down\r\ncontent-length: 0\r\nconnection: close\r\n\r\n",
        );
    }
    let server = TcpStream::connect(address)?;
    for (mut from, mut to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
        to.set_nodelay(true)?;
        thread::spawn(move || io::copy(&mut from, &mut to).and(to.shutdown(Shutdown::Write)));
    }
    Ok(())
}

impl Drop for S3 {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).ok();
    }
}
