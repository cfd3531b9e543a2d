use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_engine::{DataStats, RangeStats};

use super::simulation::{CHUNK_SIZE, Simulation};
use super::*;
use crate::shard::Weight;

const MB: f64 = 1e6;
const MANY: u32 = 1000;

/// Runs until it rests, and tells what it did.
fn story(cluster: &mut Simulation) -> Vec<String> {
    let mut lines = Vec::new();
    for _ in 0..20 {
        let plan = cluster.round();
        if plan.is_empty() {
            return lines;
        }
        for Split { chunk, measure, shares } in plan.splits {
            lines.push(format!("split {chunk} by {measure:?} at {shares:.2?}"));
        }
        lines.extend(plan.merges.iter().map(|chunks| format!("merge {chunks:?}")));
        for Transfer { chunks, to, reason } in plan.moves {
            lines.push(format!("move {chunks:?} to {to}: {reason}"));
        }
    }
    panic!("it did not come to rest: {lines:#?}");
}

/// One chunk of so many megabytes and readings a second on each shard, or none.
fn cluster_of(shards: &[(f64, f64)]) -> Simulation {
    let mut cluster = Simulation::new(&vec![0; shards.len()]);
    for (shard, &(size, writes)) in shards.iter().enumerate().filter(|it| it.1.0 > 0.0) {
        cluster.add(shard, size * MB, writes, MANY);
    }
    cluster
}

const EMPTY: (f64, f64) = (0.0, 0.0);

#[test]
fn one_shard_grows_to_four_in_three_moves_once_no_more_are_coming() {
    let mut cluster = cluster_of(&[(4.0, 0.0), EMPTY, EMPTY, EMPTY]);
    cluster.survey.same_shards_for = SETTLING / 2;
    assert!(cluster.round().is_empty());
    cluster.survey.same_shards_for = SETTLING;
    let expected = [
        "split 0 by Bytes at [0.25, 0.50, 0.75]",
        "move 0..1 to 1: shard 0 holds 4000 kB, and shard 1 only 0 kB",
        "move 1..2 to 2: shard 0 holds 3000 kB, and shard 2 only 0 kB",
        "move 2..3 to 3: shard 0 holds 2000 kB, and shard 3 only 0 kB",
    ];
    assert_eq!(story(&mut cluster), expected);
}

#[test]
fn growth_moves_little_more_than_it_must_whatever_the_sizes() {
    for (shards, size, chunk_size, writes) in [
        (4, 3.0, CHUNK_SIZE, 0.0),
        (4, 3.0, CHUNK_SIZE, 5000.0),
        (4, 3.0, 16 << 10, 5000.0),
        (4, 300.0, CHUNK_SIZE, 5000.0),
        (7, 9000.0, CHUNK_SIZE, 0.0),
        (40, 50.0, CHUNK_SIZE, 90_000.0),
    ] {
        let mut cluster = Simulation::new(&vec![0; shards]);
        cluster.survey.chunk_size = chunk_size;
        cluster.add(0, size * MB, writes, 100_000);
        let (necessary, case) = (cluster.necessary_bytes(), (shards, size, chunk_size, writes));
        assert!(cluster.settle(100), "{case:?}");
        assert!(cluster.unevenness()[0] <= 0.12, "{case:?}: {:?}", cluster.totals());
        assert!(cluster.bytes_moved <= 1.1 * necessary, "{case:?}: {}", cluster.bytes_moved);
    }
}

#[test]
fn tiny_chunks_travel_together() {
    let mut cluster = Simulation::new(&[0, 0]);
    cluster.survey.chunk_size = 16_000;
    (0..100).for_each(|_| _ = cluster.add(0, 15_000.0, 0.0, MANY));
    assert_eq!(
        story(&mut cluster),
        ["move 0..50 to 1: shard 0 holds 1500 kB, and shard 1 only 0 kB"]
    );
}

#[test]
fn small_differences_and_bursts_are_left_alone() {
    assert!(cluster_of(&[(11.1, 1150.0), (8.9, 850.0)]).round().is_empty());
    assert!(cluster_of(&[(0.1, 45.0), EMPTY]).round().is_empty());
    let mut burst = cluster_of(&[(10.0, 0.0), (10.0, 0.0)]);
    burst.survey.chunks[0].writes = [9000.0, 0.0];
    assert!(burst.round().is_empty());

    let mut beyond = cluster_of(&[(11.3, 0.0), (8.7, 0.0)]);
    assert!(beyond.settle(10) && beyond.unevenness()[0] < 0.01);
}

#[test]
fn writes_on_one_shard_spread_and_the_bytes_end_even_again() {
    for shards in [2, 4, 9] {
        let mut cluster = cluster_of(&vec![(10.0, 0.0); shards]);
        cluster.survey.chunks[0].writes = [8000.0; 2];
        cluster.survey.same_owners_for = LOAD_WINDOW / 2;
        assert!(cluster.round().is_empty(), "the recipients of a move do not know their load yet");
        cluster.survey.same_owners_for = LOAD_WINDOW;
        let story = story(&mut cluster);
        let is_for_writes = |line: &String| line.contains("shard 0 takes 8000 readings a second");
        assert!(story.iter().any(is_for_writes), "{story:#?}");
        let [bytes, writes] = cluster.unevenness();
        assert!(bytes <= 0.05 && writes <= 0.07, "{:?} after {story:#?}", cluster.totals());
        assert!(cluster.bytes_moved <= 2.0 * 10.0 * MB, "{story:#?}");
    }
}

#[test]
fn a_draining_shard_is_shared_out_even_with_the_balancer_off() {
    let mut cluster = cluster_of(&[(8.0, 0.0), (2.0, 0.0), (4.0, 0.0), (40.0, 0.0)]);
    cluster.add(0, 0.0, 0.0, 1).collection = 1;
    cluster.survey.is_on = false;
    cluster.survey.shards[0].is_draining = true;
    assert!(
        story(&mut cluster)
            .iter()
            .all(|line| line.starts_with("split") || line.ends_with("0 is draining"))
    );
    assert_eq!(cluster.misplaced(), 0);
    assert_eq!(cluster.totals()[0], [0.0, 7.0 * MB, 7.0 * MB, 40.0 * MB]);
}

#[test]
fn chunks_go_to_their_zone_and_each_zone_is_levelled_by_itself() {
    let mut cluster = Simulation::new(&[0, 1, 1]);
    cluster.add(0, 40.0 * MB, 0.0, MANY).pool = 1;
    cluster.add(1, MB, 0.0, MANY);
    cluster.survey.is_on = false;
    assert!(cluster.round().is_empty());
    cluster.survey.is_on = true;
    let expected = [
        "split 0 by Bytes at [0.50]",
        "move 1..2 to 0: it is pinned to no zone, and shard 1 is in one",
        "move 0..1 to 1: it is pinned to the zone \"1\"",
        "move 1..2 to 2: it is pinned to the zone \"1\"",
    ];
    assert_eq!(story(&mut cluster), expected);
}

#[test]
fn unpinned_chunks_fill_up_the_lighter_zones_when_every_shard_has_one() {
    let mut cluster = Simulation::new(&[1, 2, 2]);
    cluster.add(0, 60.0 * MB, 0.0, MANY).pool = 1;
    cluster.add(0, 20.0 * MB, 0.0, MANY);
    story(&mut cluster);
    assert_eq!(cluster.totals()[0], [60.0 * MB, 10.0 * MB, 10.0 * MB]);
}

#[test]
fn an_unavailable_shard_holds_up_only_what_involves_it() {
    let mut cluster = cluster_of(&[(10.0, 0.0), EMPTY, EMPTY, (90.0, 0.0)]);
    cluster.survey.shards[2..].iter_mut().for_each(|shard| shard.is_available = false);
    cluster.survey.shards[3].is_draining = true;
    story(&mut cluster);
    assert_eq!(cluster.totals()[0], [5.0 * MB, 5.0 * MB, 0.0, 90.0 * MB]);
}

#[test]
fn what_cannot_be_cut_moves_only_if_that_helps() {
    let mut cluster = Simulation::new(&[0, 0, 0]);
    for (collection, size) in [(0, 100.0), (1, 100.0)] {
        cluster.add(0, size * MB, 0.0, 1).collection = collection;
    }
    assert!(cluster.settle(5));
    assert_eq!((cluster.moves, cluster.bytes_moved), (1, 100.0 * MB));

    // The cut that it asks for falls far from where it was wanted, and the pieces could merge.
    let mut cluster = Simulation::new(&[0, 0]);
    cluster.add(0, 2.0 * MB, 0.0, 2);
    cluster.add(1, MB, 0.0, 1);
    assert!(cluster.settle(10));
    assert_eq!(cluster.moves, 0);
}

#[test]
fn large_and_hot_chunks_split_even_with_the_balancer_off() {
    let mut cluster = cluster_of(&[(200.0, 0.0), (1.0, 900.0)]);
    cluster.survey.is_on = false;
    let expected = ["split 0 by Bytes at [0.25, 0.50, 0.75]", "split 1 by Writes at [0.50]"];
    assert_eq!(story(&mut cluster), expected);
    assert!(cluster_of(&[(1.0, 900.0)]).round().is_empty(), "no other shard could take half");
}

#[test]
fn small_neighbours_merge_unless_they_are_fresh_or_hot() {
    let mut cluster = Simulation::new(&[0]);
    for size in [10.0, 10.0, 10.0, 60.0, 0.0, 10.0] {
        cluster.add(0, size * MB, 0.0, MANY);
    }
    cluster.add(0, MB, 0.0, MANY).is_fresh = true;
    cluster.add(0, MB, 900.0, MANY);
    cluster.add(0, MB, 0.0, MANY);
    cluster.add(0, MB, 0.0, MANY).collection = 1;
    cluster.survey.is_on = false;
    assert!(cluster.round().is_empty());
    cluster.survey.is_on = true;
    assert_eq!(story(&mut cluster), ["merge 0..3", "merge 3..5"]);
}

#[test]
fn a_disordered_cluster_converges_within_its_zones() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut cluster = Simulation::disordered(50, 5000, || random.random());
        let necessary = cluster.necessary_bytes();
        assert!(cluster.settle(100), "seed {seed}");
        let ([bytes, writes], moved) = (cluster.unevenness(), cluster.bytes_moved / necessary);
        assert_eq!(cluster.misplaced(), 0, "seed {seed}");
        assert!(bytes <= 0.12 && writes <= 0.2 && moved <= 1.3, "{seed}: {bytes} {writes} {moved}");
    }
}

#[test]
fn any_small_cluster_comes_to_rest() {
    for seed in 0..1000 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut pools =
            Vec::from_iter((0..random.random_range(2..7)).map(|_| random.random_range(0..2)));
        pools.push(1);
        let mut cluster = Simulation::new(&pools);
        cluster.survey.shards[0].is_draining = random.random_bool(0.3);
        for _ in 0..random.random_range(1..20) {
            let [bytes, writes] =
                [200.0 * MB, 5000.0].map(|most| most * random.random::<f64>().powi(4));
            let (shard, points) =
                (random.random_range(0..pools.len()), 1 << random.random_range(0..10));
            cluster.add(shard, bytes, writes, points).pool = random.random_range(0..2);
        }
        assert!(cluster.settle(300), "seed {seed}: {:?}", cluster.round());
        assert_eq!(cluster.misplaced(), 0, "seed {seed}");
    }
}

#[test]
fn small_differences_in_density_count_only_at_rest() {
    let bytes = |sizes: [u64; 2], writes: f64| {
        let tally = DataStats { readings: 1000, ..DataStats::default() };
        let weight = |steady_bytes| Weight {
            stats: RangeStats { totals: tally, steady_bytes },
            writes: [writes; 2],
        };
        Vec::from_iter(steady_bytes(&sizes.map(weight)).map(f64::round))
    };
    assert_eq!(bytes([2000, 3000], 0.0), [2000.0, 3000.0]);
    assert_eq!(bytes([2000, 3000], 10.0), [2500.0, 2500.0]);
    assert_eq!(bytes([2000, 27000], 10.0), [2700.0, 20000.0]);
}
