PYTHON ?= python3
BIN := .venv/bin
# A folder that holds popqa.tsv, triviaqa.jsonl, hotpotqa_dev.jsonl and nq_open_dev.jsonl. Empty: use the hub.
DATA ?=
FIGURES = $(BIN)/python scripts/figures.py $(if $(DATA),--data $(DATA))
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/pytest -q -n 2 --dist worksteal
# What runs a model, and so depends on the version of TransformerLens.
MODEL_TESTS = tests/hooks tests/models tests/engine tests/experiments tests/pipeline tests/patching tests/detectors tests/golden tests/stored tests/text/test_positions.py tests/test_cuda.py
# Among those, what tests only the folder or the fitting.
NO_VERSION = $(patsubst %,tests/pipeline/test_%.py,folder stops damage spans) tests/experiments/test_intervene_folder.py tests/detectors/test_methods.py
# These only call the engine, which has its own tests on the 3.9 bridge.
CLIENTS = test_sweeps or test_trace or test_passes or test_runs or test_rows or test_experiments or test_causal or (patching and test_heads) \
	or test_intervene or test_a_run_under_a_hook

.PHONY: demo test test-hooked lint docs notebooks bench results sources circuits published prompts agreement

demo: .venv/package
	$(BIN)/anchorlens run

test: .venv/installed .venv/vocabularies
	$(call PYTEST,.venv)

test-hooked: .venv-hooked/installed
	$(call PYTEST,.venv-hooked) "tests/test_notebooks.py::test_notebook_runs[6-your-hooks-and-data]" $(MODEL_TESTS) \
		$(addprefix --ignore=,$(NO_VERSION)) -k "not (bridge and ($(CLIENTS))) and (hooked or not test_crossing)"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/mkdocs build --strict

# With TransformerLens 3.9, so that the outputs show HookedTransformer too.
notebooks: .venv-hooked/installed
	.venv-hooked/bin/python scripts/save_notebooks.py notebooks/*.ipynb

bench: .venv/installed .venv-hooked/peers
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/compare.py --prompt chat --questions 128
	$(BIN)/python benchmarks/routes.py passages patch intervene
	.venv-hooked/bin/python benchmarks/routes.py hooked
	PYTHONPATH=.venv-hooked/peers .venv-hooked/bin/python benchmarks/peers.py
	$(BIN)/python benchmarks/scaling.py $(if $(DATA),$(DATA)/nq_open_dev.jsonl,nq)

results: .venv/installed
	$(FIGURES) small

sources: .venv/installed
	$(BIN)/python scripts/sources.py $(if $(DATA),--data $(DATA))

# FACTS is Meng et al.'s known_1000.json. Empty: no causal trace.
circuits: .venv/installed
	$(BIN)/python scripts/circuits.py $(if $(FACTS),--facts $(FACTS))

prompts: .venv/installed
	$(BIN)/python scripts/prompts.py

# JUDGED is a folder of people's judgements. docs/grading.md says what it holds.
agreement: .venv/installed
	$(BIN)/python scripts/agreement.py $(JUDGED)

published: .venv/installed
	$(FIGURES) published

# The package alone, with none of the tools for tests and docs.
.venv/package: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e .
	touch $@

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@ .venv/package

.venv/vocabularies: tests/vocabularies.txt | .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ -r $<
	touch $@

.venv-hooked/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-hooked
	sed 's/^transformer-lens==.*/transformer-lens==3.9.0/' constraints.txt > .venv-hooked/constraints.txt
	.venv-hooked/bin/pip install --quiet --no-compile -c .venv-hooked/constraints.txt -e ".[hooked,test]"
	touch $@

.venv-hooked/peers: benchmarks/peers.txt | .venv-hooked/installed
	.venv-hooked/bin/pip install --quiet --no-compile --no-deps --upgrade --target $@ -r $<
	touch $@
