//! Which function answers each command.

use bson::{Document, RawDocumentBuf, cstr, doc};
use bytes::Bytes;

use super::command::{Command, no_transactions};
use super::errors::{self, error};
use super::message::Message;
use super::results::encode;
use super::session::Session;
use super::{collections, handshake, indexes, reads, sharding, statistics, writes};
use crate::operations::Result;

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
            let message = "OP_QUERY is only for hello; use a newer driver";
            return Err(error(errors::UNSUPPORTED_OP_QUERY, message));
        }
        // On the heap, or each idle connection would hold room for the largest command's state.
        Box::pin(session.admit(command)).await?;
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
    let operations = &service.operations;
    let reply = match command.fields.name {
        "find" => return reads::find(service, command).await,
        "aggregate" => return reads::aggregate(service, command).await,
        "getMore" => return service.cursors.get_more(command).await,
        "listCollections" => return collections::list(service, command).await,
        "listIndexes" => return indexes::list(service, command).await,
        "killCursors" => service.cursors.kill(command)?,
        "count" => reads::count(operations, command).await?,
        "distinct" => reads::distinct(operations, command).await?,
        "explain" => reads::explain(operations, command).await?,

        "insert" | "update" | "delete" | "findAndModify" | "findandmodify" => {
            writes::run(operations, command, documents).await?
        }

        "create" => collections::create(&command.writer(operations)?, command).await?,
        "drop" => collections::drop(operations, command).await?,
        "dropDatabase" => collections::drop_database(operations, command).await?,
        "listDatabases" => collections::list_databases(operations, command).await?,
        "createIndexes" => indexes::create(operations, command).await?,
        "dropIndexes" => indexes::drop(operations, command).await?,
        "collStats" | "collstats" => statistics::collection(operations, command).await?,
        "dbStats" | "dbstats" => statistics::database(operations, command).await?,
        "serverStatus" => statistics::server(service),

        // Every database may have sharded collections.
        "enableSharding" | "enablesharding" => Document::new(),
        "shardCollection" | "shardcollection" => sharding::shard(operations, command).await?,
        "listShards" | "listshards" => sharding::list_shards(operations).await,
        "split" => sharding::split(operations, command).await?,
        "moveChunk" | "movechunk" => sharding::move_chunk(operations, command).await?,
        "moveRange" => sharding::move_range(operations, command).await?,
        "addShardToZone" => sharding::add_shard_to_zone(operations, command).await?,
        "updateZoneKeyRange" => sharding::update_zone(operations, command).await?,
        "balancerStart" => sharding::set_balancer(operations, true).await?,
        "balancerStop" => sharding::set_balancer(operations, false).await?,
        "balancerStatus" => sharding::balancer_status(operations).await,

        _ if handshake::is_hello(command) => handshake::hello(operations, command),
        "ping" | "endSessions" | "refreshSessions" | "killSessions" => Document::new(),
        "buildInfo" | "buildinfo" => handshake::build_info(),
        "getParameter" => handshake::parameters(operations, command)?,
        "connectionStatus" => handshake::connection_status(operations),
        "hostInfo" => handshake::host_info(),
        "getLog" => doc! { "totalLinesWritten": 0, "log": [] },
        "getCmdLineOpts" => doc! { "argv": [], "parsed": {} },
        "isdbgrid" => doc! { "isdbgrid": 1 },
        "saslStart" | "authenticate" => session.start(command).await?,
        "saslContinue" => session.proceed(command).await?,
        "logout" => session.log_out(),
        "commitTransaction" | "abortTransaction" => return Err(no_transactions()),
        name => return Err(error(errors::COMMAND_NOT_FOUND, format!("no such command: '{name}'"))),
    };
    encode(&reply)
}
