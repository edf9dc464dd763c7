# The lab needs root. Cargo does not, so only the programs that it has built go through sudo.
LAB_VARIABLES := ONEBURST_LAB_SUITE,ONEBURST_LAB_OPENNEBULA,ONEBURST_LAB_MIRROR,ONEBURST_LAB_SNAPSHOT
LAB_VARIABLES := $(LAB_VARIABLES),ONEBURST_TEST_PROVIDER,RELEASED_PROGRAMS,TRACE
SUDO := $(if $(filter 0,$(shell id -u)),,sudo --preserve-env=$(LAB_VARIABLES))
HOST := $(shell rustc -vV 2>/dev/null | sed -n 's/^host: //p')
AS_ROOT := $(if $(SUDO),--config 'target.$(HOST).runner="$(SUDO)"')
# Naming the same crates every time spares cargo from building their dependencies again with other features.
ALL := --locked --workspace --exclude oneburst-vm-tests --exclude oneburst-fuzz

# Names of benchmarks to run in the lab, and --slurm-timeouts for the baseline that takes nine minutes.
BENCH ?=
# A job log in the Standard Workload Format, for the benchmark of `oneburst simulate`.
TRACE ?=
# Scenarios mostly wait, so more run at once than there are cores.
LABS_AT_ONCE ?= 8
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
PLANNER_CASES ?= 100000
FUZZ_SECONDS ?= 600
PARSERS ?= context hostlist squeue record

RELEASED_DIR = $(CURDIR)/target/tmp/released-$(RELEASED)

export ONEBURST_LAB_SUITE := $(SUITE)
export RELEASED_PROGRAMS = $(RELEASED_DIR)/target/release

.PHONY: help setup demo test test-short test-long test-opennebula test-workloads test-releases test-upgrade \
	test-planner test-data-loss test-differential test-direct lint bench soak soak-direct soak-attached fuzz released

help:
	@echo 'make setup   install the Debian packages that the other targets need'
	@echo 'make demo    start a cluster on this machine, run a job, and kill a VM under it'
	@echo 'make test    run every check'
	@echo 'make test-opennebula, test-workloads, test-releases, test-upgrade, test-planner, test-differential'
	@echo '     test-data-loss, test-direct, soak-direct, soak-attached   see docs/developers/testing.md'
	@echo 'make bench   print the figures of docs/developers/performance.md'
	@echo 'make soak    inject 500 faults into running clusters, and check that no job or VM is lost'
	@echo 'make fuzz    fuzz the parsers, for ten minutes each'
	@echo 'make deb, rpm, packages, image, test-vm, test-state-vm, test-install, test-packages, bench-vm'
	@echo '     see docs/administrators/image.md'

setup:
	$(SUDO) scripts/setup

demo:
	cargo build $(ALL)
	$(SUDO) scripts/demo target/debug/oneburst-lab

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	git grep -l --untracked -E '^#!/(usr/)?bin/(env )?(ba)?sh' -- ':!*.rs' ':!*.md' | xargs shellcheck

# Runs two commands at once, and fails if either does. The output of the first is held back until both have ended.
side_by_side = log=$$(mktemp); $(1) >$$log 2>&1 & $(2); second=$$?; wait $$!; first=$$?; cat $$log; rm $$log; \
	[ $$first = 0 ] && [ $$second = 0 ]

SHORT_SOAK := a_dozen_overlapping_faults
SECOND_LANE := --test lasting --test attach --test compatibility --test jobs --test leaks

test: lint
	cargo build $(ALL)
	$(call side_by_side,$(SUDO) target/debug/oneburst-lab prepare,cargo test $(ALL) --no-run --tests && cargo test $(ALL) --no-run $(SECOND_LANE))
	$(call side_by_side,$(MAKE) test-long,$(MAKE) test-short)
	cargo test $(ALL) --doc

test-short:
	cargo $(AS_ROOT) test $(ALL) --no-fail-fast --lib --bins --tests -- --test-threads=$(LABS_AT_ONCE) --skip $(SHORT_SOAK)

# Cargo runs one test program after another, so the machine would idle while the last scenario of each of these ends.
test-long:
	cargo $(AS_ROOT) test $(ALL) --test lab -- $(SHORT_SOAK)
	cargo $(AS_ROOT) test $(ALL) --no-fail-fast $(SECOND_LANE) -- --test-threads=3

test-direct: export ONEBURST_TEST_PROVIDER := direct
test-direct:
	cargo build $(ALL)
	cargo $(AS_ROOT) test $(ALL) --no-fail-fast --test lab --test settings --test site --test jobs -- --test-threads=$(LABS_AT_ONCE)

# Three need the next VM to get a dead one's address, and a real oned goes round its range instead. The last makes a
# thousand VMs at once, which takes OneFlow minutes.
NEED_THE_EMULATOR := --skip a_later_worker_runs_a_step --skip a_name_and_an_address_that_are_reused \
	--skip slurms_attempts_to_kill_a_job_on_a_dead_vm --skip a_thousand_vms_fit_the_page

test-opennebula: export ONEBURST_LAB_OPENNEBULA := $(abspath $(OPENNEBULA))
test-opennebula:
	$(if $(OPENNEBULA),,$(error say where the servers are installed, as in `make test-opennebula OPENNEBULA=/opt/one`))
	cargo build $(ALL)
	cargo $(AS_ROOT) test $(ALL) --no-fail-fast --test opennebula --test deploy --test lasting --test lab -- \
		--test-threads=3 --skip image:: $(NEED_THE_EMULATOR)

test-workloads:
	cargo build $(ALL)
	$(SUDO) tests/tests/workloads/install "$$($(SUDO) target/debug/oneburst-lab prepare)" $(CURDIR)/target/tmp/workloads
	cargo $(AS_ROOT) test $(ALL) --test workloads -- --test-threads=2

test-releases:
	cargo build $(ALL)
	for suite in trixie forky; do $(SUDO) target/debug/oneburst-lab prepare --suite $$suite || exit; done
	cargo $(AS_ROOT) test $(ALL) --test releases

released:
	mkdir -p $(RELEASED_DIR)
	git archive $(RELEASED) | tar -x -C $(RELEASED_DIR)
	cd $(RELEASED_DIR) && cargo build $(ALL) --release --bins --target-dir target

test-upgrade: RELEASED := $(LAST_RELEASE)
test-upgrade: released
	cargo build $(ALL)
	cargo $(AS_ROOT) test $(ALL) --test upgrade

test-planner:
	PLANNER_CASES=$(PLANNER_CASES) cargo test --locked --release -p oneburst-simulation --test planner every_invariant

test-data-loss:
	DATA_LOSS_SEEDS=$(DATA_LOSS_SEEDS) cargo test $(ALL) --test deploy -- --nocapture data_loss::

test-differential:
	cargo build $(ALL)
	$(SUDO) target/debug/oneburst-lab prepare
	$(SUDO) target/debug/oneburst-differential --labs=$(LABS_AT_ONCE) $(DIFFERENTIAL)

soak-direct: SOAK := --direct --seeds 1,2,3,4,5,6,7,8,9,10 --faults 200
soak-direct: soak

soak-attached: SOAK := --attached
soak-attached: soak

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
