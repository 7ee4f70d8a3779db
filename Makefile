PYTHON ?= python3
UV := $(shell command -v uv || echo .uv/bin/uv)

.PHONY: demo test lint check-installs install lock docs

demo: install
	.venv/bin/histo demo

# Each worker has a core, so torch's own threads would only spin. In xdist's own order, the slow
# files of few tests would come last and leave a worker idle.
test: install
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile \
		--no-loadscope-reorder

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

check-installs: install
	.venv/bin/python .ci/installs.py $(UV)

install: .venv/installed

# Bytecode is compiled now, or importing torch would take seconds longer in every command
# wherever Python is told not to write it.
.venv/installed: pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	$(UV) pip install --quiet --python .venv --compile-bytecode --requirement requirements.lock --editable .
	.venv/bin/python -m compileall -q histo_platform
	touch $@

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet uv

lock: | $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-header --no-annotate --output-file requirements.lock pyproject.toml

docs: install
	.venv/bin/python docs/reference.py
