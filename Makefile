PYTHON ?= python3

.PHONY: demo test lint gpu

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo $(ARGS)

test: .venv/installed
	.venv/bin/python -m pytest $(ARGS)

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

gpu: .venv/installed
	.venv/bin/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA device')"
	.venv/bin/python -m pytest -m gpu
	for name in overhead activations selection; do \
		.venv/bin/python -m benchmarks.$$name --device cuda || exit 1; \
	done

.venv/installed: EXTRAS = dev
.venv-demo/installed: EXTRAS = cpu,examples
.venv/installed .venv-demo/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@
