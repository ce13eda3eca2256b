PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
OWN_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test quick coverage check docs pictures hooks lab benchmarks gpu

demo: .venv/ready
	$(BIN)/python scripts/demo.py

test: .venv/ready
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder

quick: .venv/ready
	$(BIN)/python -m pytest -n 2 -m "not slow and not browser and not pretrained"

coverage: .venv/ready
	$(BIN)/python -m pytest -n 2 --dist loadfile --no-loadscope-reorder --cov --cov-report term --cov-report html $(TESTS)

check: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/ready
	$(BIN)/python scripts/reference.py
	$(BIN)/mkdocs build --strict

pictures: .venv/ready
	$(BIN)/python scripts/pictures.py

hooks: .venv/ready
	$(BIN)/pre-commit install

lab: .venv/ready
	$(BIN)/jupyter lab notebooks/quickstart.ipynb

benchmarks: .venv/ready
	$(BIN)/python -m pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/answers.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/panel.py
	$(BIN)/python benchmarks/static.py
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/budgets.py
	$(BIN)/python benchmarks/loops.py
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .envs/torchvision torchvision
	$(BIN)/python benchmarks/plans.py
	$(BIN)/python benchmarks/children.py
	$(BIN)/python benchmarks/energy.py
	$(BIN)/python -m venv .envs/aiperf && .envs/aiperf/bin/pip install --quiet aiperf
	$(BIN)/python benchmarks/serving.py .envs/aiperf/bin/aiperf

# It uses the machine's own Python, since the virtual environment may have a torch without CUDA.
OUT ?= docs
gpu: PATH := $(OWN_PATH)
gpu:
	$(PYTHON) scripts/gpu.py $(OUT)

.venv/ready: pyproject.toml requirements-dev.txt requirements-test.txt
	$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'greenprof needs Python 3.11+: make PYTHON=python3.12')"
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile -r requirements-dev.txt
	touch $@
