PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
MINIO ?= .venv/minio/bin/minio

PYTHONS ?= 3.11 3.12 3.13
RAYS ?= 2.58.0 2.59.0 2.60.1 2.61.0
MATRIX ?= .venv/matrix
TESTS ?= -m "not chaos" -k "not s3" tests/compat tests/plan/test_golden.py tests/samplers/test_vectors.py \
	tests/sources/test_attributes.py tests/sources/test_fingerprint.py tests/formats/test_stored_indexes.py \
	tests/tokens/test_stored_token_indexes.py tests/data/test_ray_plan.py tests/data/test_ray_reads.py \
	tests/train/test_ray_internals.py \
	tests/train/test_shard.py::test_each_job_goes_on_with_the_plans_rows_on_its_own_number_of_workers
PAIRS := $(foreach python,$(PYTHONS),$(RAYS:%=python$(python)/ray-%))

.PHONY: demo test test-slow test-s3 chaos matrix matrix-install $(PAIRS) lint

demo: $(READY)
	$(BIN)/python jobs/train_lm.py

test: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup

test-slow: $(READY)
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup -m "slow and not chaos"

# The tests with s3 in their names, against a real server in place of moto.
test-s3: $(READY) $(MINIO)
	RAYSAMPLE_TEST_MINIO=$(abspath $(MINIO)) $(BIN)/python -m pytest -m "not chaos" -k s3

chaos: $(READY)
	$(BIN)/python -m pytest -m chaos

# Runs pytest with $(TESTS) on each Python and each Ray, also after one pair has failed. See docs/versions.md.
matrix: matrix-install
	@$(MAKE) --no-print-directory --keep-going --output-sync $(PAIRS)

matrix-install: $(PYTHONS:%=$(MATRIX)/python%/.ready) $(PAIRS:%=$(MATRIX)/%/.paired)

$(PAIRS):
	PATH="$(abspath $(MATRIX))/$@/bin:$$PATH" $(MATRIX)/$@/bin/python -m pytest --quiet --disable-warnings -p no:cacheprovider $(TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# torch goes first and alone, so that a build of it that pip is set up to prefer is the one that stays.
define install
	$(1) -m venv $(@D)
	$(@D)/bin/pip install --quiet $$(grep '^torch==' constraints.txt)
	$(@D)/bin/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
endef

$(READY): pyproject.toml constraints.txt
	$(call install,$(PYTHON))

$(MATRIX)/python%/.ready: pyproject.toml constraints.txt
	$(call install,python$*)

# A pair's environment holds its Ray, and finds all else in that of its Python. Ray's workers start in it too.
$(MATRIX)/%/.paired: | $(PYTHONS:%=$(MATRIX)/python%/.ready)
	$(MATRIX)/$(*D)/bin/python -m venv --without-pip $(@D)
	echo $(abspath $(MATRIX))/$(*D)/lib/$(*D)/site-packages > $(@D)/lib/$(*D)/site-packages/shared.pth
	$(@D)/bin/python -m pip install --quiet --no-deps --ignore-installed $(subst -,==,$(*F)) --editable .
	touch $@

.venv/minio/bin/minio: | $(READY)
	micromamba create --yes --quiet --prefix $(CURDIR)/.venv/minio --override-channels --channel conda-forge minio-server
