PYTHON ?= python3
BIN := .venv/bin
# A folder that holds popqa.tsv, triviaqa.jsonl, hotpotqa_dev.jsonl and nq_open_dev.jsonl. Empty: use the hub.
DATA ?=
FIGURES = $(BIN)/python scripts/figures.py $(if $(DATA),--data $(DATA))
PYTEST = OMP_NUM_THREADS=1 $(1)/bin/python -m pytest -q -n 2
SITE_PACKAGES = import sysconfig; print(sysconfig.get_path('purelib'))

# We install without compiling. Unless Python may keep its bytecode, every new process compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo example test test-full test-slow test-hooked lint docs notebooks bench bench-gpu results sources generation long-answers circuits published prompts agreement

demo: .venv/package
	$(BIN)/anchorlens run

# The study that al.load_example opens.
example: .venv/package
	$(BIN)/python scripts/example.py

# Each file stays on one worker, so that its fixtures are built once.
test: .venv/test-tools
	$(call PYTEST,.venv) --dist loadfile -m "not full"

# What is marked full, then the tests for TransformerLens 3.9.
test-full: test-slow test-hooked

test-slow: .venv/installed .venv/vocabularies
	$(call PYTEST,.venv) --dist worksteal -m full

# tests/conftest.py says which tests get this marker.
test-hooked: .venv-hooked/installed
	$(call PYTEST,.venv-hooked) --dist worksteal -m tl3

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
	$(BIN)/python benchmarks/routes.py default patch intervene
	$(BIN)/python benchmarks/gpu.py --shape smollm2-135m --size 0.0625 --only-ours passages-720 passages-4000 hidden-4000
	$(BIN)/python benchmarks/gpu.py --shape smollm2-135m --layers 6 --size 0.01 --only-ours passages-4000 passages-16000
	.venv-hooked/bin/python benchmarks/routes.py hooked
	PYTHONPATH=.venv-hooked/peers .venv-hooked/bin/python benchmarks/peers.py
	$(BIN)/python benchmarks/scaling.py $(if $(DATA),$(DATA)/nq_open_dev.jsonl,nq)

# With no GPU it runs a narrow model. SIZE is the share of the rows, such as 0.1.
bench-gpu: .venv/package
	$(BIN)/python benchmarks/gpu.py $(if $(SIZE),--size $(SIZE))

results: .venv/installed
	$(FIGURES) small

sources: .venv/installed
	$(BIN)/python scripts/sources.py $(if $(DATA),--data $(DATA))

generation: .venv/installed
	$(BIN)/python scripts/generation.py

# LONG is a folder that holds ragtruth/ and statements/.
long-answers: .venv/installed
	$(BIN)/python scripts/long_answers.py $(LONG)
	$(BIN)/python benchmarks/long_answers.py $(LONG)/ragtruth/qa.jsonl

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

.venv/test-tools: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[test]"
	touch $@ .venv/package

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e ".[dev]"
	touch $@ .venv/test-tools .venv/package

.venv/vocabularies: tests/vocabularies.txt | .venv/installed
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ -r $<
	touch $@

# It borrows the packages of .venv, and installs only those that differ.
.venv-hooked/installed: .venv/test-tools
	$(PYTHON) -m venv .venv-hooked
	$(BIN)/python -c "$(SITE_PACKAGES)" > "$$(.venv-hooked/bin/python -c "$(SITE_PACKAGES)")/borrowed.pth"
	sed 's/^transformer-lens==.*/transformer-lens==3.9.0/' constraints.txt > .venv-hooked/constraints.txt
	.venv-hooked/bin/pip install --quiet --no-compile -c .venv-hooked/constraints.txt -e ".[hooked,test]"
	touch $@

.venv-hooked/peers: benchmarks/peers.txt | .venv-hooked/installed
	.venv-hooked/bin/pip install --quiet --no-compile --no-deps --upgrade --target $@ -r $<
	touch $@
