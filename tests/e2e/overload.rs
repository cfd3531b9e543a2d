//! A node with little memory, under loads that need far more if they all run at once.

use std::thread;
use std::time::Duration;

use bson::{Bson, doc};
use sonde::fleet::Fleet;

use crate::differential::mongod::Connection;
use crate::kafka::Kafka;
use crate::loads::{Node, Statuses, fill_backlog, oversized};
use crate::process::{Sonde, until};
use crate::session::Session;
use crate::web::get;

const MEMORY: u64 = 256;
/// The promise is 1.25 times the memory. An unoptimised binary's own code takes 64 MiB more.
const MOST: u64 = MEMORY * 5 / 4 + 64;

#[track_caller]
fn assert_within_memory(node: &Node) {
    assert!(node.peak() <= MOST, "the peak was {} MiB", node.peak());
}

#[test]
fn writes_that_inflate_take_turns() {
    let node = Node::start(MEMORY, 1);
    assert_eq!(node.inflating_writes(12), Statuses::from([(200, 12)]));
    assert_eq!(node.sonde.count("load.large"), 12);
    assert_within_memory(&node);
}

#[test]
fn long_arrays_take_turns_or_are_refused_unparsed() {
    let node = Node::start(MEMORY, 1);
    assert_eq!(node.long_arrays(300_000), Statuses::from([(200, 16)]));
    assert_eq!(node.long_arrays(7_000_000), Statuses::from([(400, 16)]));
    assert_within_memory(&node);
}

#[test]
fn a_message_past_a_limit_is_refused_within_memory() {
    let node = Node::start(MEMORY, 1);
    node.sonde.ok(&["collection", "create", "load.limits"]);
    for (limit, query, body) in oversized() {
        let response = node.write(&format!("load.limits{query}"), body.as_bytes());
        assert_eq!(response.status, 400, "{limit}");
        assert!(node.peak() <= MOST, "{limit}: the peak was {} MiB", node.peak());
    }
}

#[test]
fn a_document_with_more_values_than_fit_names_the_memory_and_large_batches_are_stored() {
    let sonde = Sonde::start(&["--memory", "64MiB", "--mongo", "127.0.0.1:0"]);
    let driver = Connection::open(&sonde.mongo_address());
    let long = doc! { "samples": vec![Bson::Int32(0); 200_000] };
    let refusal = driver.run(doc! { "insert": "plain", "documents": [long] }).unwrap_err();
    assert!(refusal.message.contains("--memory"), "{refusal:?}");

    // Parsed all at once, these would take several times the memory.
    let many = Vec::from_iter((0..2000).map(|id| doc! { "_id": id, "v": vec![Bson::Null; 500] }));
    Session::open(&sonde).write_plain("plant.plain", &many);
    assert_eq!(sonde.count("plant.plain"), 2000);
    let peak = crate::usage::peak_memory(sonde.pid()).unwrap() >> 20;
    assert!(peak <= 64 * 2 + 64, "the peak was {peak} MiB");
}

#[test]
fn heavy_queries_queue_and_finish_while_small_ones_and_writes_pass_them() {
    let (node, fleet) =
        (Node::start(MEMORY, 2), Fleet { devices: 200, rounds: 200, ..Fleet::default() });
    node.import_fleet(fleet);
    let waiting = || {
        let page = get(&node.sonde.http_address(), "/metrics").body;
        let line = page.lines().find(|line| line.contains(r#"waiting{work="long queries"}"#));
        line.unwrap().rsplit(' ').next().unwrap().parse::<usize>().unwrap()
    };
    let answers = thread::scope(|scope| {
        let crowd = scope.spawn(|| node.heavy_queries(fleet, 48, Duration::ZERO));
        until("long queries to queue", || (waiting() >= 24).then_some(()));
        assert_eq!(node.small_requests().map(|response| response.status), [200, 200]);
        assert!(waiting() > 0, "the small requests waited for all the others");
        crowd.join().unwrap()
    });
    assert!(answers.finished >= 4 && answers.finished + answers.refused == 48, "{answers:?}");
    assert_within_memory(&node);
}

#[test]
fn a_well_compressed_backlog_is_fetched_a_little_at_a_time() {
    let (node, kafka) = (Node::start(MEMORY, 1), Kafka::start());
    fill_backlog(&kafka, 400_000);
    node.read_backlog(&kafka, 400_000);
    assert_within_memory(&node);
}

#[test]
fn many_idle_shards_fit() {
    let node = Node::start(MEMORY, 64);
    node.sonde.status();
    assert_within_memory(&node);
}

#[test]
fn idle_cursors_hold_up_no_small_query_and_give_way_to_another_large_one() {
    let sonde = Sonde::start(&["--memory", "256MiB", "--mongo", "127.0.0.1:0"]);
    let driver = Connection::open(&sonde.mongo_address());
    driver.insert("many", &Vec::from_iter((0..5000).map(|id| doc! { "_id": id })));
    let open = || {
        let reply = driver.run(doc! { "find": "many" }).unwrap();
        reply.get_document("cursor").unwrap().get_i64("id").unwrap()
    };
    let read_on = |cursor: i64| driver.run(doc! { "getMore": cursor, "collection": "many" });
    let idle = [(); 8].map(|()| open());
    assert_eq!(sonde.count("plant.many"), 5000);
    assert!(read_on(idle[0]).is_ok());

    let idle = [&idle[1..], &[open()]].concat();
    assert!(read_on(open()).is_ok());
    let ended = idle.into_iter().filter_map(|cursor| read_on(cursor).err());
    assert!(ended.map(|refusal| refusal.code).any(|code| code == 43));
}
