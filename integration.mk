# Tests that need an environment of their own: another Python, or libraries that conflict with ours.
# Environments hard-link installed packages from each other. pip then treats those as installed, and
# replaces any whose version does not fit without changing the source environment.

require_python = $(or $(call find_python,$(1)),$(error This target needs Python $(1)))
NEWEST_PYTHON ?= $(call require_python,3.15)
OLDEST_PYTHON ?= $(call require_python,3.12)
# The Deploy App SDK 4 supports 3.13 at most.
DEPLOY_PYTHON ?= $(or $(call find_python,3.13),$(OLDEST_PYTHON))

# These packages do not depend on the Python version. They are 4 GB of torch's 5 GB.
CUDA_PACKAGES = -name 'nvidia*' -o -name 'triton*' -o -name 'cuda_toolkit*' -o -name 'pip' -o -name 'pip-*'
TORCH_PACKAGES = $(CUDA_PACKAGES) -o -name 'torch*' -o -name 'functorch' -o -name 'cuda*'
ALL_PACKAGES = -name '*'
PRINT_SITE_PACKAGES = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
PRINT_TORCH_PARENT = -c 'import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec("torch").origin).parents[1])'

# Creates the target's environment with Python $(1), and links into it the packages $(3) of environment $(2).
define create_environment
$(1) -m venv --clear --without-pip $(@D)
find "$$($(2)/bin/python $(PRINT_TORCH_PARENT))" -mindepth 1 -maxdepth 1 \( $(3) \) \
	-exec cp -Rl {} "$$($(@D)/bin/python $(PRINT_SITE_PACKAGES))" \;
endef

INSTALL = $(@D)/bin/python -m pip install --quiet --no-compile --no-warn-conflicts $(PIP_ARGS)
RUN_PYTEST = OMP_NUM_THREADS=1 $(<D)/bin/python -m pytest --quiet $(ARGS)
# On systems other than Debian, put the programs on the PATH first.
APT = $$([ "$$(id -u)" = 0 ] || echo sudo) env DEBIAN_FRONTEND=noninteractive apt-get -qq -o Acquire::Retries=3
debian_install = { $(APT) update && $(APT) -o DPkg::Lock::Timeout=300 install -y --no-install-recommends $(1); }

.PHONY: test-wheel test-newest test-label test-deploy test-minimums test-conformance dicom-tools browser

test-wheel: $(VENV)/.ready .venv-wheel/.ready
	MONAI_EXT_WHEEL_PYTHON=.venv-wheel/bin/python $(RUN_PYTEST) tests/ecosystem/test_wheel.py

# The quick tests, and all tests of the start-up, which depends on the import system.
test-newest: .venv-newest/.ready
	$(RUN_PYTEST) --numprocesses auto --maxprocesses 4 -m "not slow"
	$(RUN_PYTEST) tests/cli/test_startup.py

test-label: .venv-label/.ready
	$(RUN_PYTEST) tests/ecosystem/test_label.py tests/ecosystem/test_old_libraries.py

test-deploy: .venv-deploy/.ready
	$(RUN_PYTEST) tests/ecosystem/test_deploy.py

test-minimums: .venv-minimums/.ready $(VENV)/.ready
	MONAI_EXT_NEWEST_PYTHON=$(VENV)/bin/python $(RUN_PYTEST) \
		tests/ecosystem/test_minimum_versions.py tests/io/test_scans.py tests/metrics

test-conformance: .venv-conformance/.ready dicom-tools
	PATH="$(CURDIR)/.venv-conformance/bin:$$PATH" $(RUN_PYTEST) tests/conformance

dicom-tools:
	command -v dciodvfy && command -v plastimatch || $(call debian_install,dicom3tools plastimatch)

# The tests of review.html skip without Chromium.
browser:
	command -v chromium || $(call debian_install,chromium)

# What a user gets from `pip install .`: no extras, and no constraints beyond setup.cfg.
.venv-wheel/.ready: $(VENV)/.ready setup.cfg integration.mk
	$(call create_environment,$(NEWEST_PYTHON),$(VENV),$(CUDA_PACKAGES))
	$(INSTALL) .
	touch $@

# OpenVINO's upper bound holds NumPy back in the other environments.
.venv-newest/.ready: .venv-wheel/.ready
	$(call create_environment,$(NEWEST_PYTHON),.venv-wheel,$(ALL_PACKAGES))
	$(INSTALL) --editable ".[dev]"
	$(INSTALL) --upgrade numpy
	touch $@

# The steps of docs/monai-label.md. Label imports scikit-image, which has no wheel for Python 3.15.
.venv-label/.ready: $(VENV)/.ready setup.cfg integration.mk
	$(call create_environment,$(VENV)/bin/python,$(VENV),$(TORCH_PACKAGES))
	$(INSTALL) --editable ".[label]" pytest
	$(INSTALL) --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	touch $@

# --no-deps leaves out the SDK's packaging tools and its GPU dependencies. From version 5,
# holoscan-cu13 is a metapackage without the `holoscan` module.
.venv-deploy/.ready: $(VENV)/.ready setup.cfg integration.mk
	$(call create_environment,$(DEPLOY_PYTHON),$(VENV),$(CUDA_PACKAGES))
	$(INSTALL) --editable ".[dicom]" pytest "tritonclient[grpc,http]" cloudpickle colorama typeguard wheel-axle-runtime
	$(INSTALL) --no-deps monai-deploy-app-sdk "holoscan-cu13<5"
	.venv-deploy/bin/python -c "import holoscan"
	touch $@

# Every lower bound of install_requires, on the oldest supported Python. It shares no package with the
# other environments and does not build ours, so it can be installed at the same time as they are.
.venv-minimums/.ready: setup.cfg integration.mk
	$(OLDEST_PYTHON) -m venv --clear $(@D)
	sed -n '/^install_requires/,/^$$/{/#/d;s/>=\([^,]*\).*/==\1/p;}' setup.cfg > $(@D)/minimums.txt
	$(INSTALL) --requirement $(@D)/minimums.txt pytest
	echo "$(CURDIR)" > "$$($(@D)/bin/python $(PRINT_SITE_PACKAGES))/monai_ext.pth"
	touch $@

.venv-conformance/.ready: $(VENV)/.ready integration.mk
	$(call create_environment,$(VENV)/bin/python,$(VENV),$(ALL_PACKAGES))
	$(INSTALL) dcmqi slicerio
	touch $@
