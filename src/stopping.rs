//! How the listeners learn that the server has begun to stop.

use tokio::sync::watch;

#[derive(Clone)]
pub struct Stopping(pub watch::Receiver<bool>);

impl Stopping {
    pub async fn wait(mut self) {
        // An error means that the server is gone, which is as good.
        let _ = self.0.wait_for(|&stopping| stopping).await;
    }
}
