PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PLUGINS := $(patsubst %/pyproject.toml,%,$(wildcard plugins/*/pyproject.toml))
# They bring their frameworks with them, so only the tests install them.
TRAINERS := plugins/lightning plugins/transformers
DIST ?= dist
CONSTRAINTS ?= constraints.txt
INSTALL := $(BIN)/pip install --quiet --constraint $(CONSTRAINTS)

.PHONY: demo test suite test-torch lint docs released-plugins sweep fuzz census-architectures census-operators census-experts census-zoo bench bench-real bench-own-loop bench-context bench-deepspeed multi-host slurm kills bench-saves bench-sft installs gpu-check gpu-wheels dist

demo: $(VENV)/.installed
	$(BIN)/meshpass demo

test: lint docs suite

suite: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

# The suite on another release of torch, in an environment of its own: make test-torch TORCH=2.11.0
test-torch:
	$(if $(TORCH),,$(error Name a release of torch, as in: make test-torch TORCH=2.11.0))
	mkdir -p .venv-torch-$(TORCH)
	test -f .venv-torch-$(TORCH)/constraints.txt || echo 'torch==$(TORCH)' > .venv-torch-$(TORCH)/constraints.txt
	$(MAKE) suite VENV=.venv-torch-$(TORCH) CONSTRAINTS=.venv-torch-$(TORCH)/constraints.txt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy core/meshpass $(wildcard plugins/*/meshpass_*) benchmarks examples
	for project in . $(PLUGINS); do $(BIN)/lint-imports --no-logo $$project/pyproject.toml || exit 1; done

# The manual with its API reference, in build/site. A broken link or reference fails it.
docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

# The plugins of the last release, unchanged, with their own suites, on this core.
RELEASE := fb361bc
# This one patches a private module of the core, which is now part of meshpass-cpu.
PRIVATE := plugins/amp/tests/test_amp_casts.py::test_emulated_kernels_are_widened_but_backward_is_handed_halves
# These expect evaluate to weigh batches by their samples, which is not the loss of the whole data set.
CORRECTED := plugins/pipeline/tests/test_pipeline_inference.py::test_evaluation_and_prediction_run_forward_only_on_the_same_stages
released-plugins: $(VENV)/.dev
	rm -rf build/released && mkdir -p build/released
	git archive $(RELEASE) plugins benchmarks tests conftest.py pyproject.toml | tar -x -C build/released
	cd build/released && PYTHONPATH=$$(printf '%s:' $$PWD/plugins/*) $(abspath $(BIN))/pytest --quiet \
		--numprocesses 2 --dist worksteal --deselect $(PRIVATE) --deselect $(CORRECTED) plugins $(ARGS)

sweep: $(VENV)/.dev
	$(BIN)/pytest --quiet --numprocesses 2 --timeout 3600 -m sweep

# Random jobs against plain PyTorch: make fuzz SEEDS=17 prints one.
SEEDS ?= 0:2000
fuzz: $(VENV)/.installed
	PYTHONPATH=tests $(BIN)/python -m random_jobs $(SEEDS) $(ARGS)

# Whole families against plain PyTorch: make census-architectures ARGS=causal:llama judges one.
census-architectures census-operators census-experts: census-%: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m census $* $(ARGS)

census-zoo: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m census zoo $(ARGS)

bench-real: $(VENV)/.dev
	$(BIN)/python benchmarks/real_jobs.py $(ARGS)

bench-sft: $(VENV)/.dev
	$(BIN)/python benchmarks/real_sft.py $(ARGS)

bench-saves: $(VENV)/.installed
	$(BIN)/python benchmarks/saves.py $(ARGS)

bench-context: $(VENV)/.dev
	$(BIN)/python benchmarks/long_sequence.py $(ARGS)

bench-own-loop: $(VENV)/.installed
	$(BIN)/python benchmarks/own_loop.py $(ARGS)

bench: $(VENV)/.dev
	$(BIN)/python benchmarks/run.py $(ARGS)
	$(if $(ARGS),,$(BIN)/python benchmarks/real_jobs.py)

bench-deepspeed: $(VENV)/.installed
	$(INSTALL) setuptools wheel
	DS_BUILD_OPS=0 $(INSTALL) --no-build-isolation deepspeed
	$(BIN)/python benchmarks/run.py $(ARGS)

multi-host: $(VENV)/.dev
	$(BIN)/pytest --quiet -m multi_host

# As root, after: apt-get install slurmctld slurmd slurm-client munge iproute2
# Slurm runs as root and signals whole trees of processes, so it gets to see no others.
slurm: $(VENV)/.dev
	unshare --pid --fork --kill-child --mount-proc $(BIN)/pytest --quiet -m slurm tests/test_long_jobs.py

kills: $(VENV)/.installed
	$(BIN)/python tests/kills.py $(ARGS)

installs: $(VENV)/.dev
	$(BIN)/pytest --quiet -m installs $(ARGS)

# Offline, with the torch that $(PYTHON) already has, or else the one in $(VENV). It installs nothing.
HAS_TORCH = $(shell $(PYTHON) -c 'import importlib.util as u; print("yes" if u.find_spec("torch") else "")')
gpu-check:
	PYTHONPATH=benchmarks:$$PYTHONPATH $(or $(if $(HAS_TORCH),,$(wildcard $(BIN)/python)),$(PYTHON)) -m gpu_check $(ARGS)

# What an offline machine may lack beside torch, for gpu-check to find in ./wheels.
PYTHON_VERSION ?= 3.12
MACHINE ?= x86_64
gpu-wheels:
	mkdir -p wheels
	$(PYTHON) benchmarks/gpu_check/preflight.py > wheels/requirements.txt
	$(PYTHON) -m pip download --quiet --dest wheels --only-binary :all: --python-version $(PYTHON_VERSION) \
		--platform manylinux2014_$(MACHINE) --platform manylinux_2_28_$(MACHINE) --requirement wheels/requirements.txt

dist: $(VENV)/.installed
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $(DIST) . $(addprefix ./,$(PLUGINS))

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) $(addsuffix /pyproject.toml,$(PLUGINS))
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable . $(addprefix --editable ./,$(filter-out $(TRAINERS),$(PLUGINS)))
	touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev]' $(addprefix --editable ./,$(TRAINERS))
	touch $@
