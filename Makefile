PYTHON ?= python3

.PHONY: demo test test-all lint test-oldest test-newest test-versions gpu gpu-tests gpu-benchmarks cuda

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo $(ARGS)

# Two workers, whatever the cores: each keeps a dozen ranks of its own. ARGS="-n 0" turns them off.
PYTEST = .venv/bin/python -m pytest -n 2 --dist worksteal

# The quick tests, which touch every feature.
test: .venv/installed
	$(PYTEST) -m "not slow" $(ARGS)

# All the others.
test-all: .venv/installed
	$(PYTEST) -m slow $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# The suite on the oldest supported releases and on the newest ones, each in an environment of its own.
VENVS ?= .venv
test-oldest: RELEASES = torch==2.9.1 lightning==2.5.0.post0 pytorch-lightning==2.5.0.post0
test-newest: RELEASES = --upgrade "torch>=2.16" lightning pytorch-lightning
test-oldest test-newest: test-%:
	$(PYTHON) -m venv $(VENVS)-$*
	$(VENVS)-$*/bin/python -m pip install --quiet -e ".[dev]" $(RELEASES)
	$(VENVS)-$*/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

test-versions:
	$(MAKE) --keep-going test-oldest test-newest

# These run in the environment that $(PYTHON) already has, since GPU machines are often offline.
# Each goes on after a failure, stops within 8 minutes, and writes its output to $(RESULTS) as it goes.
RESULTS = benchmarks/results
# Only files that take the fixture `device` or `on_devices`, because others import optional packages.
GPU_TESTS = $(shell grep -rlE --include='test_*.py' 'mark\.gpu|\b(device|on_devices)[,)]' tests)
WITHIN = timeout --foreground --signal=INT --kill-after=5
gpu-tests gpu-benchmarks: SHELL = bash
gpu-tests gpu-benchmarks: .SHELLFLAGS = -o pipefail -c

gpu:
	$(MAKE) --keep-going gpu-tests gpu-benchmarks

gpu-tests: cuda
	mkdir -p $(RESULTS)
	$(WITHIN) 450 $(PYTHON) -u -m pytest -m gpu -v --continue-on-collection-errors \
		$(GPU_TESTS) $(ARGS) 2>&1 | tee $(RESULTS)/gpu-tests.txt

gpu-benchmarks: cuda
	mkdir -p $(RESULTS)
	{ status=0; \
	run() { $(WITHIN) $$1 $(PYTHON) -u -m benchmarks.$$2 --device cuda $${@:3} \
		|| { echo "FAILED with status $$?: $${*:2}"; status=1; }; }; \
	run 60 selection; run 130 device; run 80 overhead; run 120 activations --no-compile; run 50 logits; \
	exit $$status; } 2>&1 | tee $(RESULTS)/gpu-benchmarks.txt

cuda:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('This needs a CUDA device')"

.venv/installed: EXTRAS = dev
.venv-demo/installed: EXTRAS = cpu,examples
.venv/installed .venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
