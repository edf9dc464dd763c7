# The lab needs root. Cargo does not, so only the programs that it has built go through sudo.
LAB_VARIABLES := ONEBURST_LAB_SUITE,ONEBURST_LAB_OPENNEBULA,ONEBURST_LAB_MIRROR,ONEBURST_LAB_SNAPSHOT
LAB_VARIABLES := $(LAB_VARIABLES),ONEBURST_TEST_PROVIDER,RELEASED_PROGRAMS,TRACE
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=$(LAB_VARIABLES))
HOST := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
AS_ROOT := $(if $(SUDO),--config 'target.$(HOST).runner="$(SUDO)"')
# Naming the same crates every time spares cargo from building their dependencies again with other features.
ALL := --locked --workspace --exclude oneburst-vm-tests --exclude oneburst-fuzz
NEXTEST = cargo nextest run $(AS_ROOT) $(if $(LABS_AT_ONCE),--test-threads=$(LABS_AT_ONCE))

# Names of benchmarks to run in the lab, and --slurm-timeouts for the baseline that takes nine minutes.
BENCH ?=
# A job log in the Standard Workload Format, for the benchmark of `oneburst simulate`.
TRACE ?=
# How many tests or differential labs run at once. Unless it is set, .config/nextest.toml says how many tests do.
LABS_AT_ONCE ?=
# Options of `cargo nextest run`, such as a part of a test's name, or -E 'binary(services)'.
TESTS ?=
# Options of oneburst-soak.
SOAK ?=
# Options of oneburst-differential.
DIFFERENTIAL ?=
# The Debian suite of the lab's VMs and of the image: trixie has Slurm 24.11, and forky 26.05.
SUITE ?= trixie
# Where real OpenNebula servers are installed, for test-opennebula and soak.
OPENNEBULA ?=
# The commit of the release that the benchmarks compare with, and that of the last one, which test-upgrade starts from.
RELEASED ?= 4af6f6f
LAST_RELEASE ?= afa6017
DATA_LOSS_SEEDS ?= 400
ELECTION_FAULTS ?= 1
PLANNER_CASES ?= 100000
FUZZ_SECONDS ?= 600
PARSERS ?= context hostlist squeue record

RELEASED_DIR = $(CURDIR)/target/tmp/released-$(RELEASED)

export ONEBURST_LAB_SUITE := $(SUITE)
export RELEASED_PROGRAMS = $(RELEASED_DIR)/target/release

.PHONY: help setup demo programs test test-all test-only test-opennebula test-workloads test-releases \
	test-upgrade test-planner test-data-loss test-differential test-direct lint bench soak soak-direct soak-attached \
	soak-bills soak-takeovers test-election fuzz released

help:
	@echo 'make setup   install the Debian packages and cargo-nextest, which the other targets need'
	@echo 'make demo    start a cluster on this machine, run a job, and kill a VM under it'
	@echo 'make test    run the linters and every test that fits in CI'
	@echo 'make test-all   the same, with the scenarios that CI leaves out'
	@echo 'make test-only TESTS=NAME   run the tests with NAME in their names'
	@echo 'make test-opennebula, test-workloads, test-releases, test-upgrade, test-planner, test-differential'
	@echo '     test-data-loss, test-direct, test-election, test-vm, test-state-vm, test-standby-vm, test-install, test-packages'
	@echo '     test-image-build, soak-direct, soak-attached, soak-bills, soak-takeovers   see docs/developers/testing.md'
	@echo 'make bench, bench-vm   print the figures of docs/developers/performance.md'
	@echo 'make soak    inject 500 faults into running clusters, and check that no job or VM is lost'
	@echo 'make fuzz    fuzz the parsers, for ten minutes each'
	@echo 'make deb, rpm, packages, image   see docs/administrators/image.md'

setup:
	scripts/setup

# Naming a test gives the dependencies the features that tests need, so that cargo does not build them a second time.
programs:
	cargo build $(ALL) --bins --test layout

demo: programs
	$(SUDO) scripts/demo target/debug/oneburst-lab

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	git grep -l --untracked -E '^#!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.rs' ':!*.md' | xargs shellcheck

# Runs two commands at once, and fails if either does. The output of the first is held back until both have ended.
side_by_side = log=$$(mktemp); $(1) >$$log 2>&1 & $(2); second=$$?; wait $$!; first=$$?; cat $$log; rm $$log; \
	[ $$first = 0 ] && [ $$second = 0 ]

TEST_PROGRAMS := target/tmp/test-programs.json
# Where Linux divides CPU time between sessions first, `nice` counts only within one, and the session has its own.
BESIDE_THE_TESTS = setsid --wait nice -n 19 sh -c \
	'[ ! -e /proc/self/autogroup ] || echo 19 >/proc/self/autogroup; $(MAKE) lint && cargo test $(ALL) --doc'

# The linters take the CPU time that the tests leave. nextest is handed its programs, or it would wait for their lock.
test: PROFILE := ci
test-all: PROFILE := default
test test-all: programs
	$(call side_by_side,$(SUDO) target/debug/oneburst-lab prepare,\
		cargo nextest list $(ALL) --list-type binaries-only --message-format json >$(TEST_PROGRAMS))
	$(call side_by_side,$(BESIDE_THE_TESTS),$(NEXTEST) --profile $(PROFILE) --binaries-metadata $(TEST_PROGRAMS) $(TESTS))

test-only: programs
	$(NEXTEST) $(ALL) $(TESTS)

test-direct: export ONEBURST_TEST_PROVIDER := direct
test-direct: programs
	$(NEXTEST) $(ALL) --test lab --test settings --test services --test jobs $(TESTS)

test-opennebula: export ONEBURST_LAB_OPENNEBULA := $(abspath $(OPENNEBULA))
test-opennebula: programs
	$(if $(OPENNEBULA),,$(error say where the servers are installed, as in `make test-opennebula OPENNEBULA=/opt/one`))
	$(NEXTEST) $(ALL) --profile heavy --test opennebula --test deploy --test persistent_state --test lab \
		-E 'not test(::needs_emulator::) & not test(::needs_qemu::)' $(TESTS)

test-workloads: LABS_AT_ONCE := 2
test-workloads: programs
	root=$$($(SUDO) target/debug/oneburst-lab prepare) && for layer in recipes workloads; do \
		$(SUDO) tests/tests/workloads/install "$$root" $(CURDIR)/target/tmp/$$layer || exit; done
	$(NEXTEST) $(ALL) --profile heavy --test workloads $(TESTS)

test-releases: programs
	for suite in trixie forky; do $(SUDO) target/debug/oneburst-lab prepare --suite $$suite || exit; done
	$(NEXTEST) $(ALL) --profile heavy --test releases $(TESTS)

released:
	mkdir -p $(RELEASED_DIR)
	git archive $(RELEASED) | tar -x -C $(RELEASED_DIR)
	cd $(RELEASED_DIR) && cargo build $(ALL) --release --bins --target-dir target

test-upgrade: RELEASED := $(LAST_RELEASE)
test-upgrade: released programs
	$(NEXTEST) $(ALL) --profile heavy --test upgrade $(TESTS)

test-planner:
	PLANNER_CASES=$(PLANNER_CASES) cargo test --locked --release -p oneburst-simulation --test planner every_invariant

test-election:
	ELECTION_VMS=3 ELECTION_FAULTS=$(ELECTION_FAULTS) cargo test $(ALL) --release --lib -- --nocapture standby::model

test-data-loss:
	DATA_LOSS_SEEDS=$(DATA_LOSS_SEEDS) cargo test $(ALL) --test deploy -- --nocapture data_loss::

test-differential: programs
	$(SUDO) target/debug/oneburst-lab prepare
	$(SUDO) target/debug/oneburst-differential --labs=$(or $(LABS_AT_ONCE),8) $(DIFFERENTIAL)

soak-direct: SOAK := --direct --seeds 1,2,3,4,5,6,7,8,9,10 --faults 200
soak-direct: soak

soak-attached: SOAK := --attached
soak-attached: soak

soak-takeovers: SOAK := --takeovers --seeds 1,2,3,4,5 --faults 40
soak-takeovers: soak

soak-bills: SOAK := --bills --seeds 1,2,3 --faults 60
soak-bills: soak

soak: export ONEBURST_LAB_OPENNEBULA := $(abspath $(OPENNEBULA))
soak:
	cargo build $(ALL) --release --bins
	$(SUDO) target/release/oneburst-soak $(SOAK)

fuzz:
	tests/fuzz/run $(FUZZ_SECONDS) $(PARSERS)

bench: export TRACE := $(abspath $(TRACE))
bench: $(if $(filter array,$(or $(BENCH),array)),released)
	cargo build $(ALL) --release --bins --bench lab
	$(if $(BENCH),,cargo bench $(ALL) --bench planning)
	cargo $(AS_ROOT) bench $(ALL) --bench lab -- $(BENCH)
	$(if $(BENCH),,cargo $(AS_ROOT) bench $(ALL) --bench directory)

include appliance/appliance.mk
