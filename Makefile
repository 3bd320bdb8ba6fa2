PYTHON ?= python3

.PHONY: demo test lint gpu

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo $(ARGS)

# Two workers, whatever the cores: each keeps a dozen ranks of its own. ARGS="-n 0" turns them off.
test: .venv/installed
	.venv/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

# In the environment that $(PYTHON) already has, since GPU machines are often offline.
gpu:
	$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA device')"
	$(PYTHON) -m pytest -m gpu $(shell grep -rl --include='test_*.py' mark.gpu tests) $(ARGS)
	$(PYTHON) -m benchmarks.overhead --device cuda
	$(PYTHON) -m benchmarks.activations --device cuda --no-compile
	$(PYTHON) -m benchmarks.selection --device cuda
	$(PYTHON) -m benchmarks.device --device cuda

.venv/installed: EXTRAS = dev
.venv-demo/installed: EXTRAS = cpu,examples
.venv/installed .venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
