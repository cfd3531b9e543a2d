//! What goes wrong. Faults add up until the next repair, and any number of nodes may be down.

use rand::{random_bool, random_range};

use crate::cluster::Cluster;
use crate::network::NETWORK;
use crate::threads;
use crate::world::{Machine, pick, trace};

const DAY_MILLIS: i64 = 86_400_000;

/// Adds one fault.
pub fn inject(cluster: &mut Cluster) {
    let machines = cluster.machines();
    let victim = pick(&machines);
    match random_range(0..20) {
        0..4 => partition(&[victim], &machines, true),
        4 => partition(&[victim, (victim + 1) % machines.len()], &machines, true),
        5 => partition(&[victim], &[pick(&machines)], true),
        6 => partition(&[victim], &machines, false),
        7 => partition(&machines, &[victim], false),
        8..10 => {
            trace!("kill m{victim}");
            cluster.crash(victim, 1.0);
        }
        10..12 => power_cut(cluster, &[victim]),
        12..14 => power_cut(cluster, &machines),
        14..17 => {
            let mut network = NETWORK.lock();
            network.loss = pick(&[0.0, 0.02, 0.1]);
            network.lateness = pick(&[0.01, 0.1]);
            trace!("packets: {} are lost and {} are late", network.loss, network.lateness);
        }
        17..19 => {
            trace!("slow down m{victim}");
            threads::set_slow(victim, true);
        }
        _ => {
            let limit = pick(&[5000, DAY_MILLIS, 3650 * DAY_MILLIS]);
            let error = random_range(-limit..limit);
            trace!("step the clock of m{victim} by {error} ms");
            threads::set_clock_error(victim, error);
        }
    }
}

/// Stops packets from each of `senders` to each of `receivers`, and back if it is `mutual`.
fn partition(senders: &[Machine], receivers: &[Machine], is_mutual: bool) {
    trace!("partition {senders:?} {} {receivers:?}", if is_mutual { "<x>" } else { "x>" });
    let mut network = NETWORK.lock();
    for &from in senders {
        for &to in receivers.iter().filter(|to| !is_mutual || !senders.contains(to)) {
            network.cut(from, to);
            if is_mutual {
                network.cut(to, from);
            }
        }
    }
}

fn power_cut(cluster: &mut Cluster, machines: &[Machine]) {
    trace!("power cut of {machines:?}");
    for &machine in machines {
        cluster.crash(machine, if random_bool(0.5) { 0.0 } else { rand::random() });
    }
    if machines.len() > 1 {
        cluster.start_all();
    }
}

/// Ends every fault.
pub fn repair(cluster: &mut Cluster) {
    trace!("repair");
    for machine in cluster.machines() {
        threads::set_slow(machine, false);
        threads::set_clock_error(machine, 0);
    }
    cluster.start_all();
    let mut network = NETWORK.lock();
    network.loss = 0.0;
    network.lateness = 0.0;
    network.heal();
}
