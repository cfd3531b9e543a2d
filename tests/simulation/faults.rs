//! What goes wrong. Faults add up until the next repair, and any number of nodes may be down.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rand::{random_bool, random_range};

use crate::cluster::Cluster;
use crate::network::NETWORK;
use crate::world::{Machine, pick, trace};
use crate::{disk, threads};

const DAY_MILLIS: i64 = 86_400_000;

/// Once a file has been damaged, a replica may stop until it is mended.
pub static HAS_DAMAGE: AtomicBool = AtomicBool::new(false);

/// Adds one fault.
pub fn inject(cluster: &mut Cluster) {
    let machines = cluster.machines();
    let victim = pick(&machines);
    match random_range(0..27) {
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
        17 | 18 => {
            trace!("slow down m{victim}");
            threads::set_slow(victim, true);
        }
        20..23 => damage_a_file(cluster),
        23..25 => {
            trace!("fill the disk of m{victim}");
            cluster.is_full[victim] = true;
            cluster.restart(victim);
        }
        25..27 => {
            let old = machines.into_iter().find(|&it| !cluster.is_upgraded[it]).unwrap_or(victim);
            trace!("upgrade m{old}");
            cluster.is_upgraded[old] = true;
            cluster.restart(old);
        }
        _ => {
            let limit = pick(&[5000, DAY_MILLIS, 3650 * DAY_MILLIS]);
            let error = random_range(-limit..limit);
            trace!("step the clock of m{victim} by {error} ms");
            threads::set_clock_error(victim, error);
        }
    }
}

fn damage_a_file(cluster: &mut Cluster) {
    let machine = cluster.bad_disk;
    cluster.crash(machine, 1.0);
    let tables = Vec::from_iter(
        cluster.replica_folders(machine).iter().filter_map(|it| disk::newest_table(it)),
    );
    if !tables.is_empty() {
        let (table, is_lost) = (&tables[random_range(0..tables.len())], random_bool(0.3));
        trace!("{} a table of m{machine}", if is_lost { "lose" } else { "damage" });
        if is_lost {
            std::fs::remove_file(table).unwrap()
        } else {
            disk::damage(table)
        }
        HAS_DAMAGE.store(true, Relaxed);
    }
    cluster.restart(machine);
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
        if std::mem::take(&mut cluster.is_full[machine]) {
            cluster.crash(machine, 1.0);
        }
    }
    cluster.start_all();
    let mut network = NETWORK.lock();
    network.loss = 0.0;
    network.lateness = 0.0;
    network.heal();
}
