PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
CPP := $(shell find lorakit/kernels/csrc -name '*.cpp' -o -name '*.h')

.PHONY: serve chat test test-sanitized test-install lint format bench install clean

serve: $(INSTALLED)
	$(BIN)/lorakit serve --prefix-caching $(ARGS)

chat: $(INSTALLED)
	$(BIN)/lorakit chat $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest $(ARGS)

# The kernel tests under AddressSanitizer, with the AVX-512 level built so that any x86-64 can run it.
test-sanitized: $(INSTALLED)
	$(BIN)/pip install --quiet --no-deps --upgrade --target build/sanitized . \
		-Cbuild-dir=build/sanitized-objects -Ccmake.build-type=None -Cinstall.strip=false \
		-Ccmake.define.LORAKIT_SANITIZE=ON -Ccmake.define.LORAKIT_EMULATE_AVX512=ON
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest tests/kernels --capture=sys --core build/sanitized/lorakit/kernels

# Builds the package with a compiler, without one and with a broken source, and runs it outside the checkout.
test-install: $(INSTALLED)
	$(BIN)/pytest tests/installation.py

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

# Without an NVIDIA card, torch's default Linux build is gigabytes of CUDA libraries that nothing would use.
# So take a CPU build: one that pip is already set up to find, or else one from torch's own index.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi >/dev/null 2>&1; then \
		echo "No NVIDIA card: looking for a CPU build of torch."; \
		$(BIN)/pip install --quiet "torch==2.13.0+cpu" 2>/dev/null \
		|| $(BIN)/pip install --retries 1 --timeout 20 torch --index-url https://download.pytorch.org/whl/cpu \
		|| echo "None was found, so the default build will be installed."; \
	fi
	@touch $@

$(INSTALLED): $(VENV)/.torch pyproject.toml CMakeLists.txt $(CPP)
	@echo "Installing lorakit and building its core. The first time takes a few minutes."
	$(BIN)/pip install --quiet --editable ".[dev]"
	@# For the server's tests. It pins an old huggingface-hub, which it never imports.
	$(BIN)/pip install --quiet --no-deps lorax-client==0.6.3
	@touch $@
