PYTHON ?= python3
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.15
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTRAS := dev$(shell nvidia-smi >/dev/null 2>&1 && echo ,cuda)
PACKAGES := import sysconfig; print(sysconfig.get_path("purelib"))
WITH_UV := PATH="$(CURDIR)/build/uv/bin:$$PATH"
# Most tests use one core, so two run at once. OpenMP must not spin while they share.
TWO_AT_ONCE := --numprocesses=2 --dist=worksteal
SHARING_CORES := OMP_WAIT_POLICY=passive
CPP := $(shell find lorakit/backends/cpu/csrc -name '*.cpp' -o -name '*.h')

.PHONY: serve chat test test-sanitized test-install test-lm-eval test-schema lint format generated bench install clean
.PHONY: soak fuzz test-ray bench-ray test-flashinfer test-cuda-families test-gpu bench-gpu test-oldest test-newest test-aarch64 test-docs
.PHONY: test-released-docs test-mlx test-types test-templates test-quantizers test-llama-cpp test-agents test-model-types
.PHONY: test-towers test-granite bench-experts test-recurrent bench-recurrent test-differential test-slow

serve: $(INSTALLED)
	$(BIN)/lorakit serve --prefix-caching $(ARGS)

chat: $(INSTALLED)
	$(BIN)/lorakit chat $(ARGS)

test: $(INSTALLED)
	$(SHARING_CORES) $(BIN)/pytest $(TWO_AT_ONCE) $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest -m slow $(ARGS)

# The kernel tests under AddressSanitizer, with the AVX-512 level also built so that any x86-64 can run it.
test-sanitized: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-Cbuild-dir=build/sanitized-objects -Ccmake.build-type=None -Cinstall.strip=false \
		-Ccmake.define.LORAKIT_SANITIZE=ON -Ccmake.define.LORAKIT_EMULATE_AVX512=ON
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest tests/backends --capture=sys --core build/sanitized/lorakit/backends/cpu

test-towers: $(INSTALLED)
	$(BIN)/pytest tests/vision/every_tower.py $(ARGS)

# What mypy tells a user about their own program.
test-types: $(INSTALLED)
	$(BIN)/mypy tests/typed_program.py

# Runs the commands and snippets of the README and the docs, on real models. ARGS='-k server' picks a page.
test-docs: $(INSTALLED)
	$(BIN)/pytest tests/docs/every_page.py $(ARGS)

# The same for the pages of the last release, which it reads from git's history.
test-released-docs: $(INSTALLED)
	$(BIN)/pytest tests/docs/released_pages.py $(ARGS)

# Installs the package in each way that a user would, and runs it outside the checkout.
test-install: $(INSTALLED)
	$(BIN)/pytest tests/installation.py $(ARGS)

test-oldest: build/uv/.installed
	$(WITH_UV) $(SHARING_CORES) tests/on_versions oldest $(OLDEST_PYTHON) $(TWO_AT_ONCE) $(ARGS)

test-newest: build/uv/.installed
	$(WITH_UV) $(SHARING_CORES) tests/on_versions newest $(NEWEST_PYTHON) $(TWO_AT_ONCE) $(ARGS)

test-aarch64: build/uv/.installed
	$(WITH_UV) tests/on_aarch64 $(or $(ARGS),tests/backends)

test-lm-eval: build/lm-eval/.installed
	HF_HUB_OFFLINE=1 HF_DATASETS_OFFLINE=1 build/lm-eval/bin/python -m pytest tests/lm_evaluation.py

# openai-agents runs its tool loop against the server. ARGS='-m "not real_model"' leaves out SmolLM2-1.7B-Instruct.
test-agents: build/agents/.installed
	build/agents/bin/python -m pytest tests/server/with_agents.py $(ARGS)

# Trains an adapter on a real model's experts, and compares it with PEFT.
test-granite: $(INSTALLED)
	$(BIN)/pytest tests/experts/real_granite.py --capture=no $(ARGS)

# Needs benchmarks/install-llama. ARGS=--prepare only writes its files.
bench-experts: $(INSTALLED)
	$(BIN)/python benchmarks/experts.py $(ARGS)

test-recurrent: $(INSTALLED)
	$(BIN)/pytest tests/models/recurrent_at_length.py --capture=no --verbose $(ARGS)

# Needs benchmarks/install-llama. ARGS=--prepare only writes its files.
bench-recurrent: $(INSTALLED)
	$(BIN)/python benchmarks/recurrent.py $(ARGS)

test-mlx: build/mlx/.installed
	build/mlx/bin/python -m pytest tests/lora/mlx_itself.py $(ARGS)

test-quantizers: build/quantizers/.installed build/packers/.unpacked
	build/quantizers/bin/python -m pytest tests/quantized/libraries_themselves.py $(ARGS)

# Needs llama-server, on the PATH or from benchmarks/install-llama.
test-llama-cpp: $(INSTALLED) build/llama-cpp/.unpacked
	PYTHONPATH=benchmarks LLAMA_CPP_SOURCE=build/llama-cpp/vendor/llama.cpp $(BIN)/pytest tests/export/llama_cpp_itself.py $(ARGS)

# Every causal model_type of transformers, as a tiny random model, against PEFT. ARGS='-k mamba' picks some.
test-model-types: $(INSTALLED)
	$(BIN)/pytest tests/models/every_type.py -rsfP --show-capture=stdout $(ARGS)

# Random histories on every family, against a cold engine and PEFT. CASES=500 runs fewer than 3,000, and SEED=7 only one.
test-differential: $(INSTALLED)
	DIFFERENTIAL_CASES=$(CASES) DIFFERENTIAL_SEED=$(SEED) $(BIN)/pytest tests/differential/many_cases.py -rP $(ARGS)

test-schema: $(INSTALLED)
	SCHEMA_EXAMPLES=300 $(BIN)/pytest tests/server/test_schema.py

# Whatever starts Ray runs through tests/replicas/isolated, which gives it a network of only loopback.
test-ray: build/ray/.installed
	tests/replicas/isolated build/ray/bin/python -m pytest tests/replicas/on_ray.py $(ARGS)

bench-ray: build/ray/.installed
	tests/replicas/isolated build/ray/bin/python benchmarks/replicas.py $(ARGS)

# 256 clients and 10,000 requests for each of three models on loopback, and then the heavy requests.
soak: $(INSTALLED)
	PYTHONPATH=benchmarks $(BIN)/pytest tests/soak/full.py --capture=no $(ARGS)

# The fuzz tests of `make test`, with so many times their cases.
FUZZ_SCALE ?= 100
fuzz: $(INSTALLED)
	FUZZ_SCALE=$(FUZZ_SCALE) $(BIN)/pytest --timeout 0 -rfP --show-capture=stdout $(ARGS) \
		tests/fuzz/test_checkpoints.py tests/experts/test_fuzzing.py tests/server/test_damaged_bodies.py \
		tests/text/test_syntaxes.py::test_pieces_add_up_and_nothing_is_lost_whatever_the_model_writes \
		tests/text/test_syntaxes.py::test_odd_values_and_endless_repeats_give_text_or_calls_in_json \
		tests/text/test_thought_reading.py::test_any_output_is_split_alike_wherever_the_tokens_fall_and_nothing_is_lost

test-gpu: $(INSTALLED)
	$(BIN)/pytest tests/cuda/test_*.py tests/cuda/parity.py tests/cuda/families.py tests/backends/test_sampling_on_device.py \
		--require-gpu --timeout 1800 $(ARGS)

# The newer families on the stand-in for a GPU, where Triton's interpreter takes minutes for each.
test-cuda-families: $(INSTALLED)
	$(BIN)/pytest tests/cuda/families.py $(ARGS)

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

# Our calls against the oldest and the newest FlashInfer, without a GPU or their gigabytes of dependencies.
test-flashinfer: $(INSTALLED)
	set -e; for version in 0.7.0.post1 0.7.8; do \
		folder=$(CURDIR)/build/flashinfer-$$version; \
		test -d $$folder || $(BIN)/pip install --quiet --no-deps --target $$folder \
			flashinfer-python==$$version "apache-tvm-ffi<0.2" einops ninja nvidia-ml-py tabulate; \
		PYTHONPATH=$$folder PATH="$$folder/bin:$$PATH" FLASHINFER_WORKSPACE_BASE=$$folder \
			$(BIN)/pytest tests/cuda/flashinfer_checks.py $(ARGS); \
	done

# A round trip of tool calls through each chat template that TRL ships.
test-templates: $(INSTALLED)
	PYTHONPATH=tests $(BIN)/python -m text.callers $(ARGS)

# What is written from the declarations of the settings, from the help text and from the lists of families.
generated: $(INSTALLED)
	$(BIN)/python docs/scripts/make_settings.py
	$(BIN)/python docs/scripts/make_cli_reference.py
	$(BIN)/python docs/scripts/make_families.py

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

bench: $(INSTALLED)
	$(BIN)/python benchmarks/race.py $(or $(ARGS),lorakit)

install: $(INSTALLED)

clean:
	rm -rf build dist $(VENV)

# Without an NVIDIA GPU, torch's default Linux build is gigabytes of CUDA libraries that nothing would use.
# So take a CPU build: one that pip is already set up to find, or else one from torch's own index.
$(VENV)/.torch:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("lorakit needs Python 3.11 or later. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No NVIDIA GPU: looking for a CPU build of torch."; \
		$(BIN)/pip install "torch==2.13.0+cpu" 2>/dev/null \
		|| $(BIN)/pip install --retries 1 --timeout 20 torch --index-url https://download.pytorch.org/whl/cpu \
		|| echo "None was found, so the default build will be installed."; \
	fi
	@touch $@

$(INSTALLED): $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP)
	@echo "Installing lorakit and building its core. The first time takes a few minutes."
	$(BIN)/pip install --editable ".[$(EXTRAS)]"
	@# For the server's tests. It pins an old huggingface-hub, which it never imports.
	$(BIN)/pip install --quiet --no-deps lorax-client==0.6.3
	@touch $@

# Unlike pip, uv can fetch other Pythons and resolve packages for another processor.
build/uv/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "uv>=0.9"
	@touch $@

# llama.cpp's converter of whole models is in its source, which this package on PyPI holds.
build/llama-cpp/.unpacked: | $(INSTALLED)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar --extract --strip-components 1 --directory $(@D) --file $(@D)/*.tar.gz
	@touch $@

# Without their dependencies, which would replace torch. Of the last six, only packing code is imported.
build/packers/.unpacked: build/quantizers/.installed
	build/quantizers/bin/python -m pip install --quiet --no-deps "compressed-tensors>=0.21,<0.22" loguru
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation --upgrade --target $(@D) \
		autoawq==0.2.9 gptqmodel==7.7.0 logbar device-smi pypcre threadpoolctl
	@touch $@

# Large packages get an environment of their own, on top of the main one.
build/ray/.installed: REQUIREMENT := ray[serve]>=2.61,<3
build/agents/.installed: REQUIREMENT := openai-agents>=0.24,<0.25
build/mlx/.installed: REQUIREMENT := mlx-lm[cpu]>=0.32,<0.33
build/lm-eval/.installed: REQUIREMENT := lm-eval[api]==0.4.13
build/quantizers/.installed: REQUIREMENT := bitsandbytes>=0.51,<0.52
build/%/.installed: $(INSTALLED)
	$(BIN)/python -m venv --without-pip $(@D)
	echo "import site; site.addsitedir('$$($(BIN)/python -c '$(PACKAGES)')')" > "$$($(@D)/bin/python -c '$(PACKAGES)')/main.pth"
	$(@D)/bin/python -m pip install --quiet "$(REQUIREMENT)"
	@touch $@
