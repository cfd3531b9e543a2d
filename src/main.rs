#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    // Tests crash the server at the points named in FAILPOINTS. A release build has none.
    let _fail_points = fail::FailScenario::setup();
    sonde::cli::main()
}
