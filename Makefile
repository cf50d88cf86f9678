# Each target first installs what it needs into .venv, at the versions in constraints/.
#
#   make report        measure the quick sweep, and print the path of its report
#   make test          run the tests; those marked `gpu` run where there is one
#   make test-fast     run the tests of the main paths, which tests/fast.txt lists
#   make sanitize      run our kernels under compute-sanitizer; it needs a GPU
#   make lint          ruff, mypy and import-linter
#   make asv           measure the working tree through asv, as the current commit
#   make regress       layerbench gate on this checkout: fail if it is slower, larger or more broken than BASE (main)
#   make study         measure what is missing from the reference study, and publish it in reports/published
#   make install       only install
#   make constraints   pin the versions again; ARGS=--upgrade takes the newest
#   make clean         remove the environment and the tools' caches, but no results
#
# CUDA=12, 13 or none overrides what is detected. ARGS goes to the target's command: make test ARGS="-k scan".

PYTHON := python3
VENV := .venv
ARGS :=
BASE := main
SANITIZER := $(or $(shell command -v compute-sanitizer),/usr/local/cuda/bin/compute-sanitizer)

BIN := $(VENV)/bin
DRIVER := $(wildcard /proc/driver/nvidia/version /dev/nvidiactl /usr/lib/wsl/lib/libcuda.so.1)
INSTALLED_CUDA := $(firstword $(foreach major,12 13,\
	$(if $(wildcard $(VENV)/lib/*/site-packages/nvidia_cudnn_cu$(major)-*),$(major))))
# Not `?=`: many machines export CUDA as a path. An environment keeps its major, so CUDA=13 is needed only once.
CUDA := $(or $(LAYERBENCH_CUDA),$(if $(DRIVER),$(or $(INSTALLED_CUDA),12),$(filter 12,$(INSTALLED_CUDA))),none)

ifeq ($(filter 12 13 none,$(CUDA)),)
$(error CUDA=$(CUDA) is not known. Use CUDA=12, CUDA=13 or CUDA=none)
endif

EXTRAS_12 := cuda12
EXTRAS_13 := cuda13,torch
EXTRAS_none :=
NO_GPU_TEST_EXTRAS := cuda13-minimal,torch
TEST_EXTRAS := dev,$(or $(EXTRAS_$(CUDA)),$(NO_GPU_TEST_EXTRAS))
MAJOR := $(CUDA:none=13)
CONSTRAINTS := constraints/cuda$(MAJOR).txt
FOR_RUNNING := $(VENV)/.installed-$(CUDA)
FOR_TESTING := $(VENV)/.installed-$(CUDA)-dev

.PHONY: report test test-fast sanitize can-sanitize lint asv regress study install install-wheel constraints clean
.NOTPARALLEL:

report: $(FOR_RUNNING)
	"$(BIN)/layerbench" run sweep=quick $(ARGS)

test test-fast: $(FOR_TESTING)
	$(if $(wildcard ../shared/data),LAYERBENCH_TEST_DATA="$(abspath ../shared/data)") \
		"$(BIN)/pytest" -n 2 --dist loadgroup $(if $(filter test-fast,$@),--fast) $(ARGS)

SANITIZED := $(addprefix tests/impls/cuda/,rnn/test_gpu.py::test_each_route_matches_the_reference \
	rnn/test_gpu.py::test_each_route_follows_resets_and_masks \
	rnn/test_gpu.py::test_inference_in_pieces_matches_the_reference \
	rnn/test_gpu.py::test_a_wavefront_matches_the_reference_and_repeats \
	rnn/test_large_batch_gpu.py::test_the_large_batch_kernel_matches_the_reference_and_repeats \
	rnn/test_one_step.py::test_the_tuned_kernel_matches_the_reference \
	conv/test_conv_gpu.py::test_results_match_the_reference_and_repeat_bit_for_bit)

# Errors from the driver's API are not reported, because the planner finds the largest cluster by asking for too much.
# No kernel is filtered out by name, because racecheck then fails inside cuBLAS.
sanitize: can-sanitize $(FOR_TESTING)
	for tool in memcheck racecheck; do \
		"$(SANITIZER)" --tool $$tool --error-exitcode 1 --report-api-errors no \
			"$(BIN)/python" -m pytest $(SANITIZED) $(ARGS) || exit; \
	done

# Before anything is installed. Without a GPU the tests would be skipped, and nothing would be checked.
can-sanitize:
	@missing=0; \
	nvidia-smi --list-gpus >/dev/null 2>&1 || { missing=1; \
		echo "make sanitize needs an NVIDIA GPU, and nvidia-smi finds none. make test checks the kernels in an emulator." >&2; }; \
	command -v "$(SANITIZER)" >/dev/null || { missing=1; \
		echo "compute-sanitizer was not found. Install NVIDIA's CUDA Toolkit, or name it: make sanitize SANITIZER=PATH" >&2; }; \
	exit $$missing

lint: $(FOR_TESTING)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy" --package layerbench --package benchmarks.study
	"$(BIN)/lint-imports"

asv: $(FOR_RUNNING)
	"$(BIN)/asv" run --python=same --set-commit-hash HEAD --show-stderr $(ARGS)

regress: $(FOR_RUNNING)
	LAYERBENCH_CUDA=$(CUDA) "$(BIN)/python" benchmarks/regress.py --base "$(BASE)" $(ARGS)

study: $(FOR_RUNNING)
	"$(BIN)/python" -m benchmarks.study $(ARGS)

install: $(FOR_RUNNING)

$(BIN)/pip:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "layerbench needs Python 3.11 or later. Name one: make PYTHON=python3.12" >&2; exit 2; }
	"$(PYTHON)" -m venv "$(VENV)"

# PyTorch for CUDA 12 asks for exactly cuDNN 9.10, which has no bf16 RNNs, but it runs on any later cuDNN 9. pip cannot
# override a pin, so PyTorch and what it needs are installed from a full list, unresolved.
# cuDNN 9.11 dropped the GPUs before Turing, which therefore get 9.10.
BEFORE_TURING = $(filter 5.% 6.% 7.0 7.2,$(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null))
define FINISH_12
"$(BIN)/python" -m pip install --no-deps --requirement constraints/torch-cuda12.txt
$(if $(BEFORE_TURING),"$(BIN)/python" -m pip install --no-deps nvidia-cudnn-cu12==9.10.2.21)
endef

# $(call install,what,extras). The cuDNN wheels of two majors would overwrite each other's files.
define install
$(if $(filter-out $(MAJOR),$(INSTALLED_CUDA)),$(error $(VENV) holds CUDA $(INSTALLED_CUDA), \
	and cannot also hold CUDA $(MAJOR). Delete it, or use another: make VENV=.venv-cuda$(MAJOR) CUDA=$(CUDA)))
"$(BIN)/python" -m pip install --constraint $(CONSTRAINTS) $(1)$(if $(2),"[$(2)]")
$(FINISH_$(MAJOR))
endef

$(FOR_RUNNING): pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(call install,--editable .,$(EXTRAS_$(CUDA)))
	touch "$@"

$(FOR_TESTING): pyproject.toml $(CONSTRAINTS) | $(BIN)/pip
	$(call install,--editable .,$(TEST_EXTRAS))
	touch "$@" "$(FOR_RUNNING)"

# asv fills the environments that it builds through this, with VENV and WHEEL set.
install-wheel:
	$(call install,"$(WHEEL)",$(EXTRAS_$(CUDA)))

# uv keeps the pins that a file already has. They are resolved for the oldest Python, then checked on the others.
COMPILE = "$(BIN)/uv" pip compile --quiet --no-header --no-annotate --python-platform x86_64-manylinux_2_28
OVERRIDE_12 := --override constraints/cuda12.override
RESOLVE = $(COMPILE) $(OVERRIDE_$*) pyproject.toml --extra dev --extra $(EXTRAS_$*) $(if $(OVERRIDE_$*),--extra torch-cuda$*)

constraints: constraints-12 constraints-13
	echo torch | $(COMPILE) $(OVERRIDE_12) - --python-version 3.11 --constraint constraints/cuda12.txt \
		--output-file constraints/torch-cuda12.txt

constraints-%: | $(BIN)/uv
	$(RESOLVE) --python-version 3.11 --output-file constraints/cuda$*.txt $(ARGS)
	$(RESOLVE) --python-version 3.12 --constraint constraints/cuda$*.txt >/dev/null
	$(RESOLVE) --python-version 3.13 --constraint constraints/cuda$*.txt >/dev/null

$(BIN)/uv: | $(BIN)/pip
	"$(BIN)/python" -m pip install --constraint $(CONSTRAINTS) uv

clean:
	rm -rf "$(VENV)" .asv/env .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
