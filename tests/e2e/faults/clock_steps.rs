//! Nodes' clocks step both ways under load, in a collection that has a retention.

use sonde::fleet::START_MILLIS;

use super::checker::check;
use super::examples;
use super::run::{DATA_NODES, Run};
use crate::clock::{self, DAY_MILLIS};
use crate::workload::READINGS;

#[test]
fn no_step_of_a_clock_breaks_a_promise() {
    let mut run = Run::start(1, None, "");
    let all = 0..=DATA_NODES;
    for node in all.clone() {
        clock::fake(&mut run.cluster[node], 0);
        run.restart(node);
        run.await_recovery();
    }
    // The readings are a year from expiring.
    let age = bson::DateTime::now().timestamp_millis() - START_MILLIS;
    let keep = format!("{}d", age / DAY_MILLIS + 365);
    run.cluster[0].ok(&["collection", "set", READINGS, "--keep-summaries", &keep]);
    run.start_moving_chunks();

    for days in [2 * 365, -365] {
        let primary = run.cluster.catalog_primary();
        run.note(format!(
            "step the clock of node {primary}, the catalog's primary, by {days} days"
        ));
        clock::step(&run.cluster[primary], days);
        run.await_writes();
        assert!(clock::confirmation(&run.cluster[DATA_NODES]).is_some());

        run.note("step all the others too, and fail over to one of them".into());
        all.clone().for_each(|node| clock::step(&run.cluster[node], days));
        run.cluster.kill(primary);
        run.await_writes();
        run.cluster[DATA_NODES].ok(&["compact"]);
        run.restart(primary);
        run.await_recovery();

        run.note("set them right".into());
        all.clone().for_each(|node| clock::step(&run.cluster[node], 0));
        run.await_recovery();
        assert_eq!(clock::confirmation(&run.cluster[DATA_NODES]), None);
    }

    let verdict = check(&run.finish());
    assert!(verdict.is_empty(), "{}", examples(&verdict));
}
