# Each target first installs what it needs and the machine lacks: see docs/internals/building.md.

WITH := scripts/with
SONDE := $(or $(CARGO_TARGET_DIR),target)/demo/sonde
PYTHON_FILES = $(shell find . -name '*.py' -print -o -type d \( -name target -o -name '.?*' \) -prune)

BENCH := fleet
MINUTES := 30
SEEDS := 1000
FIRST_SEED := 0
TARGETS := formats segments pipelines mongo mqtt
SECONDS := 600

.PHONY: build demo-build dist demo cluster check test simulate soak fuzz lint bench compare compare-sql

build:
	$(WITH) build -- cargo build --release --locked

dist:
	$(WITH) build -- cargo build --profile dist --locked
	scripts/dist $(or $(CARGO_TARGET_DIR),target)/dist/sonde $(or $(CARGO_TARGET_DIR),target)/dist

demo-build:
	$(WITH) build -- cargo build --profile demo --locked

demo: demo-build
	$(SONDE) demo $(ARGS)

cluster: demo-build
	scripts/cluster $(SONDE) $(ARGS)

# What an edit needs: the linters, and the tests that start no other process.
check: lint
	$(WITH) build -- cargo test --workspace --locked --lib $(ARGS)

test:
	$(WITH) build test-tools -- cargo test --workspace --locked $(ARGS)

simulate:
	@$(WITH) build -- cargo test --release --locked --test simulation -- \
		$(if $(SEED),--seed $(SEED),--seeds $(FIRST_SEED) $(SEEDS)) $(BUG)

soak:
	SONDE_TEST_SEED=$(or $(SEED),$(shell date +%s)) SONDE_TEST_MINUTES=$(MINUTES) $(WITH) build test-tools -- \
		cargo test --workspace --locked --test e2e -- --nocapture no_fault_breaks_a_promise

fuzz:
	$(WITH) build -- scripts/fuzz $(TARGETS) -- -max_total_time=$(SECONDS) $(ARGS)

lint:
	$(WITH) linters -- cargo fmt --all --check
	$(WITH) build -- cargo clippy --workspace --all-targets --locked -- -D warnings
	$(WITH) typescript -- tsc --checkJs --noEmit --project console
	$(if $(PYTHON_FILES),$(WITH) python -- ruff check --no-cache $(PYTHON_FILES))
	$(if $(PYTHON_FILES),$(WITH) python -- mypy --cache-dir target/mypy --ignore-missing-imports $(PYTHON_FILES))

bench:
	$(WITH) build bench-tools -- cargo bench --locked --bench $(BENCH) -- $(ARGS)

# It runs `cargo bench` itself, for the workload and for `sonde`, so it needs no `make build`.
compare:
	@$(WITH) build peers -- python benches/compare/main.py $(ARGS)

compare-sql: build
	@$(WITH) peers -- python benches/compare/history_sql.py $(or $(CARGO_TARGET_DIR),target)/release/sonde $(ARGS)
