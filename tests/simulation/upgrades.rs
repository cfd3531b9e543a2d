//! Nodes of two releases. The later one has a message that the earlier must never get.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sonde_cluster::Router;
use sonde_cluster::rpc::Method;

use crate::checker::Promise;
use crate::clients::Server;
use crate::world::{pick, trace};

#[derive(Serialize, Deserialize)]
struct NewMessage;

impl Method for NewMessage {
    const NAME: &str = "new-message";
    const SINCE: u32 = 4;
    type Response = ();
}

pub fn serve(router: &Router, version: u32) {
    router.serve(move |NewMessage, _| async move {
        if version < NewMessage::SINCE {
            Promise::Recovers.fail("a node got a message that its release cannot read".into());
        }
        Ok(())
    });
}

pub async fn send_new_message(Server { router, .. }: Server) -> Result<()> {
    let nodes = Vec::from_iter(router.catalog().nodes.iter().map(|node| node.id));
    router.call(pick(&nodes), NewMessage).await?;
    trace!("a new message was answered");
    Ok(())
}
