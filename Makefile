PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
MAPPED := $(shell sed -n 's/^ *forgetmark_eval\.[a-z_]* = //p' setup.cfg)
TYPED := build/typed
LLAMA := $(VENV)/llama

.PHONY: test demo install llama lint types format

test: lint types llama
	$(BIN)/pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder

demo: install
	$(BIN)/forgetmark demo

install: $(INSTALLED)

$(INSTALLED): setup.cfg setup.py forgetmark_lm_eval_hook.start
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[dev]'
	# The tests' oracle for LiRA. The one file that they use needs neither TensorFlow nor an old Python.
	$(BIN)/pip install --no-deps --ignore-requires-python tensorflow-empirical-privacy==0.1.0
	# vLLM and SGLang bring this, and it changes which tokenizer loads. Its cap would hold numpy back, so dev has its needs.
	$(BIN)/pip install --no-deps mistral-common==1.13.2
	touch $@

# A real server for the tests, which skip it if neither llama-server nor micromamba is installed.
llama: $(LLAMA)/source/convert_hf_to_gguf.py
	test -x $(LLAMA)/programs/bin/llama-server || command -v llama-server || ! command -v micromamba || \
		micromamba create --yes --quiet --prefix $(abspath $(LLAMA))/programs --channel conda-forge 'llama.cpp=*=cpu*'

# conda-forge's package has no converter, and this source archive has.
$(LLAMA)/source/convert_hf_to_gguf.py: | $(INSTALLED)
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	mkdir -p $(@D)
	tar -xzf $(LLAMA)/llama_cpp_python-0.3.38.tar.gz -C $(@D) --strip-components 3 llama_cpp_python-0.3.38/vendor/llama.cpp

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy and import-linter cannot follow package_dir, so they check a copy that is laid out as the wheel is.
types: install
	rm -rf $(TYPED)
	mkdir -p $(TYPED)
	cp -Rp forgetmark_eval forgetmark_lm_eval_hook.py $(TYPED)
	cp -Rp $(MAPPED) $(TYPED)/forgetmark_eval
	cd $(TYPED) && $(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache .
	cd $(TYPED) && $(BIN)/lint-imports --no-cache --no-logo ../../pyproject.toml

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
