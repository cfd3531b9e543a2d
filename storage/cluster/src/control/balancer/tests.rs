use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use sonde_engine::{DataStats, RangeStats};

use super::model::{CHUNK_SIZE, ClusterModel};
use super::*;
use crate::shard::ChunkLoad;

const MB: f64 = 1e6;
const MANY: u32 = 1000;

/// Runs rounds until one finds nothing to do, and lists their decisions.
fn decisions(model: &mut ClusterModel) -> Vec<String> {
    let mut lines = Vec::new();
    for _ in 0..20 {
        let plan = model.round();
        if plan.is_empty() {
            return lines;
        }
        for Split { chunk, measure, shares } in plan.splits {
            lines.push(format!("split {chunk} by {measure:?} at {shares:.2?}"));
        }
        lines.extend(plan.merges.iter().map(|chunks| format!("merge {chunks:?}")));
        for PlannedMove { chunks, to, reason } in plan.moves {
            lines.push(format!("move {chunks:?} to {to}: {reason}"));
        }
    }
    panic!("it did not come to rest: {lines:#?}");
}

/// Runs one line of `decisions.txt`, whose header lists the commands. Returns its output.
fn run_command(model: &mut ClusterModel, line: &str) -> Vec<String> {
    let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
    let numbers = || rest.split(' ').map(|word| word.parse::<usize>().unwrap());
    let number = || numbers().next().unwrap();
    let option = |name: &str, default: f64| {
        let value = rest.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        value.map_or(default, |it| it.parse().unwrap())
    };
    let state = &mut model.cluster;
    match command {
        "" | "#" => {}
        "shards" => *model = ClusterModel::new(&Vec::from_iter(numbers())),
        "balancer" => state.is_on = rest == "on",
        "chunk_size" => state.chunk_size = number() as u64,
        "shards_changed" => state.shards_unchanged_for = Duration::from_secs(number() as u64),
        "drain" => state.shards[number()].is_draining = true,
        "fail" => numbers().for_each(|shard| state.shards[shard].is_available = false),
        "chunk" => (0..option("count", 1.0) as usize).for_each(|_| {
            let (bytes, writes) = (option("mb", 0.0) * MB, option("writes", 0.0));
            let points = option("points", MANY.into()) as u32;
            let chunk = model.add(option("shard", 0.0) as usize, bytes, writes, points);
            chunk.writes[0] += option("burst", 0.0);
            chunk.pool = option("zone", 0.0) as usize;
            chunk.collection = option("collection", 0.0) as u32;
            chunk.is_recently_changed = rest.ends_with("recent");
        }),
        "run" => {
            let mut lines = decisions(model);
            let sizes = Vec::from_iter(model.totals()[0].iter().map(|bytes| bytes / MB));
            lines.push(format!("at rest with {sizes:.2?} MB, {} misplaced", model.misplaced()));
            return lines;
        }
        _ => panic!("{command} is no command"),
    }
    Vec::new()
}

#[test]
fn decisions_are_as_recorded() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/balancer/decisions.txt");
    let recorded = std::fs::read_to_string(path).unwrap();
    let mut model = ClusterModel::new(&[]);
    let mut actual = String::new();
    for line in recorded.lines().filter(|line| !line.starts_with("=>")) {
        actual += &format!("{line}\n");
        actual.extend(run_command(&mut model, line).iter().map(|it| format!("=> {it}\n")));
    }
    if std::env::var_os("SONDE_REWRITE_GOLDEN").is_some() {
        std::fs::write(path, actual).unwrap();
    } else {
        assert!(actual == recorded, "{path} now gives:\n{actual}");
    }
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
        let mut model = ClusterModel::new(&vec![0; shards]);
        model.cluster.chunk_size = chunk_size;
        model.add(0, size * MB, writes, 100_000);
        let necessary = model.necessary_bytes();
        let case = (shards, size, chunk_size, writes);
        assert!(model.settle(100), "{case:?}");
        assert!(model.unevenness()[0] <= 0.12, "{case:?}: {:?}", model.totals());
        assert!(model.bytes_moved <= 1.1 * necessary, "{case:?}: {}", model.bytes_moved);
    }
}

#[test]
fn writes_on_one_shard_spread_and_the_bytes_end_even_again() {
    for shards in [2, 4, 9] {
        let mut model = ClusterModel::new(&vec![0; shards]);
        (0..shards).for_each(|shard| _ = model.add(shard, 10.0 * MB, 0.0, MANY));
        model.cluster.chunks[0].writes = [8000.0; 2];
        model.cluster.owners_unchanged_for = LOAD_WINDOW / 2;
        assert!(model.round().is_empty(), "the recipients of a move do not know their load yet");
        model.cluster.owners_unchanged_for = LOAD_WINDOW;
        let lines = decisions(&mut model);
        let is_for_writes = |line: &String| line.contains("shard 0 takes 8000 readings a second");
        assert!(lines.iter().any(is_for_writes), "{lines:#?}");
        let [bytes, writes] = model.unevenness();
        assert!(bytes <= 0.05 && writes <= 0.07, "{:?} after {lines:#?}", model.totals());
        assert!(model.bytes_moved <= 2.0 * 10.0 * MB, "{lines:#?}");
    }
}

#[test]
fn a_disordered_cluster_converges_within_its_zones() {
    for seed in 0..4 {
        let mut random = StdRng::seed_from_u64(seed);
        let mut model = ClusterModel::disordered(50, 5000, || random.random());
        let necessary = model.necessary_bytes();
        assert!(model.settle(100), "seed {seed}");
        let [bytes, writes] = model.unevenness();
        let moved = model.bytes_moved / necessary;
        assert_eq!(model.misplaced(), 0, "seed {seed}");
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
        let mut model = ClusterModel::new(&pools);
        model.cluster.shards[0].is_draining = random.random_bool(0.3);
        for _ in 0..random.random_range(1..20) {
            let [bytes, writes] =
                [200.0 * MB, 5000.0].map(|most| most * random.random::<f64>().powi(4));
            let shard = random.random_range(0..pools.len());
            let points = 1 << random.random_range(0..10);
            model.add(shard, bytes, writes, points).pool = random.random_range(0..2);
        }
        assert!(model.settle(300), "seed {seed}: {:?}", model.round());
        assert_eq!(model.misplaced(), 0, "seed {seed}");
    }
}

#[test]
fn small_differences_in_density_count_only_at_rest() {
    let bytes = |sizes: [u64; 2], writes: f64| {
        let tally = DataStats { readings: 1000, ..DataStats::default() };
        let weight = |steady_bytes| ChunkLoad {
            stats: RangeStats { totals: tally, steady_bytes },
            writes: [writes; 2],
        };
        Vec::from_iter(steady_bytes(&sizes.map(weight)).map(f64::round))
    };
    assert_eq!(bytes([2000, 3000], 0.0), [2000.0, 3000.0]);
    assert_eq!(bytes([2000, 3000], 10.0), [2500.0, 2500.0]);
    assert_eq!(bytes([2000, 27000], 10.0), [2700.0, 20000.0]);
}
