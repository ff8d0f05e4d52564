PYTHON ?= python3
ARGS ?=
DATA ?= data
# Packages are compiled as they are imported, which leaves out most.
unexport PYTHONDONTWRITEBYTECODE
IN_PARALLEL = -n 3 --dist loadfile --no-loadscope-reorder

.PHONY: train test test-slow test-compat test-wheel test-floors test-floors-all test-latest test-intel test-gpu lint bench bench-gpu

train: .venv/.core
	.venv/bin/python train.py $(ARGS)

test: .venv/.dev
	.venv/bin/python -m pytest $(IN_PARALLEL) -m "not (slow or wheel or compat)" $(ARGS)

test-slow: .venv/.dev
	.venv/bin/python -m pytest $(IN_PARALLEL) -m slow $(ARGS)

test-compat: .venv/.dev
	.venv/bin/python -m pytest -n 2 --dist loadgroup -m compat tests/compat $(ARGS)

test-wheel: .venv/.dev
	.venv/bin/python -m pytest -n 2 -m wheel tests/test_wheel.py $(ARGS)

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: .venv/.dev
	.venv/bin/python benchmarks/compare.py $(DATA) $(ARGS)

# The oldest versions that pyproject.toml allows have an environment of their own. IPEX needs its torch.
test-floors: .venv-floors/.ready
	.venv-floors/bin/python -c "import intel_extension_for_pytorch"
	.venv-floors/bin/python -m pytest $(IN_PARALLEL) -m "floors or ipex" $(ARGS)

test-floors-all: .venv-floors/.ready
	.venv-floors/bin/python -c "import intel_extension_for_pytorch"
	.venv-floors/bin/python -m pytest $(IN_PARALLEL) $(ARGS)

# The newest of everything, with Hydra's release candidate. Each call upgrades it again.
test-latest:
	test -x .venv-latest/bin/pip || $(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install --quiet --no-compile --upgrade --upgrade-strategy eager -e '.[test,transformers]' \
		$(foreach part,core joblib-launcher optuna-sweeper submitit-launcher,'hydra-$(part)>=1.4.0rc1')
	.venv-latest/bin/python -m pytest $(IN_PARALLEL) $(ARGS)

test-intel: .venv-floors/.ready
	.venv-floors/bin/python -c "import intel_extension_for_pytorch"
	.venv-floors/bin/python -m pytest -m "ipex or ccl or xpu" tests/backends $(ARGS)

# These install nothing: they run the checkout in the Python that has your GPU's torch.
test-gpu bench-gpu: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	$(PYTHON) -c "import sys, ddp_suite.backends as b; a = b.auto(); sys.exit(a.reason if a.name == 'cpu_gloo' else 0)"
	$(PYTHON) -m ddp_suite verify hydra.run.dir=outputs/verify_gpu
	$(PYTHON) -m pytest -m "cuda or xpu" tests/backends/test_devices.py $(ARGS)

bench-gpu:
	$(PYTHON) benchmarks/one_gpu.py $(ARGS)

.venv/.core: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -c constraints.txt -e .
	touch $@

.venv/.dev: pyproject.toml constraints.txt
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile -c constraints.txt -e '.[dev]'
	touch $@ .venv/.core

.venv-floors/.ready: pyproject.toml constraints-floors.txt
	test -x .venv-floors/bin/pip || $(PYTHON) -m venv .venv-floors
	.venv-floors/bin/pip install --quiet --no-compile -c constraints-floors.txt -e '.[ipex,test]'
	touch $@
