PYTHON ?= python3
NEWEST_PYTHON ?= python3.13
# FBGEMM's CUDA build does not import without a driver, so it is chosen only where a GPU answers.
DEVICE ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
# The earlier Spark that `make test-spark` runs on: 3.5, 4.0 or 4.1.
SPARK ?= 3.5
# The sizes that `make bench-large` compares, and where it keeps its files and results.
ROWS ?= 10000000 100000000
FOLDER ?= runs/large
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
JOURNEYS := tests/integration/test_journeys.py
INSTALLED := .venv/installed-$(DEVICE)
# Container images often set this. Each of the tests' many processes would then compile its imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo wheel docs lint spark-classes tools test test-integration test-spark test-gpu test-schedulers
.PHONY: bench bench-gpu bench-large bench-preprocess bench-publishing bench-scale bench-serve

install: $(INSTALLED)

# The two FBGEMM builds share a folder, so both go before one is installed.
$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "xdeepfm needs Python 3.11 or later: run make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	rm -f .venv/installed-*
	$(BIN)/pip uninstall -qqy fbgemm-gpu fbgemm-gpu-cpu torchrec
	$(BIN)/pip install -q -c constraints.txt -e '.[spark,$(DEVICE),dev]'
	$(BIN)/pip install -q -c constraints.txt --no-deps torchrec
	touch $@

demo: install
	$(BIN)/xdeepfm run demo overwrite=true

test: install
	$(PYTEST) $(JOURNEYS) tests/unit

tools: .tools/mlflow/bin/mlflow .venv-newest/installed spark-classes

# Each writes an archive from which the tests' JVMs start faster, unless it is there.
spark-classes: $(INSTALLED) .tools/spark-$(SPARK)/pyspark
	$(BIN)/python tests/rigs/spark_classes.py
	PYTHONPATH=$(CURDIR)/.tools/spark-$(SPARK) $(BIN)/python tests/rigs/spark_classes.py

test-integration: install tools
	$(PYTEST) -m 'not gpu and not spark' --deselect $(JOURNEYS) tests/stored tests/gpu tests/integration

# `make test-integration` runs the same on the newest Spark.
test-spark: install .tools/spark-$(SPARK)/pyspark
	PYTHONPATH=$(CURDIR)/.tools/spark-$(SPARK):$(CURDIR)/.package $(PYTEST) \
	  $(addprefix tests/integration/spark/,test_standalone_cluster.py test_versions.py test_session.py test_sources.py) \
	  tests/integration/spark/test_lookups.py::test_the_dataset_is_that_of_rows_joined_and_counted_by_hand \
	  tests/integration/spark/test_lookups.py::test_a_day_replayed_through_refresh_scores_as_in_training

test-gpu:
	@nvidia-smi -L >/dev/null 2>&1 || { echo 'There is no GPU here: nvidia-smi finds none.' >&2; exit 1; }
	$(MAKE) install DEVICE=cuda
	$(BIN)/pytest -v -m gpu tests/gpu

# The server has an environment of its own, since it asks for other versions of our libraries.
.tools/mlflow/bin/mlflow:
	$(PYTHON) -m venv .tools/mlflow
	.tools/mlflow/bin/pip install -q --no-compile 'mlflow==3.19.0'

.tools/spark-%/pyspark: | $(INSTALLED)
	$(BIN)/pip install -q --no-compile --no-deps --target $(@D) 'pyspark==$*.*'

# Compiling every module would take longer than the test, which imports few of them.
.venv-newest/installed: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install -q --no-compile -c constraints.txt -e '.[spark,cpu]'
	.venv-newest/bin/pip install -q --no-compile -c constraints.txt --no-deps torchrec
	touch $@

wheel: install
	$(BIN)/pip wheel -q --no-deps -w dist .

.schedulers/installed: deploy/requirements.txt
	$(PYTHON) -m venv .schedulers
	.schedulers/bin/pip install -q -r deploy/requirements.txt
	touch $@

# As root, on Debian.
test-schedulers: install .schedulers/installed
	test -x /usr/sbin/slurmctld || { apt-get update -q && apt-get install -qy --no-install-recommends slurm-wlm iproute2; }
	$(BIN)/pytest tests/schedulers

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.package $(BIN)/lint-imports

.peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv .peers
	.peers/bin/pip install -q -r benchmarks/peers.txt
	touch $@

bench: install .peers/installed
	$(BIN)/python benchmarks/speed.py --peers .peers/bin/python

bench-gpu:
	@nvidia-smi -L >/dev/null 2>&1 || { echo 'There is no GPU here: nvidia-smi finds none. `$(BIN)/python benchmarks/gpu.py --size tiny` runs on a CPU.' >&2; exit 1; }
	$(MAKE) install .peers/installed DEVICE=cuda
	$(BIN)/python benchmarks/gpu.py --peers .peers/bin/python

bench-large: install
	$(BIN)/python benchmarks/large.py $(FOLDER) --rows $(ROWS) $(if $(STAGES),--stages $(STAGES))

bench-publishing: install
	$(BIN)/python benchmarks/publishing.py

bench-scale: install
	$(BIN)/python benchmarks/scale.py

bench-serve: install
	$(BIN)/python benchmarks/serving.py

bench-preprocess: install .peers/installed
	$(BIN)/python benchmarks/preprocess.py --peers .peers/bin/python

docs: install
	$(BIN)/python docs/reference.py
