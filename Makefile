# make bench [ENGINE=all] [MODEL=...] [DATA=...] [RATE_TYPE=...] [RATE=...] [SUITE=...] [OUT=...] [ARGS='more flags']
# make test, make lint, make nightly [ACCEPT=all|ID,ID], make test-modal [TARGET=...] [ARGS='pytest flags']

PYTHON ?= python3
VENV ?= .venv
ENGINE ?= $(if $(SUITE),,llmeng)
OUT ?= results
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --disable-pip-version-check -c constraints.txt

# Values reach the commands as quoted shell variables, so spaces and quotes in them are safe.
export ENGINE MODEL DATA RATE_TYPE RATE SUITE OUT ON TARGET
FLAGS = $${ENGINE:+--engine "$$ENGINE"} --out "$$OUT" $${MODEL:+--model "$$MODEL"} $${DATA:+--data "$$DATA"} \
	$${RATE_TYPE:+--rate-type "$$RATE_TYPE"} $${RATE:+--rate "$$RATE"} $${ON:+--on "$$ON"} $(ARGS)
RUN_NEEDS = $(VENV)/.installed $(if $(filter docker modal,$(ON)),$(VENV)/.installed-$(ON))

.PHONY: bench peers test lint nightly test-modal

bench: $(RUN_NEEDS) peers
	@$(BIN)/harness run "$${SUITE:-quick}" $(FLAGS)

# A failed install is reported, and the run then lists that engine as skipped.
peers: $(VENV)/.installed
	@if [ "$$ENGINE" = all ] && [ "$${ON:-local}" = local ] && nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then \
		for name in vllm sglang; do $(BIN)/harness engines install $$name || [ $$? -lt 130 ] || exit 130; done; \
	fi

# A night with invalid cells (status 1) still goes into the history, which fails it and keeps it out of the baseline.
nightly: $(RUN_NEEDS)
	@$(BIN)/harness run "$${SUITE:-nightly}" $(FLAGS); status=$$?; \
		case "$$ACCEPT" in "") set -- ;; all) set -- --accept ;; *) set -- --accept --cell="$$ACCEPT" ;; esac; \
		[ $$status -gt 1 ] || $(BIN)/harness history --out "$$OUT" "$$@" || exit; exit $$status

# Two files at a time, as most tests wait on servers. More would disturb those that check a clock. ARGS=-n0 is serial.
# ARGS='-m slow' runs the longest tests, which are otherwise left out.
test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not slow' $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-modal: $(VENV)/.installed-modal
	$(BIN)/python -P -m harness.backends.modal.gpu_tests $${TARGET:+"$$TARGET"} $(ARGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml constraints.txt engines/__init__.py | $(BIN)/pip
	@echo "Installing the harness and PyTorch into $(VENV). This happens once, and can take a few minutes."
	$(PIP) -e '.[llmeng]'
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) -e '.[dev,docker,eval,modal,routers,swanlab]'
	@touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(PIP) -e '.[$*]'
	@touch $@
