PYTHON ?= python3
BIN := .venv/bin
# These variables restrict OpenBLAS, and so the peers, to an old processor's instructions.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks
CORPORA = $(if $(EMODB),--emodb "$(EMODB)") $(if $(CREMAD),--cremad "$(CREMAD)")

.PHONY: demo test test-gpu test-slurm lint docs reproduce bench bench-gpu

demo: .venv/.installed
	$(BIN)/python train.py channel=telephone output_dir=outputs/demo overwrite=true
	$(BIN)/python evaluate.py channel=telephone output_dir=outputs/demo overwrite=true
	$(BIN)/python examples/demo_calls.py outputs/demo/calls
	$(BIN)/anger detect outputs/demo/calls --model outputs/demo/model.safetensors --channel 1 \
		--report outputs/demo/calls.html --overwrite

test: .venv/.installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile

test-gpu: .venv/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'no CUDA device')"
	$(BIN)/python -m pytest -q -m gpu

test-slurm: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m slurm

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python docs/build_api_reference.py

reproduce: .venv/.installed
	$(BIN)/python -m recipes.reproduce $(PARTS) $(CORPORA) $(if $(NOISEX),--noisex "$(NOISEX)")

bench: .venv/.installed-bench
	$(BENCH) $(PARTS) $(CORPORA) $(if $(BASELINE),--baseline "$(BASELINE)")

bench-gpu: .venv/.installed-dev
	$(BENCH) gpu

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -e ".[$*]"
	touch $@ .venv/.installed
