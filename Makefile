# Each target first installs what it needs and the machine lacks: see docs/building.md.

WITH := scripts/with
SONDE := $(or $(CARGO_TARGET_DIR),target)/release/sonde
PYTHON_FILES = $(shell find . -name '*.py' -print -o -type d \( -name target -o -name '.?*' \) -prune)

.PHONY: build demo test lint bench

build:
	$(WITH) build -- cargo build --release --locked

demo: build
	$(SONDE) demo $(ARGS)

test:
	$(WITH) build test-tools -- cargo test --workspace --locked $(ARGS)

lint:
	$(WITH) linters -- cargo fmt --all --check
	$(WITH) build -- cargo clippy --workspace --all-targets --locked -- -D warnings
	$(if $(PYTHON_FILES),$(WITH) python -- ruff check --no-cache $(PYTHON_FILES))
	$(if $(PYTHON_FILES),$(WITH) python -- mypy --cache-dir target/mypy --ignore-missing-imports $(PYTHON_FILES))

bench:
	$(WITH) build -- cargo bench --locked $(ARGS)
