//! Which function answers each command.

use bson::{Document, RawDocumentBuf, cstr, doc};
use bytes::Bytes;

use super::command::{Command, no_transactions};
use super::message::Message;
use super::results::encode;
use super::session::Session;
use super::{collections, errors, handshake, indexes, reads, sharding, statistics, writes};
use crate::error::{Code, Result, refuse};

/// Whether its work should stop when its client leaves. A write goes on.
pub fn is_query(message: &Message) -> bool {
    let queries = ["aggregate", "count", "distinct", "explain", "find", "getMore"];
    message.body.keys().next().is_some_and(|name| queries.contains(&name.as_str()))
}

pub async fn answer(session: &mut Session, message: Message) -> RawDocumentBuf {
    let Message { envelope, body, documents, refusal } = message;
    let answer = async {
        refusal.map_or(Ok(()), Err)?;
        let command = Command::new(&body)?;
        if envelope.is_legacy && !handshake::is_hello(command) {
            refuse!(
                Code::UnsupportedOpQueryCommand,
                "OP_QUERY is only for hello; use a newer driver"
            );
        }
        session.admit(command)?;
        // On the heap, or each idle connection would hold room for the largest command's state.
        Box::pin(run(session, command, documents)).await
    };
    match answer.await {
        Ok(mut reply) => {
            reply.append(cstr!("ok"), 1.0);
            reply
        }
        Err(error) => errors::reply(&error),
    }
}

async fn run(
    session: &mut Session,
    command: Command<'_>,
    documents: Option<Bytes>,
) -> Result<RawDocumentBuf> {
    let service = &session.service;
    let cx = &service.cx;
    let reply = match command.fields.name {
        "find" => return reads::find(service, command).await,
        "aggregate" => return reads::aggregate(service, command).await,
        "getMore" => return service.cursors.get_more(command).await,
        "listCollections" => return collections::list(service, command).await,
        "listIndexes" => return indexes::list(service, command).await,
        "killCursors" => service.cursors.kill(command)?,
        "count" => reads::count(cx, command).await?,
        "distinct" => reads::distinct(cx, command).await?,
        "explain" => reads::explain(cx, command).await?,

        "insert" | "update" | "delete" | "findAndModify" | "findandmodify" => {
            Box::pin(writes::run(cx, command, documents)).await?
        }

        "create" => collections::create(&command.writer(cx)?, command).await?,
        "drop" => collections::drop(cx, command).await?,
        "dropDatabase" => collections::drop_database(cx, command).await?,
        "listDatabases" => collections::list_databases(cx, command).await?,
        "createIndexes" => indexes::create(cx, command).await?,
        "dropIndexes" => indexes::drop(cx, command).await?,
        "collStats" | "collstats" => statistics::collection(cx, command).await?,
        "dbStats" | "dbstats" => statistics::database(cx, command).await?,
        "serverStatus" => statistics::server(service),

        // Every database may have sharded collections.
        "enableSharding" | "enablesharding" => Document::new(),
        "shardCollection" | "shardcollection" => sharding::shard(cx, command).await?,
        "listShards" | "listshards" => sharding::list_shards(cx).await,
        "split" => sharding::split(cx, command).await?,
        "moveChunk" | "movechunk" => sharding::move_chunk(cx, command).await?,
        "moveRange" => sharding::move_range(cx, command).await?,
        "addShardToZone" => sharding::add_shard_to_zone(cx, command).await?,
        "updateZoneKeyRange" => sharding::update_zone(cx, command).await?,
        "balancerStart" => sharding::set_balancer(cx, true).await?,
        "balancerStop" => sharding::set_balancer(cx, false).await?,
        "balancerStatus" => sharding::balancer_status(cx).await?,

        _ if handshake::is_hello(command) => handshake::hello(cx, command),
        "ping" | "endSessions" | "refreshSessions" | "killSessions" => Document::new(),
        "buildInfo" | "buildinfo" => handshake::build_info(),
        "getParameter" => handshake::parameters(cx, command)?,
        "connectionStatus" => handshake::connection_status(cx),
        "hostInfo" => handshake::host_info(),
        "getLog" => doc! { "totalLinesWritten": 0, "log": [] },
        "getCmdLineOpts" => doc! { "argv": [], "parsed": {} },
        "isdbgrid" => doc! { "isdbgrid": 1 },
        "saslStart" | "authenticate" => session.start_sign_in(command).await?,
        "saslContinue" => session.continue_sign_in(command).await?,
        "logout" => session.log_out(),
        "commitTransaction" | "abortTransaction" => return Err(no_transactions()),
        name => refuse!(Code::CommandNotFound, "no such command: '{name}'"),
    };
    encode(&reply)
}
