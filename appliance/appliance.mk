# The packages and the image (see docs/administrators/image.md), and their tests (see docs/developers/testing.md).

# A folder of programs that are already built, to pack in place of a release build.
PROGRAMS ?=
MIRROR ?=
ONE_CONTEXT ?=
NVIDIA ?=
PACKAGES ?=
SETUP ?=
SNAPSHOT ?=
SCENARIO ?=
BOOTS ?= 3

DEB := target/deb/oneburst.deb
IMAGE := target/image/oneburst.qcow2
NEWER_DEB := target/tmp/vm/oneburst-newer.deb
PACKED := $(or $(PROGRAMS),target/release)
PORTABLE := target/portable
VM_TEST := cargo test --locked -p oneburst-vm-tests

.PHONY: deb portable rpm packages image test-vm test-state-vm test-standby-vm test-opennebula-vm test-install \
	test-image-build test-packages bench-vm

deb:
	$(if $(PROGRAMS),,cargo build --locked --release -p oneburst -p oneburst-worker -p oneburst-lab)
	appliance/package/build $(PACKED) $(DEB)
	appliance/package/build --head $(PACKED) target/deb/oneburst-head.deb

portable:
	appliance/package/build-portable $(PORTABLE)

rpm: portable
	appliance/package/build $(PORTABLE) target/rpm/oneburst.rpm
	appliance/package/build --head $(PORTABLE) target/rpm/oneburst-head.rpm

packages: rpm
	$(MAKE) deb PROGRAMS=$(PORTABLE)

image: deb
	appliance/image/build $(if $(MIRROR),--mirror '$(MIRROR)') $(if $(ONE_CONTEXT),--one-context '$(ONE_CONTEXT)') \
		$(if $(filter 1 yes YES,$(NVIDIA)),--nvidia) $(if $(filter 1 yes YES,$(SNAPSHOT)),--snapshot) --suite '$(SUITE)' \
		$(if $(PACKAGES),--packages '$(PACKAGES)') $(if $(SETUP),--setup '$(SETUP)') $(DEB) $(IMAGE)

test-vm: image
	appliance/package/build --revision 2 $(PACKED) $(NEWER_DEB)
	$(VM_TEST) --test scenarios -- $(SCENARIO)
	$(if $(SCENARIO),,$(VM_TEST) --test machines --test researchers)

test-state-vm: deb
	tests/vm/build-state-images $(DEB) $(dir $(IMAGE)) $(if $(MIRROR),--mirror '$(MIRROR)') $(if $(SNAPSHOT),--snapshot)
	$(VM_TEST) --test persistent_state -- --test-threads=1 $(SCENARIO)

test-standby-vm: image
	$(VM_TEST) --test standby -- --nocapture

test-image-build: deb
	mkdir -p $(dir $(IMAGE))cache
	tests/vm/prepare-image-build $(DEB) $(dir $(IMAGE))
	$(VM_TEST) --test image_build -- --nocapture

test-opennebula-vm: export ONEBURST_LAB_OPENNEBULA := $(abspath $(OPENNEBULA))
test-opennebula-vm: image programs
	$(NEXTEST) $(ALL) --profile heavy --test opennebula -E 'test(::needs_qemu::)' $(TESTS)

test-install: deb
	$(VM_TEST) --test install -- --test-threads=1

test-packages: packages
	$(MAKE) image PROGRAMS=$(PORTABLE)
	$(VM_TEST) --test packages -- --test-threads=1

target/image/minimal.qcow2:
	tests/vm/build-minimal-image $@ $(if $(MIRROR),'$(MIRROR)')

target/image/released.qcow2: | released
	$(MAKE) -C $(RELEASED_DIR) image PROGRAMS=$(RELEASED_PROGRAMS) IMAGE=$(CURDIR)/$@

bench-vm: image target/image/minimal.qcow2 target/image/released.qcow2
	$(VM_TEST) --bench boot -- $(BOOTS)
