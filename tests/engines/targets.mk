.PHONY: demo-llama

# Two llama.cpp processes that share a prefix cache on a local MinIO.
demo-llama: release
	FERRY_BUILD=build PYTHONPATH=tests $(PYTHON) tests/engines/demo_llama.py
