# Every target does its own set-up in .venv. source/building.rst describes them all.
PYTHON ?= python3
BUILD ?= _build
PORT ?= 8000
JOBS ?= 2
TORCH_VENVS ?= .
BIN := .venv/bin
SPHINX = -c . source "$(BUILD)/html" -d "$(BUILD)/doctrees" -D course_page="$(PAGE)"
PYTEST = $(BIN)/pytest -n $(JOBS) --dist loadfile
QUICK = -m "not slow" --ignore tests/site
TORCH_oldest = torch==$(shell sed -n 's/.*"torch>=\([0-9.]*\)".*/\1/p' pyproject.toml).*
TORCH_newest = torch
NBVAL = $(PYTEST) --nbval-lax --nbval-current-env -p no:cacheprovider
# The build has run every lesson as a script. These cover what differs in a kernel: animations, and
# each way of starting processes with code that a cell defined.
IN_KERNEL = five_minutes batched_inference training_iteration several_learners \
	faults_and_checkpoints fast_environments tool_use

.PHONY: setup html preview text serve lab test check check-torch check-torch-oldest check-torch-newest \
	test-notebooks lint colab screenshots bench bench-gpu clean

# Compiled first, or with PYTHONDONTWRITEBYTECODE each of hundreds of workers would do it again.
html: setup
	@$(BIN)/python -m compileall -q rlfleet rlfleet_lessons
	$(BIN)/sphinx-build $(SPHINX) -W
	@echo "Open $(BUILD)/html/index.html"

preview: setup
	$(BIN)/sphinx-build $(SPHINX) -D course_preview=1

text: setup
	$(BIN)/python -m scripts.text "$(PAGE)" --build "$(BUILD)"

# Runs nothing, unless PAGE names the lesson to run on each save.
serve: setup
	$(BIN)/python -m scripts.serve $(PORT) "$(BUILD)/html" $(SPHINX) -D course_preview=$(if $(PAGE),0,1)

# Works on copies, so that a rebuild never overwrites a reader's answers.
lab: setup
	$(BIN)/sphinx-build -q -c . source "$(BUILD)/lab/html" -d "$(BUILD)/lab/doctrees" -D course_preview=1
	mkdir -p notebooks
	for file in "$(BUILD)"/lab/html/notebooks/*.ipynb; do \
		test -e "notebooks/$${file##*/}" || cp "$$file" notebooks; done
	$(BIN)/jupyter lab --ip 127.0.0.1 --allow-root notebooks

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

# Needs no site, and leaves out the tests that train for long or start other back ends.
check: lint
	$(PYTEST) $(QUICK)

check-torch: check-torch-oldest check-torch-newest

# Each environment holds only torch and what torch needs. Every other package comes from .venv,
# which is put on its path after the install so that pip does not see the pinned torch.
check-torch-oldest check-torch-newest: VENV = $(TORCH_VENVS)/.venv-torch-$*
check-torch-oldest check-torch-newest: check-torch-%: setup
	test -x "$(VENV)/bin/python" || $(BIN)/python -m venv "$(VENV)"
	rm -f "$(VENV)"/lib/python*/site-packages/pinned.pth
	"$(VENV)/bin/python" -m pip install --upgrade "$(TORCH_$*)" \
		$(if $(TORCH_INDEX),--index-url "$(TORCH_INDEX)")
	for packages in "$(VENV)"/lib/python*/site-packages; do \
		$(BIN)/python -c "import site; print(*site.getsitepackages(), '$(CURDIR)', sep='\n')" \
			> "$$packages/pinned.pth"; done
	"$(VENV)/bin/python" -c "import torch; print('torch', torch.__version__)"
	"$(VENV)/bin/python" -m pytest -n $(JOBS) --dist loadfile $(QUICK)

test: lint html
	BUILD="$(BUILD)" $(PYTEST)
	$(NBVAL) $(foreach name,$(IN_KERNEL),"$(BUILD)/html/notebooks/$(name).ipynb")

test-notebooks: html
	$(NBVAL) "$(BUILD)/html/notebooks"

colab: setup
	$(BIN)/python -m scripts.colab "$(BUILD)" $(PAGE)

screenshots: setup
	$(BIN)/python -m scripts.screenshots "$(BUILD)" "$(or $(PAGE),index)" $(VIEWS)

bench: setup
	$(BIN)/python -m benchmarks.run $(ARGS)

bench-gpu: setup
	$(BIN)/python -m benchmarks.gpu $(ARGS)

clean:
	rm -rf $(foreach part,html doctrees generated results screenshots text colab lab,"$(BUILD)/$(part)")

# Installs only if the pins differ from those that were last installed. With TORCH_INDEX, torch comes
# from there first, and pip then leaves it alone.
setup:
	@cmp -s requirements.txt .venv/requirements.txt || { \
		{ test -x $(BIN)/python || $(PYTHON) -m venv .venv; } && \
		{ test -z "$(TORCH_INDEX)" || $(BIN)/python -m pip install --no-deps \
			--index-url "$(TORCH_INDEX)" "$$(grep '^torch==' requirements.txt)"; } && \
		$(BIN)/python -m pip install -r requirements.txt && \
		$(BIN)/python -m pip install --no-deps --no-build-isolation -e . && \
		cp requirements.txt .venv/requirements.txt; }
