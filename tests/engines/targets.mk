.PHONY: demo-llama demo-vllm

# Two llama.cpp processes that share a prefix cache on a local MinIO.
demo-llama: release
	FERRY_BUILD=build PYTHONPATH=tests $(PYTHON) tests/engines/demo_llama.py

# Three `vllm serve` processes on the CPU, likewise. The third has other weights.
demo-vllm: release
	FERRY_BUILD=build FERRY_LIBRARY=build/lib/libferry.so.1 PYTHONPATH=tests:python $(PYTHON) tests/engines/demo_vllm.py
