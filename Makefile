# `make help` lists the targets.

# Cargo builds as the user, and hands each finished program to a runner.
runner = --config 'target."cfg(all())".runner = ["$(CURDIR)/scripts/$(1)"]'
AS_ROOT := $(call runner,as-root.sh)
IN_VM := $(call runner,test-kernel.sh)

# Lab tests mostly wait, so more of them than there are cores can run at once.
export RUST_TEST_THREADS ?= 4

# Only a plain `cargo` may build without the web page.
export PODWIRE_REQUIRE_PAGE = 1

TARGET := $(or $(CARGO_TARGET_DIR),target)

.PHONY: release image deb test-build test-source bench-listing bench-page bench-bucket soak fuzz
.PHONY: help demo test test-full test-kernel test-data-planes bench bench-net bench-history bench-cluster bench-tunnel bench-exports lint
.NOTPARALLEL:

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

demo: ## Watch the agent on a throw-away node with real pods (options in ARGS)
	@scripts/setup.sh build lab
	cargo build -p podwire
	cargo run $(AS_ROOT) -p podwire --example demo -- $(ARGS)

release:
	@scripts/setup.sh build
	cargo build --release --locked -p podwire

image: release ## Build an OCI image, with no container engine (IMAGE=NAME:TAG names it)
	scripts/image.sh "$(TARGET)/release/podwire" "$(TARGET)/podwire-image.tar" $(IMAGE)

deb: release ## Build a Debian package
	scripts/deb.sh "$(TARGET)/release/podwire" "$(TARGET)"

test-build:
	@scripts/setup.sh build lab kubernetes browser
	@scripts/setup-page.sh
	@scripts/setup-receivers.sh
	@scripts/setup-engines.sh
	cargo test --workspace --no-run

test: test-build ## Run every test, as root (ARGS=NAME picks some)
	cargo test $(AS_ROOT) --workspace --no-fail-fast -- $(ARGS)

test-full: export PODWIRE_FULL = 1
test-full: test test-kernel test-data-planes test-source ## The same with full counts, and then the other test targets (PLATFORMS=DIR adds real platforms)

test-source: ## Package every crate, install the last commit with cargo, and run what that gives
	@scripts/setup.sh build lab
	@# Cargo takes an earlier run's packages for unchanged, since their version is the same.
	rm -rf "$${CARGO_HOME:-$$HOME/.cargo}"/registry/*/-*/podwire-* "$(TARGET)"/debug/.fingerprint/podwire-*
	cargo package --workspace --exclude podwire-lab --locked --allow-dirty
	cargo install --git "file://$(CURDIR)" --rev "$$(git rev-parse HEAD)" --locked --debug --force \
		--root "$(TARGET)/installed" --target-dir "$(TARGET)" podwire
	PODWIRE_INSTALLED="$$(realpath "$(TARGET)/installed/bin/podwire")" \
		cargo test $(AS_ROOT) -p podwire --test install -- --ignored --exact source::runs_outside_the_checkout

test-kernel: export RUST_TEST_THREADS = 2
test-kernel: ## Run the kernel-facing tests under QEMU, on Debian 12's 6.1 or on KERNEL_PACKAGE
	@scripts/setup.sh build lab vm
	cargo test $(IN_VM) -p podwire --test counting -- $(ARGS)

test-data-planes: export RUST_TEST_THREADS = 1
test-data-planes: export KERNEL_SERIES ?= 6.12
test-data-planes: export KERNEL_TIMEOUT ?= 3600
test-data-planes: ## Run IPVS, Open vSwitch and a flowtable under QEMU, on Debian 12's 6.12 (ARGS=NAME picks some)
	@scripts/setup.sh build lab vm data-planes
	cargo test $(IN_VM) -p podwire --test platforms -- --ignored $(or $(ARGS),ipvs:: flowtable:: ovs::)

bench: ## Measure the agent, as ratios in one run (ARGS=NAME picks one)
	@scripts/setup.sh build lab kubernetes
	cargo bench $(AS_ROOT) -p podwire --bench agent -- $(ARGS)

bench-net: ## Measure attaching, beside cnitool
	@scripts/setup.sh build lab
	@PODWIRE_FULL=1 scripts/setup-engines.sh
	cargo bench $(AS_ROOT) -p podwire --bench net -- $(ARGS)

bench-history: release ## Measure the history beside DuckDB (PODWIRE_FULL=1 for ten million, PODWIRE_KEEP=DIR keeps it)
	scripts/bench-history.sh "$(TARGET)/release/podwire" $(ARGS)

bench-listing: ## Measure flows as CSV and JSON, and whois --file (PODWIRE_FULL=1 for ten million connections, PODWIRE_KEEP=DIR keeps them)
	@scripts/setup.sh build lab
	cargo bench $(AS_ROOT) -p podwire --bench listing -- $(ARGS)

bench-page: ## Measure each view of the page in Chromium (PODWIRE_FULL=1 for ten million connections, PODWIRE_KEEP=DIR keeps them)
	@scripts/setup.sh build lab browser
	@scripts/setup-page.sh
	cargo bench $(AS_ROOT) -p podwire --bench page -- $(ARGS)

bench-bucket: ## Measure whois over a bucket with 1,000 nodes (or ARGS), for one day and for fourteen
	@scripts/setup.sh build lab
	@scripts/setup-receivers.sh
	cargo bench $(AS_ROOT) -p podwire --bench bucket -- $(ARGS)

bench-cluster: ## Measure a hub with 5,000 linked nodes and 150,000 pods
	@scripts/setup.sh build
	cargo bench -p podwire-hub --bench cluster -- $(ARGS)

bench-tunnel: ## Measure the tunnel beside haproxy, and beside the Konnectivity in the folder KONNECTIVITY
	@scripts/setup.sh build lab kubernetes relay
	cargo bench $(AS_ROOT) -p podwire --bench tunnel -- $(ARGS)

bench-exports: ## Measure each exporter into its real receiver, and ClickHouse's bytes a row
	@scripts/setup.sh build
	@scripts/setup-receivers.sh
	cargo bench -p podwire-clickhouse --bench exports -- $(ARGS)

# After many restarts of the API server, a kubelet takes a minute and a half to see a new pod.
soak: export PODWIRE_LAB_SLOWDOWN ?= 3
soak: ## Use all four jobs for 30 minutes (or ARGS), while pods churn and every part is killed
	@scripts/setup.sh build lab kubernetes
	cargo bench $(AS_ROOT) -p podwire --bench soak -- $(ARGS)

fuzz: ## Fuzz each of our parsers for ten minutes (ARGS=NAME picks some)
	@scripts/setup.sh build fuzz
	scripts/fuzz.sh $(ARGS)

lint: ## Run rustfmt, clippy, cargo-deny, shellcheck, ruff, mypy, ESLint and tsc
	@scripts/setup.sh build lint
	cargo fmt --all --check
	scripts/lint-crates.sh
	scripts/lint-python.sh
	@scripts/setup-page.sh
	npm --prefix crates/page/web run --silent lint
	cargo clippy --workspace --all-targets -- -D warnings
	find . \( -name .git -o -name target -o -name node_modules \) -prune -o -name '*.sh' -exec shellcheck -x .ci/run {} +
