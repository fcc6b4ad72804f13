.PHONY: test-llama-newer demo-llama demo-vllm demo-sglang

# The tests of `ferry llama` on a newer llama-server than conda-forge's. The first run compiles it.
test-llama-newer: dev
	LLAMA_BUILD=newer $(PYTHON) -m pytest -m engines tests/engines/test_llama.py $(ARGS)

# A conversation with llama-server that resumes on another replica, through a local MinIO.
demo-llama: release
	FERRY_BUILD=build PYTHONPATH=tests $(PYTHON) tests/engines/demo_llama.py

# Three `vllm serve` processes on the CPU, likewise. The third has other weights.
demo-vllm: release
	FERRY_BUILD=build FERRY_LIBRARY=build/lib/libferry.so.1 PYTHONPATH=tests:python $(PYTHON) tests/engines/demo_vllm.py

# SGLang servers on the CPU, likewise, with a dense model and one with sliding windows.
demo-sglang: release
	FERRY_BUILD=build PYTHONPATH=tests $(PYTHON) tests/engines/demo_sglang.py
